"""Evaluates a projected state on the CPU: packs `ImageTables` for the kernel `sum_images`."""

import threading
from typing import Any

import numpy as np

from ngvmc_cli.backends.cpu.kernels.image_sum import Flips, ImageSums, sum_images
from ngvmc_cli.backends.cpu.kernels.lane_matrices import PANEL_WIDTH, LaneMatrix
from ngvmc_cli.backends.cpu.kernels.lane_pairs import LanePairs
from ngvmc_cli.backends.cpu.kernels.lane_units import UNIT_BLOCK, LaneUnits
from ngvmc_cli.backends.cpu.packing import allocate_aligned, get_lane_count, make_packed_layout, round_up
from ngvmc_cli.states.image_tables import ImageTables, ImageValues, select_flips

_AFFINITY_IMAGES = 64


class CpuImageEvaluator:
    """Threads may share one evaluator: each gets scratch space of its own."""

    def __init__(self, tables: ImageTables, precision: type) -> None:
        self._tables, self._real_type = tables, np.dtype(precision)
        self._complex_type, self._width = np.result_type(precision, np.complex64), get_lane_count(precision)
        image_count, site_count = len(tables.images), tables.site_count
        padding = round_up(image_count, self._width) - image_count
        self._coefficients = np.pad(tables.coefficients, (0, padding))
        self._modes = np.pad(tables.images.modes, ((0, padding), (0, 0)), mode="edge")
        with np.errstate(over="ignore"):
            self._unit_table = tables.unit_table.astype(self._complex_type)
        self._scratch = threading.local()
        if (matrix := tables.pair_matrix) is not None:
            size, is_flipped = len(matrix), self._modes[:, :1] >= site_count
            if tables.is_pfaffian:
                self._offsets = self._modes[:, :size] * size, self._modes[:, :size].copy()
            else:  # a spin flip transposes f
                sites = self._modes[:, :site_count] % site_count
                self._offsets = sites * np.where(is_flipped, 1, size), sites * np.where(is_flipped, size, 1)
            self._is_transposed = is_flipped[:, 0] & (not tables.is_pfaffian)
            self._source = matrix.astype(self._complex_type if np.iscomplexobj(matrix) else precision).ravel()
            chosen = np.random.default_rng(0).permutation(image_count)[:_AFFINITY_IMAGES]
            moduli = np.sqrt(np.abs(self._source))
            self._affinity = sum(moduli[self._offsets[0][k, :, None] + self._offsets[1][k]] for k in chosen)

    def _allocate_vectors(self, count: int, dtype: Any) -> np.ndarray:
        return allocate_aligned(make_packed_layout(count * self._width, dtype))

    def _create_pairs(self) -> LanePairs | None:
        tables = self._tables
        if tables.pair_matrix is None:
            return None
        site_count, dtype, real_type = tables.site_count, self._source.dtype, self._real_type
        size = round_up(site_count, 2) if tables.is_pfaffian else site_count // 2
        stride = round_up(size, PANEL_WIDTH)
        stride += PANEL_WIDTH * (stride % 32 == 0)  # rows a power of two apart share their cache sets
        elements = self._allocate_vectors((size + 2) * stride, dtype)
        matrix = LaneMatrix(
            size,
            stride,
            min_pivot=float(np.sqrt(np.finfo(real_type).eps)),
            elements=elements,
            reals=elements.reshape(-1),
            value=self._allocate_vectors(1, dtype),
            exponent=self._allocate_vectors(1, real_type),
            pivot_rows=self._allocate_vectors(PANEL_WIDTH * stride, dtype),
            moduli=self._allocate_vectors(2, real_type),
            swaps=np.zeros((size * self._width, 3), int),
        )
        table, products = (self._allocate_vectors(count, dtype) for count in (len(self._source), size * stride))
        shared = tables.is_pfaffian, self._source, *self._offsets, self._is_transposed, self._affinity
        indices = np.zeros((0, 0), int), np.zeros(site_count + 1, int), *np.zeros((4, stride), int)
        return LanePairs._make([*shared, table, matrix, products, *indices, np.zeros((2, self._width, stride), int)])

    def _create_units(self) -> LaneUnits:
        site_count, unit_count = self._tables.site_count, len(self._tables.biases)
        counts = (
            (2 * site_count + 2) * (unit_count + 3),
            2 * unit_count,
            2 * (site_count + 1) * UNIT_BLOCK,
            unit_count + 1,
        )
        vectors = (self._allocate_vectors(count, self._complex_type) for count in counts)
        transposed = allocate_aligned(make_packed_layout(2 * (unit_count + 1), self._real_type))
        return LaneUnits._make([self._unit_table, self._modes, *vectors, transposed, np.zeros(site_count + 1, int)])

    def evaluate(self, spins: np.ndarray, flips: np.ndarray, conserves_sz: bool, with_derivatives: bool) -> ImageValues:
        """`spins` is (S, N) and `flips` (F, 2), with the site N for none."""
        if not hasattr(self._scratch, "parts"):
            self._scratch.parts = self._create_pairs(), self._create_units()
        pairs, units = self._scratch.parts
        (count, site_count), unit_count = spins.shape, len(self._tables.biases)
        pairs = pairs and pairs._replace(orders=np.zeros((count, site_count + 1), int))
        row_vectors = len(units.transposed) * with_derivatives
        sums = ImageSums(
            exponents=np.zeros(count),
            amplitudes=np.zeros((count, 1 + len(flips)), complex),
            densities=np.zeros((count, 1 + len(flips))),
            pair_derivatives=np.zeros(
                (count, len(pairs.source) * with_derivatives if pairs else 0), self._complex_type
            ),
            unit_derivatives=allocate_aligned(((count, (site_count + 2) * row_vectors, self._width), self._real_type)),
            signs=np.zeros(count),
            lane_amplitudes=self._allocate_vectors(1, self._complex_type),
            lane_exponents=self._allocate_vectors(1, self._real_type),
            lane_flips=self._allocate_vectors(len(flips), self._complex_type),
        )
        request = Flips(*select_flips(spins, flips, conserves_sz), conserves_sz)
        sum_images(pairs, units, self._coefficients, np.ascontiguousarray(spins, np.int8), request, sums)
        rows = sums.unit_derivatives.reshape(count, site_count + 2, -1).view(self._complex_type)[..., : unit_count + 1]
        by_unit = 2 * rows[:, : site_count + 1] - rows[:, site_count, None]
        by_unit[:, site_count] = rows[:, site_count + 1]
        return ImageValues(np.log(2) * sums.exponents, sums.amplitudes, sums.densities, sums.pair_derivatives, by_unit)
