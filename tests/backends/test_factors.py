"""Incremental kernel updates against amplitudes that are computed from scratch."""

import numpy as np
import pytest

from ngvmc_cli.backends.cpu.kernels.chain import run_chain
from ngvmc_cli.backends.cpu.rbm import ProductRbmFactor
from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.exact.full_sum import compute_state_vector
from ngvmc_cli.exact.state_vector import SpinBasis
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling import chain as chain_module
from ngvmc_cli.sampling.chain import MarkovChain
from ngvmc_cli.sampling.sampler import Sampler
from tests.families import FAMILIES, ISING, PAIRED, perturb_parameters
from tests.measurements import assert_within_errors, build_ansatz, compute_full_sum_report, compute_sampled_report
from tests.oracle import Oracle
from tests.reports import make_model_toml

# The quick suite samples only the factor combinations that other tests compile too.
QUICK_FAMILIES = {"Pfaffian, Jastrow, complex RBM", "paired, real RBM", "product, RBM on a doubled cell"}
QUICK_FAMILIES |= {"Ising, dense RBM with visible bias"}
STATES = FAMILIES | {
    "Pfaffian, Jastrow, complex RBM": FAMILIES["Pfaffian, dense complex RBM"] + "[correlator.jastrow]\n",
    "paired, real RBM": PAIRED + "[correlator.rbm]\nhidden = 2\n",
}
FAMILY_CASES = [pytest.param(name, marks=() if name in QUICK_FAMILIES else pytest.mark.slow) for name in STATES]


def create_chain(ansatz, parameters, depth=1, seed=0):
    state = Wavefunction(ansatz, parameters, derivatives=True)
    return state, MarkovChain(Sampler(ansatz, depth), state, None, np.random.default_rng(seed), 0.0)


def to_basis_indices(spins):
    return (spins > 0) @ 2 ** np.arange(spins.shape[-1])


def compute_full_vector(ansatz, oracle, parameters):
    return oracle.embed_vector(compute_state_vector(ansatz, parameters, SpinBasis(ansatz.system), Workers(1)))


@pytest.mark.parametrize("family", FAMILY_CASES)
def test_local_hamiltonian_powers_match_oracle(family):
    ansatz, vector = perturb_parameters(build_ansatz(STATES[family]))
    parameters, oracle = ansatz.from_vector(vector), Oracle(STATES[family])
    powers = [compute_full_vector(ansatz, oracle, parameters)]
    for _ in range(3):
        powers.append(oracle.hamiltonian @ powers[-1])
    mixture = create_chain(ansatz, parameters, depth=3)[1].sample_batch(300).mixture
    basis_indices, is_evaluated = to_basis_indices(mixture.spins[..., :-1]), mixture.weights > 0
    expected = np.array(powers).T[basis_indices] / powers[0][basis_indices[:, :1, None]]
    assert is_evaluated.any(axis=0).all()
    np.testing.assert_allclose(mixture.powers[is_evaluated], expected[is_evaluated], rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("family", FAMILY_CASES)
def test_log_derivatives_match_finite_differences(family):
    """Up to a constant, since the amplitudes are normalised."""
    (ansatz, vector), oracle = perturb_parameters(build_ansatz(STATES[family])), Oracle(STATES[family])
    state, chain = create_chain(ansatz, ansatz.from_vector(vector))
    batch = chain.sample_batch(50, gradients=True)
    real, imaginary = state.compute_log_derivatives(state.pack_samples(batch.spins, batch.gradient_record))
    actual = real + 1j * np.pad(imaginary, ((0, len(real) - len(imaginary)), (0, 0)))
    for row, step in zip(actual, 1e-6 * np.eye(len(vector)), strict=False):
        above, below = (compute_full_vector(ansatz, oracle, ansatz.from_vector(vector + s)) for s in (step, -step))
        ratios = above[to_basis_indices(batch.spins)] / below[to_basis_indices(batch.spins)]
        np.testing.assert_allclose(row - row[0], np.log(ratios / ratios[0]) / 2e-6, atol=1e-4)


@pytest.mark.slow
def test_single_precision_changes_no_result():
    """Both precisions make the same moves, and their means differ by far less than any error bar."""
    text = (
        make_model_toml("square", [6, 6], "j2 = 0.5")
        + '[mean_field]\nansatz = "z2"\n[correlator.rbm]\ncomplex = true\n'
    )
    mixed, double = (
        compute_sampled_report(text, f"sampling.precision={precision}", samples=2000, correlations=False)
        for precision in ("mixed", "double")
    )
    assert mixed["acceptance"] == double["acceptance"]
    for key in ("energy", "variance"):
        assert 0 < abs(mixed[key]["mean"] - double[key]["mean"]) < 1e-7


@pytest.mark.slow
@pytest.mark.parametrize("extreme", ["weight of 50", "bias of 50", "zero of cosh", "weight of 3"])
def test_extreme_rbm_parameters_match_oracle(extreme):
    text = FAMILIES["paired, complex RBM"]
    parameters, oracle = build_ansatz(text).create_initial_parameters(), Oracle(text)
    weights, bias = parameters["rbm/weights"], parameters["rbm/bias"]
    if extreme == "zero of cosh":  # wherever four sites in a row are down
        weights[0], bias[0] = 0, 0.5j * np.pi + 0.6
        weights[0, :4] = 0.15
    elif extreme == "bias of 50":
        bias[0] = 50
    else:
        weights[0, 0] = float(extreme.split()[-1])
    angles = np.array([bias + oracle.sigma[:, g] @ weights.T for g in oracle.list_translations()])
    logs = np.log(np.cosh(angles)).sum(axis=(0, 2))
    vector = compute_full_vector(build_ansatz(PAIRED), oracle, build_ansatz(PAIRED).create_initial_parameters())
    expected = oracle.compute_energy_and_variance(vector * np.exp(logs - logs.real.max()))
    exact, report = (
        compute_full_sum_report(text, parameters=parameters),
        compute_sampled_report(text, samples=20_000, parameters=parameters),
    )
    assert (exact["energy"]["mean"], exact["variance"]["mean"]) == pytest.approx(expected, abs=1e-9)
    for key in ("energy", "variance"):
        assert_within_errors(report[key], exact[key])


@pytest.mark.slow
def test_constant_jastrow_offset_does_not_overflow():
    """At fixed Sz it is a constant factor, but one that no float can hold."""
    report = compute_sampled_report(
        PAIRED + "[correlator.jastrow]\nvalues = [299.8, 300.1, 300, 300]\n", samples=20_000
    )
    exact = compute_full_sum_report(PAIRED + "[correlator.jastrow]\nvalues = [-0.2, 0.1]\n")
    for key in ("energy", "variance", "correlations"):
        assert_within_errors(report[key], exact[key])


def test_rbm_products_match_logarithms_on_1024_sites():
    text = make_model_toml("square", [32, 32]) + '[mean_field]\nansatz = "classical"\n[correlator.rbm]\n'
    ansatz = build_ansatz(text)
    parameters = ansatz.create_initial_parameters() | {"rbm/bias": np.array([5.0, -5, 0, 2])}
    state, chain = create_chain(ansatz, parameters)
    assert isinstance(state.rbm, ProductRbmFactor)
    assert_heisenberg_energy_from_logarithms(state, chain)


def test_shorter_blocks_keep_a_wide_network_with_large_weights_in_single_precision():
    ansatz = build_ansatz(make_model_toml("square", [6, 6]) + '[correlator.rbm]\nhidden = 16\nsymmetry = "full"\n')
    parameters = ansatz.create_initial_parameters()
    parameters["rbm/weights"] = np.random.default_rng(0).uniform(-0.4, 0.4, (16, 36))
    state, chain = create_chain(ansatz, parameters)
    rbm = state.create_walker(chain.spins[0], depth=1).rbm
    assert rbm.table.dtype == np.float32 and rbm.block_size < 128
    assert_heisenberg_energy_from_logarithms(state, chain)


def assert_heisenberg_energy_from_logarithms(state, chain):
    batch = chain.sample_batch(3)
    spins, (first, second) = batch.spins[-1], state.ansatz.system.lattice.neighbor_pairs.T
    antiparallel = np.flatnonzero(spins[first] != spins[second])
    flipped = np.tile(spins, (len(antiparallel), 1))
    flipped[np.arange(len(antiparallel))[:, None], np.column_stack([first, second])[antiparallel]] *= -1
    ratios = np.exp(state.compute_log_correlator(flipped) - state.compute_log_correlator(spins[None]))
    expected = 0.25 * np.sum(spins[first] * spins[second], dtype=int) + 0.5 * ratios.sum()
    assert batch.local_energies[-1] == pytest.approx(expected, abs=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["", "pairing.d = { value = 0.3, bonds = [{ vector = [1, 0] }] }"])
def test_the_matrix_does_not_drift_in_a_strong_field(extra, monkeypatch):
    """One compiled call, so that nothing refreshes the matrix on the way."""
    text = make_model_toml("square", [6, 6]) + f'[mean_field]\nansatz = "staggered_flux"\nfield.h.value = 5\n{extra}\n'
    ansatz, walkers = build_ansatz(text), []
    monkeypatch.setattr(
        chain_module, "run_chain", lambda walker, *rest: walkers.append(walker) or run_chain(walker, *rest)
    )
    state, chain = create_chain(ansatz, ansatz.create_initial_parameters())
    assert chain.sample_batch(8000).accepted_count > 100_000
    rebuilt = state.create_walker(walkers[0].spin[:-1], depth=1)
    np.testing.assert_allclose(walkers[0].fermions.matrix, rebuilt.fermions.matrix, atol=1e-9)


def test_tempering_samples_the_same_state():
    text = ISING + "[correlator.rbm]\nhidden = 2\nvisible_bias = true\n"
    parameters = build_ansatz(text).create_initial_parameters() | {"rbm/visible_bias": np.array([0.02])}
    parameters["rbm/weights"][:] = 0.1  # two separated modes of unequal weight
    exact, report = (
        compute_full_sum_report(text, parameters=parameters),
        compute_sampled_report(text, "sampling.replicas=4", samples=20_000, parameters=parameters),
    )
    for key in ("energy", "variance", "correlations"):
        assert_within_errors(report[key], exact[key])
