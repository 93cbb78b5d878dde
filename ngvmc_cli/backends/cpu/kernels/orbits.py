"""State vectors of a symmetry sector, with one amplitude for each orbit of configurations.

A configuration is a bit pattern, with bit i set when spin i is up. The smallest pattern of an orbit represents it.
Images are stored as pattern << CHARACTER_BITS | character index, so that one vectorised minimum over the group gives
both the representative and the character. A permutation is linear in XOR: flipping sites costs one XOR per element.
"""

from typing import NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.kernels.compiler import inline, kernel
from ngvmc_cli.backends.cpu.kernels.simd_math import prefetch_element

CHARACTER_BITS = 12
_CHARACTER_MASK = 2**CHARACTER_BITS - 1
_PREFETCH_DISTANCE = 128  # matrix elements
_MAX_IMAGE = 2**63 - 1


class GroupImages(NamedTuple):
    of_zero: np.ndarray  # (K,) the images of the pattern 0, with character indices; index 0 is the character 1
    of_site: np.ndarray  # (N, K) the bit that each site maps to


class PatternIndex(NamedTuple):
    patterns: np.ndarray  # sorted representatives
    bucket_shift: int
    bucket_starts: np.ndarray  # where each value of pattern >> bucket_shift starts; the last bucket is empty


class OffDiagonal(NamedTuple):
    """The groups of a FlipTable after its diagonal."""

    mask_images: np.ndarray  # (G, K) the XOR of GroupImages.of_site over the flipped sites
    entry_bounds: np.ndarray  # (G + 1,)
    entry_sites: np.ndarray  # (E, 4)
    entry_codes: np.ndarray  # (E, 16) value index * character count, or -1 where the value is zero


class SparseRows(NamedTuple):
    row_starts: np.ndarray
    columns: np.ndarray
    codes: np.ndarray  # value index * character count + character index


@inline
def _compute_minimum_xor(first: np.ndarray, second: np.ndarray) -> int:
    minimum = _MAX_IMAGE
    for k in range(len(first)):
        minimum = min(minimum, first[k] ^ second[k])
    return minimum


@inline
def _compute_images(group: GroupImages, pattern: int, images: np.ndarray) -> None:
    for k in range(len(images)):
        images[k] = group.of_zero[k]
    for site in range(len(group.of_site)):
        if pattern >> site & 1:
            bits = group.of_site[site]
            for k in range(len(images)):
                images[k] ^= bits[k]


@inline
def _get_bucket(index: PatternIndex, pattern: int) -> tuple[int, int]:
    """The start and the length of the range of `index.patterns` that can hold `pattern`."""
    bucket = min(pattern >> index.bucket_shift, len(index.bucket_starts) - 2)
    start = np.int64(index.bucket_starts[bucket])
    return start, index.bucket_starts[bucket + 1] - start  # type: ignore[return-value]


@inline
def _prefetch_bucket(index: PatternIndex, pattern: int) -> None:
    start, count = _get_bucket(index, pattern)
    for eighths in (1, 3, 4, 5, 7):
        prefetch_element(index.patterns, start + (count * eighths >> 3))


@inline
def _find_pattern(index: PatternIndex, pattern: int) -> int:
    """The position of a representative, or -1 if the sector has no amplitude there."""
    start, count = _get_bucket(index, pattern)
    while count > 1:
        half = count >> 1
        start += half * (index.patterns[np.uint64(start + half)] <= pattern)
        count -= half
    return start if count and index.patterns[start] == pattern else -1


@inline
def _gather_bits(pattern: int, sites: np.ndarray, entry: int) -> int:
    bits = 0
    for bit in range(4):
        bits |= (pattern >> sites[entry, bit] & 1) << bit
    return bits


@kernel
def enumerate_orbits(
    group: GroupImages, up_counts: np.ndarray, bounds: np.ndarray, patterns: np.ndarray, stabilizer_sizes: np.ndarray
) -> int:
    """Write the sorted representatives whose stabiliser has character 1, as far as they fit, and returns their count.

    Depth-first search from the highest site. bounds[site] holds upper bounds on the images, given the spins from `site`
    on; a branch ends when one is below the pattern. bounds (N + 1, K) is scratch. up_counts is (min, max, step).
    """
    site_count = len(group.of_site)
    all_up = (1 << site_count) - 1
    for k in range(len(group.of_zero)):
        bounds[site_count, k] = group.of_zero[k] | all_up << CHARACTER_BITS
    count, site, pattern, up_count = 0, site_count - 1, 0, 0
    while True:
        minimum = -1
        if up_count <= up_counts[1] and up_count + site >= up_counts[0]:
            minimum = _MAX_IMAGE
            parent, child, bits, spin_mask = bounds[site + 1], bounds[site], group.of_site[site], -(pattern >> site & 1)
            for k in range(len(child)):
                child[k] = parent[k] & ~(bits[k] & ~(group.of_zero[k] ^ spin_mask))
                minimum = min(minimum, child[k])
        if minimum >> CHARACTER_BITS >= pattern:
            if site > 0:
                site -= 1
                continue
            stabilizer_size, characters = 0, 0
            for k in range(len(group.of_zero)):
                is_fixed = bounds[0, k] >> CHARACTER_BITS == pattern
                stabilizer_size += is_fixed
                characters |= bounds[0, k] * is_fixed
            if characters & _CHARACTER_MASK == 0 and (up_count - up_counts[0]) % up_counts[2] == 0:
                if count < len(patterns):
                    patterns[count], stabilizer_sizes[count] = pattern, stabilizer_size
                count += 1
        while pattern >> site & 1:
            pattern, up_count, site = pattern ^ 1 << site, up_count - 1, site + 1
        if site == site_count:
            return count
        pattern, up_count = pattern | 1 << site, up_count + 1


@kernel
def find_orbits(
    group: GroupImages, index: PatternIndex, patterns: np.ndarray, images: np.ndarray, out: np.ndarray
) -> None:
    """out[n] = (the orbit of patterns[n] or -1, the index of the character that maps onto its representative)."""
    for n in range(len(patterns)):
        _compute_images(group, patterns[n], images)
        minimum = _MAX_IMAGE
        for k in range(len(images)):
            minimum = min(minimum, images[k])
        out[n, 0], out[n, 1] = _find_pattern(index, minimum >> CHARACTER_BITS), minimum & _CHARACTER_MASK


@kernel
def sum_diagonal(patterns: np.ndarray, entry_sites: np.ndarray, entry_values: np.ndarray, out: np.ndarray) -> None:
    for n in range(len(patterns)):
        total = 0.0
        for entry in range(len(entry_sites)):
            total += entry_values[entry, _gather_bits(patterns[n], entry_sites, entry)]
        out[n] = total


@kernel
def build_rows(
    group: GroupImages,
    index: PatternIndex,
    operator: OffDiagonal,
    patterns: np.ndarray,
    images: np.ndarray,
    out: SparseRows,
) -> None:
    """Write the off-diagonal elements in the rows of `patterns`. out has int64 arrays; images (K,) is scratch."""
    count = out.row_starts[0] = 0
    for row in range(len(patterns)):
        pattern, end = patterns[row], count
        _compute_images(group, pattern, images)
        for flip in range(len(operator.mask_images)):
            minimum = -1
            for entry in range(operator.entry_bounds[flip], operator.entry_bounds[flip + 1]):
                code = operator.entry_codes[entry, _gather_bits(pattern, operator.entry_sites, entry)]
                if code >= 0:
                    if minimum < 0:
                        minimum = _compute_minimum_xor(images, operator.mask_images[flip])
                    out.columns[end], out.codes[end] = minimum >> CHARACTER_BITS, code + (minimum & _CHARACTER_MASK)
                    end += 1
        for element in range(count, end):  # loops of their own, so that the cache misses overlap
            _prefetch_bucket(index, out.columns[element])
        for element in range(count, end):
            out.columns[count], out.codes[count] = _find_pattern(index, out.columns[element]), out.codes[element]
            count += out.columns[count] >= 0
        out.row_starts[row + 1] = count


@kernel
def multiply_rows(rows: SparseRows, values: np.ndarray, vector: np.ndarray, out: np.ndarray) -> None:
    """out[r] += sum of values[code] * vector[column] over the elements of row r."""
    last = rows.row_starts[len(out)] - 1
    for row in range(len(out)):
        total = out[row]
        for element in range(rows.row_starts[row], rows.row_starts[row + 1]):
            position = np.uint64(element)
            prefetch_element(vector, rows.columns[np.uint64(min(element + _PREFETCH_DISTANCE, last))])
            total += values[rows.codes[position]] * vector[rows.columns[position]]
        out[row] = total


@kernel
def locate_swaps(
    group: GroupImages,
    index: PatternIndex,
    pairs: np.ndarray,
    pair_images: np.ndarray,
    patterns: np.ndarray,
    images: np.ndarray,
    out: np.ndarray,
) -> None:
    """out[r, p] = orbit << CHARACTER_BITS | character index, after swapping pairs[p] in the representative patterns[r].

    The orbit is -1 where the sector has no amplitude. pair_images (P, K) is the XOR of the two sites' images.
    """
    for row in range(len(patterns)):
        pattern, located = patterns[row], out[row]
        _compute_images(group, pattern, images)
        for pair in range(len(pairs)):
            located[pair] = pattern << CHARACTER_BITS
            if (pattern >> pairs[pair, 0] ^ pattern >> pairs[pair, 1]) & 1:
                located[pair] = _compute_minimum_xor(images, pair_images[pair])
        for pair in range(len(pairs)):
            _prefetch_bucket(index, located[pair] >> CHARACTER_BITS)
        for pair in range(len(pairs)):
            orbit = _find_pattern(index, located[pair] >> CHARACTER_BITS)
            located[pair] = orbit << CHARACTER_BITS | located[pair] & _CHARACTER_MASK
