"""Ergodicity, error-bar coverage, random streams and the R-hat guard."""

import tracemalloc

import numpy as np
import pytest

from ngvmc_cli.errors import RunError
from ngvmc_cli.measurement import binning
from ngvmc_cli.measurement.measurement import Measurement, MeasurementRequest
from ngvmc_cli.optimization.optimizer import Optimizer
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling import task
from ngvmc_cli.sampling.broadening import BroadeningCriteria
from ngvmc_cli.sampling.sampler import create_chain_rng
from tests.families import ISING, PAIRED
from tests.measurements import assert_within_errors, build_ansatz, compute_full_sum_report, compute_sampled_report
from tests.reports import make_model_toml

FERROMAGNET = ISING + "[correlator.rbm]\nhidden = 1\nvisible_bias = true\n"


def create_bimodal_parameters(weight):
    parameters = build_ansatz(FERROMAGNET).create_initial_parameters() | {"rbm/visible_bias": np.array([0.03])}
    parameters["rbm/weights"][:] = weight
    return parameters


def test_dimers_on_second_neighbours_reach_every_configuration():
    text = make_model_toml("chain", [8], 'kind = "heisenberg"\nj2 = 0.7') + (
        '[mean_field]\nboundary = ["periodic"]\n'
        "hopping.t = { value = 1, fixed = true, bonds = [{ vector = [2], pattern = [1, 1, 0, 0] }] }\n"
    )
    exact, report = compute_full_sum_report(text), compute_sampled_report(text, samples=10_000)
    assert report["acceptance"] > 0.1
    for key in ("energy", "variance", "correlations"):
        assert_within_errors(report[key], exact[key])


def test_bimodal_state_matches_the_full_sum():
    parameters = create_bimodal_parameters(0.3)
    report, exact = (
        compute_sampled_report(FERROMAGNET, samples=4000, parameters=parameters),
        compute_full_sum_report(FERROMAGNET, parameters=parameters),
    )
    assert_within_errors(report["energy"], exact["energy"])


@pytest.mark.slow
def test_error_bars_of_a_slow_chain_cover_the_full_sum(monkeypatch):
    """A strong Jastrow factor makes accepted moves rare, unless the density is broadened."""
    monkeypatch.setattr(BroadeningCriteria, "is_needed", lambda *arguments: False)
    text = PAIRED + "[correlator.jastrow]\nvalues = [-0.5]\n"
    exact = compute_full_sum_report(text)["energy"]["mean"]
    reports = [compute_sampled_report(text, samples=6000, seed=seed, correlations=False) for seed in range(100)]
    energies = [report["energy"] for report in reports]
    assert np.median([report["acceptance"] for report in reports]) < 0.03  # one move in six sweeps
    assert 0.57 < np.mean([abs(energy["mean"] - exact) < energy["error"] for energy in energies]) < 0.8


def run_measurement(ansatz, snapshot=None, **options):
    request = MeasurementRequest(**options)
    measurement = Measurement(ansatz, ansatz.create_initial_parameters(), request, Workers(1), snapshot)
    while not measurement.is_done:
        measurement.advance()
    return measurement


def test_optimization_burn_in_and_both_measurement_passes_share_no_stream(monkeypatch):
    first_draws = []

    def create_recorded_rng(*key):
        first_draws.append(create_chain_rng(*key).random())
        return create_chain_rng(*key)

    for module in (binning, task):
        monkeypatch.setattr(module, "create_chain_rng", create_recorded_rng)
    monkeypatch.setattr(binning, "_ROUND_SECONDS", 1e-4)  # several rounds per phase
    ansatz = build_ansatz(PAIRED, "sampling.chains=3", "sampling.samples=96")
    optimizer = Optimizer(ansatz, Workers(1), ansatz.create_initial_parameters())
    for _ in range(3):
        optimizer.run_step()
    assert len(first_draws) == 9
    for seed in (ansatz.spec.sampling.seed, 99):
        run_measurement(ansatz, sample_count=96, seed=seed, has_correlations=True, lanczos_steps=1)
    assert len(set(first_draws)) == len(first_draws) > 45


def build_report_with_chain_offsets(offset):
    """Shift the energy bins of alternate chains by +-`offset` standard deviations: R-hat ~ sqrt(1 + offset^2)."""
    ansatz = build_ansatz(PAIRED)
    snapshot = run_measurement(ansatz, sample_count=12 * 128).create_snapshot()
    norms, energies = snapshot["tally"]["bins"][..., 3], snapshot["tally"]["bins"][..., 1]
    deviation = np.std(energies - norms * energies.sum() / norms.sum())
    energies += offset * deviation * np.resize([1, -1], (12, 1))
    return run_measurement(ansatz, snapshot, sample_count=12 * 128).build_report()


def test_r_hat_guard_accepts_then_warns_then_raises():
    assert build_report_with_chain_offsets(0)["warnings"] == []
    report = build_report_with_chain_offsets(1.5)
    (warning,) = report["warnings"]
    assert 1.5 < report["energy"]["r_hat"] < 2.2 and f"R-hat {report['energy']['r_hat']:.2f}" in warning
    with pytest.raises(RunError, match=r"R-hat [345]\."):
        build_report_with_chain_offsets(4)


@pytest.mark.slow
def test_the_memory_of_a_measurement_does_not_grow_with_its_samples():
    def measure_peak_memory(samples):
        tracemalloc.start()
        try:
            compute_sampled_report(PAIRED, samples=samples, correlations=False)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_memory(1000)  # loads the kernel
    assert measure_peak_memory(2_000_000) < measure_peak_memory(1000) + 500_000
