"""Symmetric matrices of sample overlaps, computed in tiles by all threads and ranks.

The tiles depend on the matrix size alone, so the result has the same bits on any number of threads and ranks.
"""

from collections.abc import Callable
from itertools import combinations, pairwise

import numpy as np

from ngvmc_cli.parallel.workers import Workers

_MIN_TILE_SIZE = 384  # smaller products spend much of their time packing the operands
_MAX_TILES_PER_SIDE = 16


def assemble_symmetric_matrix(
    compute_tile: Callable[[slice, slice], np.ndarray], size: int, workers: Workers
) -> np.ndarray:
    """The (size, size) matrix M with M[rows, columns] = compute_tile(rows, columns), in float64. Collective."""
    block_count = int(np.clip(size // _MIN_TILE_SIZE, 1, _MAX_TILES_PER_SIDE))
    blocks = [slice(*bounds) for bounds in pairwise(size * k // block_count for k in range(block_count + 1))]
    tiles = [*combinations(blocks, 2), *zip(blocks, blocks, strict=True)]  # diagonal tiles cost half, so they come last
    local_tiles = tiles[workers.rank :: workers.rank_count]
    results = workers.gather(list(workers.map(lambda tile: (*tile, compute_tile(*tile)), local_tiles)))
    matrix = np.empty((size, size))
    for rows, columns, values in results:
        matrix[columns, rows], matrix[rows, columns] = values.T, values
    return matrix
