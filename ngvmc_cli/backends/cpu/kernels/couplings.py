"""Log-derivatives by the mean-field couplings, as traces against the fermion matrix."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.kernels.compiler import inline, routine
from ngvmc_cli.backends.cpu.kernels.fermions import HOPPING, FermionState
from ngvmc_cli.backends.cpu.kernels.simd import (
    gather,
    gather_pairs,
    get_vector_width,
    load_vector,
    multiply_add,
    sum_lanes,
)


class ResponseTables(NamedTuple):
    """Q_k with dU = Q_k U. If W is real, two couplings share a table as its real and imaginary part."""

    tables: np.ndarray  # complex; tables[k, b, mode_indices[a]] = Q_k[a, b]
    mode_indices: np.ndarray  # modes that are always occupied together have adjacent indices


def _create_trace_function(fetch: Callable[..., Any]) -> Callable[[FermionState, np.ndarray, int], complex]:
    @inline
    def trace(fermions: FermionState, tables: np.ndarray, k: int) -> complex:
        w, indices, mode_count = fermions.matrix, fermions.index_scratch, tables.shape[1]
        width = get_vector_width(w)
        vectors = fermions.stride // width
        upper = lower = fetch(w, tables, 0, indices, 0) - fetch(w, tables, 0, indices, 0)  # zero
        for row in range(0, fermions.row_count, 2):  # a last odd row pairs with the row of zeros
            first = (k * mode_count + fermions.row_mode[row]) * mode_count
            second = (k * mode_count + fermions.row_mode[row + 1]) * mode_count
            for v in range((fermions.column_count + width - 1) // width):
                upper = multiply_add(load_vector(w, row * vectors + v), fetch(w, tables, first, indices, v), upper)
                lower = multiply_add(
                    load_vector(w, (row + 1) * vectors + v), fetch(w, tables, second, indices, v), lower
                )
        return sum_lanes(upper + lower)

    return trace


_compute_column_trace, _compute_site_trace = map(_create_trace_function, (gather, gather_pairs))


@routine
def compute_coupling_derivatives(
    fermions: FermionState | None, response: ResponseTables, out: np.ndarray, sample: int
) -> None:
    """out[sample, k] = tr Q_k[occupied, occupied] + tr(Q_k[occupied, empty] W). No move may be pending."""
    if fermions is None:
        return
    tables, indices = response.tables, fermions.index_scratch
    for column in range(fermions.stride):
        indices[column] = response.mode_indices[fermions.column_mode[column]] if column < fermions.column_count else 0
    for k in range(len(tables)):
        if fermions.form == HOPPING:
            total = _compute_column_trace(fermions, tables, k)
        else:
            total = _compute_site_trace(fermions, tables, k)
        for column in range(fermions.column_count):
            total += tables[k, fermions.column_mode[column], indices[column]]
        out[sample, k] = total
