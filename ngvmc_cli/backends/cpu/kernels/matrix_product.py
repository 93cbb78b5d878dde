"""The matrix product W += W[:, C] D, on tiles that stay in registers.

Complex numbers take Winograd's form x0 y0 + x1 y1 = (x0 + y1)(x1 + y0) - x0 x1 - y0 y1. The last two terms are shared
by a whole row or column, and the rest trades half the multiplications for additions, which many cores do alongside.
"""

from typing import Any

import numpy as np

from ngvmc_cli.backends.cpu.kernels.compiler import inline, routine, to_signed_index
from ngvmc_cli.backends.cpu.kernels.fermions import FermionState
from ngvmc_cli.backends.cpu.kernels.simd import (
    REGISTER_BYTES,
    broadcast_scalar,
    get_element,
    get_vector_width,
    load_vector,
    multiply_add,
    store_vector,
)

TILE_ROWS, TILE_VECTORS = 4, 2


@inline
def _add_two_rows(prototype: np.ndarray, left: np.ndarray, offset: int, right: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Add two rows of D, each two vectors wide, to one row of a tile."""
    x0 = broadcast_scalar(prototype, left[np.uintp(offset)])
    x1 = broadcast_scalar(prototype, left[np.uintp(offset + TILE_ROWS)])
    a0, b0, a1, b1 = right
    if prototype.ndim == 3:
        return multiply_add(x0 + a1, x1 + a0, a), multiply_add(x0 + b1, x1 + b0, b)
    return multiply_add(x1, a1, multiply_add(x0, a0, a)), multiply_add(x1, b1, multiply_add(x0, b0, b))


@inline
def _load_tile_row(fermions: FermionState, row: int, v: int, row_correction: complex) -> tuple[Any, Any]:
    w, d = fermions.matrix, fermions.delayed_update
    offset = fermions.pending[0] * (fermions.stride // get_vector_width(w)) + v
    a, b = load_vector(w, row + v), load_vector(w, row + v + 1)
    if w.ndim == 3:
        correction = broadcast_scalar(w, row_correction)
        return a - (correction + load_vector(d, offset)), b - (correction + load_vector(d, offset + 1))
    return a, b


@routine
def update_rows(fermions: FermionState, count: int, upper: bool) -> None:
    """Update the rows that start at `fermions.index_scratch[:count]`, or only their tiles on and above the diagonal."""
    w, d, left, starts = fermions.matrix, fermions.delayed_update, fermions.value_scratch, fermions.index_scratch
    width = get_vector_width(w)
    pairs, vectors = to_signed_index(fermions.pending[0] // 2), fermions.stride // width
    for v in range(vectors * (w.ndim == 3)):
        total = broadcast_scalar(w, 0.0)
        for k in range(pairs):
            total = multiply_add(load_vector(d, 2 * k * vectors + v), load_vector(d, (2 * k + 1) * vectors + v), total)
        store_vector(d, 2 * pairs * vectors + v, total)
    is_full_tile = w.ndim == 2 or REGISTER_BYTES > 32  # 16 registers fit only half a complex tile
    for tile in range(0, count, TILE_ROWS):  # a short last tile repeats a row
        r0, r1 = starts[tile], starts[min(tile + 1, count - 1)]
        r2, r3 = starts[min(tile + 2, count - 1)], starts[min(tile + 3, count - 1)]
        e0 = e1 = e2 = e3 = get_element(w, fermions.row_count * fermions.stride)  # zero
        for k in range(pairs):
            first, second, offset = fermions.pending[2 * k + 1], fermions.pending[2 * k + 2], 2 * TILE_ROWS * k
            for r, start in enumerate((r0, r1, r2, r3)):
                left[offset + r] = get_element(w, start + first)
                left[offset + TILE_ROWS + r] = get_element(w, start + second)
            if w.ndim == 3:
                e0, e1 = e0 + left[offset] * left[offset + 4], e1 + left[offset + 1] * left[offset + 5]
                e2, e3 = e2 + left[offset + 2] * left[offset + 6], e3 + left[offset + 3] * left[offset + 7]
        row0, row1, row2, row3 = r0 // width, r1 // width, r2 // width, r3 // width
        for v in range(r0 // fermions.stride // width // 2 * 2 if upper else 0, vectors, 1 + is_full_tile):
            a0, b0 = _load_tile_row(fermions, row0, v, e0)
            a1, b1 = _load_tile_row(fermions, row1, v, e1)
            a2, b2 = _load_tile_row(fermions, row2, v, e2)
            a3, b3 = _load_tile_row(fermions, row3, v, e3)
            for k in range(pairs):
                offset, top = 2 * TILE_ROWS * k, 2 * k * vectors + v
                bottom = top + vectors
                right = load_vector(d, top), load_vector(d, top + 1), load_vector(d, bottom), load_vector(d, bottom + 1)
                a0, b0 = _add_two_rows(w, left, offset, right, a0, b0)
                a1, b1 = _add_two_rows(w, left, offset + 1, right, a1, b1)
                a2, b2 = _add_two_rows(w, left, offset + 2, right, a2, b2)
                a3, b3 = _add_two_rows(w, left, offset + 3, right, a3, b3)
            for row, a, b in ((row0, a0, b0), (row1, a1, b1), (row2, a2, b2), (row3, a3, b3)):
                store_vector(w, row + v, a)
                if is_full_tile:
                    store_vector(w, row + v + 1, b)
