"""Hamiltonians beyond XXZ exchange: full sums and samples against the oracle and independent reference values."""

import json

import numpy as np
import pytest
import tomli_w

from ngvmc_cli.errors import StateError
from ngvmc_cli.exact.full_sum import build_full_sum_report
from ngvmc_cli.exact.state_vector import SpinBasis, apply_hamiltonian
from ngvmc_cli.measurement.measurement import MeasurementRequest
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.spec.reader import parse_input
from ngvmc_cli.system.system import build_system
from tests.backends.test_factors import compute_full_vector, create_chain, to_basis_indices
from tests.families import perturb_parameters
from tests.inputs import CASES_DIRECTORY
from tests.measurements import assert_within_errors, build_ansatz, compute_sampled_report, mark_slow_except
from tests.oracle import Oracle
from tests.sampling.test_weighted_samples import assert_weighted_samples_match_oracle

CASES = [f"terms/{path.stem}" for path in sorted((CASES_DIRECTORY / "terms").glob("*.toml"))]
CASES.append("projection/square_complex_momentum")

SITE_COUNT = 8
ALLOWED_SZ_CHANGES = {"sz": {0}, "parity": {-4, -2, 0, 2, 4}, "none": set(range(-4, 5))}
CORRELATORS = "[correlator.jastrow]\n[correlator.rbm]\nhidden = 2\ncomplex = true\ncell = [2]\n"
HOPPING = """
[mean_field]
boundary = ["antiperiodic"]
hopping.t = { value = 1, bonds = [{ vector = [1] }, { vector = [2], factor = "0.2+0.1j" }] }
"""
PAIRING = 'pairing.d = { value = 0.6, bonds = [{ vector = [1] }, { vector = [0], factor = "0.3j" }] }\n'
FIELD = 'field.h = { value = 0.5, q = ["pi/2"] }\n'
STATES = {
    "hopping": HOPPING + FIELD + CORRELATORS,
    "paired": HOPPING + PAIRING + CORRELATORS,
    "Pfaffian": HOPPING + PAIRING + FIELD + CORRELATORS,
}
DIMERS = """
[mean_field]
boundary = ["periodic"]
hopping.t = { value = 1, bonds = [{ vector = [1], pattern = [1, 0] }] }
"""


def make_random_model_toml(conserved, seed=0, pattern=(1, -0.5), **keys):
    """A chain with random Hermitian terms on one to four sites."""
    rng, terms = np.random.default_rng(seed), {}
    for size in range(1, 5):
        operator = {}
        strings = [*rng.choice(list("+-z"), (6, size)), list("+-+-"[:size]), list("++z+"[:size])]
        for string in map("".join, strings):
            adjoint = string.translate(str.maketrans("+-", "-+"))
            if string.count("+") - string.count("-") in ALLOWED_SZ_CHANGES[conserved]:
                coefficient = complex(rng.normal(), rng.normal() * (string != adjoint))
                operator |= {string: f"{coefficient:.3f}", adjoint: f"{coefficient.conjugate():.3f}"}
        group = [[int(x)] for x in rng.permutation(5)[:size]]
        terms[f"t{size}"] = {"value": 0.3, "operator": operator or {"z" * size: 1}, "sites": [group]}
    terms["t2"]["pattern"] = list(pattern)
    model = {"j1": 0.7, "term": terms} | ({"total_sz": 0} if conserved == "sz" else {}) | keys
    return tomli_w.dumps({"lattice": {"kind": "chain", "size": [SITE_COUNT]}, "model": model})


def build_energy_report(text, *overrides, parameters=None, lanczos=0):
    ansatz, request = build_ansatz(text, *overrides), MeasurementRequest(lanczos_steps=lanczos)
    return build_full_sum_report(ansatz, parameters or ansatz.create_initial_parameters(), request, Workers(1))


def assert_samples_match_full_sum(text, *overrides, samples=20_000, parameters=None, lanczos=0):
    options = {"parameters": parameters, "lanczos": lanczos}
    exact = build_energy_report(text, *overrides, **options)
    sampled = compute_sampled_report(text, *overrides, samples=samples, correlations=False, **options)
    for actual, expected in zip(
        [sampled, *sampled.get("lanczos", ())], [exact, *exact.get("lanczos", ())], strict=True
    ):
        for key in ("energy", "variance"):
            assert_within_errors(actual[key], expected[key])
        assert actual["energy"]["error"] < 0.01


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("conserved", "sz_parity"), [("sz", None), ("parity", None), ("parity", "odd"), ("none", None)]
)
def test_hamiltonian_of_random_terms_matches_oracle(conserved, sz_parity, seed):
    text = make_random_model_toml(conserved, seed, **({"sz_parity": sz_parity} if sz_parity else {}))
    system, oracle = build_system(parse_input(text)), Oracle(text)
    basis = SpinBasis(system)
    assert np.array_equal(basis.states, np.flatnonzero(oracle.sector))
    vector = np.random.default_rng(seed).normal(size=basis.size)
    expected = (oracle.hamiltonian @ oracle.embed_vector(vector))[oracle.sector]
    np.testing.assert_allclose(apply_hamiltonian(system, basis, vector), expected, atol=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_full_sum_matches_reference_case(name):
    reference = json.loads((CASES_DIRECTORY / f"{name}.json").read_text())
    report = build_energy_report((CASES_DIRECTORY / f"{name}.toml").read_text())
    for key in ("energy", "variance"):
        assert report[key]["mean"] == pytest.approx(reference[key], abs=1e-9)


@pytest.mark.parametrize("name", mark_slow_except(CASES, "terms/triangular_chirality"))
def test_samples_match_reference_case(name):
    assert_samples_match_full_sum((CASES_DIRECTORY / f"{name}.toml").read_text(), samples=100_000)


@pytest.mark.slow
@pytest.mark.parametrize("conserved", ALLOWED_SZ_CHANGES)
@pytest.mark.parametrize("state", STATES)
def test_local_powers_and_log_derivatives_of_random_terms_match_oracle(state, conserved):
    text = make_random_model_toml(conserved) + STATES[state]
    (ansatz, vector), oracle = perturb_parameters(build_ansatz(text)), Oracle(text)
    powers = [compute_full_vector(ansatz, oracle, ansatz.from_vector(vector))]
    for _ in range(3):
        powers.append(oracle.hamiltonian @ powers[-1])
    mixture = create_chain(ansatz, ansatz.from_vector(vector), depth=3)[1].sample_batch(20).mixture
    basis_indices, is_evaluated = to_basis_indices(mixture.spins[..., :-1]), mixture.weights > 0
    expected = np.array(powers).T[basis_indices] / powers[0][basis_indices[:, :1, None]]
    assert is_evaluated.any(axis=0).all()
    np.testing.assert_allclose(mixture.powers[is_evaluated], expected[is_evaluated], rtol=2e-4, atol=2e-4)
    assert_weighted_samples_match_oracle(text, ansatz, vector)


@pytest.mark.slow
@pytest.mark.parametrize("conserved", ["sz", "parity", "none"])
def test_sampled_moments_of_random_terms_match_full_sum(conserved):
    text = make_random_model_toml(conserved, **({"sz_parity": "odd"} if conserved == "parity" else {}))
    text += STATES["Pfaffian"]
    ansatz, vector = perturb_parameters(build_ansatz(text))
    assert_samples_match_full_sum(text, parameters=ansatz.from_vector(vector))


@pytest.mark.slow
@pytest.mark.parametrize("projection", ["", "[projection]\nmomentum = [0]\n"])
@pytest.mark.parametrize("model", ["ring", "parity", "none"])
def test_variance_and_lanczos_step_include_zeros_of_the_state(model, projection):
    """A dimer product vanishes on most configurations that H reaches."""
    ring = '[lattice]\nkind = "chain"\nsize = [8]\n[model]\nj1 = 0.1\nq = 2\n'
    text = ring if model == "ring" else make_random_model_toml(model, pattern=[1])
    assert_samples_match_full_sum(text + DIMERS + projection, samples=100_000)
    assert_samples_match_full_sum(text + DIMERS + projection, samples=4000, lanczos=1)


def test_state_that_vanishes_at_the_chosen_parity_is_refused():
    with pytest.raises(StateError, match=r"model\.sz_parity: the mean-field state vanishes"):
        build_energy_report(make_random_model_toml("parity", sz_parity="odd") + DIMERS)
