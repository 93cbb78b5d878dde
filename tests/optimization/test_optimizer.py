"""The update rules against their formulas, and whole runs against exact energies."""

from contextlib import nullcontext

import numpy as np
import pytest

from ngvmc_cli.errors import RunError
from ngvmc_cli.optimization import optimizer as optimizer_module
from ngvmc_cli.optimization import updates
from ngvmc_cli.optimization.full_sum_gradient import FullSumGradient
from ngvmc_cli.optimization.gradient import estimate_gradient
from ngvmc_cli.optimization.optimizer import Optimizer
from ngvmc_cli.optimization.schedule import Schedule, ScheduleState
from ngvmc_cli.parallel.workers import Workers
from tests.families import FAMILIES, ISING
from tests.measurements import build_ansatz, compute_full_sum_report
from tests.reports import make_model_toml

RING = FAMILIES["product, RBM on a doubled cell"]
SQUARE = make_model_toml("square", [4, 4]) + '[mean_field]\nansatz = "classical"\n[correlator.rbm]\n'
SQUARE_EXACT = -0.7017802005
STUCK_CHAIN = {"acceptance": np.arange(12) / 12, "chain_energies": np.array([-8.0] + 11 * [-11.2])}


def run_optimizer(text, *overrides, start=None):
    optimizer, records = Optimizer(build_ansatz(text, *overrides), Workers(1), start), []
    while not optimizer.stop_reason:
        records.append(optimizer.run_step())
    return optimizer, records


def compute_exact_energy(text, optimizer):
    return compute_full_sum_report(text, parameters=optimizer.parameters)["energy"]["mean"]


def compute_first_update(*overrides):
    """The change in one summed step, and the force and S that it came from."""
    optimizer, _ = run_optimizer(RING, "optimize.steps=1", "optimize.full_sum=true", *overrides)
    ansatz = build_ansatz(RING)
    start = ansatz.create_initial_parameters()
    linear_system = FullSumGradient(ansatz, Workers(1)).compute_gradient(start).linear_system
    return ansatz.to_vector(optimizer.parameters) - ansatz.to_vector(start), linear_system.force, linear_system.matrix


def test_plain_sr_matches_its_formula():
    change, force, metric = compute_first_update("optimize.method=plain_sr", "optimize.learning_rate=0.03")
    expected = 0.03 * np.linalg.solve(metric + 1e-3 * np.diag(metric.diagonal()), force)
    np.testing.assert_allclose(change, expected, rtol=1e-6)


def test_momentum_averages_the_forces_of_successive_steps():
    overrides = (
        "optimize.method=momentum",
        "optimize.learning_rate=0.5",
        "optimize.momentum=0.6",
        "optimize.full_sum=true",
    )
    ansatz = build_ansatz(RING)
    expected, velocity = ansatz.to_vector(ansatz.create_initial_parameters()), 0
    for _ in range(3):
        velocity = (
            0.6 * velocity
            + 0.4
            * FullSumGradient(ansatz, Workers(1)).compute_gradient(ansatz.from_vector(expected)).linear_system.force
        )
        expected = expected + 0.5 * velocity
    optimizer, _ = run_optimizer(RING, "optimize.steps=3", *overrides)
    np.testing.assert_allclose(ansatz.to_vector(optimizer.parameters), expected, atol=1e-12)


def test_stage_freezes_the_listed_parameters():
    optimizer, _ = run_optimizer(RING + '[[optimize.stage]]\nsteps = 3\nfrozen = ["rbm"]\n')
    start, end = build_ansatz(RING).create_initial_parameters(), optimizer.parameters
    assert np.array_equal(end["rbm/weights"], start["rbm/weights"]) and end["mean_field/hz"] != start["mean_field/hz"]


@pytest.mark.slow
def test_default_run_converges_and_reports_it():
    text = make_model_toml("square", [4, 4]) + '[mean_field]\nansatz = "classical"\n[correlator.jastrow]\n'
    optimizer, records = run_optimizer(text)
    best = compute_exact_energy(text, run_optimizer(text, "optimize.full_sum=true", "optimize.steps=150")[0])
    assert optimizer.stop_reason.startswith("converged") and records[-1].sample_count > records[0].sample_count
    assert compute_exact_energy(text, optimizer) == pytest.approx(best, abs=5e-6)


def test_the_critical_ising_ring_reaches_the_free_fermion_energy():
    text = ISING + "[correlator.rbm]\n"
    optimizer, _ = run_optimizer(text, "optimize.steps=300", "sampling.samples=1000")
    exact = -2 * np.abs(np.cos(np.pi * (np.arange(8) + 0.5) / 8)).mean()
    assert 0 < 1 - compute_exact_energy(text, optimizer) / exact < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["optimize.learning_rate=10", "sampling.samples=48", "model.j1=1000"])
def test_sr_is_robust_to_learning_rate_sample_count_and_units(setting):
    optimizer, _ = run_optimizer(SQUARE, "optimize.steps=300", "sampling.samples=600", setting)
    assert compute_exact_energy(SQUARE, optimizer) == pytest.approx(SQUARE_EXACT, rel=0.01)


def test_plain_sr_divergence_raises_an_error_naming_the_key():
    with pytest.raises(RunError, match=r"optimize\.(learning_rate|regularization)"):
        run_optimizer(SQUARE, "optimize.method=plain_sr", "optimize.learning_rate=10", "sampling.samples=600")


@pytest.mark.parametrize("corruption", [{"energy": np.nan}, {"energy": 5.0}, STUCK_CHAIN])
def test_faulty_step_is_rolled_back_and_lowers_the_learning_rate(corruption, monkeypatch):
    optimizer = Optimizer(build_ansatz(SQUARE, "optimize.steps=100", "sampling.samples=600"), Workers(1))
    visited = []
    for _ in range(30):
        visited.append(optimizer.parameters["rbm/weights"])
        before = optimizer.run_step()
    with monkeypatch.context() as patch:
        patch.setattr(
            optimizer_module,
            "estimate_gradient",
            lambda *arguments: estimate_gradient(*arguments)._replace(**corruption),
        )
        assert optimizer.run_step().is_rolled_back
    assert any(np.array_equal(optimizer.parameters["rbm/weights"], weights) for weights in visited[:-4])
    after = optimizer.run_step()
    assert not after.is_rolled_back and after.learning_rate < 0.6 * before.learning_rate


@pytest.mark.parametrize(("outlier_count", "is_rolled_back"), [(1, False), (4, False), (50, True)])
def test_a_few_outlier_samples_are_not_an_energy_jump(outlier_count, is_rolled_back, monkeypatch):
    """Outliers in one of 12 chains raise the mean by ten standard deviations of H. 50 samples are the whole chain."""
    optimizer = Optimizer(build_ansatz(SQUARE, "optimize.steps=100", "sampling.samples=600"), Workers(1))
    optimizer.run_step()

    def add_outliers(*arguments):
        estimate = estimate_gradient(*arguments)
        shift = 10 * np.sqrt(estimate.variance)
        variance = estimate.variance + shift**2 * (600 / outlier_count - 1)
        return estimate._replace(energy=estimate.energy + shift, error=shift, variance=variance)

    monkeypatch.setattr(optimizer_module, "estimate_gradient", add_outliers)
    assert optimizer.run_step().is_rolled_back == is_rolled_back


@pytest.mark.parametrize("has_converged", [False, True])
def test_repeated_rollbacks_fail_only_a_run_that_has_not_converged(has_converged, monkeypatch):
    text = FAMILIES["paired, Jastrow"]
    optimizer = Optimizer(build_ansatz(text, "optimize.full_sum=true"), Workers(1))
    while not (optimizer.create_snapshot()["course"]["settled"] if has_converged else optimizer.step_count == 20):
        energy = optimizer.run_step().energy
    compute_gradient = FullSumGradient.compute_gradient
    monkeypatch.setattr(
        FullSumGradient, "compute_gradient", lambda *arguments: compute_gradient(*arguments)._replace(energy=5.0)
    )
    with nullcontext() if has_converged else pytest.raises(RunError, match="the energy jumped"):
        while not optimizer.stop_reason:
            assert optimizer.run_step().is_rolled_back
    if has_converged:
        assert optimizer.stop_reason.startswith("converged")
        assert compute_exact_energy(text, optimizer) == pytest.approx(energy, abs=1e-5)


def test_stalled_chain_at_a_typical_energy_is_not_a_fault(monkeypatch):
    optimizer = Optimizer(build_ansatz(SQUARE, "optimize.method=momentum", "sampling.samples=600"), Workers(1))
    optimizer.run_step()
    stalled = {"acceptance": STUCK_CHAIN["acceptance"]}
    monkeypatch.setattr(
        optimizer_module, "estimate_gradient", lambda *arguments: estimate_gradient(*arguments)._replace(**stalled)
    )
    assert not optimizer.run_step().is_rolled_back


@pytest.mark.parametrize(("decay", "expected_level"), [(1.0, True), (0.9999, False)])
def test_level_continues_while_the_variance_decreases(decay, expected_level):
    schedule, schedule_state = Schedule(build_ansatz(SQUARE), 1.0), ScheduleState()
    for step in range(1, 801):
        schedule.record_step(schedule_state, step, energy=-11.0, error=0.01, variance=0.1 * decay**step)
    assert schedule_state.level == expected_level


@pytest.mark.parametrize(("variance_per_site", "expected_step"), [(5e-6, 100), (2e-5, -1)])
def test_a_projected_run_starts_its_rate_decay_below_the_target_variance(variance_per_site, expected_step):
    ansatz = build_ansatz(SQUARE, "projection={}", "pair_product={}")
    schedule, schedule_state = Schedule(ansatz, 1.0), ScheduleState()
    for step in range(1, 151):
        schedule.record_step(schedule_state, step, -11.0, 0.01, variance_per_site * ansatz.site_count)
    assert (schedule_state.rate_decay_start_step, schedule_state.level) == (expected_step, 0)


@pytest.mark.parametrize("overrides", [(), ("optimize.steps=100",)])
def test_a_run_starts_with_more_samples_than_parameters(overrides):
    text = make_model_toml("square", [4, 4]) + '[correlator.rbm]\nhidden = 130\nsymmetry = "none"\n'
    ansatz = build_ansatz(
        text + '[mean_field]\nansatz = "classical"\n', "optimize.solver=conjugate_gradient", *overrides
    )
    assert ansatz.parameter_count == 2210 and Optimizer(ansatz, Workers(1)).run_step().sample_count == 6144


def test_couplings_are_frozen_after_a_rollback_at_a_level_crossing(monkeypatch):
    """The filled levels change at t2 = cos(pi / 8). With t2 frozen there, the other blocks must still be updated."""
    text = make_model_toml("chain", [8]) + (
        '[mean_field]\nansatz = "fermi_sea"\nboundary = ["antiperiodic"]\n'
        "hopping.t2 = { value = 0.2, bonds = [{ vector = [2] }] }\n[correlator.jastrow]\n"
    )
    fixed_update = np.array([0.03, 0.003, 0, 0, 0])
    update, couplings = updates.compute_adaptive_sr_update, []

    def apply_fixed_update(ansatz, estimate, vector, settings, frozen, *others):
        update(ansatz, estimate, vector, settings, frozen, *others)  # for its effect on the backoff
        couplings.append(vector[0])
        return fixed_update * ~frozen

    monkeypatch.setattr(updates, "compute_adaptive_sr_update", apply_fixed_update)
    optimizer, records = run_optimizer(text, "optimize.steps=100", "optimize.full_sum=true")
    assert 0 < np.cos(np.pi / 8) - optimizer.parameters["mean_field/t2"] < 0.03
    assert sum(record.is_rolled_back for record in records) == 1 and optimizer.parameters["jastrow"][0] > 0.2

    # The check expires as the backoff decays. Until then, each blocked step calls the update twice.
    couplings.clear()
    _, records = run_optimizer(text, "optimize.steps=230", "optimize.full_sum=true")
    assert 150 < len(couplings) - sum(not record.is_rolled_back for record in records) < 180
