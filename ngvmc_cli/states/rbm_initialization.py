"""Random initialization of RBM filters."""

import numpy as np

from ngvmc_cli.states.rbm_network import RbmNetwork
from ngvmc_cli.system.lattice import Lattice

_SMALL_ANGLE_STD = 0.2  # standard deviation of theta
_LOCAL_WEIGHT_SCALE, _LOCAL_SITE_COUNT = 0.75, 21
_MAX_ORDER_BIAS = 0.03  # limit on log psi(ordered) - mean log psi(random), per site
_SCALE_DECAY = 0.98  # multiplies the scale after each rejected draw
_ORDERING_MOMENTA = np.array([(0, 0), (1, 0), (0, 1), (1, 1)])  # in units of pi
_PROBE_COUNT = 8


def create_small_filters(network: RbmNetwork, is_complex: bool, seed: int, scale: float | None) -> np.ndarray:
    """Random units add sum theta^2 / 2 to log psi, so by default wider networks start smaller."""
    noise = np.random.default_rng(seed).normal(size=(network.hidden_count, network.site_count + 1, 2))
    scale = scale or _SMALL_ANGLE_STD / np.sqrt(network.site_count) / max(network.density, 1) ** 0.25
    return scale * (noise @ [1, 1j] if is_complex else noise[..., 0])


def create_local_weights(network: RbmNetwork, lattice: Lattice, seed: int) -> np.ndarray:
    """Large, local weights for a wide real network, most of whose units would converge slowly from small ones.

    The random terms of fourth order in theta mostly cancel, but in an ordered configuration all copies of a filter
    add up. Chains would be trapped there, so draws that exceed _MAX_ORDER_BIAS are rejected.
    """
    rng, scale = np.random.default_rng(seed), _LOCAL_WEIGHT_SCALE / network.density ** (1 / 8)
    waves = (-1) ** (_ORDERING_MOMENTA @ lattice.cells.T % 2)
    signs = rng.choice([-1, 1], (_PROBE_COUNT, lattice.basis_site_count))
    ordered, random = np.unique(np.kron(waves, signs), axis=0), rng.choice([-1, 1], (_PROBE_COUNT, network.site_count))
    while True:
        weights = scale * _draw_whitened_weights(network, lattice, rng)
        filters = np.pad(weights, ((0, 0), (0, 1)))
        log_psi = [np.log(np.cosh(network.compute_angles(filters, spins))).sum() for spins in (*random, *ordered)]
        if max(log_psi[_PROBE_COUNT:]) - np.mean(log_psi[:_PROBE_COUNT]) < _MAX_ORDER_BIAS * network.site_count:
            return weights
        scale *= _SCALE_DECAY


def _draw_whitened_weights(network: RbmNetwork, lattice: Lattice, rng: np.random.Generator) -> np.ndarray:
    """With W the weights of all units, W^T W is a multiple of the identity: sum theta^2 is then a constant."""
    centers = np.resize(network.representatives, network.hidden_count)
    distances = np.append(lattice.distances / lattice.distances[0], 0)[lattice.distance_shell[centers]]
    is_in_range = distances.argsort(axis=1, kind="stable").argsort(axis=1) < _LOCAL_SITE_COUNT
    weights = rng.normal(size=distances.shape) * np.exp(-(distances**2) / 2) * is_in_range
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    eigenvalues, vectors = np.linalg.eigh(network.compute_gram_matrix(weights))
    return weights @ vectors * np.sqrt(eigenvalues.mean() / eigenvalues) @ vectors.T
