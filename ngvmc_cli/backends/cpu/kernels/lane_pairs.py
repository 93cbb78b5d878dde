"""The pair factor of one configuration, with one symmetry image of the pair matrix in each lane.

Determinant: phi = sign(order) det f[up, down], where `order` lists the up sites and then the down sites.
Pfaffian: phi = sign(order) Pf f[occupied, occupied] over the modes site + N (spin is down). For odd N, mode 2N is
always occupied, and counts as site N.
"""

from typing import Any, NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.kernels.compiler import inline, routine, to_signed_index
from ngvmc_cli.backends.cpu.kernels.lane_matrices import (
    LaneMatrix,
    invert_antisymmetric,
    invert_general,
    multiply_by_table,
)
from ngvmc_cli.backends.cpu.kernels.simd import (
    broadcast_scalar,
    get_element,
    get_vector_width,
    load_vector,
    multiply_add,
    set_element,
    store_vector,
)
from ngvmc_cli.backends.cpu.kernels.simd_math import add_scaled_element


class LanePairs(NamedTuple):
    """Element (a, b) of image k is source.flat[row_offsets[k, a] + column_offsets[k, b]]."""

    is_pfaffian: bool
    source: np.ndarray  # f, flattened
    row_offsets: np.ndarray  # (images, modes)
    column_offsets: np.ndarray  # (images, modes)
    is_transposed: np.ndarray  # (images,): whether `row_offsets` count columns of f
    affinity: np.ndarray  # (modes, modes): a typical |f| over the images, which orders the pivots
    table: np.ndarray  # modes^2 vectors: the images of the current group
    matrix: LaneMatrix  # f[up, down]^T or f[occupied, occupied], and then its inverse B
    products: np.ndarray  # Y[r, c] = sum_k f[row_modes[k], empty_modes[r]] B[k, c]
    orders: np.ndarray  # (samples, N + 1): the sites in pivot order
    slots: np.ndarray  # (N + 1,) the inverse of the current order
    row_modes: np.ndarray  # the up sites, or the occupied modes
    row_starts: np.ndarray  # row_modes x modes
    column_modes: np.ndarray  # (stride,) the down sites, or the occupied modes
    empty_modes: np.ndarray  # the up sites, or the empty modes
    lane_offsets: np.ndarray  # scratch (2, lanes, stride)


@inline
def _get_mode(spins: np.ndarray, site: int, spin_sign: int) -> int:
    """The Pfaffian mode that is occupied (spin_sign = 1) or empty (-1) on a site."""
    site_count = len(spins)
    return 2 * site_count if site == site_count else site + site_count * (spin_sign * spins[site] < 0)


@routine
def order_sites(pairs: LanePairs | None, spins: np.ndarray, sample: int) -> int:
    """Fill pairs.orders[sample] so that pivots tend to be large, by greedy matching. Returns the sign of the order."""
    if pairs is None:
        return 1
    order, size = pairs.orders[sample], pairs.matrix.size
    count = size if pairs.is_pfaffian else 2 * size
    up_count = down_count = 0
    for site in range(count):
        if pairs.is_pfaffian or spins[site] > 0:
            order[up_count], up_count = site, up_count + 1
        else:
            order[size + down_count], down_count = site, down_count + 1
    for k in range(count // 2):
        own, partner = (2 * k, 2 * k + 1) if pairs.is_pfaffian else (k, size + k)
        best, largest = partner, -1.0
        for candidate in range(partner, count):
            a, b = order[own], order[candidate]
            if pairs.is_pfaffian:
                a, b = _get_mode(spins, a, to_signed_index(1)), _get_mode(spins, b, to_signed_index(1))
            if pairs.affinity[a, b] > largest:
                best, largest = candidate, pairs.affinity[a, b]
        order[partner], order[best] = order[best], order[partner]
    inversions = 0
    for k in range(count):
        for earlier in range(k):
            inversions += order[earlier] > order[k]
    return 1 - 2 * (inversions % 2)


@routine
def load_pair_images(pairs: LanePairs | None, first_image: int) -> None:
    """Fill pairs.table with the images from `first_image` on."""
    if pairs is None:
        return
    width, mode_count = get_vector_width(pairs.table), len(pairs.affinity)
    for a in range(mode_count):
        for lane in range(width):
            row, columns = pairs.row_offsets[first_image + lane, a], pairs.column_offsets[first_image + lane]
            for b in range(mode_count):
                set_element(pairs.table, (a * mode_count + b) * width + lane, pairs.source[np.uintp(row + columns[b])])


@routine
def factorize_pairs(pairs: LanePairs | None, spins: np.ndarray, sample: int, needs_ratios: bool) -> None:
    """Invert the sample's matrices and, for ratios, compute pairs.products."""
    if pairs is None:
        return
    matrix, order, mode_count = pairs.matrix, pairs.orders[sample], len(pairs.affinity)
    size, stride = matrix.size, matrix.stride
    for k in range(size):
        site = order[k]
        if pairs.is_pfaffian:
            pairs.row_modes[k] = pairs.column_modes[k] = _get_mode(spins, site, to_signed_index(1))
            pairs.empty_modes[k] = _get_mode(spins, site, to_signed_index(-1))
        else:
            pairs.row_modes[k] = pairs.empty_modes[k] = site
            pairs.column_modes[k] = order[size + k]
            pairs.slots[order[size + k]] = k
        pairs.slots[site], pairs.row_starts[k] = k, pairs.row_modes[k] * mode_count
    for a in range(size):
        start = pairs.row_starts[a]
        if pairs.is_pfaffian:
            for b in range(a + 1, size):
                store_vector(
                    matrix.elements, a * stride + b, load_vector(pairs.table, start + pairs.column_modes[np.uintp(b)])
                )
        else:
            for b in range(size):
                store_vector(
                    matrix.elements, b * stride + a, load_vector(pairs.table, start + pairs.column_modes[np.uintp(b)])
                )
    if pairs.is_pfaffian:
        invert_antisymmetric(matrix)
    else:
        invert_general(matrix)
    if needs_ratios:
        multiply_by_table(pairs.table, pairs.row_starts, pairs.empty_modes, matrix, pairs.products)


@inline
def multiply_by_pair_value(pairs: LanePairs | None, value: Any, exponent: Any) -> tuple[Any, Any]:
    """Multiply value x 2^exponent by the determinants or Pfaffians."""
    if pairs is None:
        return value, exponent
    return multiply_add(load_vector(pairs.matrix.value, 0), value, value - value), exponent + load_vector(
        pairs.matrix.exponent, 0
    )


@inline
def _multiply_rows(pairs: LanePairs, start: int, row: int) -> tuple[Any, Any]:
    """sum_c table[start + column_modes[c]] M[row, c] for M = Y and for M = B. Their padding columns are zero."""
    b, y = pairs.matrix.elements, pairs.products
    y_even = y_odd = b_even = b_odd = broadcast_scalar(b, 0.0)
    for half in range((pairs.matrix.size + 1) // 2):
        c, at = np.uintp(2 * half), row * pairs.matrix.stride + 2 * half
        even = load_vector(pairs.table, start + pairs.column_modes[c])
        odd = load_vector(pairs.table, start + pairs.column_modes[c + np.uintp(1)])
        y_even, y_odd = multiply_add(even, load_vector(y, at), y_even), multiply_add(odd, load_vector(y, at + 1), y_odd)
        b_even, b_odd = multiply_add(even, load_vector(b, at), b_even), multiply_add(odd, load_vector(b, at + 1), b_odd)
    return y_even + y_odd, b_even + b_odd


@inline
def multiply_by_pair_ratio(pairs: LanePairs | None, i: int, j: int, ghost: int, value: Any) -> Any:
    """Multiply by the ratio for flipping i and j, or i alone if j is `ghost`. A determinant needs i up, j down."""
    if pairs is None:
        return value
    b, y, table, stride, mode_count = (
        pairs.matrix.elements,
        pairs.products,
        pairs.table,
        pairs.matrix.stride,
        len(pairs.affinity),
    )
    r, c = pairs.slots[np.uintp(i)], pairs.slots[np.uintp(j)]
    if j == ghost:
        ratio = broadcast_scalar(y, 0.0) - load_vector(y, r * stride + r)
    elif pairs.is_pfaffian:
        start = pairs.empty_modes[c] * mode_count
        schur = load_vector(table, start + pairs.empty_modes[r]) + _multiply_rows(pairs, start, r)[0]
        minor = load_vector(y, r * stride + r) * load_vector(y, c * stride + c) - load_vector(
            y, r * stride + c
        ) * load_vector(y, c * stride + r)
        ratio = multiply_add(schur, load_vector(b, r * stride + c), minor)
    else:
        with_products, with_inverse = _multiply_rows(pairs, j * mode_count, r)
        schur = with_products - load_vector(table, j * mode_count + i)
        ratio = schur * load_vector(b, r * stride + c) - load_vector(y, r * stride + c) * with_inverse
    return multiply_add(ratio, value, value - value)


@routine
def add_pair_derivatives(pairs: LanePairs | None, first_image: int, amplitudes: np.ndarray, out: np.ndarray) -> None:
    """out[element of f] += amplitude x d log phi / d element, summed over lanes.

    For a Pfaffian, the derivative by f[a, b] = -f[b, a] is out[a, b] - out[b, a].
    """
    if pairs is None:
        return
    inverse, size, stride = pairs.matrix.elements, pairs.matrix.size, pairs.matrix.stride
    width, offsets = get_vector_width(inverse), pairs.lane_offsets
    for lane in range(width):  # offsets[0] selects a row of f and offsets[1] an element in it
        rows, columns = pairs.row_offsets[first_image + lane], pairs.column_offsets[first_image + lane]
        side = np.uintp(pairs.is_transposed[first_image + lane])
        for k in range(size):
            offsets[side, lane, k] = rows[np.uintp(pairs.row_modes[k])]
            offsets[np.uintp(1) - side, lane, k] = columns[np.uintp(pairs.column_modes[k])]
    for a in range(size):
        for lane in range(width):
            amplitude = get_element(amplitudes, lane) * (-1 if pairs.is_pfaffian else 1)
            outer, inner = (1, stride) if pairs.is_transposed[first_image + lane] else (stride, 1)
            row, at = offsets[0, lane, a], a * outer * width + lane
            for b in range(a if pairs.is_pfaffian else size):
                add_scaled_element(out, row + offsets[1, lane, np.uintp(b)], amplitude, inverse, at + b * inner * width)
