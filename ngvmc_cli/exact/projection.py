"""Projection on a full basis: of a state vector, and of the sums for an optimisation step."""

from collections.abc import Iterator

import numpy as np

from ngvmc_cli.backends.projected_state import ProjectedState, list_flips
from ngvmc_cli.exact.state_vector import SpinBasis
from ngvmc_cli.states.image_tables import Images


def _iterate_image_indices(basis: SpinBasis, images: Images) -> Iterator[np.ndarray]:
    """For each element, the basis index of the image of every configuration."""
    low_bits, row_start, _, rank = basis.tables
    high, low = np.divmod(basis.states, 2**low_bits)
    low_spins, high_spins = (
        np.arange(2**count)[:, None] >> np.arange(count) & 1 for count in (low_bits, basis.site_count - low_bits)
    )
    for permutation, spin_flip in zip(images.permutations.astype(int), images.spin_flips, strict=True):
        patterns = (low_spins @ 2 ** permutation[:low_bits])[low] | (high_spins @ 2 ** permutation[low_bits:])[high]
        patterns ^= (2**basis.site_count - 1) * (spin_flip < 0)
        yield row_start[patterns >> low_bits] + rank[patterns & 2**low_bits - 1]


def project_vector(basis: SpinBasis, images: Images, vector: np.ndarray) -> np.ndarray:
    """psi(s) = mean_k conj(character_k) phi(image_k(s)) for the vector phi."""
    characters = images.characters.conj() if images.characters.imag.any() else images.characters.real
    terms = zip(characters / len(images), _iterate_image_indices(basis, images), strict=True)
    return sum((character * vector[indices] for character, indices in terms), np.zeros(()))


def list_orbits(basis: SpinBasis, images: Images) -> tuple[np.ndarray, np.ndarray]:
    """One configuration (orbits, N) of each orbit under a group, and the orbit's size."""
    least = np.arange(basis.size)
    for indices in _iterate_image_indices(basis, images):
        np.minimum(least, indices, out=least)
    representatives, sizes = np.unique(least, return_counts=True)
    return (
        2 * (basis.states[representatives, None] >> np.arange(basis.site_count, dtype=np.uint32) & 1).astype(np.int8)
        - 1
    ), sizes


def evaluate_orbits(state: ProjectedState, spins: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows d psi, psi and H psi at the orbits, and the logarithm of the factor that each column needs in a sum."""
    operator = state.ansatz.system.flip_table
    values = state.evaluate(spins, list_flips(operator, state.ansatz.site_count), with_derivatives=True)
    log_units, powers = state.apply_operator(operator, 0.0, spins, 1, values)
    return np.vstack([values.derivatives, powers.T]), log_units + np.log(sizes) / 2
