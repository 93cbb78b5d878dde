"""Full-sum and sampled reports of an input's initial state."""

import numpy as np
import pytest

from ngvmc_cli.exact.full_sum import build_full_sum_report, compute_state_vector
from ngvmc_cli.exact.state_vector import SpinBasis
from ngvmc_cli.measurement.measurement import Measurement, MeasurementRequest
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.spec.reader import parse_input
from ngvmc_cli.states.ansatz import Ansatz
from tests.reports import collect_estimates


def build_ansatz(text, *overrides):
    return Ansatz(parse_input(text, overrides))


def compute_full_sum_report(text, *overrides, parameters=None, lanczos=0):
    ansatz = build_ansatz(text, *overrides)
    request = MeasurementRequest(has_correlations=True, lanczos_steps=lanczos)
    return build_full_sum_report(ansatz, parameters or ansatz.create_initial_parameters(), request, Workers(1))


def compute_sampled_report(text, *overrides, samples, parameters=None, seed=1, correlations=True, lanczos=0):
    ansatz = build_ansatz(text, *overrides)
    request = MeasurementRequest(sample_count=samples, seed=seed, has_correlations=correlations, lanczos_steps=lanczos)
    measurement = Measurement(ansatz, parameters or ansatz.create_initial_parameters(), request, Workers(1))
    while not measurement.is_done:
        measurement.advance()
    return measurement.build_report()


def assert_within_errors(actual, exact, sigmas=4, rounding=1e-6, are_independent=True):
    """Every estimate under a key of a sampled report, against the same key of a full sum."""
    (means, errors), expected = collect_estimates(actual).T, collect_estimates(exact)[:, 0]
    assert len(means) and np.all(np.abs(means - expected) < sigmas * errors + rounding), (means, errors, expected)
    z_scores = (np.abs(means - expected) / (errors + rounding))[errors > rounding]
    if are_independent and len(np.unique(z_scores.round(6))) >= 8:  # estimates that a symmetry relates count once
        assert z_scores.max() > 0.3, ("the errors are overestimated", z_scores)


def mark_slow_except(names, *quick_names):
    """Parameters for `pytest.mark.parametrize`, of which only `quick_names` run in the quick suite."""
    return [pytest.param(name, marks=() if name in quick_names else pytest.mark.slow) for name in names]


def compute_initial_state_vector(text):
    """The amplitudes on the sector's sorted configurations, and the parameters."""
    ansatz = build_ansatz(text)
    parameters = ansatz.create_initial_parameters()
    return compute_state_vector(ansatz, parameters, SpinBasis(ansatz.system), Workers(1)), parameters
