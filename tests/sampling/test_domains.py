"""RBM weight on unsampled ferromagnetic domains: measurement raises, and optimization removes it."""

import numpy as np
import pytest

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.errors import RunError
from ngvmc_cli.measurement.measurement import Measurement, MeasurementRequest
from ngvmc_cli.optimization.optimizer import Optimizer
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.domains import has_growing_domains
from tests.measurements import build_ansatz, compute_sampled_report
from tests.reports import make_model_toml

TEXT = make_model_toml("square", [8, 8]) + (
    '[mean_field]\nansatz = "classical"\n[correlator.jastrow]\n[correlator.rbm]\nhidden = 1\ncomplex = true\n'
)
X, Y = np.arange(64) % 8, np.arange(64) // 8
NEEL, STRIPE = np.array([1 - 2 * ((X + Y) % 2), np.where(X < 4, 1, -1)], np.int8)


def create_long_wave_parameters(amplitude):
    """A long-wavelength filter that exceeds the bias only on a striped configuration."""
    parameters = build_ansatz(TEXT).create_initial_parameters()
    parameters["jastrow"][0], parameters["rbm/bias"][0] = -0.1, 3.5
    parameters["rbm/weights"][0] = amplitude * np.cos(2 * np.pi * X / 8)
    return parameters


def compute_stripe_log_ratio(parameters):
    state = Wavefunction(build_ansatz(TEXT), parameters)
    return state.compute_log_weights(np.array([STRIPE, NEEL])) @ [1, -1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_optimization_removes_unsampled_domain_weight(seed):
    """With the first seed the chains enter the domain, and the sampled energy rises before it falls."""
    parameters = create_long_wave_parameters(0.13)
    assert compute_stripe_log_ratio(parameters) > 30
    with pytest.raises(RunError, match="ferromagnetic domains"):
        compute_sampled_report(TEXT, samples=600, parameters=parameters, correlations=False)
    optimizer = Optimizer(
        build_ansatz(TEXT, "optimize.steps=120", "sampling.samples=600", f"sampling.seed={seed}"),
        Workers(1),
        parameters,
    )
    while not optimizer.stop_reason:
        optimizer.run_step()
    assert compute_stripe_log_ratio(optimizer.parameters) < 0
    report = compute_sampled_report(TEXT, samples=2000, parameters=optimizer.parameters, correlations=False)
    assert report["energy"]["mean"] < -0.65


@pytest.mark.slow
def test_unsampled_domains_raise_on_start_and_resume():
    arguments = build_ansatz(TEXT), create_long_wave_parameters(0.13), MeasurementRequest(sample_count=600), Workers(1)
    measurement = Measurement(*arguments)
    with pytest.raises(RunError, match="ferromagnetic domains"):
        measurement.advance()
    with pytest.raises(RunError, match="ferromagnetic domains"):
        Measurement(*arguments, measurement.create_snapshot())


@pytest.mark.parametrize("amplitude, j1, expected", [(0.0, 1, False), (0.13, 1, True), (0.13, -1, False)])
def test_only_dominant_domains_in_an_antiferromagnet_are_detected(amplitude, j1, expected):
    state = Wavefunction(build_ansatz(TEXT, f"model.j1={j1}"), create_long_wave_parameters(amplitude))
    assert has_growing_domains(state, NEEL[None, None], 0) == expected
