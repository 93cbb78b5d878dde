"""Default optimizations of ordered states, against full sums."""

import numpy as np
import pytest

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.optimization.density_control import create_density, update_exponent
from ngvmc_cli.optimization.full_sum_gradient import FullSumGradient
from ngvmc_cli.optimization.gradient import estimate_gradient
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.sampler import Sampler
from ngvmc_cli.sampling.task import SamplingTask
from tests.measurements import build_ansatz, compute_full_sum_report
from tests.optimization.test_optimizer import run_optimizer
from tests.reports import make_model_toml

JASTROW = "[correlator.jastrow]\n"
EASY_AXIS_SQUARE = (
    make_model_toml("square", [4, 4], 'kind = "xxz"\nanisotropy = 5') + '[mean_field]\nansatz = "classical"\n' + JASTROW
)
EASY_AXIS_CHAIN = (
    make_model_toml("chain", [12], 'kind = "xxz"\nanisotropy = 20') + '[mean_field]\nansatz = "fermi_sea"\n' + JASTROW
)
ISING_SQUARE = make_model_toml("square", [4, 4], 'kind = "ising"\nj1 = -1\ntransverse_field = 0.02') + JASTROW
ISING_RING = (
    make_model_toml("chain", [12], 'kind = "ising"\nj1 = -4\ntransverse_field = 0.2') + "[correlator.rbm]\nhidden = 4\n"
)


@pytest.mark.slow
def test_a_broadened_density_gives_the_force_and_metric_of_an_ordered_state():
    ansatz = build_ansatz(EASY_AXIS_SQUARE + "values = [-0.24, 0.03, 0.045, 0.1, 0.36]\n")
    parameters = ansatz.create_initial_parameters()
    exact, state = (
        FullSumGradient(ansatz, Workers(1)).compute_gradient(parameters),
        Wavefunction(ansatz, parameters, derivatives=True),
    )
    neel = ((-1) ** ansatz.system.lattice.cells.sum(axis=1)).astype(np.int8)
    density = create_density(state, neel[None, None], 0.5)
    estimate = estimate_gradient(
        SamplingTask(Sampler(ansatz), state, [None] * 12, 24_000, 0, exact.energy, Workers(1), density)
    )
    assert abs(estimate.energy - exact.energy) < 4 * estimate.error < 0.05
    assert estimate.variance == pytest.approx(exact.variance, rel=0.15)
    np.testing.assert_allclose(estimate.linear_system.metric_diagonal, exact.linear_system.metric_diagonal, rtol=0.15)
    np.testing.assert_allclose(
        estimate.linear_system.force, exact.linear_system.force, atol=0.15 * np.abs(exact.linear_system.force).max()
    )


@pytest.mark.parametrize(
    ("moves_per_sweep", "effective_fraction", "sign"), [(0.1, 0.9, -1), (3, 0.9, 1), (0.1, 0.1, 1)]
)
def test_the_exponent_falls_only_for_slow_chains_with_enough_effective_samples(
    moves_per_sweep, effective_fraction, sign
):
    assert np.sign(update_exponent(0.5, moves_per_sweep, effective_fraction) - 0.5) == sign


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize(
    ("text", "overrides", "expected", "tolerance"),
    [
        pytest.param(
            EASY_AXIS_SQUARE, ("sampling.samples=500", "optimize.steps=300"), -2.5288, 1e-4, id="easy_axis_square"
        ),
        pytest.param(EASY_AXIS_CHAIN, (), None, 1e-5, id="easy_axis_chain"),
        pytest.param(ISING_SQUARE, (), None, 1e-7, id="ising_square"),
        pytest.param(ISING_RING, (), -1.0025016, 1e-6, id="ising_ring"),
    ],
)
def test_an_ordered_state_reaches_its_optimum_without_rollbacks(text, overrides, expected, tolerance, seed):
    """Without `expected`, the reference is an optimization by full sums."""
    optimizer, records = run_optimizer(text, f"sampling.seed={seed}", *overrides)
    if expected is None:
        reference, _ = run_optimizer(text, "optimize.full_sum=true")
        expected = compute_full_sum_report(text, parameters=reference.parameters)["energy"]["mean"]
    assert compute_full_sum_report(text, parameters=optimizer.parameters)["energy"]["mean"] < expected + tolerance
    assert not any(record.is_rolled_back for record in records)


def test_a_coupling_leaves_a_start_at_which_its_whole_force_lies_on_zeros_of_psi():
    """Spins along z tilt to sin(theta) = h in a transverse field h, with the energy -1/2 - h^2 / 4 per site."""
    text = make_model_toml("chain", [8], 'kind = "xxz"\nj1 = -1\nanisotropy = 2\nmagnetic_field = [0.4, 0, 0]')
    text += '[mean_field]\nfield.z = { value = 1, axis = "z", fixed = true }\nfield.x = { value = 0 }\n'
    optimizer, _ = run_optimizer(text, "sampling.samples=384", "optimize.steps=150")
    energy = compute_full_sum_report(text, parameters=optimizer.parameters)["energy"]["mean"]
    assert energy == pytest.approx(-0.5 - 0.4**2 / 4, abs=3e-4)


@pytest.mark.parametrize(("effective_fraction", "sign"), [(0.5, -1), (0.05, 1)])
def test_the_exponent_of_pair_amplitudes_follows_the_effective_samples_alone(effective_fraction, sign):
    assert np.sign(update_exponent(0.5, 10, effective_fraction, has_untied_pairs=True) - 0.5) == sign
