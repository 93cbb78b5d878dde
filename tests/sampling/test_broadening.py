"""States whose observables depend on configurations of small |psi|^2, compared with full sums."""

import numpy as np
import pytest

from ngvmc_cli.errors import RunError
from ngvmc_cli.measurement import binning
from ngvmc_cli.measurement.measurement import Measurement, MeasurementRequest
from ngvmc_cli.parallel.workers import Workers
from tests.measurements import build_ansatz, compute_full_sum_report, compute_sampled_report
from tests.reports import collect_estimates, make_model_toml

KEYS = ("energy", "variance", "correlations", "structure_factor", "bonds", "dimer_correlations", "order_parameter")
ROUNDING = 1e-12


def build_dimer_input(size, j2, weak_hopping):
    return make_model_toml("chain", [size], f"j2 = {j2}") + (
        "[mean_field.hopping]\n"
        "a = { value = 1.0, fixed = true, bonds = [{ vector = [1], pattern = [1, 0] }] }\n"
        f"b = {{ value = {weak_hopping}, bonds = [{{ vector = [1], pattern = [0, 1] }}] }}\n"
    )


def build_field_input(size, anisotropy, field):
    return make_model_toml("chain", [size], f'kind = "xxz"\nanisotropy = {anisotropy}') + (
        f'[mean_field]\nansatz = "fermi_sea"\nfield.hz = {{ value = {field}, q = ["pi"], axis = "z" }}\n'
    )


STATES = {
    "near dimer": build_dimer_input(12, 0.49, 0.2),
    "near dimer, 20 sites": build_dimer_input(20, 0.5, 0.1),
    "almost exact dimer": build_dimer_input(12, 0.5, 0.003),
    "staggered field": build_field_input(12, 1, 30),
    "moderate staggered field": build_field_input(16, 1, 2),
    "easy axis": build_field_input(12, 100, 7),
    "large weights": make_model_toml("chain", [16], 'kind = "ising"\nj1 = -1\ntransverse_field = 0.5')
    + "[correlator.rbm]\nhidden = 1\nvisible_bias = true\nstart_scale = 0.35\n[sampling]\nseed = 2\n",
}


def compare_with_full_sum(text, seed_count, samples):
    """The absolute deviations and the errors, each (seeds, quantities)."""
    exact = compute_full_sum_report(text)
    expected = collect_estimates([exact[key] for key in KEYS])[:, 0]
    reports = [compute_sampled_report(text, samples=samples, seed=seed) for seed in range(seed_count)]
    estimates = np.array([collect_estimates([report[key] for key in KEYS]) for report in reports])
    return np.abs(estimates[..., 0] - expected), estimates[..., 1]


@pytest.mark.parametrize("name", ["almost exact dimer", "staggered field"])
def test_rare_configurations_are_measured(name):
    deviations, errors = compare_with_full_sum(STATES[name], seed_count=1, samples=10_000)
    assert np.all(deviations < 4.5 * errors + ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize("name", STATES)
def test_error_bars_cover_the_full_sum_over_20_seeds(name):
    deviations, errors = compare_with_full_sum(STATES[name], seed_count=20, samples=None)
    assert np.all(deviations < 4.5 * errors + ROUNDING)
    # The quantities of one seed are strongly correlated, so the coverage has a standard deviation of up to 0.1.
    assert 0.55 < np.mean((deviations < errors)[errors > ROUNDING]) < 0.86


def test_a_nearly_exact_state_whose_variance_is_on_rare_configurations():
    """An optimized state: its local energy is constant to 1e-6, except on configurations of total probability 3e-4."""
    text = make_model_toml("chain", [10], "j2 = 0.2") + '[mean_field]\nansatz = "fermi_sea"\n'
    text += "[correlator.rbm]\nhidden = 2\n"
    parameters = build_ansatz(text).create_initial_parameters()
    parameters["rbm/bias"][:] = 0
    parameters["rbm/weights"][:] = 1e-6 * np.array(
        [
            [48088, 195747, 92219, -176045, 194042, 323609, -183011, -235101, -138814, -148623],
            [368704, -371407, 104936, 30728, -21676, -116651, -138138, 55023, 114946, -56404],
        ]
    )
    exact = compute_full_sum_report(text, parameters=parameters)
    assert exact["energy"]["mean"] == pytest.approx(-0.4150908, abs=1e-7)
    for key, samples in (("energy", 500), ("variance", 2000)):
        reports = [
            compute_sampled_report(text, samples=samples, seed=seed, parameters=parameters, correlations=False)
            for seed in range(10)
        ]
        means, errors = collect_estimates([report[key] for report in reports]).T
        z_scores = np.abs(means - exact[key]["mean"]) / errors
        assert z_scores.max() < 4.5 and 0.3 < np.median(z_scores) < 1.5, (key, z_scores)


def test_chains_stuck_in_inequivalent_configurations_raise():
    text = make_model_toml("chain", [24], 'kind = "ising"\ntransverse_field = 1')
    text += '[correlator.rbm]\nhidden = 24\nsymmetry = "none"\nvisible_bias = true\n'
    parameters = build_ansatz(text).create_initial_parameters()
    parameters["rbm/weights"][:] = np.random.default_rng(0).normal(scale=10, size=(24, 24))  # many isolated modes
    with pytest.raises(RunError, match=r"frozen|disagree"):
        compute_sampled_report(text, samples=1000, parameters=parameters, correlations=False)


def test_burn_in_reports_progress_and_resumes_from_any_round(monkeypatch):
    monkeypatch.setattr(binning, "_ROUND_SECONDS", 2e-5)
    ansatz = build_ansatz(STATES["staggered field"], "sampling.chains=2")
    arguments = ansatz, ansatz.create_initial_parameters(), MeasurementRequest(sample_count=200), Workers(1)
    uninterrupted, resumed, progress = Measurement(*arguments), Measurement(*arguments), []
    while not uninterrupted.is_done:
        uninterrupted.advance()
        resumed.advance()
        resumed = Measurement(*arguments, resumed.create_snapshot())
        if resumed.estimate_energy() is None:
            progress.append(resumed.progress)
    assert len(set(progress)) > 4 and progress == sorted(progress)
    assert resumed.build_report() == uninterrupted.build_report()


def test_a_state_with_broad_amplitudes_is_sampled_without_broadening():
    text = make_model_toml("square", [6, 6], "j2 = 0.5") + '[mean_field]\nansatz = "z2"\n'
    assert compute_sampled_report(text, samples=2000, correlations=False)["sampling_exponent"] == 1
