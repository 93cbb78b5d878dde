"""A Gaussian fermion state as pair amplitudes: exp(sum_(a<b) F_ab c+_a c+_b) |0>, with modes site + N (down).

With the filled Bogoliubov orbitals split into particle rows U1 and hole rows U2, F = U1 U2^-1. That diverges in most
gauges, but an SU(2) rotation of (f_up, f+_down) on each site leaves the projected state unchanged and makes F finite.
Orbitals that are filled in every gauge are paired among themselves, and for odd N with one extra mode.
"""

from typing import NamedTuple

import numpy as np

from ngvmc_cli.errors import StateError
from ngvmc_cli.states.orbitals import Orbitals
from ngvmc_cli.states.quadratic import NAMBU_BLOCKS

_GAUGE_CANDIDATE_COUNT = 16
_MIN_SINGULAR_VALUE = 1e-6  # of U2; below it an orbital counts as unpaired


class PairGauge(NamedTuple):
    """The choices that make F a smooth function of the orbitals."""

    angles: np.ndarray  # (N,)
    unpaired_count: int
    is_pfaffian: bool  # otherwise only the up-down block f = F[:N, N:] is needed


def _expand_orbitals(orbitals: Orbitals) -> np.ndarray:
    """(4, N, 2N): the filled orbitals in the rows (f+_up, f+_down, f_up, f_down)."""
    quarters, filled = NAMBU_BLOCKS[orbitals.form], orbitals.coefficients
    site_count, count = len(filled) // len(quarters), filled.shape[1]
    expanded = np.zeros((4, site_count, 2 * site_count), filled.dtype)
    expanded[quarters, :, :count] = filled.reshape(-1, site_count, count)
    if len(quarters) < 4:
        empty = np.linalg.qr(filled, "complete").Q[:, count:]
        expanded[[(quarter + 2) % 4 for quarter in quarters], :, count:] = empty.conj().reshape(2, site_count, -1)
    return expanded


def _rotate_gauge(expanded: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """(U1, U2), each 2N x 2N, after a rotation by angles[i] on site i."""
    partners = expanded[::-1] * np.array([1, -1, 1, -1])[:, None, None]
    return (np.cos(angles)[:, None] * expanded + np.sin(angles)[:, None] * partners).reshape(2, expanded.shape[2], -1)


def _select_angles(expanded: np.ndarray, candidates: np.ndarray) -> tuple[int, np.ndarray]:
    """The row of `candidates` with the fewest unpaired orbitals and then the smallest F, and their number."""
    scores = []
    for angles in candidates:
        values = np.linalg.svdvals(_rotate_gauge(expanded, angles)[1])
        paired = values[values > _MIN_SINGULAR_VALUE]
        scores.append((len(values) - len(paired), np.log(np.sum(paired**-2.0)).round(6)))
    return min(scores)[0], candidates[scores.index(min(scores))]


def find_pair_gauge(
    orbitals: Orbitals, up_count: int | None, conserves_sz: bool, site_classes: np.ndarray
) -> PairGauge:
    """A uniform gauge if one pairs all orbitals, or else one that is constant on each class of sites.

    `conserves_sz` is a property of H0.
    """
    expanded = _expand_orbitals(orbitals)
    site_count, classes = expanded.shape[1], np.unique(site_classes, return_inverse=True)[1]
    polarization = abs(2 * up_count - site_count) if up_count is not None and conserves_sz else None
    uniform = (np.arange(_GAUGE_CANDIDATE_COUNT) + 0.37) * np.pi / _GAUGE_CANDIDATE_COUNT
    varying = np.random.default_rng(0).uniform(0, np.pi, (_GAUGE_CANDIDATE_COUNT, site_count))[:, classes]
    for candidates in (np.outer(uniform, np.ones(site_count)), varying):
        unpaired_count, angles = _select_angles(expanded, candidates)
        if unpaired_count <= 1 or unpaired_count == polarization:
            return PairGauge(angles, unpaired_count, polarization != 0)
    if orbitals.form in ("product", "hopping"):
        return PairGauge(np.zeros(site_count), site_count, polarization != 0)
    raise StateError(
        f"mean_field: {unpaired_count} orbitals of this Bogoliubov vacuum are unpaired in every gauge, so it has "
        "no pair amplitudes for [projection] or [pair_product]; use a weaker field, or a field along z"
    )


def compute_pair_matrix(orbitals: Orbitals, gauge: PairGauge) -> np.ndarray:
    """f of shape (N, N), or F of shape (2N, 2N), or (2N + 1, 2N + 1) for odd N, with a root mean square of 1."""
    particles, holes = _rotate_gauge(_expand_orbitals(orbitals), gauge.angles)
    site_count, rank = len(holes) // 2, len(holes) - gauge.unpaired_count
    left, values, right = np.linalg.svd(holes)
    columns = particles @ right.conj().T
    matrix = np.pad(columns[:, :rank] / values[:rank] @ left[:, :rank].conj().T, (0, site_count % 2))
    if gauge.unpaired_count:
        # P R P^T with the projector P and a fixed generic R does not depend on the basis of the unpaired orbitals.
        projector = np.pad(columns[:, rank:] @ columns[:, rank:].conj().T, (0, site_count % 2))
        projector[-1, -1] += site_count % 2
        generic = np.random.default_rng(0).normal(size=matrix.shape) / np.sqrt(gauge.unpaired_count)
        matrix += projector @ (generic - generic.T) @ projector.T
    matrix = (matrix - matrix.T) / 2 if gauge.is_pfaffian else matrix[:site_count, site_count:]
    return matrix / np.sqrt(np.mean(np.abs(matrix) ** 2))


def compute_pair_orbitals(matrix: np.ndarray, site_count: int) -> Orbitals:
    """The inverse map, for sampling: U = [F; 1], orthonormalised. For odd N, the extra mode is filled and removed."""
    is_pfaffian, size = len(matrix) > site_count, len(matrix) - site_count % 2
    filled = np.vstack([matrix[:size], np.eye(size, len(matrix))])
    if size < len(matrix):  # keep the combinations that do not create the extra mode's hole, and add its particle
        kept = np.linalg.qr(matrix[size:].conj().T, "complete").Q[:, 1:]
        filled = filled @ kept
    filled = np.linalg.qr(filled * np.repeat([len(matrix) ** -0.5, 1], size)[:, None]).Q
    return Orbitals(
        "pfaffian" if is_pfaffian else "paired", filled, np.inf, np.zeros((0, 2 * size, 2 * size), filled.dtype)
    )
