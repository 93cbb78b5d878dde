"""The fermion matrix W = U[empty] U[occupied]^-1, whose small minors are amplitude ratios.

A mode is a row of the filled orbitals U. W writes each empty mode as a combination of the occupied ones.
Throughout, an exchange turns site `i` from up to down and site `j` from down to up. Without conserved Sz
the last site is a decoupled ghost, whose flip has the ratio 1, and any two sites flip in their present directions.

Moves are collected beside a frozen W. With C the columns whose modes have been emptied since, and E_C + D those modes
as combinations of the ones occupied now, the current matrix is

    W' = W + W[:, C] D.

A mode that was occupied when W was frozen has a unit vector as its row of W, so this covers it too.
"""

from typing import NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.kernels.compiler import inline
from ngvmc_cli.backends.cpu.kernels.simd import get_element

HOPPING, PAIRED, PFAFFIAN = range(3)


class FermionState(NamedTuple):
    form: int
    site_count: int
    row_count: int
    column_count: int
    stride: int  # numbers from one row to the next, in W and in D
    max_pending: int  # W is updated when C grows past this
    matrix: np.ndarray  # W, packed. For a Pfaffian it is antisymmetric, and indices 2i and 2i + 1 belong to site i.
    row_offset: np.ndarray  # of each mode's row in `matrix`; `get_unit_row_offset` minus its column, if it has one
    row_mode: np.ndarray
    mode_column: np.ndarray  # of each mode that is occupied now
    column_mode: np.ndarray
    pending: np.ndarray  # the length of C, which is even; then C
    emptied_modes: np.ndarray  # the modes that C had
    delayed_update: np.ndarray  # D, packed
    index_scratch: np.ndarray  # scratch
    value_scratch: np.ndarray  # scratch
    frozen_memory: np.ndarray  # the block that holds `matrix`, `row_offset` and `row_mode`, as a packed array
    has_ghost: bool


@inline
def get_unit_row_offset(fermions: FermionState) -> int:
    """The offset of the single 1 in the two padding rows after W, which are otherwise zero."""
    return (fermions.row_count + 1) * fermions.stride


@inline
def has_reference_column(fermions: FermionState, mode: int) -> bool:
    return fermions.row_offset[mode] > fermions.row_count * fermions.stride


@inline
def get_flipped_modes(n: int, site: int, is_up: bool) -> tuple[int, int, int, int]:
    """Two modes that a flip fills, then the two that they replace. HOPPING has only the first of each."""
    offset = n * is_up
    return site + offset, site + 3 * n - offset, site + n - offset, site + 2 * n + offset


@inline
def _is_occupied(fermions: FermionState, mode: int) -> bool:
    return fermions.column_mode[fermions.mode_column[np.uintp(mode)]] == mode


@inline
def get_exchanged_modes(fermions: FermionState, i: int, j: int, pair: int) -> tuple[int, int, int, int]:
    """Two modes that an exchange fills, then the two that they replace. A Pfaffian has a second pair."""
    n, i, j = fermions.site_count, i + 0, j + 0
    if fermions.form == PAIRED:
        return j, n + j, i, n + i
    if fermions.has_ghost:
        first = get_flipped_modes(n, i, _is_occupied(fermions, i))
        second = get_flipped_modes(n, j, _is_occupied(fermions, j))
    else:
        first, second = get_flipped_modes(n, i, True), get_flipped_modes(n, j, False)
    if fermions.form == HOPPING:
        return first[0], second[0], first[2], second[2]
    return second if pair else first


@inline
def compute_block(fermions: FermionState, a: int, b: int, c: int, d: int) -> tuple[complex, complex, complex, complex]:
    """W' in the rows of the modes a and b and the columns of the modes c and d."""
    w, update, stride = fermions.matrix, fermions.delayed_update, fermions.stride
    top, bottom = fermions.row_offset[np.uintp(a)], fermions.row_offset[np.uintp(b)]
    left, right = fermions.mode_column[np.uintp(c)], fermions.mode_column[np.uintp(d)]
    p, q = get_element(w, top + left), get_element(w, top + right)
    r, s = get_element(w, bottom + left), get_element(w, bottom + right)
    for pair in range(fermions.pending[0] // 2):
        first, second, offset = fermions.pending[2 * pair + 1], fermions.pending[2 * pair + 2], 2 * pair * stride
        u0, u1 = get_element(w, top + first), get_element(w, top + second)
        v0, v1 = get_element(w, bottom + first), get_element(w, bottom + second)
        x0, x1 = get_element(update, offset + left), get_element(update, offset + stride + left)
        y0, y1 = get_element(update, offset + right), get_element(update, offset + stride + right)
        p, q = p + (u0 * x0 + u1 * x1), q + (u0 * y0 + u1 * y1)
        r, s = r + (v0 * x0 + v1 * x1), s + (v0 * y0 + v1 * y1)
    return p, q, r, s


@inline
def compute_exchange_ratio(fermions: FermionState | None, i: int, j: int) -> complex:
    """psi(x') / psi(x)"""
    if fermions is None:
        return 1.0
    a, b, c, d = get_exchanged_modes(fermions, i, j, 0)
    pfaffian = fermions.form == PFAFFIAN
    e, f, g, h = get_exchanged_modes(fermions, i, j, 1)
    p, q, r, s = compute_block(fermions, a, b, g, h)
    if pfaffian:
        return compute_block(fermions, a, b, c, d)[0] * compute_block(fermions, e, f, g, h)[0] + (p * s - q * r)
    return p * s - q * r
