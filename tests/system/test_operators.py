"""Operator tables against Kronecker products of spin matrices, and against reference energies."""

import re
from functools import reduce

import numpy as np
import pytest

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.reader import read_input
from ngvmc_cli.spec.terms import SHORTHANDS, TermKeys
from ngvmc_cli.spec.validation import validate_table
from ngvmc_cli.system.model_operator import build_model_operator, resolve_total_sz, split_xxz
from ngvmc_cli.system.operators import ConservedQuantity, build_operator, embed_operator, sum_operators
from ngvmc_cli.system.system import build_system
from tests.inputs import EXAMPLES_DIRECTORY
from tests.oracle import SPIN, build_site_operator, compute_lowest_levels
from tests.system.term_models import build_matrix, build_model, list_spins, read_case

SITE_COUNT = 6
SPINS = list_spins(SITE_COUNT)
LETTERS = dict(zip("xyz", SPIN, strict=True)) | {"+": SPIN[0] + 1j * SPIN[1], "-": SPIN[0] - 1j * SPIN[1]}
SITE_MATRICES = {
    letter: [build_site_operator(matrix, site, SITE_COUNT).toarray() for site in range(SITE_COUNT)]
    for letter, matrix in LETTERS.items()
}
SQUARE = {"kind": "square", "size": [4, 4]}
BOND = [[[0, 0], [1, 0]]]


def multiply_letters(string, sites):
    return reduce(np.matmul, [SITE_MATRICES[letter][site] for letter, site in zip(string, sites, strict=True)])


def build_dot_product(i, j):
    return sum(multiply_letters(axis * 2, (i, j)) for axis in "xyz")


def build_permutation_matrix(permutation, spin_flip=1):
    matrix = np.zeros((len(SPINS),) * 2)
    matrix[(spin_flip * SPINS > 0) @ 2 ** np.array(permutation), np.arange(len(SPINS))] = 1
    return matrix


def generate_random_operator(rng):
    """A random Hermitian operator as a table and as a dense matrix."""
    tables, matrix = [], 0
    for _ in range(rng.integers(1, 5)):
        string = "".join(rng.choice(list(rng.choice(["xyz+-", "z+-", "xz"])), rng.integers(1, 5)))
        adjoint = string.translate(str.maketrans("+-", "-+"))
        value = complex(rng.normal(), rng.normal() * rng.integers(2) * (adjoint != string))
        strings = {string: value, adjoint: value.conjugate()}
        groups = [rng.permutation(SITE_COUNT)[: len(string)] for _ in range(rng.integers(1, 7))]
        tables.append(build_operator({key: str(entry) for key, entry in strings.items()}, groups, SITE_COUNT))
        matrix += sum(entry * multiply_letters(key, group) for key, entry in strings.items() for group in groups)
    return sum_operators(tables), matrix


def test_random_operators_match_dense_matrices():
    rng, quantities = np.random.default_rng(0), set()
    up_counts = (SPINS > 0).sum(axis=1)
    for _ in range(60):
        operator, matrix = generate_random_operator(rng)
        np.testing.assert_allclose(build_matrix(operator, SPINS).toarray(), matrix, atol=1e-13)
        assert operator.is_real == np.allclose(matrix.imag, 0)
        assert np.abs(np.linalg.eigvalsh(matrix)).max() <= operator.energy_scale * (1 + 1e-12)
        changes = np.subtract.outer(up_counts, up_counts)[np.abs(matrix) > 1e-12]
        expected = "NONE" if (changes % 2).any() else "SZ_PARITY" if changes.any() else "SZ"
        assert operator.conserved_quantity is ConservedQuantity[expected]
        quantities.add(expected)
        permutation, spin_flip = rng.permutation(SITE_COUNT), rng.choice([1, -1])
        unitary = build_permutation_matrix(permutation, spin_flip)
        transformed = build_matrix(operator.transform(permutation, spin_flip), SPINS).toarray()
        np.testing.assert_allclose(transformed, unitary @ matrix @ unitary.T, atol=1e-13)
        assert operator.has_symmetry(permutation, spin_flip) == np.allclose(transformed, matrix)
        reflection = np.arange(SITE_COUNT)[::-1]
        symmetrized = sum_operators([operator, operator.transform(reflection, spin_flip)])
        assert symmetrized.has_symmetry(reflection, spin_flip)
    assert quantities == {"NONE", "SZ_PARITY", "SZ"}


def test_xxz_split_sums_to_the_operator():
    rng = np.random.default_rng(1)
    field = build_operator({"x": -0.7, "y": 0.2}, np.arange(SITE_COUNT)[:, None], SITE_COUNT)
    for _ in range(20):
        exchange = build_operator({"xx": 1, "xy": 0.3, "zz": 2}, [rng.permutation(SITE_COUNT)[:2]], SITE_COUNT)
        operator = sum_operators([generate_random_operator(rng)[0], field, exchange])
        split = split_xxz(operator, SITE_COUNT)
        matrix = build_matrix(split.remainder, SPINS) - split.transverse_field * sum(SITE_MATRICES["x"])
        for pair, in_plane, zz in zip(split.pairs, split.exchange, split.zz, strict=True):
            matrix += in_plane * build_dot_product(*pair) + (zz - in_plane) * multiply_letters("zz", pair)
        np.testing.assert_allclose(matrix, build_matrix(operator, SPINS).toarray(), atol=1e-13)
        assert len(split.pairs) > 0 == len(split_xxz(split.remainder, SITE_COUNT).pairs)


@pytest.mark.parametrize("name", ["ising", "xy", "shastry_sutherland", "cylinder", "anisotropic_triangular"])
def test_xxz_model_has_no_remainder(name):
    spec = read_input(EXAMPLES_DIRECTORY / f"{name}.toml")
    system = build_system(spec)
    split = split_xxz(build_model_operator(system.lattice, spec.model).total, system.lattice.site_count)
    assert split.remainder.is_zero
    for field in ("pairs", "exchange", "zz", "transverse_field"):
        assert np.array_equal(getattr(split, field), getattr(system.hamiltonian, field))


def test_named_operators_match_their_definitions():
    cycle, quarter = build_permutation_matrix([5, 0, 2, 1, 4, 3]), np.eye(len(SPINS)) / 4
    first, second = build_dot_product(0, 5), build_dot_product(5, 3)
    definitions = {
        "heisenberg": ([0, 5], first),
        "chirality": ([0, 5, 3], 1j * (first @ second - second @ first)),
        "ring_exchange": ([0, 5, 3, 1], cycle + cycle.T),
        "singlet_projectors": ([0, 5, 3, 1], (quarter - first) @ (quarter - build_dot_product(3, 1))),
    }
    for name, (sites, expected) in definitions.items():
        operator = build_operator(name, [sites], SITE_COUNT)
        np.testing.assert_allclose(build_matrix(operator, SPINS).toarray(), expected, atol=1e-14)
        assert operator.is_isotropic
    for strings in ({"zz": 1}, {"xx": 1}, {"xx": 1, "yy": 1}, {"xy": 1, "yx": -1}):
        assert not build_operator(strings, [[0, 1]], SITE_COUNT).is_isotropic


def test_equal_operators_have_equal_tables():
    dm = build_operator({"xy": 1, "yx": -1}, [[0, 1]], 2)
    assert dm.is_close(build_operator({"+-": "-0.5i", "-+": "0.5i"}, [[1, 0]], 2))
    assert not dm.is_close(build_operator({"xy": 1, "yx": -1}, [[1, 0]], 2))
    parts = [build_operator({"xx": value}, [[0, 1]], 2) for value in (0.1, 0.2)]
    assert sum_operators([*parts, build_operator({"yy": 0.3}, [[0, 1]], 2)]).conserved_quantity is ConservedQuantity.SZ


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["honeycomb_kitaev_gamma", "square_dm_field", "square_ring_exchange", "triangular_chirality"]
)
def test_ground_energy_matches_reference(name):
    document, expected = read_case(f"terms/{name}")
    lattice, operator = build_model(document["lattice"], document["model"])
    spins = list_spins(lattice.site_count, resolve_total_sz(operator, document["model"].get("total_sz")))
    energy = compute_lowest_levels(build_matrix(operator.total, spins))[0][0]
    assert energy / lattice.site_count == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("honeycomb_kitaev_gamma", {"kitaev": -1, "gamma": 0.3}),
        ("square_ring_exchange", {"ring_exchange": 0.25}),
        ("triangular_chirality", {"chirality": 0.3}),
    ],
)
def test_shorthand_equals_reference_terms(name, keys):
    document, _ = read_case(f"terms/{name}")
    expected = build_model(document["lattice"], document["model"])[1].total
    assert build_model(document["lattice"], document["model"] | {"term": {}} | keys)[1].total.is_close(expected)


@pytest.mark.parametrize("kind", SHORTHANDS["chirality"][0].sites_by_lattice)
def test_chirality_shorthand_covers_the_smallest_triangles(kind):
    lattice, operator = build_model({"kind": kind, "size": [4, 4]}, {"j1": 0, "chirality": 1})
    assert operator.total.is_close(build_operator("chirality", lattice.triangles, lattice.site_count))


@pytest.mark.parametrize(
    ("key", "kind", "degrees", "shell"),
    [
        ("ring_exchange", "triangular", 60, None),
        ("q", "square", 90, None),
        ("dm", "triangular", 120, 1),
        ("dm", "honeycomb", 60, 2),
        ("dm", "kagome", 60, 1),
    ],
)
def test_shorthand_has_the_rotation_symmetry_of_its_lattice(key, kind, degrees, shell):
    lattice, operator = build_model({"kind": kind, "size": [4, 4]}, {"j1": 0, key: 1})
    centre = {"honeycomb": (np.sqrt(3) / 2, -1 / 2), "kagome": (1 / 2, -np.sqrt(3) / 2)}.get(kind, (0, 0))
    rotated = (lattice.positions - centre) @ [1, 1j] * np.exp(1j * np.radians(degrees))
    permutation, _ = lattice.locate_sites(
        *lattice.crystal.identify_sites(np.column_stack([rotated.real, rotated.imag]) + centre)
    )
    assert operator.total.has_symmetry(permutation)
    if shell:
        pairs = np.argwhere(np.triu(lattice.distance_shell == shell - 1))
        assert np.array_equal(np.unique(operator.total.sites[:, :2], axis=0), pairs)


def test_q_chain_has_the_exact_dimer_energy_of_one_term():
    _, operator = build_model({"kind": "chain", "size": [4], "boundary": ["open"]}, {"j1": 0, "q": 0.7})
    assert compute_lowest_levels(build_matrix(operator.total, list_spins(4)))[0] == pytest.approx([-0.7, 0])


def test_pattern_and_open_edges_select_the_translates():
    pinned = {"value": 2, "operator": {"z": 1}, "sites": [[[1, 0]]], "pattern": [[0, 3, 0, 0], *[[0] * 4] * 3]}
    assert build_model(SQUARE, {"term": {"a": pinned}})[1].terms["term.a"].is_close(build_operator({"z": 6}, [[5]], 16))
    shifted = {"value": 1, "operator": {"xz": 1}, "sites": [[[2], [3]]], "pattern": [1, -1]}
    _, operator = build_model({"kind": "chain", "size": [4], "boundary": ["open"]}, {"term": {"a": shifted}})
    assert operator.terms["term.a"].is_close(
        embed_operator({"xz": 1}, np.array([[0, 1], [1, 2], [2, 3]]), [1, -1, 1], "")
    )


def test_term_tables_round_trip():
    term = {"value": 1, "operator": {"+-": "1j", "-+": "-1j"}, "sites": BOND, "pattern": [1, "1/2"]}
    keys = validate_table(TermKeys, {"term": {"a": term}, "kitaev": 1})
    assert TermKeys.model_validate(keys.model_dump(exclude_none=True)) == keys


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"operator": {"xy": "1j"}}, ": is not Hermitian"),
        ({"operator": {"+-": 1}}, ": is not Hermitian"),
        ({"operator": {"+-": 1}, "value": 0}, ": is not Hermitian"),
        ({"pattern": [["1j"]]}, ": is not Hermitian"),
        ({"operator": {"xw": 1}}, ".operator: 'xw' needs one of the letters"),
        ({"operator": {"xxxxx": 1}}, ".operator: 'xxxxx' needs"),
        ({"operator": {"xx": 1, "z": 1}}, ".operator: xx and z act on different numbers"),
        ({"operator": {"xx": "nan"}}, ".operator: the coefficient of xx"),
        ({"operator": "kitaev"}, ".operator: must be one of heisenberg"),
        ({"operator": "chirality"}, ": the operator acts on 3 site(s), and sites.0 has 2"),
        ({"sites": [[[0, 0], [0, 0, 0]]]}, ": sites.0 repeats the site"),
        ({"sites": [[[0, 0], [4, 0]]]}, ".sites.0: [[0, 0], [4, 0]] wraps around"),
        ({"sites": [[[0, 0], [0, 0, 1]]]}, ".sites.0: basis sites run from 0 to 0"),
        ({"sites": [[[0, 0], [1, 0, -1]]]}, ".sites.0: basis sites run from 0 to 0"),
        ({"sites": [[[0], [1]]]}, ".sites.0: in two dimensions"),
        ({"sites": [[0, 0], [1, 0]]}, ".sites.0.0: must be a list"),
        ({"pattern": [1, -1]}, ".pattern: needs rows"),
        ({"pattern": []}, ".pattern: needs rows of one length"),
        ({"pattern": [[1], [0], [0]]}, ".pattern: its period of [3, 1] cells does not fit"),
    ],
)
def test_invalid_term_is_rejected_by_name(changes, message):
    with pytest.raises(InputError, match=re.escape(f"model.term.a{message}")):
        build_model(SQUARE, {"term": {"a": {"value": 1, "operator": "heisenberg", "sites": BOND} | changes}})


@pytest.mark.parametrize(
    ("model", "total_sz", "message"),
    [
        ({"kitaev": 1}, None, "model.kitaev: is defined on these lattices: honeycomb, triangular"),
        ({"q": 1, "term": {"q": {"value": 1, "operator": "heisenberg", "sites": BOND}}}, None, "rename the table"),
        ({"magnetic_field": [0, 0, 1]}, None, "model.total_sz: is required.*scan over model.total_sz"),
        ({"magnetic_field": [0, 1, 0]}, 0, "model.total_sz: Sz is not conserved, because model.magnetic_field"),
        ({"j1": 0, "q": 0}, None, "the Hamiltonian is zero"),
    ],
)
def test_invalid_model_is_rejected(model, total_sz, message):
    with pytest.raises(InputError, match=message):
        resolve_total_sz(build_model(SQUARE, model)[1], total_sz)


@pytest.mark.parametrize("sites", [[0, 1], [[0, 1], [2]], [[0, 6]], [[-1, 0]], [[2, 2]], [[0.0, 1.0]], [], "01"])
def test_invalid_site_indices_are_rejected(sites):
    with pytest.raises(InputError, match=r"^sites: "):
        build_operator({"xx": 1}, sites, SITE_COUNT)
