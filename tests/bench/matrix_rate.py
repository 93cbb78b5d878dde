"""The update of W on 32 x 32 sites, beside BLAS in the same precision: `python -m tests.bench.matrix_rate`."""

import timeit

import numpy as np

from ngvmc_cli.backends.cpu.kernels.compiler import kernel
from ngvmc_cli.backends.cpu.kernels.matrix_product import update_rows
from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.spec.reader import read_input
from ngvmc_cli.states.ansatz import Ansatz
from tests.bench.cases import WORKLOADS_DIRECTORY


@kernel
def apply_update(fermions):
    update_rows(fermions, fermions.row_count, False)


def measure_gigaflops(function, terms, dtype):
    return (8 if dtype.kind == "c" else 2) * terms / min(timeit.repeat(function, number=1, repeat=10)) / 1e9


def compare_with_blas(state):
    """A full set of pending rows, in scattered columns, against a product of two square matrices of the size of W."""
    rng, dtype = np.random.default_rng(0), state.fermions.dtype
    fermions = state.create_walker(state.draw_initial_spins(rng), depth=1).fermions
    n, pending = fermions.row_count, fermions.max_pending
    fermions.index_scratch[:n] = fermions.stride * np.arange(n)
    fermions.pending[: pending + 1] = pending, *rng.permutation(n)[:pending]
    square = np.ones((n, n), dtype)
    kernel_rate, blas_rate = (
        measure_gigaflops(lambda: apply_update(fermions), n * n * pending, dtype),
        measure_gigaflops(lambda: square @ square, n**3, dtype),
    )
    print(f"{dtype.name:<11}{kernel_rate:>8.0f}{blas_rate:>8.0f}{kernel_rate / blas_rate:>8.2f}")


if __name__ == "__main__":
    print(f"{'GFlop/s':<11}{'ngvmc':>8}{'BLAS':>8}{'ratio':>8}")
    with Workers(1):
        for name in ("j1j2_10_jastrow", "square10_srbm"):
            ansatz = Ansatz(read_input(WORKLOADS_DIRECTORY / f"{name}.toml", ["lattice.size=[32,32]"], ["correlator"]))
            double = Wavefunction(ansatz, ansatz.create_initial_parameters())
            compare_with_blas(double.single_precision_variant)
            compare_with_blas(double)
