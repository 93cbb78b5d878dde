"""The basis of a symmetry sector, and operators on it.

A vector holds c_r = sqrt(orbit size) psi(r) for each representative r, so that it has the norm of psi.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.kernels import orbits
from ngvmc_cli.backends.cpu.kernels.orbits import CHARACTER_BITS, GroupImages, OffDiagonal, PatternIndex, SparseRows
from ngvmc_cli.errors import InputError
from ngvmc_cli.exact.state_vector import map_in_threads
from ngvmc_cli.system.flip_table import build_flip_table
from ngvmc_cli.system.operators import OperatorTable, sum_operators
from ngvmc_cli.system.sectors import SymmetrySector

MAX_SITES = 62 - CHARACTER_BITS
MAX_STATES = 2**30

_BLOCK_ELEMENTS = 2**21  # of the scratch arrays for one block of rows


class EmptySectorError(InputError):
    """No configuration has an amplitude in the sector."""


def estimate_basis_size(site_count: int, up_counts: range, sector: SymmetrySector | None) -> int:
    """The configurations per group element, which large bases exceed by little. Raises InputError past the limits."""
    if site_count > MAX_SITES:
        raise InputError(f"lattice: exact diagonalisation is limited to {MAX_SITES} sites, not {site_count}")
    size = sum(math.comb(site_count, count) for count in up_counts) // (len(sector.characters) if sector else 1) + 1
    if size > MAX_STATES:
        raise InputError(
            f"lattice: this sector of {site_count} sites has about {size:.2g} states, and exact diagonalisation is "
            f"limited to {MAX_STATES:.2g}; use a smaller cluster, or more symmetries in [projection]"
        )
    return size


class SectorBasis:
    """The orbits of the configurations whose number of up spins is in `up_counts`. No sector means no symmetry."""

    def __init__(self, site_count: int, up_counts: range, sector: SymmetrySector | None) -> None:
        capacity = int(1.2 * estimate_basis_size(site_count, up_counts, sector)) + 1024
        self.site_count, self._up_counts, self._sector = site_count, up_counts, sector
        self.permutations = sector.permutations if sector else np.arange(site_count, dtype=np.int32)[None]
        self.spin_flips = sector.spin_flips if sector else np.ones(1, np.int8)
        characters = sector.characters if sector else np.ones(1, complex)
        angles = np.round(np.angle(characters) / (2 * np.pi), 9) % 1
        _, first, character_indices = np.unique(angles.round(8), return_index=True, return_inverse=True)
        self.characters = characters[first] if characters.imag.any() else characters[first].real
        of_zero = np.where(self.spin_flips < 0, 2**site_count - 1, 0) << CHARACTER_BITS | character_indices
        self.group = GroupImages(of_zero, np.ascontiguousarray(2**CHARACTER_BITS << self.permutations.T.astype(int)))

        limits = np.array([up_counts[0], up_counts[-1], up_counts.step])
        bounds = np.empty((site_count + 1, len(of_zero)), np.int64)
        self.size = capacity
        while True:
            patterns, stabilizer_sizes = np.empty(self.size, np.int64), np.empty(self.size, np.int32)
            self.size = orbits.enumerate_orbits(self.group, limits, bounds, patterns, stabilizer_sizes)
            if self.size <= len(patterns):
                break
        if self.size == 0:
            raise EmptySectorError("projection: this cluster has no state in this sector; choose another")
        self.patterns = patterns[: self.size]
        self.norms = np.sqrt(len(of_zero) / stabilizer_sizes[: self.size])
        shift = (int(self.patterns[-1]) // (2 * self.size)).bit_length()
        starts = np.searchsorted(self.patterns, np.arange((self.patterns[-1] >> shift) + 3) << shift)
        self.index = PatternIndex(self.patterns, shift, starts.astype(np.int32))

    def list_all_orbits(self) -> tuple[np.ndarray, np.ndarray]:
        """The patterns and norms of every orbit of the group, also of those on which the sector has no amplitude."""
        if self._sector is None or len(self.characters) == 1:
            return self.patterns, self.norms
        trivial = replace(self._sector, characters=np.ones_like(self._sector.characters))
        basis = SectorBasis(self.site_count, self._up_counts, trivial)
        return basis.patterns, basis.norms

    def compute_amplitudes(self, vector: np.ndarray, patterns: np.ndarray) -> np.ndarray:
        """psi of any configurations, given as bit patterns in which bit i is set when spin i is up."""
        located = np.empty((len(patterns), 2), np.int64)
        images = np.empty_like(self.group.of_zero)
        orbits.find_orbits(self.group, self.index, np.ascontiguousarray(patterns, np.int64), images, located)
        orbit, character = located.T
        return np.where(orbit < 0, 0, self.characters[character].conj() * vector[orbit] / self.norms[orbit])

    def symmetrize_operator(self, operator: OperatorTable) -> OperatorTable:
        """The average over the group, which has the same expectation value in every state of the sector."""
        images = map(operator.transform, self.permutations, self.spin_flips)
        return sum_operators(images).scale(1 / len(self.permutations))


class _Block(NamedTuple):
    diagonal: np.ndarray
    off_diagonal: SparseRows


class SectorOperator:
    """A Hermitian operator that commutes with the sector's group. Elements that leave the basis are dropped.

    A stored element takes five bytes: its column, and a code for its value times a conjugate character.
    Operators with more than 256 such products need a wider code.
    """

    def __init__(self, basis: SectorBasis, operator: OperatorTable, threads: int = 1) -> None:
        self._basis, self._threads = basis, threads
        table = build_flip_table(operator)
        start = table.entry_bounds[1]
        self._diagonal = table.entry_sites[:start], np.ascontiguousarray(table.entry_values[:start].real)
        entry_values = table.entry_values[start:]
        values, indices = np.unique(entry_values, return_inverse=True)
        codes = np.where(entry_values == 0, -1, indices.reshape(entry_values.shape) * len(basis.characters))
        self._values = np.outer(values, basis.characters.conj()).ravel()
        self.dtype = self._values.dtype
        site_images = np.vstack([basis.group.of_site, np.zeros_like(basis.group.of_zero)])  # site -1 is padding
        masks = np.bitwise_xor.reduce(site_images[table.flipped_sites[1:]], axis=1)
        self._off_diagonal = OffDiagonal(masks, table.entry_bounds[1:] - start, table.entry_sites[start:], codes)
        block_size = _BLOCK_ELEMENTS // max(len(codes), 16) + 1
        self._slices = [slice(first, first + block_size) for first in range(0, basis.size, block_size)]
        self._blocks: list[_Block] = []

    def store_matrix(self) -> None:
        """Build the rows once. Otherwise each multiplication builds them again, and needs no memory for them."""
        self._blocks = map_in_threads(self._build_block, self._slices, self._threads)

    def apply(self, vector: np.ndarray, out: np.ndarray, out_scale: float = 0.0) -> np.ndarray:
        """Overwrite `out` with O vector + out_scale out, and return it."""
        amplitudes = self._convert_vector(vector)

        def multiply_block(index: int) -> None:
            rows = self._slices[index]
            block = self._blocks[index] if self._blocks else self._build_block(rows)
            out[rows] = self._multiply_block(block, rows, amplitudes) + (out_scale * out[rows] if out_scale else 0)

        map_in_threads(multiply_block, range(len(self._slices)), self._threads)
        return out

    def multiply_rows(self, vector: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """(O vector)[rows], at the cost of these rows."""
        return self._multiply_block(self._build_block(rows), rows, self._convert_vector(vector))

    def _convert_vector(self, vector: np.ndarray) -> np.ndarray:
        if vector.shape != (self._basis.size,):
            raise ValueError(f"vector has shape {vector.shape}, and the basis has {self._basis.size} states")
        return np.divide(vector, self._basis.norms, dtype=np.result_type(vector, self.dtype))

    def _multiply_block(self, block: _Block, rows: slice | np.ndarray, amplitudes: np.ndarray) -> np.ndarray:
        result = block.diagonal * amplitudes[rows]
        orbits.multiply_rows(block.off_diagonal, self._values, amplitudes, result)
        return result * self._basis.norms[rows]

    def _build_block(self, rows: slice | np.ndarray) -> _Block:
        basis, patterns = self._basis, self._basis.patterns[rows]
        diagonal, row_starts = np.empty(len(patterns)), np.empty(len(patterns) + 1, np.int64)
        orbits.sum_diagonal(patterns, *self._diagonal, diagonal)
        columns, codes = np.empty((2, len(patterns) * len(self._off_diagonal.entry_codes)), np.int64)
        images, out = np.empty_like(basis.group.of_zero), SparseRows(row_starts, columns, codes)
        orbits.build_rows(basis.group, basis.index, self._off_diagonal, patterns, images, out)
        count, code_type = row_starts[-1], np.min_scalar_type(max(len(self._values) - 1, 0))
        compact = SparseRows(row_starts, columns[:count].astype(np.uint32), codes[:count].astype(code_type))
        return _Block(diagonal, compact)
