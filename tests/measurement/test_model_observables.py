"""Magnetization, correlation components, term energies, total spin and structure factors, against dense operators."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from ngvmc_cli.exact.full_sum import compute_state_vector
from ngvmc_cli.exact.state_vector import SpinBasis, build_vector_report
from ngvmc_cli.measurement import correlations
from ngvmc_cli.measurement.operators import measure_operator
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.system.flip_table import build_flip_table
from ngvmc_cli.system.operators import build_operator
from tests.measurements import (
    assert_within_errors,
    build_ansatz,
    compute_full_sum_report,
    compute_sampled_report,
    mark_slow_except,
)
from tests.oracle import Oracle, compute_expectation
from tests.reports import build_system_from_toml, collect_estimates, make_model_toml

KEYS = (
    "correlations",
    "magnetization",
    "term_energies",
    "bonds",
    "total_spin_squared",
    "dimer_structure_factor",
    "plaquette_structure_factor",
    "chirality",
)
DM = {"xy": 0.4, "yx": -0.4}
PARITY_CONSERVING = {"xx": 0.3, "yy": -0.5, "xy": 0.7, "zz": 0.2}
GENERAL = PARITY_CONSERVING | {"xz": 0.6, "zy": -0.9}
OPERATORS = {  # the model's extra keys, and the strings of its terms on two and on three sites
    "sz": ("total_sz = 1", DM, {"zxx": 0.5, "zyy": 0.5, "xzy": 0.3, "yzx": -0.3}),
    "negative_sz": ("total_sz = -2", DM, {"zzz": 0.5}),
    "parity": ('sz_parity = "odd"', PARITY_CONSERVING, {"xyz": 0.5}),
    "none": ("magnetic_field = [0.1, 0.2, 0.3]", GENERAL, {"xyy": 0.5, "zzx": 0.2}),
}


def format_term(name, strings, sites):
    operator = ", ".join(f"{string} = {value}" for string, value in strings.items())
    return f"[model.term.{name}]\nvalue = 1\noperator = {{ {operator} }}\nsites = [{sites}]\n"


def build_string_sum(oracle, strings, sites):
    total = 0
    for string, coefficient in strings.items():
        factors = [oracle.spin[site]["xyz".index(letter)] for letter, site in zip(string, sites, strict=True)]
        total += coefficient * np.prod(np.array([*factors, 1], object)[:-1])
    return total


def embed_vector(system, vector):
    full = np.zeros(2**system.lattice.site_count, complex)
    full[SpinBasis(system).states] = vector
    return full / np.linalg.norm(full)


@pytest.fixture(scope="module")
def oracle():
    """Only its geometry and its spin operators are used."""
    return Oracle(make_model_toml("square", [4, 2]))


@pytest.mark.parametrize("name", OPERATORS)
def test_random_vectors_match_dense_operators(name, oracle):
    keys, pair, triple = OPERATORS[name]
    terms = format_term("pair", pair, [[0, 0], [1, 0]]) + format_term("triple", triple, [[0, 0], [1, 0], [1, 1]])
    system = build_system_from_toml(make_model_toml("square", [4, 2], f"j1 = 0.8\n{keys}\n{terms}"))
    basis = SpinBasis(system)
    vector = np.random.default_rng(5).normal(size=(basis.size, 2)) @ [1, 1j]
    report, full = build_vector_report(system, basis, vector, True), embed_vector(system, vector)
    applied = np.array([[operator @ full for operator in spin] for spin in oracle.spin])
    products = np.einsum("iak,jbk->ijab", applied.conj(), applied).real
    translations = oracle.list_translations()

    moments = [[row[axis]["mean"] for axis in "xyz"] for row in report["magnetization"]]
    np.testing.assert_allclose(moments, (applied @ full.conj()).real, atol=1e-12)
    assert report["total_spin_squared"]["mean"] == pytest.approx(np.einsum("ijaa->", products))
    for row in report["correlations"]:
        expected = products[translations[:, 0], translations[:, oracle.get_site_index(*row["vector"], 0)]].mean(axis=0)
        actual = [row["components"][a + b]["mean"] for a, b in itertools.product("xyz", repeat=2)]
        np.testing.assert_allclose(actual, expected.ravel(), atol=1e-12)
        assert row["in_plane"]["mean"] == pytest.approx((expected[0, 0] + expected[1, 1]) / 2, abs=1e-12)

    energies = {row["name"]: row["energy"]["mean"] for row in report["term_energies"]}
    assert sum(energies.values()) == pytest.approx(report["energy"]["mean"], abs=1e-12)
    expected_bonds = {}
    for i, j in oracle.list_shell_pairs(1):
        expected_bonds[min(i, j), max(i, j)] = (
            expected_bonds.get((min(i, j), max(i, j)), 0) + 0.4 * products[i, j].trace()
        )
    for term, strings, sites in (("term.pair", pair, [0, 1]), ("term.triple", triple, [0, 1, 5])):
        values = [
            compute_expectation(build_string_sum(oracle, strings, group), full) for group in translations[:, sites]
        ]
        assert energies[term] == pytest.approx(np.mean(values), abs=1e-12)
        for group, value in zip(np.sort(translations[:, sites]).tolist(), values, strict=True):
            if len(group) == 2:
                expected_bonds[*group] += value
    assert {tuple(row["sites"]): row["energy"]["mean"] for row in report["bonds"]} == pytest.approx(expected_bonds)


@pytest.mark.parametrize(("lattice", "size"), [("square", [4, 3]), ("honeycomb", [3, 2]), ("kagome", [2, 2])])
def test_valence_bond_structure_factors_are_variances_of_waves(lattice, size):
    text = make_model_toml(lattice, size)
    system, oracle = build_system_from_toml(text), Oracle(text)
    basis = SpinBasis(system)
    vector = np.random.default_rng(6).normal(size=(basis.size, 2)) @ [1, 1j]
    report, full = build_vector_report(system, basis, vector, True), embed_vector(system, vector)
    applied = {pair: oracle.build_bond_operator(*pair) @ full for pair in oracle.list_shell_pairs(1)}
    for key, kind_count in (("dimer", {"square": 2, "honeycomb": 3}), ("plaquette", {"square": 1, "honeycomb": 1})):
        rows = report[f"{key}_structure_factor"]
        assert len(rows) == np.prod(size) * kind_count.get(lattice, 6 if key == "dimer" else 3)
        for row in rows:
            groups = oracle.list_translations()[:, row["sites"]]
            edges = [[group] if key == "dimer" else zip(group, np.roll(group, 1), strict=True) for group in groups]
            vectors = np.array([sum(applied[tuple(edge)] for edge in group) for group in edges])
            vectors -= np.mean(vectors @ full.conj()) * full
            phases = np.exp(1j * oracle.positions[groups[:, 0]] @ row["q"])
            expected = np.mean([np.linalg.norm(wave @ vectors) ** 2 for wave in (phases, phases.conj())]) / len(groups)
            assert row["value"]["mean"] == pytest.approx(expected, abs=1e-11)


def test_order_parameter_of_a_general_model_counts_every_component():
    system = build_system_from_toml(make_model_toml("chain", [8], "j1 = -1\nmagnetic_field = [1, 0, 0]"))
    report = build_vector_report(system, SpinBasis(system), np.ones(2**8), True)  # polarized along x
    assert report["order_parameter"]["mean"] == pytest.approx(4 * 5 / 8**2)
    assert report["order_parameter"]["mean"] == max(
        row["order_parameter"]["mean"] for row in report["order_by_momentum"]
    )


FLUX = '[mean_field]\nansatz = "staggered_flux"\n[correlator.jastrow]\nvalues = [-0.05]\n'
RBM = "[correlator.rbm]\nhidden = 2\n"
COMPLEX_RBM = '[correlator.rbm]\nhidden = 2\ncomplex = true\nsymmetry = "none"\nvisible_bias = true\n'
DIMERS = "[mean_field.hopping.a]\nvalue = 1\nbonds = [{ vector = [1], pattern = [1, 0] }]\n"
GENERAL_MODEL = (
    "j1 = 0.8\nmagnetic_field = [0.1, 0.2, 0.3]\n"
    + format_term("pair", GENERAL, [[0, 0], [1, 0]])
    + format_term("triple", OPERATORS["none"][2], [[0, 0], [1, 0], [1, 1]])
)
PARITY_MODEL = 'j1 = 0.8\nsz_parity = "odd"\n' + format_term("pair", PARITY_CONSERVING, [[0, 0], [1, 0]])
RING_MODEL = "j1 = 1\nring_exchange = 0.3\nchirality = 0.2\n" + format_term("dm", DM, [[0, 0], [1, 0]])
TRANSLATION = "[projection]\nmomentum = [0]\n"
WEAK_BONDS = "[mean_field.hopping.b]\nvalue = 0.4\nbonds = [{ vector = [1], pattern = [0, 1] }]\n"
ISING_MODEL = 'kind = "ising"\ntransverse_field = 0.6'
STATES = {
    "ising": make_model_toml("chain", [8], ISING_MODEL) + RBM,
    "dimers": make_model_toml("chain", [8], "j1 = 1\nj2 = 0.3") + DIMERS,
    "dimers_q": make_model_toml("chain", [8], "j1 = 1\nq = 0.7") + DIMERS,
    "ring": make_model_toml("square", [4, 4], RING_MODEL) + FLUX + COMPLEX_RBM,
    "general": make_model_toml("square", [4, 2], GENERAL_MODEL) + COMPLEX_RBM,
    "parity": make_model_toml("square", [4, 2], PARITY_MODEL) + COMPLEX_RBM,
    "projected_q": make_model_toml("chain", [8], "j1 = 1\nq = 0.7") + DIMERS + WEAK_BONDS + TRANSLATION,
    "projected_ising": make_model_toml("chain", [8], ISING_MODEL) + RBM + 'symmetry = "none"\n' + TRANSLATION,
}


def create_parameters(text):
    """The initial ones, with correlator weights large enough to give every observable a value."""
    parameters, rng = build_ansatz(text).create_initial_parameters(), np.random.default_rng(2)
    for name, values in parameters.items():
        if name.startswith("rbm"):
            noise = rng.normal(size=(*values.shape, 2)) @ ([1, 1j] if np.iscomplexobj(values) else [1, 0])
            parameters[name] = values + 0.15 * noise
    return parameters


@pytest.mark.parametrize("name", mark_slow_except(STATES, "ising", "dimers"))
def test_samples_match_full_sums(name):
    text, parameters = STATES[name], create_parameters(STATES[name])
    summed = compute_full_sum_report(text, parameters=parameters)
    sampled = compute_sampled_report(text, samples=24_000, parameters=parameters)
    assert {key for key in KEYS if key in sampled} == {key for key in KEYS if key in summed} >= set(KEYS[:6])
    for key in KEYS:
        if summed.get(key):
            assert_within_errors(sampled[key], summed[key], sigmas=4.5)
            assert collect_estimates(sampled[key])[:, 1].max() < 0.1


@pytest.mark.parametrize("name", mark_slow_except(["ising", "ring", "general"], "ising"))
def test_a_subset_of_pairs_is_unbiased(name, monkeypatch):
    monkeypatch.setattr(correlations, "_choose_row_fraction", lambda *_: 0.3)
    text, parameters = STATES[name], create_parameters(STATES[name])
    summed = compute_full_sum_report(text, parameters=parameters)
    sampled = compute_sampled_report(text, samples=48_000, parameters=parameters)
    for key in ("correlations", "bonds", "total_spin_squared", "chirality"):
        if summed[key]:
            assert_within_errors(sampled[key], summed[key], sigmas=4.5)


@pytest.mark.parametrize(("total_sz", "row_fraction"), [(0, 1), (0, 0.3), (2, 1)])
def test_total_spin_of_a_fermi_sea_has_no_noise(total_sz, row_fraction, monkeypatch):
    monkeypatch.setattr(correlations, "_choose_row_fraction", lambda *_: row_fraction)
    text = make_model_toml("chain", [10], f"total_sz = {total_sz}") + '[mean_field]\nansatz = "fermi_sea"\n'
    estimate = compute_sampled_report(text, samples=1200)["total_spin_squared"]
    assert (estimate["mean"], estimate["error"]) == pytest.approx((total_sz * (total_sz + 1), 0), abs=1e-8)


@pytest.mark.parametrize("name", mark_slow_except(["ising", "dimers", "projected_q"], "ising", "dimers"))
def test_lanczos_state_omits_only_what_needs_other_flips(name):
    text, parameters = STATES[name], create_parameters(STATES[name])
    summed = compute_full_sum_report(text, parameters=parameters, lanczos=1)
    sampled = compute_sampled_report(text, samples=6000, parameters=parameters, lanczos=1)
    for key in ("magnetization", "term_energies", "bonds", "total_spin_squared"):
        if key in sampled:
            assert_within_errors(sampled[key], summed[key], sigmas=5, rounding=0.01)  # the coefficients are noisy too
        else:
            assert name != "dimers" and key in sampled["warnings"][0]
    assert ("magnetization" in sampled) == (name != "ising")


@pytest.mark.parametrize(
    "name", mark_slow_except(["ising", "dimers", "projected_q", "projected_ising"], "ising", "dimers")
)
def test_any_operator_matches_the_state_vector(name, oracle):
    strings = {"xxxx": 1, "xyyx": 0.5, "zzxx": 0.7, "zzzx": -0.6, "xyxz": 0.4, "zzzz": 0.3}
    groups = [[0, 1, 2, 3], [4, 7, 5, 6]]
    ansatz, parameters = build_ansatz(STATES[name]), create_parameters(STATES[name])
    vector = compute_state_vector(ansatz, parameters, SpinBasis(ansatz.system), Workers(1))
    dense = sum(build_string_sum(oracle, strings, group) for group in groups)
    expected = compute_expectation(dense, embed_vector(ansatz.system, vector))
    table = build_flip_table(build_operator(strings, groups, 8))
    estimate = measure_operator(ansatz, parameters, table, Workers(1), sample_count=24_000)
    assert abs(estimate.mean - expected) < 4 * estimate.error + 1e-9 < abs(expected) / 2


@pytest.mark.slow
def test_projected_samples_have_every_symmetry_of_the_sector():
    """The state's 2 x 1 cell is not invariant under the rotations of the projection."""
    text = (Path(__file__).parents[1] / "cases" / "projection" / "square_dimer_b1.toml").read_text()
    ansatz, summed, sampled = (
        build_ansatz(text),
        compute_full_sum_report(text),
        compute_sampled_report(text, samples=6000),
    )
    for key in KEYS:
        assert_within_errors(sampled[key], summed[key], sigmas=4.5)
    expected = next(row["energy"]["mean"] for row in summed["bonds"] if row["sites"] == [0, 1])
    for sites in ([0, 1], [1, 2], [0, 4], [4, 8]):
        table = build_flip_table(build_operator("heisenberg", [sites], 16))
        estimate = measure_operator(ansatz, ansatz.create_initial_parameters(), table, Workers(1), sample_count=24_000)
        assert abs(estimate.mean - expected) < 4 * estimate.error < 0.05
