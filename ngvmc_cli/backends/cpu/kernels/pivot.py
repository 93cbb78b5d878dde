"""An accepted move as a pivot on the pending rows D, and the update of W from them. See `fermions` for the symbols.

A spin that flips back leaves C again, so W is updated for the net change of a sweep and not for its accepted moves.
"""

import numpy as np

from ngvmc_cli.backends.cpu.kernels.compiler import inline, routine, to_signed_index
from ngvmc_cli.backends.cpu.kernels.fermions import (
    PFAFFIAN,
    FermionState,
    get_exchanged_modes,
    get_unit_row_offset,
    has_reference_column,
)
from ngvmc_cli.backends.cpu.kernels.matrix_product import TILE_VECTORS, update_rows
from ngvmc_cli.backends.cpu.kernels.minors import compute_reciprocal
from ngvmc_cli.backends.cpu.kernels.simd import (
    broadcast_scalar,
    get_element,
    get_vector_width,
    load_vector,
    multiply_add,
    set_element,
    store_vector,
)

SCRATCH_ROWS = 8  # of D, past those in use: the new ones, then the current rows of the filled modes


@inline
def _add_element(array: np.ndarray, index: int, value: complex) -> None:
    set_element(array, index, get_element(array, index) + value)


@inline
def _invert_block(b: np.ndarray, m: int) -> None:
    """b = -B^-1 in place, four numbers a row. A Pfaffian's block is antisymmetric with its columns swapped in pairs.

    The factor 1.0 promotes to double precision, so that a small denominator equals the move's ratio.
    """
    if m == 2:
        s = compute_reciprocal(1.0 * b[0] * b[5] - 1.0 * b[1] * b[4])
        b[0], b[1], b[4], b[5] = -s * b[5], s * b[1], s * b[4], -s * b[0]
        return
    s = -compute_reciprocal(1.0 * b[0] * b[10] - 1.0 * b[3] * b[6] + 1.0 * b[2] * b[7])
    t01, t02, t03, t12, t13, t23 = s * b[0], s * b[3], s * b[2], s * b[7], s * b[6], s * b[10]
    b[0], b[1], b[2], b[3] = t23, 0, -t03, t02
    b[4], b[5], b[6], b[7] = 0, -t23, t13, -t12
    b[8], b[9], b[10], b[11] = t12, -t02, t01, 0
    b[12], b[13], b[14], b[15] = -t13, t03, 0, -t01


@inline
def _compute_current_rows(fermions: FermionState, first: int, second: int, out: int) -> None:
    """Write two modes' rows of W' into the rows `out` and `out + 1` of D."""
    w, d, stride, size = fermions.matrix, fermions.delayed_update, fermions.stride, to_signed_index(fermions.pending[0])
    top, bottom, factors = fermions.row_offset[first], fermions.row_offset[second], fermions.value_scratch[16:]
    for a in range(size):
        column = fermions.pending[a + 1]
        factors[2 * a], factors[2 * a + 1] = get_element(w, top + column), get_element(w, bottom + column)
    vectors, zeros = stride // get_vector_width(w), fermions.row_count * stride
    upper, lower = min(top, zeros) // get_vector_width(w), min(bottom, zeros) // get_vector_width(w)
    for strip in range(vectors // 2):
        v = 2 * strip
        p0, p1 = load_vector(w, upper + v), load_vector(w, upper + v + 1)
        q0, q1 = load_vector(w, lower + v), load_vector(w, lower + v + 1)
        for a in range(size):
            x, y = broadcast_scalar(w, factors[2 * a]), broadcast_scalar(w, factors[2 * a + 1])
            d0, d1 = load_vector(d, a * vectors + v), load_vector(d, a * vectors + v + 1)
            p0, p1 = multiply_add(x, d0, p0), multiply_add(x, d1, p1)
            q0, q1 = multiply_add(y, d0, q0), multiply_add(y, d1, q1)
        store_vector(d, out * vectors + v, p0)
        store_vector(d, out * vectors + v + 1, p1)
        store_vector(d, (out + 1) * vectors + v, q0)
        store_vector(d, (out + 1) * vectors + v + 1, q1)
    for row, start in enumerate((top, bottom)):
        if start > zeros:
            _add_element(d, (out + row) * stride + get_unit_row_offset(fermions) - start, 1.0)


@routine
def pivot_exchange(fermions: FermionState, i: int, j: int) -> None:
    """With P the filled modes' rows of W' and B their block, D += (E_C + D)[:, block] Z and Z = -B^-1 (P - E_block)."""
    d, stride, size = fermions.delayed_update, fermions.stride, to_signed_index(fermions.pending[0])
    m, vectors, move = 4 if fermions.form == PFAFFIAN else 2, stride // get_vector_width(d), fermions.index_scratch
    block, factors, rows = fermions.value_scratch, fermions.value_scratch[16:], size + 4
    for r in range(0, m, 2):
        move[r], move[r + 1], move[4 + r], move[5 + r] = get_exchanged_modes(fermions, i, j, r)
        _compute_current_rows(fermions, move[r], move[r + 1], rows + r)
    for c in range(m):
        column = fermions.mode_column[move[4 + c]]
        for r in range(m):
            block[np.uintp(4 * r + c)] = get_element(d, (rows + r) * stride + column)
        _add_element(d, (rows + c) * stride + column, -1.0)
        for a in range(size):
            factors[np.uintp(4 * a + c)] = get_element(d, a * stride + column) + (fermions.pending[a + 1] == column)
    _invert_block(block, m)
    for pair in range(m // 2):
        c = 2 * pair
        for strip in range(vectors // 2):
            v = 2 * strip
            p0 = p1 = q0 = q1 = broadcast_scalar(d, 0.0)
            for r in range(m):
                x, y = broadcast_scalar(d, block[4 * c + r]), broadcast_scalar(d, block[4 * c + 4 + r])
                d0, d1 = load_vector(d, (rows + r) * vectors + v), load_vector(d, (rows + r) * vectors + v + 1)
                p0, p1 = multiply_add(x, d0, p0), multiply_add(x, d1, p1)
                q0, q1 = multiply_add(y, d0, q0), multiply_add(y, d1, q1)
            for a in range(size):
                x, y = broadcast_scalar(d, factors[4 * a + c]), broadcast_scalar(d, factors[4 * a + c + 1])
                offset = a * vectors + v
                store_vector(d, offset, multiply_add(y, q0, multiply_add(x, p0, load_vector(d, offset))))
                store_vector(d, offset + 1, multiply_add(y, q1, multiply_add(x, p1, load_vector(d, offset + 1))))
            offset = (size + c) * vectors + v
            store_vector(d, offset, p0)
            store_vector(d, offset + 1, p1)
            store_vector(d, offset + vectors, q0)
            store_vector(d, offset + vectors + 1, q1)
    _record_move(fermions, size, m)


@inline
def _copy_row(source: np.ndarray, start: int, target: np.ndarray, target_start: int, stride: int) -> None:
    width = get_vector_width(source)
    for v in range(stride // width):
        store_vector(target, target_start // width + v, load_vector(source, start // width + v))


@inline
def _record_move(fermions: FermionState, old_size: int, m: int) -> None:
    """Keep the new rows of D that belong to C, and drop those of the modes that are occupied again."""
    d, stride, move, columns = fermions.delayed_update, fermions.stride, fermions.index_scratch, fermions.pending[1:]
    size = old_size
    for r in range(m):
        column = fermions.mode_column[move[4 + r]]
        fermions.mode_column[move[r]], fermions.column_mode[column] = column, move[r]
        if has_reference_column(fermions, move[4 + r]):
            columns[size], fermions.emptied_modes[size] = column, move[4 + r]
            if size != old_size + r:
                _copy_row(d, (old_size + r) * stride, d, size * stride, stride)
            size += 1
    for r in range(m):
        mode = move[r]
        if not has_reference_column(fermions, mode):
            continue
        size, removed_row = size - 1, 0
        for a in range(size + 1):
            removed_row += a * (fermions.emptied_modes[a] == mode)
        reference_column, current_column = columns[removed_row], fermions.mode_column[mode]
        columns[removed_row], fermions.emptied_modes[removed_row] = columns[size], fermions.emptied_modes[size]
        _copy_row(d, size * stride, d, removed_row * stride, stride)
        if current_column != reference_column:  # swap the mode back into its reference column
            displaced_mode = fermions.column_mode[reference_column]
            fermions.mode_column[mode], fermions.column_mode[reference_column] = reference_column, mode
            fermions.mode_column[displaced_mode], fermions.column_mode[current_column] = current_column, displaced_mode
            for a in range(size):
                unit, reference_value = columns[a] == current_column, get_element(d, a * stride + reference_column)
                set_element(d, a * stride + reference_column, get_element(d, a * stride + current_column) + unit)
                set_element(d, a * stride + current_column, reference_value - unit)
    fermions.pending[0] = size


@routine
def apply_pending_updates(fermions: FermionState) -> None:
    """W = W'. Each emptied mode takes over the row of the mode that now has its column."""
    w, stride, starts, count = fermions.matrix, fermions.stride, fermions.index_scratch, 0
    for row in range(fermions.row_count):
        mode = fermions.row_mode[row]
        starts[np.uintp(count)] = row * stride
        count += fermions.column_mode[fermions.mode_column[mode]] != mode
    antisymmetric = fermions.form == PFAFFIAN
    update_rows(fermions, count, antisymmetric)
    for a in range(fermions.pending[0]):
        column, emptied = fermions.pending[a + 1], fermions.emptied_modes[a]
        filled = fermions.column_mode[column]
        start = fermions.row_offset[filled]
        _copy_row(fermions.delayed_update, a * stride, w, start, stride)
        _add_element(w, start + column, 1.0)
        fermions.row_offset[emptied], fermions.row_offset[filled] = start, get_unit_row_offset(fermions) - column
        fermions.row_mode[start // np.uint32(stride)] = emptied
    tile = TILE_VECTORS * get_vector_width(w)
    for strip in range(0, fermions.row_count * antisymmetric, tile):
        for row in range(strip, fermions.row_count):
            for column in range(strip, min(row, strip + tile)):
                set_element(w, row * stride + column, -get_element(w, column * stride + row))
            set_element(w, row * stride + row, 0.0)
    fermions.pending[0] = 0
