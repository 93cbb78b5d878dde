"""The Gutzwiller-projected fermion factor. It takes orbitals and their response, and is independent of H0."""

import copy
from functools import cached_property
from typing import Any

import numpy as np

from ngvmc_cli.backends.cpu.factor import Factor, PackedSamples, write_real_and_imaginary
from ngvmc_cli.backends.cpu.kernels.couplings import ResponseTables
from ngvmc_cli.backends.cpu.kernels.fermions import HOPPING, PAIRED, PFAFFIAN, FermionState
from ngvmc_cli.backends.cpu.kernels.matrix_product import TILE_ROWS, TILE_VECTORS
from ngvmc_cli.backends.cpu.kernels.minors import fill_minors
from ngvmc_cli.backends.cpu.kernels.pivot import SCRATCH_ROWS
from ngvmc_cli.backends.cpu.kernels.walker import Walker
from ngvmc_cli.backends.cpu.packing import (
    ArrayLayout,
    allocate_block,
    get_lane_count,
    make_packed_layout,
    make_plain_layout,
    pack_array,
    round_up,
    unpack_array,
)
from ngvmc_cli.errors import StateError
from ngvmc_cli.states.occupation import (
    MAX_AMPLITUDE_RATIO,
    append_ghost_site,
    compute_ratio_matrix,
    draw_initial_spins,
    get_modes_with_ghost,
    get_site_modes,
    partition_modes,
)
from ngvmc_cli.states.orbitals import Orbitals

_FORMS = {"product": HOPPING, "hopping": HOPPING, "paired": PAIRED, "pfaffian": PFAFFIAN}
_REBUILD_DRIFT = {np.dtype(np.float32): 2e-4, np.dtype(np.float64): 1e-10}  # past this, W is rebuilt
_DIFFERENCE_STEP = 1e-5
_MIN_SITE_AMPLITUDE = 1e-6


def create_fermion_factor(
    orbitals: Orbitals, site_count: int, up_count: int | None, precision: type
) -> "FermionFactor | ProductFactor":
    if orbitals.form == "product" and np.abs(_get_spinors(orbitals.coefficients)).min() > _MIN_SITE_AMPLITUDE:
        return ProductFactor(orbitals)
    return FermionFactor(orbitals, site_count, up_count, precision)


def _get_spinors(orbitals: np.ndarray) -> np.ndarray:
    """The up and the down amplitude of orbital i on site i."""
    n = orbitals.shape[1]
    return orbitals[np.arange(2 * n).reshape(2, n), np.arange(n)]


class ProductFactor(Factor):
    """Fields alone give a product of one spinor for each site."""

    def __init__(self, orbitals: Orbitals) -> None:
        up, down = spinors = _get_spinors(orbitals.coefficients)
        self._lowering = down / up + 0j
        changes = [_get_spinors(response @ orbitals.coefficients) / spinors for response in orbitals.response]
        self._derivatives = np.array([(change[0] - change[1]) / 2 for change in changes]).reshape(-1, len(up))
        self.row_count, self.is_complex = len(changes), np.iscomplexobj(spinors)

    def get_site_factors(self) -> np.ndarray:
        return np.array([self._lowering, 1 / self._lowering])

    def compute_log_amplitudes(self, spins: np.ndarray) -> np.ndarray:
        return (spins < 0) @ np.log(self._lowering)

    def write_log_derivatives(self, samples: PackedSamples, real: np.ndarray, imaginary: np.ndarray | None) -> None:
        write_real_and_imaginary(self._derivatives @ samples.spins.T, real, imaginary)


class FermionFactor(Factor):
    """det U[occupied], or the Pfaffian whose square it is.

    If `up_count` is None, U includes the walker's ghost site, so that a single flip is a flip of two sites.
    """

    def __init__(self, orbitals: Orbitals, site_count: int, up_count: int | None, precision: type) -> None:
        self.orbitals, self._up_count, self._ghost_count = orbitals, up_count, int(up_count is None)
        self._site_count = site_count + self._ghost_count
        self._filled, self._physical_modes = orbitals.coefficients, np.arange(len(orbitals.coefficients))
        if up_count is None:
            self._filled = append_ghost_site(orbitals.form, orbitals.coefficients)
            self._physical_modes = get_modes_with_ghost(orbitals.form, site_count)
        self.dtype = orbitals.coefficients.dtype
        self.row_count, self.is_complex = len(orbitals.response), self.dtype.kind == "c"
        self._mode_count, self._occupied_count = self._filled.shape
        self._empty_count = self._mode_count - self._occupied_count
        self._stride = self._compute_row_stride()
        self._power = 0.5 if orbitals.form == "pfaffian" else 1.0
        self._modes_per_exchange = 4 if orbitals.form == "pfaffian" else 2  # modes that an exchange fills
        # A move costs in proportion to the pending modes; with too few, the update of W is memory-bound.
        self._max_pending = int(np.clip(self._occupied_count // 8, 32, 60))
        self._capacity = self._max_pending + SCRATCH_ROWS
        self.response = self._build_response_tables(np.result_type(precision, np.complex64))

    def _compute_row_stride(self) -> int:
        tile = TILE_VECTORS * get_lane_count(self.dtype)
        length = round_up(max(self._occupied_count, 1), tile)
        return length + tile * (length % (16 * tile) == 0)  # rows a power of two apart share their cache sets

    def to_single_precision(self) -> "FermionFactor":
        """The same factor, with its walkers' W in single precision."""
        variant = copy.copy(self)
        variant.dtype = np.dtype(np.complex64 if self.is_complex else np.float32)
        variant._stride = variant._compute_row_stride()
        return variant

    def _build_response_tables(self, dtype: np.dtype) -> ResponseTables:
        form, changes = self.orbitals.form, self.orbitals.response
        order = np.concatenate([modes.ravel() for modes in get_site_modes(form, self._site_count)])
        count = len(changes) if self.is_complex else -(-len(changes) // 2)
        tables = np.zeros((count, self._mode_count, self._mode_count), dtype)
        for k, change in enumerate(map(self._embed_response, changes)):
            target = tables[k] if self.is_complex else (tables.real, tables.imag)[k % 2][k // 2]
            target[:] = self._power * change[order].T
        return ResponseTables(tables, np.argsort(order).astype(np.uint32))

    def _embed_response(self, response: np.ndarray) -> np.ndarray:
        """One response matrix, with rows and columns of zeros for the ghost site."""
        if not self._ghost_count:
            return response
        embedded = np.zeros((self._mode_count, self._mode_count), response.dtype)
        embedded[np.ix_(self._physical_modes, self._physical_modes)] = response
        return embedded

    def _partition_modes(self, spins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return partition_modes(self.orbitals.form, np.append(spins, [1] * self._ghost_count))

    def get_layouts(self) -> list[ArrayLayout]:
        counts = self._mode_count, self._stride, self._capacity + 1, self._capacity
        return [
            *(make_plain_layout(n, np.uint32) for n in counts),
            make_packed_layout(self._capacity * self._stride, self.dtype),
        ]

    def count_unused_bytes(self, exchanges: int) -> int:
        """The trailing bytes of `get_layouts` that are unused while at most `exchanges` moves are pending."""
        return (self._capacity - exchanges * self._modes_per_exchange) * self._stride * self.dtype.itemsize

    def create_walker_fields(self, arrays: list[np.ndarray]) -> dict[str, Any]:
        rows = self._empty_count + 2
        memory, (matrix, start, row_mode, indices, numbers) = allocate_block(
            [
                make_packed_layout(rows * self._stride, self.dtype),
                *(make_plain_layout(count, np.uint32) for count in (self._mode_count, rows, max(rows, self._stride))),
                make_plain_layout(16 + TILE_ROWS * self._capacity, self.dtype),
            ]
        )
        shape = _FORMS[self.orbitals.form], self._site_count, self._empty_count, self._occupied_count, self._stride
        fields = [*shape, self._max_pending, matrix, start, row_mode, *arrays, indices, numbers, memory]
        return {"fermions": FermionState._make([*fields, self._up_count is None])}

    def refresh_walker(self, walker: Walker, force: bool) -> None:
        assert walker.fermions is not None
        if force or self.compute_drift(walker.fermions) > _REBUILD_DRIFT[walker.fermions.matrix.dtype]:
            self._rebuild_matrix(walker.fermions, walker.spin[:-1])

    def compute_drift(self, fermions: FermionState) -> float:
        """The error of W U[occupied] = U[empty], on one combination of the orbitals."""
        rows, columns = fermions.row_mode[: self._empty_count], fermions.column_mode[: self._occupied_count]
        residual = self._unpack_matrix(fermions) @ self._test_vector[columns] - self._test_vector[rows]
        return float(np.nan_to_num(np.abs(residual).max(initial=0), nan=np.inf))

    @cached_property
    def _test_vector(self) -> np.ndarray:
        return self._filled @ np.cos(np.arange(self._occupied_count) ** 2)

    def _unpack_matrix(self, fermions: FermionState) -> np.ndarray:
        return unpack_array(fermions.matrix).reshape(-1, self._stride)[: self._empty_count, : self._occupied_count]

    def _pack_matrix(self, fermions: FermionState, matrix: np.ndarray) -> None:
        padded = np.zeros((self._empty_count + 2, self._stride), self.dtype)
        padded[: self._empty_count, : self._occupied_count], padded[-1, 0] = matrix, 1
        pack_array(padded, fermions.matrix)

    def _rebuild_matrix(self, fermions: FermionState, spins: np.ndarray) -> None:
        empty, occupied = self._partition_modes(spins)
        matrix = compute_ratio_matrix(self._filled, empty, occupied, MAX_AMPLITUDE_RATIO)
        if matrix is None:
            raise StateError("mean_field: the projected state vanishes at a sampled configuration")
        self._pack_matrix(fermions, matrix)
        fermions.row_mode[: len(empty)], fermions.column_mode[: len(occupied)] = empty, occupied
        fermions.mode_column[empty] = 0
        fermions.mode_column[occupied] = columns = np.arange(len(occupied))
        fermions.row_offset[empty] = self._stride * np.arange(len(empty))
        fermions.row_offset[occupied] = self._stride * (len(empty) + 1) - columns

    def compute_log_modulus(self, spins: np.ndarray) -> float:
        """log |psi| of one configuration, at any size."""
        occupied = partition_modes(self.orbitals.form, spins)[1]
        return self._power * np.linalg.slogdet(self.orbitals.coefficients[occupied]).logabsdet

    def write_log_derivatives(self, samples: PackedSamples, real: np.ndarray, imaginary: np.ndarray | None) -> None:
        assert samples.gradient_record is not None
        traces = samples.gradient_record.couplings
        write_real_and_imaginary(
            (traces if self.is_complex else traces.view(float))[:, : self.row_count].T, real, imaginary
        )

    def compute_amplitudes(self, spins: np.ndarray) -> np.ndarray:
        """psi relative to one fixed configuration, zeros included."""
        return self._compute_minors(self._create_state(self._reference_spins), spins)

    def compute_amplitude_derivatives(self, spins: np.ndarray, reference: np.ndarray | None = None) -> np.ndarray:
        """Rows of d psi / d coupling, and last psi, each over psi at the reference or at that configuration.

        A minor is a polynomial in W, so a central difference along the exact dW is good to ten digits.
        """
        reference = self._reference_spins if reference is None else reference
        fermions = self._create_state(reference)
        psi, matrix = self._compute_minors(fermions, spins), self._unpack_matrix(fermions).copy()
        empty, occupied = self._partition_modes(reference)
        inverse, rows = np.linalg.inv(self._filled[occupied]), []
        for change in self._orbital_changes:
            derivative = (change[empty] - matrix @ change[occupied]) @ inverse
            step = _DIFFERENCE_STEP / max(np.abs(derivative).max(initial=0), 1e-100)
            perturbed = []
            for sign in (1, -1):
                self._pack_matrix(fermions, matrix + sign * step * derivative)
                perturbed.append(self._compute_minors(fermions, spins))
            at_reference = self._power * np.einsum("ab,ba", change[occupied], inverse)
            rows.append((perturbed[0] - perturbed[1]) / (2 * step) + at_reference * psi)
        return np.array([*rows, psi])

    @cached_property
    def _orbital_changes(self) -> list[np.ndarray]:
        return [self._embed_response(response) @ self._filled for response in self.orbitals.response]

    def _create_state(self, spins: np.ndarray) -> FermionState:
        fermions: FermionState = self.create_walker_fields(allocate_block(self.get_layouts())[1])["fermions"]
        self._rebuild_matrix(fermions, spins)
        return fermions

    @cached_property
    def _reference_spins(self) -> np.ndarray:
        """Of 20 configurations, the one of largest |psi|, so that minors relative to it stay small."""
        rng = np.random.default_rng(0)
        return max(
            (draw_initial_spins(self.orbitals, self._up_count, rng) for _ in range(20)), key=self.compute_log_modulus
        )

    def _compute_minors(self, fermions: FermionState, spins: np.ndarray) -> np.ndarray:
        size, out = 2 * self._site_count, np.empty(len(spins), self.dtype)
        if self._ghost_count:
            spins = np.pad(spins, ((0, 0), (0, 1)), constant_values=1)  # as in `_partition_modes`
        fill_minors(fermions, spins, np.empty((2, size), np.int64), np.empty((size, size), self.dtype), out)
        return out
