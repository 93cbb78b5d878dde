"""Amplitude ratios for any number of flips, as one minor of W. They need no path of non-zero amplitudes."""

import numpy as np

from ngvmc_cli.backends.cpu.kernels.compiler import inline, kernel, routine, to_signed_index
from ngvmc_cli.backends.cpu.kernels.fermions import (
    PAIRED,
    PFAFFIAN,
    FermionState,
    compute_block,
    get_flipped_modes,
    get_unit_row_offset,
    has_reference_column,
)
from ngvmc_cli.backends.cpu.kernels.simd import get_element


@inline
def compute_squared_modulus(z: complex) -> float:
    return z.real * z.real + z.imag * z.imag


@inline
def compute_reciprocal(z: complex) -> complex:
    """NaN at zero, where numba's complex division would raise."""
    return z.conjugate() * (1 / compute_squared_modulus(z))


@routine
def compute_minor(fermions: FermionState, spin: np.ndarray, indices: np.ndarray, a: np.ndarray) -> complex:
    """psi(spin) / psi(x), where x is where W was frozen. `indices` (2, size) and `a` (size, size) are scratch."""
    n, start, unit = fermions.site_count, fermions.row_offset, get_unit_row_offset(fermions)
    rows = columns = 0
    for site in range(n):
        was_up = has_reference_column(fermions, site)
        if was_up == (spin[site] > 0) or spin[site] == 0:  # the ghost has spin 0
            continue
        if fermions.form == PFAFFIAN:
            for k in range(2):
                indices[0, rows + k], indices[1, rows + k] = (2 * site + k) * fermions.stride, 2 * site + k
            rows += 2
        elif fermions.form != PAIRED:
            indices[0, rows], indices[1, rows] = start[site + n * was_up], unit - start[site + n - n * was_up]
            rows += 1
        elif was_up:
            indices[1, columns], indices[1, columns + 1] = unit - start[site], unit - start[n + site]
            columns += 2
        else:
            indices[0, rows], indices[0, rows + 1] = start[site], start[n + site]
            rows += 2
    for r in range(rows):
        for c in range(rows):
            a[r, c] = get_element(fermions.matrix, indices[0, r] + indices[1, c])
    return _eliminate_rows(a, to_signed_index(rows), fermions.form == PFAFFIAN)


@routine
def compute_flip_minor(
    fermions: FermionState, spin: np.ndarray, sites: np.ndarray, count: int, modes: np.ndarray, a: np.ndarray
) -> complex:
    """The ratio for flipping sites[:count] of `spin`, the configuration after the pending moves, as a minor of W'."""
    n, rows, columns = fermions.site_count, 0, 0
    for k in range(count):
        site = sites[k] + 0
        filled, second_filled, emptied, second_emptied = get_flipped_modes(n, site, spin[site] > 0)
        if fermions.form == PFAFFIAN:
            modes[0, rows], modes[0, rows + 1] = filled, second_filled
            modes[1, rows], modes[1, rows + 1] = second_emptied, emptied
            rows += 2
        elif fermions.form != PAIRED:
            modes[0, rows] = modes[0, rows + 1] = filled  # the copy pads an odd size to whole blocks
            modes[1, rows] = modes[1, rows + 1] = emptied
            rows += 1
        elif spin[site] > 0:
            modes[1, columns], modes[1, columns + 1] = site, n + site
            columns += 2
        else:
            modes[0, rows], modes[0, rows + 1] = site, n + site
            rows += 2
    for r in range(0, rows, 2):
        for c in range(0, rows, 2):
            block = compute_block(fermions, modes[0, r], modes[0, r + 1], modes[1, c], modes[1, c + 1])
            a[r, c], a[r, c + 1], a[r + 1, c], a[r + 1, c + 1] = block
    return _eliminate_rows(a, to_signed_index(rows), fermions.form == PFAFFIAN)


@routine
def _eliminate_rows(a: np.ndarray, rows: int, is_pfaffian: bool) -> complex:
    """The determinant or Pfaffian of a[:rows, :rows], which is overwritten, by elimination with partial pivoting.

    A Pfaffian drops two indices a step, and swaps rows with columns.
    """
    skew = 1 if is_pfaffian else 0
    value = 1.0 + 0 * a[0, 0]
    for k in range(0, rows, 1 + skew):
        partner = best = k + skew
        for c in range(partner + 1, rows):
            if compute_squared_modulus(a[k, c]) > compute_squared_modulus(a[k, best]):
                best = c
        if best != partner:
            value = -value
            for r in range(k, rows):
                a[r, best], a[r, partner] = a[r, partner], a[r, best]
            for c in range(k, rows * skew):
                a[best, c], a[partner, c] = a[partner, c], a[best, c]
        value *= a[k, partner]
        if compute_squared_modulus(value) == 0:
            break
        inverse = compute_reciprocal(a[k, partner])
        for r in range(partner + 1, rows):
            first, second = a[r, partner] * inverse, a[r, k] * inverse * skew
            for c in range(np.uintp(partner + 1), np.uintp(rows)):  # LLVM vectorises only unsigned indices
                a[r, c] += second * a[partner, c] - first * a[k, c]
    return value


@kernel
def fill_minors(fermions: FermionState, spins: np.ndarray, indices: np.ndarray, a: np.ndarray, out: np.ndarray) -> None:
    for s in range(len(spins)):
        out[s] = compute_minor(fermions, spins[s], indices, a)
