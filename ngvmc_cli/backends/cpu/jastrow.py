"""The Jastrow factor exp(1/2 sum_{i != j} v_ij s_i s_j), with one v for each distance."""

from typing import Any

import numpy as np

from ngvmc_cli.backends.cpu.factor import Factor, PackedSamples
from ngvmc_cli.backends.cpu.kernels.gradients import compute_jastrow_gradient
from ngvmc_cli.backends.cpu.kernels.jastrow import JastrowState
from ngvmc_cli.backends.cpu.kernels.simd import DOUBLES_PER_REGISTER
from ngvmc_cli.backends.cpu.kernels.walker import Walker
from ngvmc_cli.backends.cpu.packing import ArrayLayout, allocate_aligned, make_packed_layout, pack_array, round_up
from ngvmc_cli.system.lattice import Lattice

_MAX_FIELD = 50  # keeps products of exp(2 f) in range


class JastrowFactor(Factor):
    def __init__(self, values: np.ndarray, lattice: Lattice) -> None:
        self._lattice, self.row_count, n = lattice, len(values), lattice.site_count
        self._potential = np.append(values, 0.0)[lattice.distance_shell]
        self._exponentiated = bool(np.abs(self._potential).sum(axis=1).max() < _MAX_FIELD)
        self._width = round_up(n + 1, DOUBLES_PER_REGISTER)
        padded = np.pad(self._potential, ((0, 1), (0, self._width - n)))
        self._table, self._inverse = (
            pack_array(
                self._encode_exponents(factor * padded), allocate_aligned(make_packed_layout(padded.size, float))
            )
            for factor in (4, -4)
        )

    def _encode_exponents(self, exponents: np.ndarray) -> np.ndarray:
        return np.exp(exponents) if self._exponentiated else exponents

    def get_layouts(self) -> list[ArrayLayout]:
        return [make_packed_layout(self._width, float)]

    def create_walker_fields(self, arrays: list[np.ndarray]) -> dict[str, Any]:
        return {"jastrow": JastrowState(self._exponentiated, self._table, self._inverse, *arrays)}

    def refresh_walker(self, walker: Walker, force: bool) -> None:
        assert walker.jastrow is not None
        field = np.zeros(self._width)
        field[: len(self._potential)] = 2 * self._potential @ walker.spin[:-1]
        pack_array(self._encode_exponents(field), walker.jastrow.field)

    def compute_log_amplitudes(self, spins: np.ndarray) -> np.ndarray:
        return 0.5 * np.einsum("si,si->s", spins @ self._potential, spins)

    def write_log_derivatives(self, samples: PackedSamples, real: np.ndarray, imaginary: np.ndarray | None) -> None:
        width = samples.packed_spins.shape[1]
        scratch = allocate_aligned(((self._lattice.site_count + 1, width), real.dtype))
        compute_jastrow_gradient(
            samples.packed_spins, *self._lattice.pairs_by_distance, scratch, real.reshape(-1, width)
        )
