"""Evaluates a projected pair determinant on the GPU. Derivatives stay in device memory."""

import threading
from typing import Any

import cupy
import numpy as np

from ngvmc_cli.backends.cuda.kernels import create_kernels
from ngvmc_cli.errors import InputError
from ngvmc_cli.states.image_tables import ImageTables, ImageValues, select_flips

_BATCH_BYTES = 2**32
_WARP_SIZE, _BLOCK_SIZE = 32, 128
_IMAGES_PER_CHUNK = 32
_DEVICE_SLOTS = threading.Semaphore(2)  # one thread prepares a batch while another's runs, and memory stays bounded


def require_gpu() -> None:
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise InputError(f"--device cuda: no usable GPU ({error}); use --device cpu") from None


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


class CudaImageEvaluator:
    def __init__(self, tables: ImageTables, precision: type) -> None:
        assert tables.pair_matrix is not None and not tables.is_pfaffian
        self._tables, self._real_type = tables, precision
        complex_type: Any = np.result_type(precision, np.complex64).type
        self._complex_type = complex_type
        self._matrix_type = complex_type if np.iscomplexobj(tables.pair_matrix) else precision
        self._kernels = create_kernels(tables.site_count // 2, self._matrix_type, complex_type)
        images, site_count = tables.images, tables.site_count
        self._pairs = cupy.asarray(tables.pair_matrix.ravel(), self._matrix_type)
        self._spin_flips, self._coefficients = (
            cupy.asarray(images.spin_flips, np.int8),
            cupy.asarray(tables.coefficients),
        )
        self._permutations = cupy.asarray(images.permutations, np.int16)
        self._inverses = cupy.asarray(images.permutations.argsort(axis=1), np.int16)
        self._slot_shifts = cupy.asarray((images.spin_flips < 0)[:, None] * (site_count // 2), np.int16)
        with np.errstate(over="ignore"):
            self._table = cupy.asarray(tables.unit_table.T.astype(complex_type).ravel())
        weights = np.ascontiguousarray(np.vstack([tables.weights, tables.field]).T, complex_type)
        self._weights, self._biases = cupy.asarray(weights.view(precision)), cupy.asarray(tables.biases, complex_type)

    def evaluate(self, spins: np.ndarray, flips: np.ndarray, conserves_sz: bool, with_derivatives: bool) -> ImageValues:
        """As `CpuImageEvaluator.evaluate`."""
        assert conserves_sz
        site_count, tables = self._tables.site_count, self._tables
        numbers = len(tables.images) * (site_count**2 // 2 + len(flips) + 4 * site_count + 16 * len(tables.biases))
        size = int(np.clip(_BATCH_BYTES // (numbers * np.dtype(self._matrix_type).itemsize), 1, 2**15))
        with _DEVICE_SLOTS:
            starts = range(0, len(spins), size)
            batches = [self._evaluate_batch(spins[start : start + size], flips, with_derivatives) for start in starts]
            parts = [cupy.concatenate(part) for part in zip(*batches, strict=True)]
            return ImageValues._make([*map(cupy.asnumpy, parts[:3]), *parts[3:]])

    def _evaluate_batch(self, spins: np.ndarray, flips: np.ndarray, with_derivatives: bool) -> tuple[Any, ...]:
        (count, site_count), image_count, kernels = spins.shape, len(self._tables.images), self._kernels
        n, complex_type = site_count // 2, self._complex_type
        order = np.argsort(-spins, axis=1, kind="stable")
        slots = order.argsort(axis=1)
        order_signs = 1 - 2 * ((order[:, :n].sum(axis=1) - n * (n - 1) // 2) % 2)
        counts, listed, flipped_sites = select_flips(spins, flips, conserves_sz=True)
        exchanges = np.take_along_axis(slots[:, None], flipped_sites, axis=2) % n
        exchanges = cupy.asarray(exchanges, np.int32)

        operations = cupy.arange(image_count)[:, None]
        sites = self._permutations[
            operations, cupy.asarray(order, np.int16)[:, (cupy.arange(site_count) + self._slot_shifts) % site_count]
        ].ravel()
        image_slots = (cupy.asarray(slots, np.int16)[:, self._inverses] + self._slot_shifts) % site_count
        shapes = n * site_count, n, listed.shape[1]
        tableaus, pivots, ratios = (cupy.empty(count * image_count * size, self._matrix_type) for size in shapes)
        launch = kernels.eliminate[(image_count, count), _divide_up(site_count, _WARP_SIZE) * _WARP_SIZE]
        launch(self._pairs, sites, self._spin_flips, exchanges, tableaus, pivots, ratios)

        image_spins = 1 - 2 * (image_slots >= n).astype(self._real_type)
        sums = (image_spins.reshape(-1, site_count) @ self._weights).view(complex_type).reshape(count, image_count, -1)
        angles = sums[..., :-1] + self._biases
        odds = cupy.exp(2 * angles)
        logs = (cupy.log(1 + odds) - sums[..., :-1]).sum(axis=2, dtype=complex) + sums[..., -1]
        logs += cupy.log(pivots.astype(complex_type)).reshape(count, image_count, n).sum(axis=2, dtype=complex)
        log_scales = logs.real.max(axis=1)
        amplitudes = cupy.exp(logs - log_scales[:, None]) * self._coefficients * cupy.asarray(order_signs)[:, None]
        values, densities = cupy.zeros((count, 1 + len(flips)), complex), cupy.zeros((count, 1 + len(flips)))
        values[:, 0], densities[:, 0] = amplitudes.sum(axis=1), (abs(amplitudes) ** 2).sum(axis=1)
        amplitudes, odds = amplitudes.astype(complex_type), cupy.stack([1 / (1 + odds), odds / (1 + odds)], axis=3)

        if listed.size:
            shape = count, _divide_up(image_count, _IMAGES_PER_CHUNK), listed.shape[1]
            totals, squares = cupy.empty(shape, complex_type), cupy.empty(shape, self._real_type)
            launch = kernels.sum_exchanges[(_divide_up(shape[2], _BLOCK_SIZE), shape[1], count), _BLOCK_SIZE]
            launch(
                self._table,
                sites,
                self._spin_flips,
                exchanges,
                amplitudes.ravel(),
                odds.ravel(),
                ratios,
                totals,
                squares,
            )
            is_listed = cupy.asarray(np.arange(listed.shape[1]) < counts[:, None])
            for out, chunks in ((values, totals), (densities, squares)):
                out[cupy.arange(count)[:, None], cupy.asarray(1 + listed)] = cupy.where(
                    is_listed, chunks.sum(axis=1), 0
                )
        if not with_derivatives:
            return log_scales, values, densities, cupy.empty((count, 0)), cupy.empty((count, site_count + 1, 0))

        by_pair = cupy.empty((count, site_count**2), complex_type)
        launch = kernels.sum_pair_derivatives[(_divide_up(site_count**2, _BLOCK_SIZE), count), _BLOCK_SIZE]
        launch(image_slots.ravel(), amplitudes.ravel(), tableaus, by_pair)
        weighted = cupy.concatenate(
            [(odds[..., 1] - odds[..., 0]) * amplitudes[..., None], amplitudes[..., None]], axis=2
        )
        by_weight = cupy.ascontiguousarray(image_spins.transpose(0, 2, 1) @ weighted.view(self._real_type)).view(
            complex_type
        )
        return (
            log_scales,
            values,
            densities,
            by_pair,
            cupy.concatenate([by_weight, weighted.sum(axis=1, keepdims=True)], axis=1),
        )
