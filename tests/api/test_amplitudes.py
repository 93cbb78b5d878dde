"""`State.compute_log_amplitudes` and `State.draw_samples` against exact state vectors."""

import tomllib
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chi2

import ngvmc
from ngvmc_cli.exact.full_sum import compute_state_vector
from ngvmc_cli.exact.state_vector import SpinBasis
from ngvmc_cli.jobs import samples as sample_job
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.spec.reader import dump_input
from tests.families import ANGLE, FAMILIES, PAIRED, PRODUCT, perturb_parameters
from tests.inputs import CASES_DIRECTORY
from tests.measurements import mark_slow_except
from tests.oracle import Oracle
from tests.reports import make_model_toml

RING = make_model_toml("chain", [8], 'kind = "heisenberg"\nj2 = 0.3')
RBM = "[correlator.rbm]\nhidden = 2\n"
DIMERS = RING + "[mean_field.hopping]\na = { value = 1, bonds = [{ vector = [1], pattern = [1, 0] }] }\n"
NEAR_DIMERS = DIMERS + "b = { value = 0.4, bonds = [{ vector = [1], pattern = [0, 1] }] }\n"
ODD_SPIN = 'field.hz = { value = 0.4, q = ["pi"], axis = "z" }\n[projection]\nspin_parity = "odd"\n'
QUARTER_MOMENTUM = """hopping.site = { value = 2, bonds = [{ vector = [1], pattern = [1, 1, -1, 0] }] }
[projection]
momentum = ["pi/2"]
"""
MEAN_FIELDS = {
    "paired": PAIRED,
    "complex determinant": ANGLE,
    "product": PRODUCT,
    "dimers": DIMERS,
    "Pfaffian": (CASES_DIRECTORY / "chain_general.toml").read_text(),
}
STATES = FAMILIES | {
    "sign rule, real RBM": make_model_toml("chain", [8]) + RBM,
    "paired, real RBM": PAIRED + RBM,
    "near dimers": NEAR_DIMERS,
    "tempered": NEAR_DIMERS + "[sampling]\nreplicas = 3\n",
    "free pairs": PAIRED + "[pair_product]\n",
    "projected pairs, RBM": PAIRED + "[projection]\n[pair_product]\n" + RBM,
    "projected dimers": DIMERS + "[projection]\n",
    "projected to odd spin, Jastrow": PAIRED + ODD_SPIN + "[correlator.jastrow]\n",
    "projected to a complex momentum": PAIRED + QUARTER_MOMENTUM + "[pair_product]\n",
    "projected product, RBM": PRODUCT + "[projection]\n" + RBM,
}
SAMPLED_STATES = [name for name in STATES if name not in FAMILIES]  # each family would compile its own kernels


def load_perturbed_state(text):
    """A state with generic parameters, and its normalized vector on the sorted basis."""
    state = ngvmc.load_state(tomllib.loads(text), threads=1)
    ansatz, vector = perturb_parameters(state._ansatz)
    parameters, basis = ansatz.from_vector(vector), SpinBasis(ansatz.system)
    state = ngvmc.State(replace(state._loaded, parameters=parameters), state._execution)
    return state, basis, compute_state_vector(ansatz, parameters, basis, Workers(1))


def assert_proportional(logs, expected):
    index = np.abs(expected).argmax()
    np.testing.assert_allclose(np.exp(logs - logs[index]), expected / expected[index], atol=1e-7)


def compute_p_value(spins, basis, vector):
    """Pearson's test of the histogram. Configurations of small expected count share one bin."""
    indices = np.searchsorted(basis.states, (spins > 0) @ 2 ** np.arange(basis.site_count))
    counts, expected = np.bincount(indices, minlength=basis.size), len(spins) * np.abs(vector) ** 2
    assert not counts[expected < 1e-12].any()
    is_rare = expected < 10
    counts, expected = (np.append(values[~is_rare], values[is_rare].sum()) for values in (counts, expected))
    return chi2.sf(((counts - expected) ** 2 / np.maximum(expected, 1)).sum(), len(counts) - 1)


@pytest.mark.parametrize("name", mark_slow_except(MEAN_FIELDS, "paired"))
def test_amplitudes_match_the_many_body_oracle(name):
    state = ngvmc.load_state(tomllib.loads(MEAN_FIELDS[name]), threads=1)
    oracle = Oracle(dump_input(state._ansatz.spec))
    expected = oracle.compute_mean_field_state()[0][oracle.sector]
    assert_proportional(state.compute_log_amplitudes(oracle.sigma[oracle.sector]), expected)
    np.testing.assert_allclose(state.positions, oracle.positions)


def test_amplitudes_of_a_state_without_fermions_have_the_marshall_sign():
    state, oracle = ngvmc.load_state(tomllib.loads(RING + RBM), {"model.j2": 0}, threads=1), Oracle(RING)
    spins = oracle.sigma[oracle.sector]
    assert_proportional(1j * state.compute_log_amplitudes(spins).imag, spins[:, ::2].prod(axis=1))


@pytest.mark.parametrize("name", mark_slow_except(STATES, "paired, real RBM", "sign rule, real RBM"))
def test_amplitudes_match_the_state_vector_with_one_constant_for_all_calls(name):
    state, basis, vector = load_perturbed_state(STATES[name])
    spins = basis.get_spins(0, basis.size)
    logs = np.concatenate([state.compute_log_amplitudes(part) for part in np.split(spins, [1, 30])])
    assert_proportional(logs, vector)
    assert np.abs(logs.imag).max() <= np.pi


def test_amplitudes_keep_the_leading_axes_and_do_not_depend_on_threads():
    single, threaded = (ngvmc.load_state(tomllib.loads(PAIRED), threads=threads) for threads in (1, 2))
    spins = np.random.default_rng(0).permuted(np.tile([1.0, -1.0], (3, 900, 4)), axis=2)
    logs = single.compute_log_amplitudes(spins)
    assert logs.shape == (3, 900) and logs.dtype == complex
    np.testing.assert_array_equal(threaded.compute_log_amplitudes(spins), logs)
    assert single.compute_log_amplitudes(spins[1, 7].tolist()) == pytest.approx(logs[1, 7])
    assert single.compute_log_amplitudes(spins[0, :0]).shape == (0,)


@pytest.mark.slow
def test_amplitudes_beyond_the_range_of_float64_match_the_dimer_formula():
    """On dimers in a staggered field h along z, each reversed dimer multiplies psi by -(sqrt(1 + h^2) - h)^2."""
    field, dimer_count = 20, 150
    overrides = {"lattice.size": [2 * dimer_count], "mean_field.field.h": {"value": field, "q": ["pi"], "axis": "z"}}
    state, reversed_counts = (
        ngvmc.load_state(tomllib.loads(DIMERS), overrides, threads=1),
        np.array([0, 1, 30, 60, 80, 101, 150]),
    )
    spins = np.kron(np.where(np.arange(dimer_count) < reversed_counts[:, None], -1, 1), [-1, 1])
    logs = state.compute_log_amplitudes(spins)
    np.testing.assert_allclose((logs - logs[0]).real, 2 * reversed_counts * np.log(np.hypot(1, field) - field))
    np.testing.assert_allclose(np.exp(1j * (logs - logs[0]).imag), (-1.0) ** reversed_counts, atol=1e-9)


@pytest.mark.parametrize("name", mark_slow_except(SAMPLED_STATES, "near dimers"))
def test_samples_are_distributed_as_the_squared_amplitudes(name):
    state, basis, vector = load_perturbed_state(STATES[name])
    sweeps = 1 if "momentum" in name else 32  # that sector keeps one proposal in 50, which spaces the rows as well
    spins = state.draw_samples(8000, seed=1, sweeps=sweeps)
    assert spins.shape == (8000, 8) and spins.dtype == np.int8
    assert compute_p_value(spins, basis, vector) > 1e-3


def test_samples_are_not_broadened_where_measurements_are():
    state, basis, vector = load_perturbed_state(NEAR_DIMERS)
    exponent = state.measure_observables(768, correlations=False)["sampling_exponent"]
    spins, broadened = state.draw_samples(6000, seed=1), np.abs(vector) ** exponent
    assert compute_p_value(spins, basis, vector) > 1e-3
    assert compute_p_value(spins, basis, broadened / np.linalg.norm(broadened)) < 1e-6


@pytest.mark.slow
def test_samples_are_symmetric_when_rotations_do_not_preserve_the_cell():
    """The terms of a state with a 2 x 1 cell are coset representatives, whose inverses cover the cosets unevenly."""
    state, basis, vector = load_perturbed_state((CASES_DIRECTORY / "projection/square_dimer_b1.toml").read_text())
    spins = state.draw_samples(6000, seed=1)
    pairs = np.array(state._ansatz.system.lattice.neighbor_pairs)
    exact = np.abs(vector) ** 2 @ basis.get_spins(0, basis.size)[:, pairs].prod(axis=2)
    assert np.abs(spins[:, pairs].prod(axis=2).mean(axis=0) - exact).max() < 4 / np.sqrt(len(spins))


@pytest.mark.slow
def test_low_rejection_sampling_rate_is_an_error(monkeypatch):
    monkeypatch.setattr(sample_job, "_MIN_KEPT_FRACTION", 0.9)
    with pytest.raises(ngvmc.RunError, match=r"sector holds under 0\.9"):
        load_perturbed_state(STATES["projected to a complex momentum"])[0].draw_samples(1000)


def test_samples_depend_on_the_seed_and_not_on_threads():
    single, threaded = (ngvmc.load_state(tomllib.loads(PAIRED), threads=threads) for threads in (1, 2))
    spins = single.draw_samples(101, seed=3)
    assert spins.shape == (101, 8) and single.draw_samples(1).shape == (1, 8)
    np.testing.assert_array_equal(threaded.draw_samples(101, seed=3), spins)
    assert not np.array_equal(single.draw_samples(101, seed=4), spins)
