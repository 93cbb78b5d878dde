"""The generalized eigenproblem on synthetic matrices with known levels and Gaussian noise."""

import numpy as np

from ngvmc_cli.measurement.spectrum_poles import estimate_poles, solve_levels

BLOCK_COUNT = 12


def make_blocks(energies, weights, noise_scales, rng):
    """Basis: the ground state, the state with `weights` on the levels, then levels 1 and up with their noise."""
    size = len(energies) + 1
    basis = np.eye(size)
    basis[1:, 1] = np.sqrt(weights)
    noise = rng.normal(size=(BLOCK_COUNT, size, size)) * np.append([0, 0], noise_scales)
    noise[:, 0] = 0
    hamiltonians = basis.T @ np.diag(np.append(0, energies)) @ basis + noise + noise.mT
    return np.broadcast_to(basis.T @ basis, hamiltonians.shape), hamiltonians


def test_noise_dominated_direction_is_dropped_without_breaking_the_sum_rule():
    blocks = make_blocks([1.0, 2.0, 3.0, 4.0], [0.6, 0.3, 0, 0], [1e-3, 1e-3, 1e-3], np.random.default_rng(0))
    blocks[1][:, 4, 4] += 300 * np.random.default_rng(1).permutation(np.linspace(-1, 1, BLOCK_COUNT)) - 3.5
    levels = solve_levels(*blocks, spin_state_count=1, energy_scale=1.0)
    poles = estimate_poles(levels, np.ones(1), 1.0)
    assert levels.dropped_count == 1
    assert np.allclose([poles.energies, poles.weights], [[1, 2], [0.6, 0.3]], atol=5e-3)
    assert np.isclose(poles.weights.sum(), 0.9, atol=1e-9)


def test_level_repulsion_by_noise_is_removed():
    """Forty dark levels push the bright one down by about 0.005, and take some of its weight."""
    energies, weights, estimates = np.append(1, np.linspace(2, 4, 40)), np.append(1, np.zeros(40)), []
    for seed in range(10):
        blocks = make_blocks(energies, weights, np.full(40, 0.05), np.random.default_rng(seed))
        levels = solve_levels(*blocks, spin_state_count=1, energy_scale=1.0)
        poles = estimate_poles(levels, np.ones(1), 1.0)
        estimates.append([levels.energies[0, 1], poles.energies[0], len(poles.energies)])
    uncorrected, corrected, pole_count = np.mean(estimates, axis=0)
    assert uncorrected < 0.997 and abs(corrected - 1) < 1e-3 and pole_count < 1.3
