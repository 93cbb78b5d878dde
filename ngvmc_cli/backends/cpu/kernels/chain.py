"""The sampling loop: a Metropolis sweep, then evaluation of the sample and of configurations a few exchanges away.

Local estimators have heavy tails at the nodes of psi, and omit configurations where psi = 0 but H psi is not.
For a general H, read "flip of a term" for "exchange".
Mixture component k therefore evaluates the configuration k random exchanges from a sample, with probabilities[k].
The components sample the mixture density q of `compute_local_powers`, and have the importance weight 1 / q.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from ngvmc_cli.backends.cpu.kernels.compiler import inline, kernel
from ngvmc_cli.backends.cpu.kernels.correlations import (
    MEASURE_LANCZOS_STATE,
    MEASURE_STATE,
    CorrelationBuffers,
    accumulate_chirality,
    accumulate_exchanges,
    accumulate_pair_flips,
    record_bond_values,
    record_flip_terms,
)
from ngvmc_cli.backends.cpu.kernels.couplings import ResponseTables, compute_coupling_derivatives
from ngvmc_cli.backends.cpu.kernels.fermions import FermionState, compute_exchange_ratio
from ngvmc_cli.backends.cpu.kernels.hamiltonian import HamiltonianTable, apply_random_move, compute_local_powers
from ngvmc_cli.backends.cpu.kernels.metropolis import SweepPlan, compute_log_density, run_sweep
from ngvmc_cli.backends.cpu.kernels.minors import compute_squared_modulus
from ngvmc_cli.backends.cpu.kernels.rbm import record_activation
from ngvmc_cli.backends.cpu.kernels.simd import load_vector, store_vector
from ngvmc_cli.backends.cpu.kernels.walker import (
    PIVOTS,
    Walker,
    accept_fermion_move,
    flush_fermion_updates,
    restore_walker_state,
    save_walker_state,
)

_MAX_LOG_SCALE = 200.0  # keeps the squares of weights finite

# Expanded in the caller before typing. Compiled by itself, a function optimises all its callees once more.
_inline_before_typing = numba.njit(inline="always")


class MixtureSamples(NamedTuple):
    """Component k of a sample is a configuration k exchanges away; component 0 is the sample itself."""

    probabilities: np.ndarray  # the probability of evaluating each component
    mixture_weights: np.ndarray  # probabilities[k] / n^k, where n is a typical number of antiparallel bonds
    uniforms: np.ndarray  # (samples, components, components): whether to evaluate each component, then its exchanges
    spins: np.ndarray  # (samples, components, N + 1)
    powers: np.ndarray  # (samples, components, components): ((H - E0)^k psi)(y) / psi(x)
    weights: np.ndarray  # (samples, components): the mean of sum_k weight |f|^2 is proportional to <f|f>
    rows: np.ndarray  # (samples, components): the row of `GradientRecord` for each one; -1 if it has no O
    log_weights: np.ndarray  # (samples,): `SweepPlan.log_weight` at each sample


class GradientRecord(NamedTuple):
    is_enabled: bool
    response: ResponseTables
    couplings: np.ndarray  # (rows, tables of the response), complex
    activations: np.ndarray  # of the RBM, packed, one row after another
    backup: np.ndarray  # scratch for `FermionState.frozen_memory`
    min_ratio: float  # a configuration with a smaller fermion ratio is a zero of psi, and has no log-derivatives


@kernel
def run_chain(
    walker: Walker,
    sweeps: SweepPlan,
    bonds: HamiltonianTable,
    output: MixtureSamples,
    gradients: GradientRecord,
    buffers: CorrelationBuffers,
) -> int:
    """Return the number of accepted moves. Sweeps in excess of the sample count run first, as burn-in."""
    accepted, burn_in_count = 0, len(sweeps.uniforms) - len(output.weights)
    for row in range(len(sweeps.uniforms)):
        accepted += run_sweep(walker, sweeps, sweeps.flips_parallel_pairs, row)
        sample = row - burn_in_count
        if sample >= 0:
            output.log_weights[sample] = log_weight = sweeps.log_weight[0]
            log_scale = min(log_weight - compute_log_density(log_weight, sweeps.exponent), _MAX_LOG_SCALE)
            evaluate_configuration(walker, bonds, output, gradients, buffers, sample, math.exp(log_scale))
    return accepted


@_inline_before_typing
def evaluate_configuration(
    walker: Walker,
    bonds: HamiltonianTable,
    output: MixtureSamples,
    gradients: GradientRecord,
    buffers: CorrelationBuffers,
    sample: int,
    scale: float,
) -> None:
    """Evaluate the mixture components of the walker's configuration x into row `sample` of `output`; restore x.

    `scale` = |psi(x)|^2 / (the density that x was drawn from) multiplies the weights. No move may be pending.
    """
    for depth in range(len(output.probabilities)):
        if output.uniforms[sample, depth, 0] >= output.probabilities[depth]:
            continue
        psi, weight = 1 + 0j, scale * output.mixture_weights[depth] / output.probabilities[depth]
        i = j = np.uint32(0)
        pivot_count = 0
        if depth:
            save_walker_state(walker.stack, 0)
        for step in range(depth):
            count, psi, i, j, pivots = apply_random_move(walker, bonds, output.uniforms[sample, depth, step + 1], psi)
            weight, pivot_count = weight * count, pivot_count + pivots
        powers = output.powers[sample, depth]
        weight /= compute_local_powers(walker, bonds, psi, output.mixture_weights, powers)
        output.weights[sample, depth] = weight
        for site in range(len(walker.spin)):
            output.spins[sample, depth, site] = walker.spin[site]
        if buffers.mode == MEASURE_LANCZOS_STATE:
            c0, c1 = buffers.lanczos_coefficients[0], buffers.lanczos_coefficients[1]
            accumulate_exchanges(walker, bonds, buffers, weight, c0 * powers[0] + c1 * powers[1])
        elif buffers.mode == MEASURE_STATE:
            record_bond_values(walker, buffers.neighbors, psi, buffers.bond_values[sample, depth])
            accumulate_exchanges(walker, bonds, buffers, weight, psi)
            accumulate_chirality(walker.spin, buffers)
            if not buffers.conserves_sz:
                accumulate_pair_flips(walker, buffers, weight, psi)
        if len(buffers.flips):
            record_flip_terms(walker, buffers, weight, psi, buffers.flip_terms[sample, depth])
        if gradients.is_enabled and not _record_derivatives(
            walker, gradients, output.rows[sample, depth], pivot_count, i, j
        ):
            output.rows[sample, depth] = -1
        if depth:
            restore_walker_state(walker.stack, 0)


@_inline_before_typing
def _record_derivatives(walker: Walker, gradients: GradientRecord, row: int, depth: int, i: int, j: int) -> bool:
    """Write one row of `gradients`, or return False at a zero of psi. (i, j) is the last exchange applied.

    `depth` counts the pivots that lead from x to the configuration. If depth > 0, the caller must restore the walker.
    """
    fermions = walker.fermions
    if walker.stack.amplitude[PIVOTS] == 0:  # too small a pivot for further ratios, but accurate enough for O
        if depth > 1 or compute_squared_modulus(compute_exchange_ratio(fermions, i, j)) < gradients.min_ratio**2:
            return False
        accept_fermion_move(fermions, i, j)
    record_activation(walker.rbm, gradients.activations, row)
    if depth:
        _copy_frozen_memory(fermions, gradients.backup, False)
        flush_fermion_updates(fermions, True)
    compute_coupling_derivatives(fermions, gradients.response, gradients.couplings, row)
    if depth:
        _copy_frozen_memory(fermions, gradients.backup, True)
    return True


@inline
def _copy_frozen_memory(fermions: FermionState | None, backup: np.ndarray, from_backup: bool) -> None:
    """Copy W and its row tables to `backup`, or from it if `from_backup`."""
    if fermions is not None:
        source, destination = (backup, fermions.frozen_memory) if from_backup else (fermions.frozen_memory, backup)
        for v in range(len(source)):
            store_vector(destination, v, load_vector(source, v))
