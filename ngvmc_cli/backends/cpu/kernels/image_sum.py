"""psi(s) = sum_k c_k phi(g_k s) at given configurations, at their neighbours, and its derivatives.

Each image permutes the tables of phi instead of the configuration, so one group of images fills the SIMD lanes.
"""

import math
from typing import NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.kernels.compiler import inline, kernel, routine
from ngvmc_cli.backends.cpu.kernels.lane_pairs import (
    LanePairs,
    add_pair_derivatives,
    factorize_pairs,
    load_pair_images,
    multiply_by_pair_ratio,
    multiply_by_pair_value,
    order_sites,
)
from ngvmc_cli.backends.cpu.kernels.lane_units import (
    LaneUnits,
    add_unit_derivatives,
    compute_site_ratio,
    compute_unit_value,
    load_unit_images,
    multiply_by_unit_ratios,
)
from ngvmc_cli.backends.cpu.kernels.simd import (
    broadcast_scalar,
    get_element,
    get_vector_width,
    load_vector,
    set_element,
    store_vector,
    sum_lanes,
)
from ngvmc_cli.backends.cpu.kernels.simd_math import compute_squared_moduli, prefetch_element

_CACHE_LINE_BYTES = 64
_MAX_EXPONENT_GAP = 16  # an image this many powers of two above a sample's scale resets the scale


class ImageSums(NamedTuple):
    """The outputs, zeroed before the call. Each sample's amplitudes are divided by 2^exponents[sample]."""

    exponents: np.ndarray  # (samples,)
    amplitudes: np.ndarray  # (samples, 1 + flips) complex: psi, then psi after each flip
    densities: np.ndarray  # (samples, 1 + flips): sum_k |phi_k|^2 at the same configurations
    pair_derivatives: np.ndarray  # (samples, modes^2) complex, or empty rows
    unit_derivatives: np.ndarray  # (samples, vectors, width) packed, or empty rows
    signs: np.ndarray  # scratch (samples,)
    lane_amplitudes: np.ndarray  # scratch, one complex vector
    lane_exponents: np.ndarray  # scratch, one real vector
    lane_flips: np.ndarray  # scratch, one complex vector for each flip


class Flips(NamedTuple):
    """`states.image_tables.SampleFlips`, and whether all of them are exchanges of an up and a down spin."""

    counts: np.ndarray
    indices: np.ndarray
    sites: np.ndarray
    only_exchanges: bool


@routine
def _rescale_sample(sums: ImageSums, sample: int, exponent: float) -> None:
    factor = 2.0 ** (sums.exponents[sample] - exponent)
    sums.exponents[sample] = exponent
    for k in range(sums.amplitudes.shape[1]):
        sums.amplitudes[sample, k] *= factor
        sums.densities[sample, k] *= factor * factor
    for k in range(sums.pair_derivatives.shape[1]):
        sums.pair_derivatives[sample, k] *= factor
    packed = sums.unit_derivatives[sample]
    for v in range(len(packed)):
        store_vector(packed, v, broadcast_scalar(packed, factor) * load_vector(packed, v))


@inline
def _add_amplitudes(sums: ImageSums, sample: int, coefficients: np.ndarray, first_image: int) -> None:
    """Bring sums.lane_amplitudes to the sample's scale, multiply by the coefficients, and add them up."""
    lanes, width, largest = sums.lane_amplitudes, get_vector_width(sums.lane_amplitudes), -math.inf
    for lane in range(width):
        largest = max(largest, sums.lane_exponents[0, lane])
    if first_image == 0:
        sums.exponents[sample] = largest
    elif largest > sums.exponents[sample] + _MAX_EXPONENT_GAP:
        _rescale_sample(sums, sample, largest)
    for lane in range(width):
        scale = sums.signs[sample] * math.ldexp(1.0, int(sums.lane_exponents[0, lane] - sums.exponents[sample]))
        set_element(lanes, lane, get_element(lanes, lane) * coefficients[first_image + lane] * scale)
    sums.amplitudes[sample, 0] += sum_lanes(load_vector(lanes, 0))
    sums.densities[sample, 0] += sum_lanes(compute_squared_moduli(load_vector(lanes, 0)))


@routine
def _add_flips(
    pairs: LanePairs | None, units: LaneUnits, spins: np.ndarray, flips: Flips, sums: ImageSums, sample: int
) -> None:
    amplitudes, values = load_vector(sums.lane_amplitudes, 0), sums.lane_flips
    indices, sites = flips.indices[sample], flips.sites[sample, : flips.counts[sample]]
    for k in range(len(sites)):
        i, j = sites[k, 0], sites[k, 1]
        value = multiply_by_pair_ratio(pairs, i, j, len(spins), amplitudes)
        store_vector(values, k, value * compute_site_ratio(units, spins, i, j))
    multiply_by_unit_ratios(units, spins, sites, flips.only_exchanges, values)
    totals, densities = sums.amplitudes[sample, 1:], sums.densities[sample, 1:]
    for k in range(len(sites)):
        flip, value = np.uintp(indices[k]), load_vector(values, k)
        totals[flip] += sum_lanes(value)
        densities[flip] += sum_lanes(compute_squared_moduli(value))


@inline
def _prefetch_array(array: np.ndarray) -> None:
    for index in range(0, array.size, _CACHE_LINE_BYTES // array.itemsize):
        prefetch_element(array, index)


@kernel
def sum_images(
    pairs: LanePairs | None,
    units: LaneUnits,
    coefficients: np.ndarray,
    spins: np.ndarray,
    flips: Flips,
    sums: ImageSums,
) -> None:
    """Fill `sums` for spins (samples, N). `coefficients` holds the c_k, padded with zeros to whole vectors."""
    for sample in range(len(spins)):
        sums.signs[sample] = order_sites(pairs, spins[sample], sample)
    for first_image in range(0, len(coefficients), get_vector_width(units.table)):
        load_pair_images(pairs, first_image)
        load_unit_images(units, first_image)
        for sample in range(len(spins)):
            factorize_pairs(pairs, spins[sample], sample, flips.counts[sample] > 0)
            value, exponent = compute_unit_value(units, spins[sample])
            value, exponent = multiply_by_pair_value(pairs, value, exponent)
            store_vector(sums.lane_amplitudes, 0, value)
            store_vector(sums.lane_exponents, 0, exponent)
            _add_amplitudes(sums, sample, coefficients, first_image)
            _prefetch_array(sums.pair_derivatives[sample])  # the hardware cannot predict their scattered updates
            _prefetch_array(sums.unit_derivatives[sample])
            if flips.counts[sample]:
                _add_flips(pairs, units, spins[sample], flips, sums, sample)
            if sums.unit_derivatives.shape[1]:
                add_pair_derivatives(pairs, first_image, sums.lane_amplitudes, sums.pair_derivatives[sample])
                add_unit_derivatives(units, first_image, sums.lane_amplitudes, sums.unit_derivatives[sample])
