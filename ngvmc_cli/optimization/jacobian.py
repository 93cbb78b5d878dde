"""The log-derivatives O[row, sample] of a set of samples, as a linear map."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.factor import PackedSamples
from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.optimization.gram import assemble_symmetric_matrix
from ngvmc_cli.optimization.parameter_blocks import compute_factored_derivatives
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.states.image_tables import Array, download_array


def _combine_complex(real: np.ndarray, imaginary: np.ndarray | None = None) -> np.ndarray:
    if imaginary is None or not len(imaginary):
        return np.ascontiguousarray(real)
    combined = real.astype(np.result_type(real, np.complex64))
    combined.imag[: len(imaginary)] = imaginary
    return combined


def _multiply_matrices(matrix: np.ndarray, other: np.ndarray) -> np.ndarray:
    """matrix @ other in the precision of the matrix, which is never converted."""
    if np.iscomplexobj(other) and not np.iscomplexobj(matrix):
        return _multiply_matrices(matrix, other.real) + 1j * _multiply_matrices(matrix, other.imag)
    return download_array(matrix @ np.asarray(other.astype(matrix.dtype), like=matrix))


def convert_to_real(rows: Array, first_complex_row: int) -> Array:
    """(real parameters, 2 x samples): the map to the real and then the imaginary parts of the samples."""
    row_count, sample_count = rows.shape
    out = np.empty_like(rows, rows.real.dtype, shape=(2 * row_count - first_complex_row, 2 * sample_count))
    out[:row_count, :sample_count], out[:row_count, sample_count:] = rows.real, rows.imag
    complex_rows = rows[first_complex_row:]
    out[row_count:, :sample_count], out[row_count:, sample_count:] = -complex_rows.imag, complex_rows.real
    return out


@dataclass
class Jacobian:
    """The rows of a factored block, O[(a, i)] = slopes[a] spins[i], are stored as those two arrays."""

    dense: Array  # (rows, samples): every other row, on any device
    slopes: np.ndarray  # (hidden or 0, samples)
    spins: np.ndarray  # (N + 1, samples), with a row of ones for the bias
    factored_rows: slice  # their range among all rows

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> "Jacobian":
        """A real or complex (rows, samples) array, with no factored rows. It is not copied."""
        ones = np.ones((1, matrix.shape[1]), matrix.real.dtype)
        return cls(matrix, ones[:0], ones, slice(0, 0))

    @classmethod
    def from_samples(cls, state: Wavefunction, samples: PackedSamples, is_factored: bool) -> "Jacobian":
        if state.ansatz.is_projected and samples.gradient_record:
            return cls.from_matrix(
                np.ascontiguousarray(samples.gradient_record.couplings.T, like=samples.gradient_record.couplings)
            )
        if not is_factored:
            return cls.from_matrix(_combine_complex(*state.compute_log_derivatives(samples)))
        factor, rows, slope_parts = compute_factored_derivatives(state, samples)
        stored = _combine_complex(*state.compute_log_derivatives(samples, skip=factor))
        spins = samples.packed_spins.reshape(state.ansatz.site_count + 1, -1)[:, : len(samples.spins)]
        slopes = _combine_complex(*(part.astype(spins.dtype, copy=False) for part in slope_parts))
        return cls(stored, slopes, spins, rows)

    @classmethod
    def concatenate(cls, parts: list["Jacobian"]) -> "Jacobian":
        stored, slopes, spins = (
            np.hstack([getattr(part, name) for part in parts]) for name in ("dense", "slopes", "spins")
        )
        return cls(stored, slopes, spins, parts[0].factored_rows)

    def _upload_array(self, array: np.ndarray) -> Array:
        return np.asarray(array, like=self.dense)

    def _split_rows(self, by_row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        factored = by_row[self.factored_rows].reshape(len(self.slopes), len(self.spins))
        return np.delete(by_row, self.factored_rows), factored

    def _merge_rows(self, stored: np.ndarray, factored: np.ndarray) -> np.ndarray:
        start = self.factored_rows.start
        return np.concatenate([np.zeros(0), stored[:start], factored.ravel(), stored[start:]])

    def scale_samples(self, factors: np.ndarray) -> None:
        """Multiply each sample's column by its factor, in place."""
        self.dense *= self._upload_array(factors.astype(self.spins.dtype))
        self.slopes = self.slopes * factors.astype(self.spins.dtype)

    def subtract_means(self, means: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Subtract outer(means, factors) from the stored rows, in place. Return the means of the factored rows."""
        stored, factored = self._split_rows(means)
        offsets = (stored if np.iscomplexobj(self.dense) else stored.real).astype(self.dense.dtype)
        self.dense -= np.outer(self._upload_array(offsets), self._upload_array(factors.astype(self.spins.dtype)))
        return self._merge_rows(0 * stored, factored)

    def apply_forward(self, by_row: np.ndarray) -> np.ndarray:
        """The change of log psi at each sample."""
        stored, factored = self._split_rows(by_row)
        return _multiply_matrices(self.dense.T, stored) + (
            _multiply_matrices(self.spins.T, factored.T) * self.slopes.T
        ).sum(axis=1)

    def apply_adjoint(self, by_sample: np.ndarray) -> np.ndarray:
        """The sum over samples of conj(O) y."""
        conjugate = by_sample.conj()
        return self._merge_rows(
            _multiply_matrices(self.dense, conjugate), _multiply_matrices(self.spins, (self.slopes * conjugate).T).T
        ).conj()

    def sum_squares(self) -> np.ndarray:
        """The sum over samples of |O|^2."""
        stored, slopes = (download_array(np.square(np.abs(part)).sum(axis=1)) for part in (self.dense, self.slopes))
        return self._merge_rows(stored, np.repeat(slopes, len(self.spins)))

    def compute_gram_matrix(self, weights: np.ndarray, first_complex_row: int, workers: Workers) -> Array:
        """J diag(weights) J^T for the real map J from parameters to the real, then any imaginary, parts of samples.

        The weights of factored rows must be constant within each hidden unit. The result is float64.
        Collective: every rank must hold the same Jacobian.
        """
        stored_scale, factored_scale = (np.sqrt(part).astype(self.spins.dtype) for part in self._split_rows(weights))
        stored, slopes = self.dense * self._upload_array(stored_scale[:, None]), self.slopes * factored_scale[:, :1]
        is_complex = np.iscomplexobj(stored) or np.iscomplexobj(slopes)

        def to_real(rows: np.ndarray, first_complex: int) -> np.ndarray:
            return convert_to_real(rows, first_complex) if is_complex else rows

        is_holomorphic = first_complex_row < len(weights)
        stored = to_real(stored, first_complex_row if is_holomorphic else len(stored))
        if not isinstance(stored, np.ndarray):  # a GPU repeats the product faster than ranks exchange tiles
            return (stored.T @ stored).astype(float)
        slopes, spins = (to_real(slopes, 0 if is_holomorphic else len(slopes)), np.tile(self.spins, 1 + is_complex))

        def compute_tile(rows: slice, columns: slice) -> np.ndarray:
            if not len(slopes):
                return stored[:, rows].T @ stored[:, columns]
            tile = slopes[:, rows].T.copy() @ slopes[:, columns]
            tile *= spins[:, rows].T.copy() @ spins[:, columns]
            return tile + stored[:, rows].T @ stored[:, columns] if len(stored) else tile

        return assemble_symmetric_matrix(compute_tile, stored.shape[1], workers)


class WeightedPart(NamedTuple):
    """M samples from any distribution. Over all parts, sum(weights f) / sum(weights) estimates <f>."""

    jacobian: Jacobian
    local_energies: np.ndarray  # (M,), with any constant offset
    weights: np.ndarray  # (M,), non-negative, in any common unit
