"""Amplitudes of the projected particle-hole states, and of H applied to them.

|ij> = correlator x P_G O_ij |Phi_0>, with O_ij = (1/2) sum_s s f+_is f_js.

A bilinear sum M_ab c+_a c_b changes the orbitals by dU = M U, so both amplitudes are derivatives along M:

    <x|ij> / psi(x) = d log psi(x),        <x|H|ij> / psi(x) = E_loc d log psi(x) + d E_loc.

E_loc is a polynomial in the ratio matrix W, and dW = (M[empty] - W M[occupied]) g with g = U U[occupied]^-1.
The cofactors dE_loc / dW therefore give all N^2 derivatives in a few matrix products.
"""

import copy
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np
from scipy.linalg import expm

from ngvmc_cli.backends.cpu.kernels.connected import evaluate_connected_configurations
from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.states.occupation import MAX_AMPLITUDE_RATIO, compute_ratio_matrix, partition_modes
from ngvmc_cli.states.quadratic import NAMBU_BLOCKS
from ngvmc_cli.system.flip_table import compute_matrix_elements

_BLOCK_COEFFICIENTS = 0.5, -0.5, -0.5, 0.5  # of O_ij in the Nambu blocks; it is transposed in the last two
_NODE_RATIO = 1e5  # an element of W beyond it marks a node of psi
_NODE_PERTURBATION = 1e-4  # the norm of the rotation of U that lifts a node


class LocalAmplitudes(NamedTuple):
    """Values at B configurations x, divided by psi(x)."""

    overlaps: np.ndarray  # (B, N, N): <x|ij>
    hamiltonians: np.ndarray  # (B, N, N): <x|H|ij>
    local_energies: np.ndarray  # (B,): <x|H|psi>
    neighbor_weights: np.ndarray  # (B,): the sum of |psi|^2 over the configurations that `find_allowed_flips` reaches
    is_valid: np.ndarray  # (B,): False where psi and every |ij> vanish; the other entries are then meaningless
    is_node: np.ndarray  # (B,): whether psi is that of the perturbed orbitals


class ParticleHoleEvaluator:
    """For a state with a fermion matrix and conserved Sz. It is immutable, so threads may share it."""

    def __init__(self, state: Wavefunction) -> None:
        assert state.fermions is not None
        self._orbitals, self._site_count = state.fermions.orbitals, state.ansatz.site_count
        self._power = 0.5 if self._orbitals.form == "pfaffian" else 1.0
        self._table = state.ansatz.system.flip_table
        self.flipped_sites = self._table.flipped_sites[1:]  # (groups, 4), padded with -1
        self._correlators = copy.copy(state)
        self._correlators.fermions = None
        self._correlators.factors = [factor for factor in state.factors if factor is not state.fermions]

    def find_allowed_flips(self, spins: np.ndarray) -> np.ndarray:
        """(B, groups): whether flipping each row of `flipped_sites` conserves Sz."""
        return np.asarray(np.pad(spins, ((0, 0), (0, 1)))[:, self.flipped_sites].sum(axis=2) == 0)

    def compute_log_weights(self, spins: np.ndarray, is_node: np.ndarray) -> np.ndarray:
        """log |psi|^2 up to one constant, for the psi that divides the amplitudes of `evaluate`."""
        logs = [
            np.linalg.slogdet(
                (self._perturbed_orbitals if flag else self._orbitals.coefficients)[
                    partition_modes(self._orbitals.form, row)[1]
                ]
            ).logabsdet
            for row, flag in zip(spins, is_node, strict=True)
        ]
        return 2 * (self._power * np.array(logs) + self._correlators.compute_log_correlator(spins).real)

    def evaluate(self, spins: np.ndarray) -> LocalAmplitudes:
        """`spins` is (B, N). At a node of psi the orbitals are perturbed, so that ratios to psi(x) stay finite."""
        n, samples = self._site_count, np.arange(len(spins))[:, None]
        modes = [partition_modes(self._orbitals.form, row) for row in spins]
        empty, occupied = map(np.array, zip(*modes, strict=True))
        matrices, is_valid, is_node = self._compute_ratio_matrices(empty, occupied)
        energies, neighbor_weights, cofactors = self._compute_local_energies(spins, matrices)

        # <x|H c+_a c_b|Phi_0> / psi(x) = sum_o left[a, o] green[b, o]
        diagonal = np.arange(occupied.shape[1])
        shape = len(spins), len(self._orbitals.coefficients), len(diagonal)
        green, left = np.zeros(shape, matrices.dtype), np.empty(shape, cofactors.dtype)
        green[samples, empty], green[samples, occupied, diagonal] = matrices, 1
        occupied_rows = -(matrices.mT @ cofactors)
        occupied_rows[:, diagonal, diagonal] += self._power * energies[:, None]
        left[samples, empty], left[samples, occupied] = cofactors, occupied_rows
        column_of_mode = np.full(shape[:2], -1)
        column_of_mode[samples, occupied] = diagonal

        overlaps, hamiltonians = np.zeros((len(spins), n, n), green.dtype), np.zeros((len(spins), n, n), left.dtype)
        for rows, coefficient, is_transposed in self._iter_blocks():
            columns, transposed_green = column_of_mode[:, rows], green[:, rows].mT
            overlap = transposed_green[samples, columns] * (self._power * coefficient * (columns >= 0))[..., None]
            factors = coefficient * left[:, rows], transposed_green
            overlaps += overlap.mT if is_transposed else overlap
            hamiltonians += factors[1].mT @ factors[0].mT if is_transposed else factors[0] @ factors[1]
        if self._orbitals.form == "paired":  # normal ordering of the down spins after their particle-hole map
            overlaps[:, range(n), range(n)] -= 0.5
            hamiltonians[:, range(n), range(n)] -= 0.5 * energies[:, None]
        return LocalAmplitudes(overlaps, hamiltonians, energies, neighbor_weights, is_valid, is_node)

    def _iter_blocks(self) -> Iterator[tuple[slice, float, bool]]:
        """For each diagonal block of M: its rows, the coefficient of O_ij, and whether O_ij has the entry (j, i)."""
        for index, block in enumerate(NAMBU_BLOCKS[self._orbitals.form]):
            yield (
                slice(index * self._site_count, (index + 1) * self._site_count),
                _BLOCK_COEFFICIENTS[block],
                block >= 2,
            )

    @cached_property
    def _perturbed_orbitals(self) -> np.ndarray:
        """exp(M) U for a small random sum M of the O_ij, which is non-zero wherever some |ij> is."""
        n, filled = self._site_count, self._orbitals.coefficients
        generator = np.random.default_rng(0).normal(size=(n, n)) * _NODE_PERTURBATION / np.sqrt(n)
        blocks = self._iter_blocks()
        return np.vstack([expm(c * (generator.T if flag else generator)) @ filled[rows] for rows, c, flag in blocks])

    def _compute_ratio_matrices(self, empty: np.ndarray, occupied: np.ndarray) -> tuple[np.ndarray, ...]:
        """W of each configuration, and the masks `LocalAmplitudes.is_valid` and `LocalAmplitudes.is_node`."""
        matrices = np.zeros((*empty.shape, occupied.shape[1]), self._orbitals.coefficients.dtype)
        is_valid, is_node = np.ones(len(empty), bool), np.zeros(len(empty), bool)
        for index, modes in enumerate(zip(empty, occupied, strict=True)):
            matrix = compute_ratio_matrix(self._orbitals.coefficients, *modes, _NODE_RATIO)
            if matrix is None:
                matrix = compute_ratio_matrix(self._perturbed_orbitals, *modes, MAX_AMPLITUDE_RATIO)
                is_node[index], is_valid[index] = True, matrix is not None
            if matrix is not None:
                matrices[index] = matrix
        return matrices, is_valid, is_node

    def _compute_local_energies(self, spins: np.ndarray, matrices: np.ndarray) -> tuple[np.ndarray, ...]:
        """E_loc (B,), `LocalAmplitudes.neighbor_weights` (B,), and dE_loc / dW in the shape of `matrices`."""
        elements = compute_matrix_elements(self._table, spins)
        samples, groups = np.nonzero(self.find_allowed_flips(spins))
        correlator_ratios = self._compute_correlator_ratios(spins, samples, self.flipped_sites[groups])
        coefficients = elements[samples, groups + 1] * correlator_ratios
        cofactors = np.zeros(matrices.shape, np.result_type(matrices, coefficients))
        ratios, flip_counts = np.zeros(len(samples), matrices.dtype), self._table.flip_counts[groups + 1]
        for count in np.unique(flip_counts).tolist():
            is_selected = flip_counts == count
            sample, sites = samples[is_selected], self.flipped_sites[groups[is_selected], :count]
            rows, columns = self._get_minor_indices(spins, sample, sites)
            signs, term_rows, term_columns = _expand_minor(rows.shape[1], self._orbitals.form == "pfaffian")
            indices = sample[:, None, None], rows[:, term_rows], columns[:, term_columns]
            flat_indices = np.ravel_multi_index(indices, matrices.shape)
            entries = matrices.ravel()[flat_indices]  # (flips, terms, factors of a term)
            ratios[is_selected] = entries.prod(axis=2) @ signs
            for factor in range(entries.shape[2]):
                derivatives = np.delete(entries, factor, axis=2).prod(axis=2) * signs * coefficients[is_selected, None]
                np.add.at(cofactors.ravel(), flat_indices[..., factor].ravel(), derivatives.ravel())
        energies = elements[:, 0].astype(cofactors.dtype)
        np.add.at(energies, samples, coefficients * ratios)
        return energies, np.bincount(samples, np.abs(correlator_ratios * ratios) ** 2, len(spins)), cofactors

    def _get_minor_indices(self, spins: np.ndarray, samples: np.ndarray, sites: np.ndarray) -> tuple[np.ndarray, ...]:
        """The rows and the columns of W, (flips, size) each, whose minor is the ratio for flipping `sites`."""
        if self._orbitals.form == "hopping":
            return sites, sites
        pair = sites, sites
        if self._orbitals.form == "paired":  # rows count the down spins, and columns the up spins
            is_up = spins[samples[:, None], sites] > 0
            up_counts = np.cumsum(spins > 0, axis=1)[samples[:, None], sites]
            pair = (sites - up_counts)[~is_up], (up_counts - 1)[is_up]
        return tuple((2 * index[..., None] + np.arange(2)).reshape(len(sites), -1) for index in pair)

    def _compute_correlator_ratios(self, spins: np.ndarray, samples: np.ndarray, sites: np.ndarray) -> np.ndarray:
        """The correlators after flipping each row of `sites` in its sample, over those before. `samples` ascends."""
        correlators = self._correlators
        if not correlators.factors:
            return np.ones(len(samples))
        flipped = np.pad(spins, ((0, 0), (0, 1)))[samples]
        flipped[np.arange(len(samples))[:, None], sites] *= -1
        flipped, ratios = np.ascontiguousarray(flipped[:, :-1]), np.empty(len(samples), complex)
        walker = correlators.create_walker(spins[0], depth=0)
        record = correlators.create_gradient_record(walker, len(self.flipped_sites))
        bounds = np.searchsorted(samples, np.arange(len(spins) + 1))
        for row, start, end in zip(spins, bounds, bounds[1:], strict=False):
            walker.spin[:-1] = row
            correlators.refresh_walker(walker, force=True)
            evaluate_connected_configurations(walker, flipped[start:end], ratios[start:end], record.activations)
        return ratios if ratios.imag.any() else ratios.real


@cache
def _expand_minor(size: int, is_pfaffian: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A determinant or Pfaffian as sum_t signs[t] prod_k A[rows[t, k], columns[t, k]]."""
    orders = np.array(list(_iter_matchings(tuple(range(size))) if is_pfaffian else permutations(range(size))))
    inversions = sum(orders[:, first] > orders[:, second] for first, second in combinations(range(size), 2))
    signs = (-1.0) ** np.asarray(inversions)
    return (signs, orders[:, ::2], orders[:, 1::2]) if is_pfaffian else (signs, np.sort(orders, axis=1), orders)


def _iter_matchings(indices: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Each perfect matching of `indices`, as its concatenated pairs."""
    if not indices:
        yield ()
    for position in range(1, len(indices)):
        for rest in _iter_matchings(indices[1:position] + indices[position + 1 :]):
            yield indices[0], indices[position], *rest
