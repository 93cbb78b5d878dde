"""Log-derivatives of the correlators for many samples at once. Each lane is a sample, so symmetry costs no shuffles.

`spins` and the results are packed with one row of vectors for each site or parameter.
"""

import numpy as np

from ngvmc_cli.backends.cpu.kernels.compiler import inline, kernel
from ngvmc_cli.backends.cpu.kernels.simd import (
    broadcast_scalar,
    get_vector_width,
    load_vector,
    multiply_add,
    set_element,
    store_vector,
)

SITE_BLOCK = 4


@inline
def _copy_tile(spins: np.ndarray, tile: int, tile_count: int, out: np.ndarray) -> None:
    for site in range(len(out)):
        store_vector(out, site, load_vector(spins, site * tile_count + tile))


@kernel
def compute_jastrow_gradient(
    spins: np.ndarray, pairs: np.ndarray, ends: np.ndarray, scratch: np.ndarray, out: np.ndarray
) -> None:
    """out[d] = sum of s_i s_j over pairs[ends[d] : ends[d + 1]]. `scratch` holds a vector for each row of `spins`."""
    tile_count = len(spins) // len(scratch)
    for tile in range(tile_count):
        _copy_tile(spins, tile, tile_count, scratch)
        for d in range(len(ends) - 1):
            even = odd = broadcast_scalar(scratch, 0.0)
            for k in range(ends[d], ends[d + 1]):  # two accumulators hide the multiply-add latency
                first, second = load_vector(scratch, pairs[k, 0]), load_vector(scratch, pairs[k, 1])
                even, odd = odd, multiply_add(first, second, even)
            store_vector(out, d * tile_count + tile, even + odd)


@kernel
def compute_rbm_gradient(
    spins: np.ndarray,
    images: np.ndarray,
    activations: np.ndarray,
    unit_indices: np.ndarray,
    one: float,
    scratch: tuple[np.ndarray, np.ndarray],
    out: np.ndarray,
) -> None:
    """out[a, i] = sum_g tanh(theta[g, a]) s[g(i)], for the real or the imaginary part of tanh = 2 p - 1.

    The last row of `spins` is all ones and gives the bias. images[block, g, k] = g(SITE_BLOCK block + k).
    That part of p[g, a] is activations[sample, unit_indices[a, g]], and that part of 1 is `one`.
    """
    s, p = scratch
    width, row_count, group_size = get_vector_width(spins), len(s), images.shape[1]
    tile_count = len(spins) // row_count
    for tile in range(tile_count):
        _copy_tile(spins, tile, tile_count, s)
        for a in range(0, len(unit_indices), 2):
            b = min(a + 1, len(unit_indices) - 1)
            for lane in range(min(width, len(activations) - tile * width)):
                sample = tile * width + lane
                for g in range(group_size):
                    set_element(p, 2 * g * width + lane, 2 * activations[sample, unit_indices[a, g]] - one)
                    set_element(p, (2 * g + 1) * width + lane, 2 * activations[sample, unit_indices[b, g]] - one)
            for block in range(len(images)):
                a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = broadcast_scalar(s, 0.0)
                for g in range(group_size):
                    x, y = load_vector(p, 2 * g), load_vector(p, 2 * g + 1)
                    s0, s1 = load_vector(s, images[block, g, 0]), load_vector(s, images[block, g, 1])
                    s2, s3 = load_vector(s, images[block, g, 2]), load_vector(s, images[block, g, 3])
                    a0, b0 = multiply_add(x, s0, a0), multiply_add(y, s0, b0)
                    a1, b1 = multiply_add(x, s1, a1), multiply_add(y, s1, b1)
                    a2, b2 = multiply_add(x, s2, a2), multiply_add(y, s2, b2)
                    a3, b3 = multiply_add(x, s3, a3), multiply_add(y, s3, b3)
                for k in range(min(SITE_BLOCK, row_count - SITE_BLOCK * block)):
                    site = SITE_BLOCK * block + k
                    store_vector(out, (a * row_count + site) * tile_count + tile, (a0, a1, a2, a3)[k])
                    store_vector(out, (b * row_count + site) * tile_count + tile, (b0, b1, b2, b3)[k])
