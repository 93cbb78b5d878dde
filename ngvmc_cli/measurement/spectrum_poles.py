"""Poles of S(q, omega) from noisy overlap and Hamiltonian matrices, with jackknife errors.

Basis state 0 is the ground state, and the next `spin_state_count` span Sz_q |0>. These are never dropped, so the
weights sum to S(q), and their first moment is exact too.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from ngvmc_cli.measurement.spectrum_report import Poles
from ngvmc_cli.measurement.statistics import EstimateArray, estimate_from_bins

_NULL_OVERLAP = 1e-7  # relative to the largest squared norm; smaller eigenvalues are linear dependences
_MAX_RELATIVE_NOISE = 0.5  # of a direction's row in the orthonormalized matrices
_RIDGE = 1e-12  # keeps the overlap of a jackknife replicate positive definite
_MIN_SIGNIFICANCE = 3.0  # a pole's weight over its error
_MIN_RELATIVE_WEIGHT, _MIN_WEIGHT = 1e-6, 1e-12
_DEGENERACY = 1e-6  # over the energy scale


class Levels(NamedTuple):
    """The solution for one momentum sector. Replicate 0 uses all blocks; replicate k + 1 omits block k."""

    energies: np.ndarray  # (replicates, levels) above the ground state, which is level 0
    amplitudes: np.ndarray  # (replicates, levels, spin_state_count): <level|basis state>
    dropped_count: int  # the directions that noise dominates


def solve_levels(overlaps: np.ndarray, hamiltonians: np.ndarray, spin_state_count: int, energy_scale: float) -> Levels:
    """Solve H v = E S v, given Hermitian sums (blocks, d, d) over independent blocks. A single block is exact."""
    overlaps, hamiltonians = (matrices / overlaps[:, 0, 0].real.sum() for matrices in (overlaps, hamiltonians))
    hamiltonians = hamiltonians - hamiltonians[:, 0, 0].sum() * overlaps
    basis, required_count = _orthonormalize_basis(overlaps.sum(axis=0), spin_state_count)
    projections = basis.conj().T @ overlaps
    spin_overlaps = _list_replicates(projections[..., 1 : 1 + spin_state_count])
    overlaps, hamiltonians = (
        _list_replicates(projections @ basis),
        _list_replicates(basis.conj().T @ hamiltonians @ basis),
    )
    is_kept = ~_find_noisy_directions(overlaps, hamiltonians, energy_scale)
    is_kept[:required_count] = True
    energies, amplitudes, kept = [], [], np.ix_(is_kept, is_kept)
    for overlap, hamiltonian, spin_overlap in zip(overlaps, hamiltonians, spin_overlaps, strict=True):
        identity = np.eye(is_kept.sum())
        whitening = solve_triangular(np.linalg.cholesky(overlap[kept] + _RIDGE * identity), identity, lower=True)
        matrix = whitening @ hamiltonian[kept] @ whitening.conj().T
        components = whitening @ spin_overlap[is_kept] / np.sqrt(overlap[0, 0].real)
        levels, vectors = np.linalg.eigh(matrix[1:, 1:])
        energies.append(np.append(0, levels - matrix[0, 0].real))
        amplitudes.append(np.vstack([components[:1], vectors.conj().T @ components[1:]]))
    return Levels(np.array(energies), np.array(amplitudes), int(np.sum(~is_kept)))


def estimate_poles(levels: Levels, coefficients: np.ndarray, energy_scale: float) -> Poles:
    """The poles of the state sum_i coefficients[i] |basis state 1 + i>.

    Degenerate levels form one pole. A level whose weight is not significant joins a neighbor, at their weighted mean
    energy. The estimates are corrected for their jackknife bias, which is the level repulsion that noise causes.
    """
    weights = np.abs(levels.amplitudes @ coefficients) ** 2
    total = weights[0].sum()
    if total < _MIN_WEIGHT:
        return Poles(np.zeros(0), np.zeros(0))
    starts = np.flatnonzero(np.abs(np.diff(levels.energies[0], prepend=np.inf)) > _DEGENERACY * energy_scale)
    weights = np.maximum(weights, _MIN_WEIGHT**2)
    weights, moments = (np.add.reduceat(terms, starts, axis=1) for terms in (weights, weights * levels.energies))
    while True:
        estimate = estimate_from_replicates(weights)
        is_weak = estimate.mean < np.maximum(_MIN_SIGNIFICANCE * estimate.error, _MIN_RELATIVE_WEIGHT * total)
        if len(is_weak) == 1 or not is_weak.any():
            break
        # Ward's criterion: the merge that removes the least from the second moment.
        costs = np.diff(moments[0] / weights[0]) ** 2 / (1 / weights[0, 1:] + 1 / weights[0, :-1])
        merged = np.argmin(np.where(is_weak[1:] | is_weak[:-1], costs, np.inf))
        starts = np.delete(np.arange(len(is_weak)), merged + 1)
        weights, moments = (np.add.reduceat(terms, starts, axis=1) for terms in (weights, moments))
    energies = estimate_from_replicates(moments / weights)
    order = np.argsort(energies.mean)
    return Poles(energies.mean[order], estimate.mean[order], energies.error[order], estimate.error[order])


def estimate_from_replicates(values: np.ndarray) -> EstimateArray:
    """Bias-corrected jackknife estimates from (replicates, K) values, ordered as in `Levels`."""
    block_count = len(values) - 1
    if block_count == 0:
        return EstimateArray.from_exact_values(values[0])
    return estimate_from_bins((block_count * values[0] - (block_count - 1) * values[1:])[:, None])


def _list_replicates(blocks: np.ndarray) -> np.ndarray:
    """The sum of all blocks, then the rescaled sums that omit one block each."""
    total, count = blocks.sum(axis=0, keepdims=True), len(blocks)
    return total if count == 1 else np.concatenate([total, (total - blocks) * (count / (count - 1))])


def _orthonormalize_basis(overlap: np.ndarray, spin_state_count: int) -> tuple[np.ndarray, int]:
    """Columns with B+ S B = 1, and how many of them, the first ones, span the ground state and the spin states."""
    identity, cutoff = np.eye(len(overlap)), _NULL_OVERLAP * overlap.diagonal().real.max()
    basis, sizes = identity[:, :1], []
    for group, group_cutoff in (
        (identity[:, 1 : 1 + spin_state_count], _MIN_WEIGHT),
        (identity[:, 1 + spin_state_count :], cutoff),
    ):
        group = group - basis @ (basis.conj().T @ overlap @ group)
        squared_norms, vectors = np.linalg.eigh(group.conj().T @ overlap @ group)
        is_independent = squared_norms > group_cutoff
        basis = np.hstack([basis, group @ vectors[:, is_independent] / np.sqrt(squared_norms[is_independent])])
        sizes.append(basis.shape[1])
    return basis, sizes[0]


def _find_noisy_directions(overlaps: np.ndarray, hamiltonians: np.ndarray, energy_scale: float) -> np.ndarray:
    """A mask of the directions m whose row of S, or of (H - H_mm S) / H_mm, has a jackknife error of large norm."""
    energies = hamiltonians[0].diagonal().real[:, None]
    residuals = (hamiltonians - energies * overlaps) / np.maximum(np.abs(energies), energy_scale)
    squared_errors = [(np.abs(matrices - matrices[0]) ** 2).sum(axis=(0, 2)) for matrices in (overlaps, residuals)]
    return np.asarray(np.maximum(*squared_errors) > _MAX_RELATIVE_NOISE**2)
