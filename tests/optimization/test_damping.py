"""The damping of `sr`, unit by unit."""

import numpy as np
import pytest

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.optimization.damping import compute_base_damping, compute_weight_range_damping
from ngvmc_cli.optimization.gradient import estimate_gradient
from ngvmc_cli.optimization.schedule import Schedule, ScheduleState
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.sampler import Sampler
from ngvmc_cli.sampling.task import SamplingTask
from tests.measurements import build_ansatz
from tests.optimization.test_optimizer import SQUARE


@pytest.fixture(scope="module")
def small_unit_estimate():
    """The ansatz, and a gradient estimate of a network whose first unit is a thousand times smaller than the others."""
    ansatz = build_ansatz(SQUARE, "correlator.rbm.start_scale=0.15")
    parameters = ansatz.create_initial_parameters()
    for key in ("rbm/weights", "rbm/bias"):
        parameters[key][0] *= 1e-3
    state = Wavefunction(ansatz, parameters, derivatives=True)
    return ansatz, estimate_gradient(SamplingTask(Sampler(ansatz), state, [None] * 12, 600, 0, 0.0, Workers(1)))


def compute_asymptotic_damping(ansatz, estimate):
    settings = Schedule(ansatz, 1.0).get_step_settings(0, ScheduleState())
    return compute_base_damping(ansatz, estimate, np.ones(ansatz.parameter_count), settings, 1000, 1.0)


def test_small_unit_receives_the_mean_damping(small_unit_estimate):
    """Its diagonal of S is tiny, so damping proportional to it would not suppress its noise."""
    ansatz, estimate = small_unit_estimate
    metric, damping = (
        values[ansatz.rows["rbm"]].reshape(4, -1).mean(axis=1)
        for values in (estimate.linear_system.metric_diagonal, compute_asymptotic_damping(ansatz, estimate))
    )
    assert metric[0] < 1e-3 * metric.mean() and damping[0] > 0.5 * damping.mean()


@pytest.mark.parametrize(("variance", "expected_ratio"), [(0.006, 1), (0.003, 0.25), (0, 0.1)])
def test_epsilon_falls_with_the_variance(small_unit_estimate, variance, expected_ratio):
    ansatz, estimate = small_unit_estimate
    reference, actual = (
        compute_asymptotic_damping(ansatz, estimate._replace(variance=16 * v)) - 1e-4 for v in (1.0, variance)
    )
    np.testing.assert_allclose(actual, expected_ratio * reference, atol=1e-12)


def test_large_weight_range_increases_damping():
    ansatz = build_ansatz(SQUARE)
    parameters = ansatz.create_initial_parameters()
    parameters["rbm/weights"][:2, 0] = 5.0, 2.5
    factors = ansatz.from_vector(compute_weight_range_damping(ansatz, ansatz.to_vector(parameters)))["rbm/weights"]
    assert factors[0].min() > 100 and np.all(factors[1:] == 1)
