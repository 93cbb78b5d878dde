"""Gutzwiller-projected states against many-body diagonalisation, and their invariances."""

import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tomli_w

from ngvmc_cli.errors import StateError
from tests.measurements import compute_full_sum_report, compute_initial_state_vector, compute_sampled_report
from tests.oracle import Oracle
from tests.reports import assert_matches_oracle, collect_estimates, make_model_toml

CASES = Path(__file__).parents[1] / "cases"
CLUSTERS = [
    ("chain", [4]),
    ("chain", [6]),
    ("square", [3, 2]),
    ("triangular", [2, 3]),
    ("honeycomb", [2, 2]),
    ("kagome", [2, 1]),
]
FORMS = {
    "hopping": ("hopping",),
    "field": ("hopping", "field"),
    "z field": ("hopping", "z field"),
    "paired": ("hopping", "pairing"),
    "paired, z field": ("hopping", "pairing", "z field"),
    "pfaffian": ("hopping", "pairing", "field", "z field"),
    "product": ("field", "z field"),
}
OBSERVABLES = ("energy", "variance", "correlations", "bonds", "dimer_correlations", "chirality")


def make_random_input(rng, lattice, size, kinds, is_complex):
    """Every bond has an amplitude of its own, so that no symmetry can hide a wrong sign."""
    basis_site_count = {"honeycomb": 2, "kagome": 3}.get(lattice, 1)

    def draw_factor():
        return str(complex(*rng.normal(size=2))).strip("()") if is_complex else rng.normal()

    def draw_coupling():
        steps = [[int(axis == k) for k in range(len(size))] for axis in range(len(size)) if size[axis] > 1]
        links = [(step, [b, int(rng.integers(basis_site_count))]) for step in steps for b in range(basis_site_count)]
        links += [([0] * len(size), [a, b]) for a in range(basis_site_count) for b in range(a + 1, basis_site_count)]
        links += [([2], [0, 0])] * (lattice == "chain")
        bonds = [{"vector": vector, "sites": sites, "factor": draw_factor()} for vector, sites in links]
        bonds.append({"vector": [0] * len(size), "factor": 0.3 * rng.normal()})
        return {
            "value": rng.uniform(0.5, 1),
            "bonds": [bond | {"pattern": rng.normal(size=size).tolist()} for bond in bonds],
        }

    def draw_field(name):
        q = [2 * np.pi * int(rng.integers(size[0])) / size[0]] if lattice == "chain" and is_complex else [0] * len(size)
        table = {"value": rng.uniform(0.2, 0.6), "q": q, "factors": [draw_factor() for _ in range(basis_site_count)]}
        return {name: table | ({"axis": "z"} if name == "hz" else {})}

    mean_field = {"boundary": rng.choice(["periodic", "antiperiodic"], len(size)).tolist()}
    mean_field |= {kind: {kind[0]: draw_coupling()} for kind in ("hopping", "pairing") if kind in kinds}
    fields = (draw_field("hx") if "field" in kinds else {}) | (draw_field("hz") if "z field" in kinds else {})
    mean_field |= {"field": fields} if fields else {}
    model = f'kind = "xxz"\nanisotropy = 0.7\ntotal_sz = {0 if "pairing" in kinds else rng.integers(2)}'
    return make_model_toml(lattice, size, model) + tomli_w.dumps({"mean_field": mean_field})


def assert_parallel(actual, expected):
    actual, expected = (vector / vector[np.argmax(np.abs(expected))] for vector in (actual, expected))
    np.testing.assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize("is_complex", [False, True], ids=["real", "complex"])
@pytest.mark.parametrize("form", FORMS)
def test_random_mean_fields_match_many_body_diagonalisation(form, is_complex):
    rng = np.random.default_rng([list(FORMS).index(form), is_complex])
    compared = 0
    # The Fock space of 8 sites is slow to diagonalise, so only complex states take that cluster.
    for lattice, size in [cluster for cluster in CLUSTERS if is_complex or cluster[0] != "honeycomb"]:
        text = make_random_input(rng, lattice, size, FORMS[form], is_complex)
        oracle = Oracle(text)
        expected, gap = oracle.compute_mean_field_state()
        if gap < 1e-9 or np.linalg.norm(expected) < 1e-10:
            with pytest.raises(StateError):
                compute_initial_state_vector(text)
        else:
            assert_parallel(compute_initial_state_vector(text)[0], expected[oracle.sector])
            compared += 1
    assert compared >= 2


def test_correlators_multiply_the_projected_state_by_their_formulas():
    text = (CASES / "chain_general.toml").read_text()
    oracle = Oracle(text)
    mean_field_state, _ = oracle.compute_mean_field_state()
    report = compute_full_sum_report(text, "correlator.jastrow.values=[-0.2, 0.1, 0.05]")
    assert_matches_oracle(report, oracle, mean_field_state * oracle.compute_jastrow_factor([-0.2, 0.1, 0.05]))
    actual, parameters = compute_initial_state_vector(
        text + "[correlator.rbm]\nhidden = 3\ncomplex = true\nstart_scale = 0.3\n"
    )
    network = oracle.compute_rbm_factor(parameters["rbm/bias"], parameters["rbm/weights"], oracle.list_translations())
    assert_parallel(actual, (mean_field_state * network)[oracle.sector])


def assert_same_observables(first, second):
    for key in OBSERVABLES:
        np.testing.assert_allclose(
            collect_estimates(first[key]), collect_estimates(second[key]), atol=1e-9, err_msg=key
        )


def make_hopping_input(lattice, size, boundary, bonds):
    table = {"boundary": boundary, "hopping": {"t": {"value": 1.0, "bonds": bonds}}}
    return make_model_toml(lattice, size) + tomli_w.dumps({"mean_field": table})


def test_gauges_of_the_pi_flux_state_agree():
    """Four times pi/4 around a plaquette is a sign, so these boundaries give the same flux around the torus too."""
    rows = [{"vector": [1, 0], "pattern": [[1, -1]]}, {"vector": [0, 1]}]
    columns = [{"vector": [1, 0]}, {"vector": [0, 1], "pattern": [[1], [-1]]}]
    staggered = [
        {"vector": vector, "factor": draw_factor, "pattern": pattern}
        for pattern, factors in (([[1, 0], [0, 1]], ("1+1j", "1-1j")), ([[0, 1], [1, 0]], ("1-1j", "1+1j")))
        for vector, draw_factor in zip(([1, 0], [0, 1]), factors, strict=True)
    ]
    boundary = ["antiperiodic", "periodic"]
    first, *others = (
        compute_full_sum_report(make_hopping_input("square", [4, 4], boundary, bonds))
        for bonds in (rows, columns, staggered)
    )
    for other in others:
        assert_same_observables(first, other)


def test_antiperiodic_boundary_is_gauge_invariant():
    reference = compute_full_sum_report(make_hopping_input("chain", [8], ["antiperiodic"], [{"vector": [1]}]))
    for bond in ({"pattern": [1, 1, -1, 1, 1, 1, 1, 1]}, {"factor": str(complex(np.exp(1j * np.pi / 8))).strip("()")}):
        assert_same_observables(
            reference, compute_full_sum_report(make_hopping_input("chain", [8], ["periodic"], [{"vector": [1]} | bond]))
        )


@pytest.mark.parametrize("is_sampled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("name", ["chain_general", "chain_second_hopping", "square_bcs", "triangular_120"])
def test_state_is_invariant_under_mean_field_scaling(name, scale, is_sampled):
    text = (CASES / f"{name}.toml").read_text()
    overrides = [
        f"mean_field.{kind}.{key}.value={table['value'] * scale!r}"
        for kind in ("hopping", "pairing", "field")
        for key, table in tomllib.loads(text)["mean_field"].get(kind, {}).items()
    ]
    if not is_sampled:
        assert_same_observables(compute_full_sum_report(text), compute_full_sum_report(text, *overrides))
        return
    plain, scaled = (
        compute_sampled_report(text, *keys, samples=1000, correlations=False)["energy"] for keys in ([], overrides)
    )
    assert abs(plain["mean"] - scaled["mean"]) < 4 * np.hypot(plain["error"], scaled["error"])


@pytest.mark.parametrize(
    "report",
    [compute_full_sum_report, pytest.param(partial(compute_sampled_report, samples=2000), marks=pytest.mark.slow)],
    ids=["summed", "sampled"],
)
def test_no_implicit_sign_rule(report):
    """With no mean field all amplitudes are equal, which is the ferromagnet. Only a mean field brings signs."""
    text = make_model_toml("square", [4, 4])
    assert report(text)["energy"]["mean"] == pytest.approx(0.5)
    for ansatz in ("classical", "staggered_flux"):
        rows = report(f'{text}[mean_field]\nansatz = "{ansatz}"\n')["correlations"]
        assert all(row["in_plane"]["mean"] < -0.1 for row in rows if row["distance"] == 1)
