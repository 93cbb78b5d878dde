"""The CUDA kernels, compiled for one matrix size so that a thread can keep a column in registers.

Arrays are flat. An *image* is one pair (sample, symmetry operation). `sites` lists its n up sites and then its n down
sites, and a *slot* is an index into that list. An exchange is (up slot, down slot - n) of the sample itself, so its two
entries trade places in a spin-flipped image.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba_cuda_mlir import cuda

_THREAD_BITS = 255  # the low bits of a pivot key hold the thread index


class Kernels(NamedTuple):
    eliminate: Any
    sum_exchanges: Any
    sum_pair_derivatives: Any


@cache
def create_kernels(n: int, matrix_type: Any, complex_type: Any) -> Kernels:
    """Kernels for n x n matrices of `matrix_type`, with amplitudes of `complex_type`."""
    site_count, real_type = 2 * n, np.finfo(complex_type).dtype.type
    min_pivot, u32 = float(np.sqrt(np.finfo(real_type).eps)), np.uint32

    @cuda.jit(fastmath=True)
    def eliminate(
        pairs: Any, sites: Any, spin_flips: Any, exchanges: Any, tableaus: Any, pivots: Any, ratios: Any
    ) -> None:
        """One block for each image: tableau = A^-1 [1 | f[up, up]] with A = f[up, down], and the exchange ratios.

        Thread t holds column t of [A | f[up, up]]. Each Gauss-Jordan step rotates the rows by one, so the pivot row is
        always column[0] and every register index is a constant. The product of `pivots` is det A.
        """
        sample, k, t = cuda.blockIdx.y, cuda.blockIdx.x, cuda.threadIdx.x
        image = sample * cuda.gridDim.x + k
        column = cuda.local.array(n, matrix_type)
        pivot_column = cuda.shared.array(n, matrix_type)
        own_sites = cuda.shared.array(site_count, np.int32)
        keys = cuda.shared.array(n, np.int32)
        if t < site_count:
            own_sites[t] = sites[image * site_count + t]
        if t < n:
            keys[t] = 0
        cuda.syncthreads()
        site = own_sites[(t + n) % site_count]
        for a in range(n):
            column[a] = pairs[u32(own_sites[a] * site_count + site)]
        target = t if t >= n else -1  # the tableau column that this thread ends up holding
        for step in range(n):
            if target < 0:
                size = np.float32(abs(column[0])) + np.float32(1e-30)
                rank = np.int32(np.float32(16) * np.float32(math.log2(size)) + np.float32(2048)) & 4095
                cuda.atomic.max(keys, step, np.int32(rank * (_THREAD_BITS + 1) + t))
            cuda.syncthreads()
            if t == keys[step] & _THREAD_BITS:
                if abs(column[0]) < real_type(min_pivot):
                    column[0] = min_pivot
                for a in range(n):
                    pivot_column[a] = column[a]
                    column[a] = 0
                column[0], target = 1, step
                pivots[image * n + step] = pivot_column[0]
            cuda.syncthreads()
            factor = column[0] / pivot_column[0]
            for a in range(1, n):
                column[a - 1] = column[a] - factor * pivot_column[a]
            column[n - 1] = factor
        tableau = tableaus[image * n * site_count :]
        if t < site_count:
            for step in range(n):
                tableau[u32((keys[step] & _THREAD_BITS) * site_count + target)] = column[step]
        if t < n:
            inversions = 0
            for step in range(target):
                inversions += 1 if keys[step] & _THREAD_BITS > t else 0
            if inversions % 2:
                pivots[image * n + target] = -pivots[image * n + target]
        cuda.syncthreads()
        count, is_flipped = exchanges.shape[1], 1 if spin_flips[k] < 0 else 0
        for e in range(t, count, cuda.blockDim.x):
            up, down = exchanges[sample, e, is_flipped], exchanges[sample, e, 1 - is_flipped]
            row = pairs[own_sites[u32(n + down)] * site_count :]
            schur, z = row[u32(own_sites[u32(up)])], matrix_type(0)
            for b in range(n):
                element = row[u32(own_sites[n + b])]
                schur -= element * tableau[u32(b * site_count + n + up)]
                z += element * tableau[u32(b * site_count + up)]
            at = down * site_count + up
            ratios[image * count + e] = -(schur * tableau[u32(at)] + tableau[u32(at + n)] * z)

    @cuda.jit(fastmath=True)
    def sum_exchanges(
        table: Any,
        sites: Any,
        spin_flips: Any,
        exchanges: Any,
        amplitudes: Any,
        odds: Any,
        ratios: Any,
        sums: Any,
        squares: Any,
    ) -> None:
        """sums[sample, chunk, e] = the sum over a chunk of the images of their amplitudes after exchange e.

        `table` is the transpose of `ImageTables.unit_table`, and odds[image, h] = (q, p) of `backends.cpu`'s units.
        """
        sample, chunk, e = cuda.blockIdx.z, cuda.blockIdx.y, cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
        count, image_count, row_length = exchanges.shape[1], len(spin_flips), 2 * site_count + 3
        unit_count = len(table) // row_length - 3
        if e >= count:
            return
        total, square = complex_type(0), real_type(0)
        for k in range(chunk, image_count, cuda.gridDim.y):
            image, is_flipped = sample * image_count + k, 1 if spin_flips[k] < 0 else 0
            i = sites[image * site_count + exchanges[sample, e, is_flipped]]
            j = sites[image * site_count + n + exchanges[sample, e, 1 - is_flipped]]
            value = (
                table[u32((unit_count + 1) * row_length + i)]
                * table[u32((unit_count + 2) * row_length + site_count + j)]
            )
            own = odds[2 * image * unit_count :]
            for h in range(unit_count):
                at = h * row_length + site_count
                value *= own[u32(2 * h)] * table[u32(at + i)] + own[u32(2 * h + 1)] * table[u32(at + j)]
            value *= amplitudes[image] * ratios[image * count + e]
            total += value
            square += value.real * value.real + value.imag * value.imag
        sums[sample, chunk, e], squares[sample, chunk, e] = total, square

    @cuda.jit(fastmath=True)
    def sum_pair_derivatives(slots: Any, amplitudes: Any, tableaus: Any, out: Any) -> None:
        """out[sample, i N + j] = sum of amplitude x A^-1[slot of j - n, slot of i] over images with i up and j down."""
        sample, entry = cuda.blockIdx.y, cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
        if entry >= site_count * site_count:
            return
        image_count = len(amplitudes) // cuda.gridDim.y
        j, i = entry // site_count, entry % site_count
        own_slots, own_tableaus = (
            slots[sample * image_count * site_count :],
            tableaus[sample * image_count * n * site_count :],
        )
        own_amplitudes, total = amplitudes[sample * image_count :], complex_type(0)
        for k in range(image_count):
            up, down = own_slots[u32(k * site_count + i)], own_slots[u32(k * site_count + j)] - n
            if up < n and down >= 0:
                total += own_amplitudes[u32(k)] * own_tableaus[u32((k * n + down) * site_count + up)]
        out[sample, i * site_count + j] = total

    return Kernels(eliminate, sum_exchanges, sum_pair_derivatives)
