"""Determinants, Pfaffians, inverses and products of one matrix in each SIMD lane.

A matrix is a packed array whose vector `row * stride + column` holds that element for every lane. All lanes share one
control flow. Threshold pivoting swaps rows in a single lane, with scalar code, only where a pivot is too small.
"""

from typing import Any, NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.kernels.compiler import inline, routine, to_signed_index
from ngvmc_cli.backends.cpu.kernels.minors import compute_squared_modulus
from ngvmc_cli.backends.cpu.kernels.simd import (
    REGISTER_BYTES,
    broadcast_scalar,
    get_element,
    get_vector_width,
    load_vector,
    multiply_add,
    set_element,
    store_vector,
)
from ngvmc_cli.backends.cpu.kernels.simd_math import compute_maxima, compute_squared_moduli, split_exponent

PANEL_WIDTH = 4  # pivots applied in one pass over the matrix; `stride` is a multiple of it
_PRODUCT_BLOCK = 12  # columns that stay in the L1 cache; a multiple of both tile sizes
_PIVOT_THRESHOLD = 0.05**2  # minimum |pivot|^2, relative to the largest candidate


class LaneMatrix(NamedTuple):
    size: int
    stride: int
    min_pivot: float  # replaces a smaller pivot, so a singular matrix gives the finite limit of amplitude x ratio
    elements: np.ndarray  # (size + 1) x stride vectors; the last row and the padding columns are scratch
    reals: np.ndarray  # the same memory, flat
    value: np.ndarray  # one vector: the determinant or Pfaffian over 2^exponent
    exponent: np.ndarray  # one real vector
    pivot_rows: np.ndarray  # scratch, PANEL_WIDTH x stride vectors
    moduli: np.ndarray  # scratch, two real vectors
    swaps: np.ndarray  # scratch, (size x lanes, 3): lane and both indices of each swap


@inline
def _reset_value(matrix: LaneMatrix) -> None:
    store_vector(matrix.value, 0, broadcast_scalar(matrix.value, 1.0))
    store_vector(matrix.exponent, 0, broadcast_scalar(matrix.exponent, 0.0))


@inline
def _multiply_value(matrix: LaneMatrix, pivot: Any) -> None:
    mantissa, exponent = split_exponent(load_vector(matrix.value, 0) * pivot)
    store_vector(matrix.value, 0, mantissa)
    store_vector(matrix.exponent, 0, load_vector(matrix.exponent, 0) + exponent)


@inline
def _swap_elements(
    matrix: LaneMatrix, lane: int, first: int, second: int, steps: tuple[int, int], count: int, is_negated: bool
) -> None:
    """In one lane, swap `count` elements from vector `first` on with those from `second` on; optionally negate."""
    reals, width = matrix.reals, get_vector_width(matrix.elements)
    size = width * (matrix.elements.ndim - 1)
    for part in range(0, size, width):
        for k in range(count):
            left = np.uintp((first + k * steps[0]) * size + part + lane)
            right = np.uintp((second + k * steps[1]) * size + part + lane)
            x, y = reals[left], reals[right]
            reals[left], reals[right] = (-y, -x) if is_negated else (y, x)


@routine
def _swap_skew_indices(matrix: LaneMatrix, lane: int, low: int, high: int) -> None:
    """Swap rows and columns low < high of an antisymmetric matrix that is stored above its diagonal."""
    a, stride = matrix.elements, matrix.stride
    corner = low * stride + high
    _swap_elements(matrix, lane, low, high, (stride, stride), low, False)
    _swap_elements(matrix, lane, low * stride + low + 1, corner + stride, (1, stride), high - low - 1, True)
    _swap_elements(matrix, lane, corner + 1, high * stride + high + 1, (1, 1), matrix.size - high - 1, False)
    set_element(a, corner * get_vector_width(a) + lane, -get_element(a, corner * get_vector_width(a) + lane))


@routine
def _select_pivots(matrix: LaneMatrix, index: int, pivot: int, step: int, swap_count: int) -> int:
    """Make vector `pivot` an acceptable pivot among the candidates pivot + k step, by swapping `index` with index + k.

    The candidates lie in a column or, with step 1, in a row of an antisymmetric matrix. Returns the new swap count.
    """
    a, width, count = matrix.elements, get_vector_width(matrix.elements), matrix.size - index
    own = largest = compute_squared_moduli(load_vector(a, pivot))
    for k in range(1, count):
        largest = compute_maxima(largest, compute_squared_moduli(load_vector(a, pivot + k * step)))
    store_vector(matrix.moduli, 0, own)
    store_vector(matrix.moduli, 1, largest)
    for lane in range(width):
        maximum = matrix.moduli[1, lane]
        if maximum < matrix.min_pivot**2:
            set_element(a, pivot * width + lane, matrix.min_pivot)
        elif matrix.moduli[0, lane] < _PIVOT_THRESHOLD * maximum:
            k = 1
            while (
                k < count - 1
                and compute_squared_modulus(get_element(a, (pivot + k * step) * width + lane)) < 0.9 * maximum
            ):
                k += 1
            if step == 1:
                _swap_skew_indices(matrix, lane, index, index + k)
            else:
                _swap_elements(matrix, lane, index * step, (index + k) * step, (1, 1), matrix.size, False)
            set_element(matrix.value, lane, -get_element(matrix.value, lane))
            matrix.swaps[swap_count, 0], matrix.swaps[swap_count, 1] = lane, index
            matrix.swaps[swap_count, 2] = index + k
            swap_count += 1
    return swap_count


@inline
def _eliminate_in_panel(matrix: LaneMatrix, start: int, pivot: int) -> None:
    """One in-place Gauss-Jordan step, restricted to the columns start to start + PANEL_WIDTH."""
    a, stride = matrix.elements, matrix.stride
    zero, own = broadcast_scalar(a, 0.0), pivot * stride + start
    value = load_vector(a, pivot * stride + pivot)
    _multiply_value(matrix, value)
    scale = broadcast_scalar(a, -1.0) / value
    store_vector(a, pivot * stride + pivot, broadcast_scalar(a, 1.0))
    p0, p1, p2, p3 = (
        scale * load_vector(a, own),
        scale * load_vector(a, own + 1),
        scale * load_vector(a, own + 2),
        scale * load_vector(a, own + 3),
    )
    for row in range(matrix.size):
        at, factor = row * stride + start, load_vector(a, row * stride + pivot)
        store_vector(a, row * stride + pivot, zero)
        store_vector(a, at, multiply_add(factor, p0, load_vector(a, at)))
        store_vector(a, at + 1, multiply_add(factor, p1, load_vector(a, at + 1)))
        store_vector(a, at + 2, multiply_add(factor, p2, load_vector(a, at + 2)))
        store_vector(a, at + 3, multiply_add(factor, p3, load_vector(a, at + 3)))
    store_vector(a, own, zero - p0)
    store_vector(a, own + 1, zero - p1)
    store_vector(a, own + 2, zero - p2)
    store_vector(a, own + 3, zero - p3)


@inline
def _apply_panel(matrix: LaneMatrix, start: int) -> None:
    """Outside the panel P, replace the pivot rows T by zero and add P T."""
    a, t, stride, size = matrix.elements, matrix.pivot_rows, matrix.stride, matrix.size
    zero, end = broadcast_scalar(a, 0.0), start + PANEL_WIDTH
    for k in range(PANEL_WIDTH):
        row = min(start + k, size) * stride
        for first, last in ((0, start), (end, size)):
            for column in range(first, last):
                store_vector(t, PANEL_WIDTH * column + k, load_vector(a, row + column) if start + k < size else zero)
                store_vector(a, row + column, zero)
    has_spare_registers = a.ndim == 2 or REGISTER_BYTES > 32  # 16 registers hold the factors of only one complex row
    for row in range(0, size, 1 + has_spare_registers):
        top, bottom = row * stride, (row + 1) * stride
        x0, x1, x2, x3 = (
            load_vector(a, top + start),
            load_vector(a, top + start + 1),
            load_vector(a, top + start + 2),
            load_vector(a, top + start + 3),
        )
        y0, y1 = load_vector(a, bottom + start), load_vector(a, bottom + start + 1)
        y2, y3 = load_vector(a, bottom + start + 2), load_vector(a, bottom + start + 3)
        for first, last in ((0, start), (end, size)):
            for column in range(first, last):
                at = PANEL_WIDTH * column
                t0, t1, t2, t3 = (
                    load_vector(t, at),
                    load_vector(t, at + 1),
                    load_vector(t, at + 2),
                    load_vector(t, at + 3),
                )
                upper = multiply_add(x1, t1, multiply_add(x0, t0, load_vector(a, top + column)))
                lower = multiply_add(y1, t1, multiply_add(y0, t0, load_vector(a, bottom + column)))
                store_vector(a, top + column, multiply_add(x3, t3, multiply_add(x2, t2, upper)))
                if has_spare_registers:
                    store_vector(a, bottom + column, multiply_add(y3, t3, multiply_add(y2, t2, lower)))


@routine
def invert_general(matrix: LaneMatrix) -> None:
    """Blocked Gauss-Jordan: overwrites the elements with the inverse, and `value` and `exponent` with det."""
    size, stride, swap_count = matrix.size, matrix.stride, to_signed_index(0)
    _reset_value(matrix)
    for start in range(0, size, PANEL_WIDTH):
        for pivot in range(start, min(start + PANEL_WIDTH, size)):
            swap_count = _select_pivots(matrix, pivot, pivot * stride + pivot, stride, swap_count)
            _eliminate_in_panel(matrix, start, pivot)
        _apply_panel(matrix, start)
    for swap in range(swap_count - 1, -1, -1):
        lane, first, second = matrix.swaps[swap, 0], matrix.swaps[swap, 1], matrix.swaps[swap, 2]
        _swap_elements(matrix, lane, first, second, (stride, stride), size, False)


@inline
def _sweep_skew_pair(matrix: LaneMatrix, p: int) -> None:
    """[[P, Q], [-Q^T, R]] -> [[P^-1, P^-1 Q], [-(P^-1 Q)^T, R + Q^T P^-1 Q]] for the indices (p, p + 1)."""
    a, t, stride, size = matrix.elements, matrix.pivot_rows, matrix.stride, matrix.size
    zero, pivot = broadcast_scalar(a, 0.0), load_vector(a, p * stride + p + 1)
    _multiply_value(matrix, pivot)
    reciprocal = broadcast_scalar(a, 1.0) / pivot
    for k in range(2):
        for column in range(p):
            store_vector(t, 2 * column + k, zero - load_vector(a, column * stride + p + k))
        for column in range(p, size):
            store_vector(t, 2 * column + k, load_vector(a, (p + k) * stride + column) if column > p + 1 else zero)
    for row in range(size):
        if row // 2 == p // 2:
            continue
        x, y = load_vector(t, 2 * row + 1) * reciprocal, zero - load_vector(t, 2 * row) * reciprocal
        for column in range(row + 1, size):
            at = row * stride + column
            store_vector(
                a,
                at,
                multiply_add(
                    y, load_vector(t, 2 * column + 1), multiply_add(x, load_vector(t, 2 * column), load_vector(a, at))
                ),
            )
        if row < p:
            store_vector(a, row * stride + p, x)
            store_vector(a, row * stride + p + 1, y)
        else:
            store_vector(a, p * stride + row, zero - x)
            store_vector(a, (p + 1) * stride + row, zero - y)
    store_vector(a, p * stride + p + 1, zero - reciprocal)


@routine
def invert_antisymmetric(matrix: LaneMatrix) -> None:
    """As `invert_general`, with the Pfaffian. Reads the elements above the diagonal, and writes all of them."""
    a, size, stride, swap_count = matrix.elements, matrix.size, matrix.stride, to_signed_index(0)
    _reset_value(matrix)
    for p in range(0, size, 2):
        swap_count = _select_pivots(matrix, p + 1, p * stride + p + 1, to_signed_index(1), swap_count)
        _sweep_skew_pair(matrix, p)
    for swap in range(swap_count - 1, -1, -1):
        _swap_skew_indices(matrix, matrix.swaps[swap, 0], matrix.swaps[swap, 1], matrix.swaps[swap, 2])
    for row in range(size):
        store_vector(a, row * stride + row, broadcast_scalar(a, 0.0))
        for column in range(row):
            store_vector(a, row * stride + column, broadcast_scalar(a, 0.0) - load_vector(a, column * stride + row))


@inline
def _add_tile_row(x: Any, right: Any, totals: Any) -> Any:
    return (
        multiply_add(x, right[0], totals[0]),
        multiply_add(x, right[1], totals[1]),
        multiply_add(x, right[2], totals[2]),
    )


@inline
def _store_tile_row(out: np.ndarray, at: int, totals: Any, has_spare_registers: bool) -> None:
    store_vector(out, at, totals[0])
    store_vector(out, at + 1, totals[1])
    if has_spare_registers:
        store_vector(out, at + 2, totals[2])


@routine
def multiply_by_table(
    table: np.ndarray, row_starts: np.ndarray, columns: np.ndarray, matrix: LaneMatrix, out: np.ndarray
) -> None:
    """out[r, c] = sum_k table[row_starts[k] + columns[r]] matrix[k, c], on tiles that stay in registers.

    Tiles are 3 x 3 vectors. With 16 registers a complex one is 2 x 2: the rest is not stored, and so not computed.
    """
    a, size, stride = matrix.elements, matrix.size, matrix.stride
    has_spare_registers = a.ndim == 2 or REGISTER_BYTES > 32
    zero, tile = broadcast_scalar(a, 0.0), 2 + has_spare_registers
    for block in range(0, size, _PRODUCT_BLOCK):
        for r0 in range(0, size, tile):
            r1, r2 = min(r0 + 1, size - 1), min(r0 + 2, size - 1)
            c0, c1, c2 = columns[r0], columns[r1], columns[r2]
            for first_column in range(block, min(block + _PRODUCT_BLOCK, size), tile):
                column = min(first_column, stride - tile)
                first = second = third = zero, zero, zero
                for k in range(size):
                    at, start = k * stride + column, row_starts[np.uintp(k)]
                    right = load_vector(a, at), load_vector(a, at + 1), load_vector(a, at + 2)
                    first = _add_tile_row(load_vector(table, start + c0), right, first)
                    second = _add_tile_row(load_vector(table, start + c1), right, second)
                    third = _add_tile_row(load_vector(table, start + c2), right, third)
                _store_tile_row(out, r0 * stride + column, first, has_spare_registers)
                _store_tile_row(out, r1 * stride + column, second, has_spare_registers)
                if has_spare_registers:
                    _store_tile_row(out, r2 * stride + column, third, has_spare_registers)
