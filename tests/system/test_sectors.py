"""Symmetry sectors against group axioms, geometry and brute-force diagonalisation."""

import json
import tomllib

import numpy as np
import pytest
from scipy.sparse.linalg import LinearOperator, eigsh

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.numbers import evaluate_expression
from ngvmc_cli.spec.projection import PairProductSpec, ProjectionSpec, SectorSpec, format_momentum_component
from ngvmc_cli.spec.reader import dump_input, parse_input, read_input
from ngvmc_cli.spec.validation import validate_table
from ngvmc_cli.system.sectors import build_sector, build_sector_table, list_sectors
from ngvmc_cli.system.system import build_system
from tests.inputs import CASES_DIRECTORY, EXAMPLES_DIRECTORY, make_heisenberg_spec
from tests.oracle import Oracle
from tests.system.term_models import (
    build_matrix,
    build_model,
    build_model_sector,
    build_projector,
    list_spins,
    read_case,
)

DIMERS = "model.coupling.d={ value = 0.3, bonds = [{ vector = [1], pattern = [1, 0] }] }"
PLAQUETTES = (
    "model.coupling.p={ value = 0.3, bonds = "
    "[{ vector = [1, 0], pattern = [[1], [0]] }, { vector = [0, 1], pattern = [[1, 0]] }] }"
)
LADDER = '[lattice]\nkind = "custom"\nvectors = [[1, 0]]\nbasis = [[0, 0], [0, 1]]\nsize = [4]\n[model]\n'


def create_system(*arguments):
    return build_system(make_heisenberg_spec(*arguments))


# Each system with the representations at zero momentum.
SYSTEMS = {
    "chain": (lambda: create_system("chain", [8]), "A1 B1"),
    "open chain": (lambda: create_system("chain", [6], 'lattice.boundary=["open"]'), "A1 B1"),
    "dimerised chain": (lambda: create_system("chain", [8], "model.j1=1", DIMERS), "A1 B1"),
    "ladder": (lambda: build_system(parse_input(LADDER)), "A1 A2 B1 B2"),
    "2 x 2": (lambda: create_system("square", [2, 2]), "A1 B1"),
    "square": (lambda: create_system("square", [4, 4]), "A1 A2 B1 B2 E+ E-"),
    "rectangle": (lambda: create_system("square", [4, 3]), "A1 A2 B1 B2"),
    "tilted": (lambda: create_system("square", [[3, 1], [-1, 3]]), "A B E+ E-"),
    "oblique": (lambda: create_system("square", [[4, 1], [0, 3]]), "A B"),
    "open square": (lambda: create_system("square", [4, 4], "lattice.boundary=[open, open]"), "A1 A2 B1 B2 E+ E-"),
    "cylinder": (lambda: create_system("square", [4, 3], "lattice.boundary=[open, periodic]"), "A1 A2 B1 B2"),
    "plaquettes": (lambda: create_system("square", [4, 4], "model.j1=1", PLAQUETTES), "A1 A2 B1 B2 E+ E-"),
    "glides": (lambda: build_system(read_input(EXAMPLES_DIRECTORY / "shastry_sutherland.toml")), "A1 A2 B1 B2 E+ E-"),
    "triangular": (lambda: create_system("triangular", [[2, 2], [-2, 4]]), "A1 A2 B1 B2 E1+ E1- E2+ E2-"),
    "honeycomb": (lambda: create_system("honeycomb", [3, 3]), "A1 A2 B1 B2 E1+ E1- E2+ E2-"),
    "kagome": (lambda: create_system("kagome", [2, 2]), "A1 A2 B1 B2 E1+ E1- E2+ E2-"),
}


def compute_lowest_energy(hamiltonian, projector):
    operator = LinearOperator(hamiltonian.shape, lambda vector: projector @ (hamiltonian @ vector), dtype=complex)
    start = projector @ np.random.default_rng(0).normal(size=hamiltonian.shape[0])
    return eigsh(operator, k=1, which="SA", v0=start, tol=1e-12)[0][0]


@pytest.mark.parametrize("name", SYSTEMS)
def test_sectors_are_representations_that_resolve_the_identity(name):
    factory, expected_names = SYSTEMS[name]
    system, rng = factory(), np.random.default_rng(0)
    table = build_sector_table(system, ProjectionSpec())
    assert table.specs == list_sectors(system, ProjectionSpec())
    at_zero = [spec.point_group for spec in table.specs if not any(spec.momentum or ())]
    assert " ".join(dict.fromkeys(at_zero)) == expected_names
    np.testing.assert_allclose(table.projectors.sum(axis=0), np.arange(len(table.spin_flips)) == 0, atol=1e-12)
    overlaps = table.projectors @ table.projectors.conj().T
    np.testing.assert_allclose(overlaps, np.diag(table.projectors[:, 0]), atol=1e-12)
    for index in rng.choice(len(table.specs), 3):
        sector = build_sector(system, table.specs[index])
        assert sector.spec == table.specs[index]
        assert sector.permutations.dtype == np.int32
        assert np.array_equal(sector.permutations[0], np.arange(system.lattice.site_count))
        signed = (sector.permutations + 1) * sector.spin_flips[:, None]
        characters = dict(zip(map(tuple, signed), sector.characters, strict=True))
        assert len(characters) == len(signed) == np.count_nonzero(table.projectors[index])
        for a, b in rng.integers(len(signed), size=(50, 2)):
            composed = signed[a][sector.permutations[b]] * sector.spin_flips[b]
            assert characters[tuple(composed)] == pytest.approx(sector.characters[a] * sector.characters[b])
        for k in np.flatnonzero(sector.is_translation):
            assert np.array_equal(sector.permutations[k], system.lattice.translate_sites(sector.translation_vectors[k]))


def test_sectors_of_random_clusters_resolve_the_identity():
    rng = np.random.default_rng(0)
    for supercell in rng.integers(-3, 4, (40, 2, 2)):
        if abs(np.linalg.det(supercell)) > 4.5:
            kind, boundary = rng.choice(["square", "triangular", "honeycomb"]), rng.choice(["periodic"] * 3 + ["open"])
            overrides = [f"lattice.boundary=[periodic, {boundary}]", "model.kind=ising", "model.transverse_field=1"]
            table = build_sector_table(create_system(kind, supercell.tolist(), *overrides), ProjectionSpec())
            np.testing.assert_allclose(table.projectors.sum(axis=0), np.arange(len(table.spin_flips)) == 0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["square_dimer_b1", "square_triplet"])
def test_lowest_level_matches_reference(name):
    document = tomllib.loads((CASES_DIRECTORY / "projection" / f"{name}.toml").read_text())
    spec = make_heisenberg_spec("square", [4, 4], f"model.j2={document['model']['j2']}")
    oracle = Oracle(dump_input(spec))
    sector = build_sector(build_system(spec), validate_table(ProjectionSpec, document["projection"]))
    projector = build_projector(sector, oracle.sigma[oracle.sector])
    energy = compute_lowest_energy(oracle.hamiltonian[oracle.sector][:, oracle.sector], projector) / 16
    expected = json.loads((CASES_DIRECTORY / "projection" / f"{name}.json").read_text())["exact_energy"]
    assert energy == pytest.approx(expected, abs=1e-10)


def test_complex_momentum_matches_reference():
    document, expected = read_case("projection/square_complex_momentum")
    lattice, operator = build_model(document["lattice"], document["model"])
    spins, energies = list_spins(12, 1), []
    for table in (document["projection"], {"momentum": ["-pi/2", 0]}):
        projector = build_projector(build_model_sector(lattice, operator, 1, table), spins)
        energies.append(compute_lowest_energy(build_matrix(operator.total, spins), projector) / 12)
    assert energies[0] == pytest.approx(expected, abs=1e-10)
    assert abs(energies[1] - expected) > 1e-3


def assert_magnon_is_in_sector(sector, amplitudes):
    """sum_j amplitudes[j] S+_j on the fully polarised state."""
    np.testing.assert_allclose(amplitudes[sector.permutations], np.outer(sector.characters, amplitudes), atol=1e-9)
    assert np.abs(amplitudes).max() > 0.01


@pytest.mark.parametrize(
    ("kind", "size", "momentum"),
    [("chain", [6], ["pi/3"]), ("square", [4, 3], ["pi/2", "-2pi/3"]), ("triangular", [6, 6], ["4pi/3", 0])],
)
def test_plane_wave_has_its_momentum(kind, size, momentum):
    system = create_system(kind, size)
    q = [evaluate_expression(component).real for component in (*momentum, 0)[:2]]
    sector = build_sector(system, ProjectionSpec(momentum=momentum))
    assert_magnon_is_in_sector(sector, np.exp(1j * system.lattice.positions @ q))


@pytest.mark.parametrize(
    ("kind", "center", "name", "function"),
    [
        ("square", (0, 0), "A2", lambda x, y: x * y * (x * x - y * y)),
        ("square", (0, 0), "B1", lambda x, y: x * x - y * y),
        ("square", (0, 0), "B2", lambda x, y: x * y),
        ("square", (0, 0), "E+", lambda x, y: x + 1j * y),
        ("triangular", (0, 0), "B1", lambda x, y: x**3 - 3 * x * y * y),
        ("triangular", (0, 0), "E2-", lambda x, y: (x - 1j * y) ** 2),
        ("honeycomb", (np.sqrt(3) / 2, -1 / 2), "B2", lambda x, y: y**3 - 3 * y * x * x),
        ("kagome", (1 / 2, -np.sqrt(3) / 2), "E1+", lambda x, y: x + 1j * y),
    ],
)
def test_basis_function_has_its_representation(kind, center, name, function):
    system = create_system(kind, [6, 6])
    images = (np.indices((3, 3)).reshape(2, -1).T - 1) @ system.lattice.periods
    x, y = (system.lattice.positions[:, None] + images - center).T
    amplitudes = (function(x, y) * (np.hypot(x, y) < 2.4)).sum(axis=0)
    assert_magnon_is_in_sector(build_sector(system, ProjectionSpec(point_group=name)), amplitudes)


@pytest.mark.parametrize("site_count", [6, 8])
def test_singlet_ground_state_has_even_spin_parity(site_count):
    spec = make_heisenberg_spec("chain", [site_count])
    oracle = Oracle(dump_input(spec))
    state = oracle.compute_ground_state()[1][oracle.sector]
    sector = build_sector(build_system(spec), ProjectionSpec(spin_parity="even"))
    np.testing.assert_allclose(build_projector(sector, oracle.sigma[oracle.sector]) @ state, state, atol=1e-10)


@pytest.mark.parametrize(
    ("system_name", "table", "expected"),
    [
        ("square", {"momentum": ["pi", 0], "point_group": "b2"}, 'momentum ["pi", 0], B2 of C2v about (0, 0); 64'),
        ("triangular", {"momentum": ["4pi/3", 0], "point_group": "A2"}, "A2 of C3v about (0, 0); 72"),
        ("tilted", {"point_group": "A1"}, "A of C4 about (0, 0); 4"),
        ("plaquettes", {"point_group": "B1"}, "B1 of C4v about (0.5, 0.5); 8"),
        ("glides", {"momentum": [0, 0], "point_group": "B2"}, "B2 of C4v with glide reflections"),
    ],
)
def test_description_names_group_and_center(system_name, table, expected):
    assert expected in build_sector(SYSTEMS[system_name][0](), validate_table(ProjectionSpec, table)).description


@pytest.mark.parametrize(
    ("system_name", "table", "message"),
    [
        ("chain", {"momentum": ["pi/3"]}, r'no momentum \["pi/3"\].*nearest first, are \["pi/4"\], \["pi/2"\]'),
        ("square", {"momentum": ["pi"]}, "two Cartesian components"),
        ("square", {"momentum": [1e30, 0]}, "no momentum"),
        ("square", {"momentum": ["pi/2", 0], "point_group": "B1"}, "is Cs.*valid choices are A1, A2, A$"),
        ("square", {"momentum": "auto"}, "matches 16 sectors"),
        ("tilted", {"point_group": "B1"}, r"is C4.*valid choices are A, B, E\+, E-"),
        ("open square", {"momentum": [0, 0]}, "no translation"),
        ("cylinder", {"momentum": ["pi", 0]}, r"nearest first, are \[0, 0\]"),
        ("dimerised chain", {"momentum": ["pi"]}, r"4 of the cluster's 8 translations.*folds onto \[0\]"),
    ],
)
def test_invalid_sector_is_rejected(system_name, table, message):
    with pytest.raises(InputError, match=message):
        build_sector(SYSTEMS[system_name][0](), validate_table(ProjectionSpec, table))


def test_spin_parity_needs_zero_sz():
    system = create_system("chain", [8], "model.total_sz=1")
    assert {spec.spin_parity for spec in list_sectors(system, ProjectionSpec())} == {None}
    with pytest.raises(InputError, match=r"sector\.a\.spin_parity.*total_sz = 0"):
        list_sectors(system, ProjectionSpec(spin_parity="auto"), "sector.a")


@pytest.mark.parametrize(
    ("schema", "table", "message"),
    [
        (ProjectionSpec, {"momentum": ["1+2i", 0]}, "table.momentum: must be real"),
        (ProjectionSpec, {"momentum": [0, 0, 0]}, 'table.momentum: must be "auto" or Cartesian'),
        (ProjectionSpec, {"point_group": "E"}, r"table.point_group: .*E\+"),
        (SectorSpec, {"spin_parity": "singlet"}, "table.spin_parity: must be one of even, odd, auto"),
        (PairProductSpec, {"cell": [0, 2]}, "table.cell.0"),
    ],
)
def test_invalid_table_is_rejected(schema, table, message):
    with pytest.raises(InputError, match=message):
        validate_table(schema, table, ("table",))


def test_formatted_momentum_evaluates_to_its_value():
    rng = np.random.default_rng(0)
    for numerator, denominator in rng.integers((-20, 1), 20, (100, 2)):
        for unit in (np.pi, np.pi * np.sqrt(3), 1.0):
            value = unit * numerator / denominator
            assert evaluate_expression(format_momentum_component(value)) == pytest.approx(value, abs=1e-11)
