"""Two Lanczos steps from samples of three depths."""

import copy

import numpy as np
import pytest

from ngvmc_cli.measurement import multilevel
from ngvmc_cli.measurement.control_variates import apply_control_variates, extend_moment_matrix
from ngvmc_cli.measurement.measurement import Measurement, MeasurementRequest
from ngvmc_cli.parallel.workers import Workers
from tests.inputs import CASES_DIRECTORY
from tests.measurement.test_lanczos import BARE_NODES, DIMERS, NODES, STATES, assert_errors_cover
from tests.measurements import assert_within_errors, build_ansatz, compute_full_sum_report, compute_sampled_report

SIX_BY_SIX = '[lattice]\nkind = "square"\nsize = [6, 6]\n[model]\nj2 = 0.5\n[mean_field]\nansatz = "z2_extended"\n'


@pytest.fixture
def force_multilevel(monkeypatch):
    monkeypatch.setattr(multilevel, "_MIN_SHALLOW_SAMPLES", 0)


def draw_moments(rng, levels, depth, samples):
    """Moment matrices of bins of energies drawn uniformly from `levels`."""
    powers = rng.choice(levels, (12, 32, samples, 1)) ** np.arange(depth + 1)
    return powers.mT @ powers / samples


@pytest.mark.parametrize("seed", range(3))
def test_noise_free_moments_are_unchanged(seed):
    powers = np.random.default_rng(seed).normal(size=(seed + 1, 1)) ** np.arange(4)
    moments = np.broadcast_to(powers.T @ powers / len(powers), (12, 32, 4, 4)).copy()
    assert extend_moment_matrix(
        apply_control_variates(moments[..., :3, :3], moments[..., :2, :2]), moments
    ) == pytest.approx(moments, abs=1e-9)


def test_shallow_samples_reduce_the_variance():
    rng = np.random.default_rng(0)
    levels = rng.normal(size=50)
    moments = draw_moments(rng, levels, 2, samples=4)
    means = apply_control_variates(moments, draw_moments(rng, levels, 1, samples=400))[..., 0, 1]
    assert means.std() < 0.12 * moments[..., 0, 1].std()
    assert abs(means.mean() - levels.mean()) < 3 * means.std() / np.sqrt(means.size)


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        pytest.param(STATES["Pfaffian, dense complex RBM"], [], marks=pytest.mark.slow),
        (DIMERS, []),
        pytest.param(NODES, ["sampling.replicas=2"], marks=pytest.mark.slow),
    ],
    ids=["Pfaffian", "dimers", "tempered"],
)
def test_every_order_agrees_with_the_full_sum(force_multilevel, text, overrides):
    exact, report = (
        compute_full_sum_report(text, lanczos=2),
        compute_sampled_report(text, *overrides, samples=2000, lanczos=2, correlations=False),
    )
    keys = "energy", "variance", "lanczos", "extrapolation"
    assert_within_errors([report[key] for key in keys], [exact[key] for key in keys])


@pytest.mark.slow
def test_error_bars_cover_the_full_sum(force_multilevel):
    assert_errors_cover(NODES, samples=384, seed_count=40)


def test_an_eigenstate_is_unchanged(force_multilevel):
    for row in compute_sampled_report(
        (CASES_DIRECTORY / "chain_dimers.toml").read_text(), samples=384, lanczos=2, correlations=False
    )["lanczos"]:
        assert (row["energy"]["mean"], row["variance"]["mean"]) == pytest.approx((-0.375, 0), abs=1e-9)


@pytest.mark.slow
def test_shallow_samples_halve_the_error_on_6_by_6(monkeypatch):
    def measure_energy():
        return compute_sampled_report(SIX_BY_SIX, samples=144, lanczos=2, correlations=False)["lanczos"][1]["energy"]

    multilevel_energy = measure_energy()
    monkeypatch.setattr(multilevel, "_MIN_SHALLOW_SAMPLES", np.inf)
    assert multilevel_energy["error"] < 0.5 * measure_energy()["error"]
    assert abs(multilevel_energy["mean"] - -0.503571) < 3 * multilevel_energy["error"]  # Hu et al. (2013)


def run_two_steps(samples, snapshot=None):
    ansatz = build_ansatz(BARE_NODES)
    request = MeasurementRequest(sample_count=samples, lanczos_steps=2)
    measurement = Measurement(ansatz, ansatz.create_initial_parameters(), request, Workers(1), copy.deepcopy(snapshot))
    while not measurement.is_done:
        measurement.advance()
    return measurement


def test_a_resumed_measurement_keeps_its_sample_counts(force_multilevel, monkeypatch):
    snapshot = run_two_steps(96).create_snapshot()
    expected = run_two_steps(192, snapshot).build_report()
    monkeypatch.setattr(multilevel, "_MIN_SHALLOW_SAMPLES", np.inf)
    assert len(snapshot["ladder"]) == 2 and run_two_steps(192, snapshot).build_report() == expected


def test_a_snapshot_without_counts_resumes_single_level(monkeypatch):
    snapshot = run_two_steps(96).create_snapshot()
    expected = run_two_steps(192, snapshot).build_report()
    del snapshot["ladder"]
    monkeypatch.setattr(multilevel, "_MIN_SHALLOW_SAMPLES", 0)
    assert run_two_steps(192, snapshot).build_report() == expected
