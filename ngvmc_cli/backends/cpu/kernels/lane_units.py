"""prod_h cosh(theta_h) exp(a . s) of one configuration, with one symmetry image in each lane and no exp or log.

With x = exp(2 theta), q = 1 / (1 + x), p = x q and g(i, s) = exp(-4 s W[h, i]), flipping sites i and j has the ratio

    first(i, s_i) second(j, s_j) prod_h (q g(i, -s_i) + p g(j, s_j)).

`states/image_tables.py` describes the table that holds g and these site constants.
"""

from typing import Any, NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.kernels.compiler import inline, routine, to_signed_index
from ngvmc_cli.backends.cpu.kernels.simd import (
    broadcast_scalar,
    get_vector_width,
    load_vector,
    multiply_add,
    set_element,
    store_vector,
)
from ngvmc_cli.backends.cpu.kernels.simd_math import split_exponent

UNIT_BLOCK = 4


class LaneUnits(NamedTuple):
    source: np.ndarray  # (2N + 3, H + 3) complex
    modes: np.ndarray  # (images, 2N + 2): the row of `source` that each image uses for each row of `table`
    table: np.ndarray  # (2N + 2) x (H + 3) vectors: the images of the current group
    activations: np.ndarray  # 2H vectors: q, then p
    terms: np.ndarray  # 2 (N + 1) x UNIT_BLOCK vectors: q g(i, -s_i) for each site, then p g(j, s_j)
    weighted: np.ndarray  # scratch, H + 1 vectors: amplitude x tanh(theta), then the amplitude
    transposed: np.ndarray  # scratch, real and packed: one lane of `weighted` as (real, imaginary) pairs
    up_sites: np.ndarray  # scratch (N + 1,): the up sites, then -1


@inline
def _get_row(units: LaneUnits, spins: np.ndarray, site: int, spin_sign: int) -> int:
    """The first vector of the table row for the spin spin_sign x spins[site]. Site N is a neutral ghost."""
    site_count = len(spins)
    mode = 2 * site_count if site == site_count else site + site_count * (spin_sign * spins[np.uintp(site)] < 0)
    return mode * units.source.shape[1]


@routine
def load_unit_images(units: LaneUnits, first_image: int) -> None:
    """Fill units.table with the images from `first_image` on."""
    width, column_count = get_vector_width(units.table), units.source.shape[1]
    for mode in range(units.modes.shape[1]):
        for lane in range(width):
            row = units.source[units.modes[first_image + lane, mode]]
            for column in range(column_count):
                set_element(units.table, (mode * column_count + column) * width + lane, row[column])


@inline
def compute_unit_value(units: LaneUnits, spins: np.ndarray) -> tuple[Any, Any]:
    """The amplitudes as (value, base-2 exponent). Overwrites units.activations and units.up_sites."""
    table, activations, site_count = units.table, units.activations, len(spins)
    unit_count, one = units.source.shape[1] - 3, broadcast_scalar(units.table, 1.0)
    value, exponent = split_exponent(one)
    for h in range(unit_count):
        store_vector(activations, h, load_vector(table, (2 * site_count + 1) * units.source.shape[1] + h))
    up_count = 0
    for site in range(site_count):
        value = value * load_vector(table, _get_row(units, spins, site, to_signed_index(1)) + unit_count)
        if site % 4 == 3:
            value, shift = split_exponent(value)
            exponent = exponent + shift
        units.up_sites[up_count] = site
        up_count += spins[site] > 0
    units.up_sites[up_count] = -1
    for k in range(up_count):
        row = (site_count + units.up_sites[k]) * units.source.shape[1]
        for h in range(unit_count):
            store_vector(activations, h, load_vector(activations, h) * load_vector(table, row + h))
    for h in range(unit_count):
        odds = load_vector(activations, h)
        value, shift = split_exponent(value * (one + odds))
        exponent, reciprocal = exponent + shift, one / (one + odds)
        store_vector(activations, h, reciprocal)
        store_vector(activations, unit_count + h, odds * reciprocal)
    return value, exponent


@inline
def _prepare_terms(units: LaneUnits, spins: np.ndarray, only_exchanges: bool, first_unit: int) -> None:
    """Fill units.terms for UNIT_BLOCK units. With `only_exchanges`, the first site is always up and the second down."""
    site_count, unit_count, half = len(spins), units.source.shape[1] - 3, broadcast_scalar(units.terms, 0.5)
    for site in range(site_count + 1 - only_exchanges):
        first_side = only_exchanges and spins[site] < 0
        for side in range(first_side, 1 + (first_side or not only_exchanges)):
            row, at = _get_row(units, spins, site, 2 * side - 1), (side * (site_count + 1) + site) * UNIT_BLOCK
            for k in range(UNIT_BLOCK):
                h, term = first_unit + k, half  # the two terms of a padding unit add up to 1
                if h < unit_count:
                    term = load_vector(units.activations, side * unit_count + h) * load_vector(units.table, row + h)
                store_vector(units.terms, at + k, term)


@inline
def compute_site_ratio(units: LaneUnits, spins: np.ndarray, i: int, j: int) -> Any:
    """first(i, s_i) second(j, s_j)"""
    first, second = _get_row(units, spins, i, to_signed_index(1)), _get_row(units, spins, j, to_signed_index(1))
    end = units.source.shape[1]
    return load_vector(units.table, first + end - 2) * load_vector(units.table, second + end - 1)


@routine
def multiply_by_unit_ratios(
    units: LaneUnits, spins: np.ndarray, sites: np.ndarray, only_exchanges: bool, values: np.ndarray
) -> None:
    """values[k] *= the product over h for the flip sites[k]. The terms of one block of units fit the L1 cache."""
    terms = units.terms
    for first_unit in range(0, units.source.shape[1] - 3, UNIT_BLOCK):
        _prepare_terms(units, spins, only_exchanges, first_unit)
        for k in range(len(sites)):
            i, j = sites[k, 0] * UNIT_BLOCK, (len(spins) + 1 + sites[k, 1]) * UNIT_BLOCK
            low = (load_vector(terms, i) + load_vector(terms, j)) * (
                load_vector(terms, i + 1) + load_vector(terms, j + 1)
            )
            high = (load_vector(terms, i + 2) + load_vector(terms, j + 2)) * (
                load_vector(terms, i + 3) + load_vector(terms, j + 3)
            )
            store_vector(values, k, load_vector(values, k) * low * high)


@routine
def add_unit_derivatives(units: LaneUnits, first_image: int, amplitudes: np.ndarray, out: np.ndarray) -> None:
    """Add up t = amplitude x (tanh(theta_h), 1) over lanes, for the derivatives sum_k t_k s_k of weights and fields.

    `out` is real and packed, with N + 2 rows of (real, imaginary) pairs. With e = -1 for a spin-flipped image, the
    image of each up site and row N gain e t, and row N + 1 gains t. The derivative is then 2 out[site] - out[N].
    """
    unit_count, site_count, weighted, transposed = (
        units.source.shape[1] - 3,
        len(units.up_sites) - 1,
        units.weighted,
        units.transposed,
    )
    width, vector_count, amplitude = get_vector_width(transposed), len(transposed), load_vector(amplitudes, 0)
    for h in range(unit_count):
        store_vector(
            weighted,
            h,
            amplitude * (load_vector(units.activations, unit_count + h) - load_vector(units.activations, h)),
        )
    store_vector(weighted, unit_count, amplitude)
    for lane in range(width):
        modes = units.modes[first_image + lane]
        is_flipped = modes[0] >= site_count
        for h in range(unit_count + 1):
            set_element(transposed, 2 * h, weighted[h, 0, lane])
            set_element(transposed, 2 * h + 1, weighted[h, 1, lane])
        sign = broadcast_scalar(out, 1.0 - 2.0 * is_flipped)
        for v in range(vector_count):
            value, at = load_vector(transposed, v), site_count * vector_count + v
            store_vector(out, at, multiply_add(sign, value, load_vector(out, at)))
            store_vector(out, at + vector_count, load_vector(out, at + vector_count) + value)
        for site in units.up_sites:
            if site < 0:
                break
            at = (modes[np.uintp(site)] - site_count * is_flipped) * vector_count
            for v in range(vector_count):
                store_vector(out, at + v, multiply_add(sign, load_vector(transposed, v), load_vector(out, at + v)))
