"""The RBM factor prod_{g, a} cosh(bias[a] + sum_i weights[a, i] s[g(i)]), and the visible bias.

A *unit* is one pair (g, a), numbered with a fastest. `filters` is (hidden, N + 1): the weights, then the bias.
"""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ngvmc_cli.backends.cpu.factor import Factor, PackedSamples, write_real_and_imaginary
from ngvmc_cli.backends.cpu.kernels.gradients import SITE_BLOCK, compute_rbm_gradient
from ngvmc_cli.backends.cpu.kernels.rbm import LogRbmState, RbmState
from ngvmc_cli.backends.cpu.kernels.walker import Walker
from ngvmc_cli.backends.cpu.packing import (
    ArrayLayout,
    allocate_aligned,
    get_lane_count,
    make_packed_layout,
    make_plain_layout,
    pack_array,
    round_up,
)
from ngvmc_cli.states.rbm_network import RbmNetwork, sum_log_cosh

# The relative error of a factor grows as exp(4 x the range of a filter's weights).
_MAX_WEIGHT_RANGE = {np.dtype(np.float32): 2.0, np.dtype(np.float64): 5.5}
_BLOCK_SIZES = 128, 64, 32  # shorter ones keep larger weights in range, for a little more time
_MAX_SITE_SUM = 30  # of the weights that act on one site
_MIN_ABS_COSH = 1e-3


@lru_cache(maxsize=1)
def _build_group_blocks(network: RbmNetwork) -> np.ndarray:
    """The group in the order in which `compute_rbm_gradient` reads it. Site N stands for the bias."""
    extra = round_up(network.site_count + 1, SITE_BLOCK) - network.site_count
    padded = np.pad(network.group, ((0, 0), (0, extra)), constant_values=network.site_count)
    return np.ascontiguousarray(padded.reshape(len(padded), -1, SITE_BLOCK).transpose(1, 0, 2), np.uint32)


@lru_cache(maxsize=2)  # one width for each precision
def _find_distinct_vectors(network: RbmNetwork, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct SIMD vectors among all sites' weight indices, and which of them make up each site's."""
    padded, key = round_up(network.unit_count, 2 * width), np.dtype((np.void, 8 * width))
    ids: dict[bytes, int] = {}
    offsets = np.empty((network.site_count + 1, padded // width), np.uint32)
    for site, row in enumerate(offsets):
        row[:] = [ids.setdefault(v, len(ids)) for v in network.get_weight_indices(site, padded).view(key).tolist()]
    return np.frombuffer(b"".join(ids), int).reshape(-1, width), offsets


def create_rbm_factor(network: RbmNetwork, filters: np.ndarray, precision: type) -> "RbmFactor":
    """The fastest form that the weights allow: products in `precision`, or in double precision, or logarithms."""
    filters = filters.copy()
    if network.magnetization is not None:  # at fixed Sz the mean weight acts as a bias, where it is harmless
        mean = filters[:, :-1].mean(axis=1)
        filters[:, :-1] -= mean[:, None]
        filters[:, -1] += network.magnetization * mean
    real: np.dtype
    for real in dict.fromkeys([np.dtype(precision), np.dtype(np.float64)]):
        if block := _select_block_size(network, filters, real):
            return ProductRbmFactor(network, filters, real, block)
    return RbmFactor(network, filters)


def _select_block_size(network: RbmNetwork, filters: np.ndarray, real: np.dtype) -> int:
    """The largest block size whose products neither overflow nor lose precision, or 0."""
    weights, bias, log_max = filters[:, :-1], filters[:, -1], 0.9 * np.log(float(np.finfo(real).max))
    if (
        np.ptp(np.pad(weights.real, ((0, 0), (0, 1))), axis=1).max() > _MAX_WEIGHT_RANGE[real]
        or 4 * (np.abs(filters.real).sum(axis=1) + 2 * np.abs(weights.real).max(axis=1)).max() > log_max  # for |x A|^2
        or np.abs(np.cosh(bias)).min() < _MIN_ABS_COSH
    ):
        return 0
    indices, offsets = _find_distinct_vectors(network, get_lane_count(real))
    table = np.append(filters, 0)[indices]
    if np.abs(table.real.sum(axis=1)[offsets].sum(axis=1)).max() >= _MAX_SITE_SUM:
        return 0

    def is_in_range(part: np.ndarray) -> bool:
        sums, moduli = (np.einsum("svl->sl", values[part]) for values in (table.real, np.abs(table)))
        return 4 * (np.abs(sums) + moduli).max() <= log_max

    for block in _BLOCK_SIZES:
        if all(map(is_in_range, np.split(offsets, range(block, offsets.shape[1], block), axis=1))):
            return block
    return 0


class RbmFactor(Factor):
    """The network in logarithms, which holds for any weights."""

    def __init__(self, network: RbmNetwork, filters: np.ndarray) -> None:
        self.network, self.filters = network, filters
        self.row_count, self.is_complex = filters.size, np.iscomplexobj(filters)

    @cached_property
    def _weights(self) -> np.ndarray:
        flat, network = np.append(self.filters, 0), self.network
        return np.array(
            [flat[network.get_weight_indices(site, network.unit_count)] for site in range(network.site_count + 1)]
        )

    @cached_property
    def _complex_weights(self) -> np.ndarray:
        return self._weights.astype(complex)

    def _compute_angles(self, spins: np.ndarray) -> np.ndarray:
        """theta of one configuration, or of a row of them."""
        if spins.ndim == 1:
            return self.network.compute_angles(self.filters, spins)
        return spins @ self._weights[:-1] + np.tile(self.filters[:, -1], len(self.network.group))

    def get_layouts(self) -> list[ArrayLayout]:
        return [make_plain_layout(self.network.unit_count, complex)]

    def create_walker_fields(self, arrays: list[np.ndarray]) -> dict[str, Any]:
        return {"log_rbm": LogRbmState(self._complex_weights, *arrays)}

    def refresh_walker(self, walker: Walker, force: bool) -> None:
        assert walker.log_rbm is not None
        walker.log_rbm.angles[:] = self._compute_angles(walker.spin[:-1])

    def compute_log_amplitudes(self, spins: np.ndarray) -> np.ndarray:
        return sum_log_cosh(self._compute_angles(spins))

    def _get_activations(self, samples: PackedSamples) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each part of p = (1 + tanh theta) / 2, real then imaginary: (samples, numbers), and unit indices."""
        angles = self._compute_angles(samples.spins)
        signs = np.where(angles.real > 0, 1, -1)
        decay = np.exp(-2 * (angles * signs))  # cannot overflow
        values = np.where(signs > 0, 1, decay) / (1 + decay)
        parts = (values.real, values.imag)[: 1 + self.is_complex]
        return [(np.ascontiguousarray(part), np.arange(self.network.unit_count)) for part in parts]

    def compute_tanh(self, samples: PackedSamples) -> list[np.ndarray]:
        """The real and, if any, the imaginary part of tanh theta: (units, samples)."""
        parts = zip(self._get_activations(samples), (1, 0), strict=False)
        return [2 * values[:, indices].T - one for (values, indices), one in parts]

    def write_log_derivatives(self, samples: PackedSamples, real: np.ndarray, imaginary: np.ndarray | None) -> None:
        network, spins, width = self.network, samples.packed_spins, samples.packed_spins.shape[1]
        site_tile, unit_tile = (
            allocate_aligned(((n, width), real.dtype)) for n in (network.site_count + 1, 2 * len(network.group))
        )
        parts = zip(self._get_activations(samples), (1.0, 0.0), (real, imaginary), strict=False)
        for (values, indices), one, out in parts:
            assert out is not None
            indices = np.ascontiguousarray(indices.reshape(-1, network.hidden_count).T, np.uint32)
            compute_rbm_gradient(
                spins,
                _build_group_blocks(network),
                values,
                indices,
                one,
                (site_tile, unit_tile),
                out.reshape(-1, width),
            )


class ProductRbmFactor(RbmFactor):
    """The same network, sampled through the products of `kernels.rbm`."""

    def __init__(self, network: RbmNetwork, filters: np.ndarray, real: np.dtype, block: int) -> None:
        super().__init__(network, filters)
        self._block = block
        self._dtype = np.result_type(real, np.complex64 if self.is_complex else real)
        self._width = get_lane_count(real)
        indices, self._offsets = _find_distinct_vectors(network, self._width)
        self._padded_units = self._offsets.shape[1] * self._width
        rounded = np.exp(4 * np.append(filters, 0)).astype(self._dtype)
        self._table = pack_array(rounded[indices], allocate_aligned(make_packed_layout(indices.size, self._dtype)))
        # c comes from the rounded table, so that the ratios are those of one state
        logs = np.log(rounded[:-1].astype(filters.dtype)).reshape(filters.shape)[:, :-1]
        logs += 2j * np.pi * np.round((4 * filters[:, :-1] - logs).imag / (2 * np.pi)) if self.is_complex else 0
        self._constants = np.exp(-0.5 * logs.sum(axis=0)[network.inverse_group].sum(axis=0))

    def get_site_factors(self) -> np.ndarray:
        return self._constants

    def get_layouts(self) -> list[ArrayLayout]:
        return 2 * [make_packed_layout(self._padded_units, self._dtype)]

    def create_walker_fields(self, arrays: list[np.ndarray]) -> dict[str, Any]:
        return {"rbm": RbmState(self._table, self._offsets, self._block, *arrays)}

    def refresh_walker(self, walker: Walker, force: bool) -> None:
        assert walker.rbm is not None
        odds = np.zeros(self._padded_units, self.filters.dtype)
        odds[: self.network.unit_count] = np.exp(2 * self._compute_angles(walker.spin[:-1]))
        pack_array(odds, walker.rbm.odds)
        pack_array(odds / (1 + odds), walker.rbm.activation)

    def _get_activations(self, samples: PackedSamples) -> list[tuple[np.ndarray, np.ndarray]]:
        if samples.gradient_record is None:
            return super()._get_activations(samples)
        values = samples.gradient_record.activations.reshape(len(samples.spins), -1)
        units = np.arange(self.network.unit_count)
        if not self.is_complex:
            return [(values, units)]
        indices = units + units // self._width * self._width
        return [(values, indices), (values, indices + self._width)]


class VisibleBiasFactor(Factor):
    """exp(sum_i a[orbit of i] s_i)"""

    def __init__(self, values: np.ndarray, orbit: np.ndarray) -> None:
        self._bias, self._members = values[orbit], (np.arange(len(values))[:, None] == orbit).astype(np.float32)
        self.row_count, self.is_complex = len(values), np.iscomplexobj(values)

    def get_site_factors(self) -> np.ndarray:
        return np.exp(np.outer([-2, 2], self._bias))

    def compute_log_amplitudes(self, spins: np.ndarray) -> np.ndarray:
        return spins @ self._bias

    def write_log_derivatives(self, samples: PackedSamples, real: np.ndarray, imaginary: np.ndarray | None) -> None:
        write_real_and_imaginary(self._members @ samples.spins.T, real, None)
