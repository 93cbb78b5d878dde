"""Sums for the off-diagonal observables. The diagonal ones follow from the recorded spins.

A flip from y to y' has the term weight conj(a) b 2 |a|^2 / (|a|^2 + |b|^2), where a and b are the amplitudes of y and
y' over psi(x). The last factor sums to 2 over the two directions of a flip, and bounds the term by weight |a|^2.
"""

import math
from typing import NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.kernels.compiler import inline, routine, to_signed_index
from ngvmc_cli.backends.cpu.kernels.flips import compute_flipped_amplitude
from ngvmc_cli.backends.cpu.kernels.hamiltonian import HamiltonianTable, sum_matrix_row
from ngvmc_cli.backends.cpu.kernels.minors import compute_squared_modulus
from ngvmc_cli.backends.cpu.kernels.walker import (
    Walker,
    apply_exchange,
    compute_connected_amplitude,
    orient_exchange,
    restore_walker_state,
    save_walker_state,
)

MEASURE_NONE, MEASURE_STATE, MEASURE_LANCZOS_STATE, MEASURE_FLIPS = range(4)
_MIN_NORM = 1e-300  # avoids 0 / 0
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class CorrelationBuffers(NamedTuple):
    mode: int  # whether to measure, and in psi, in the state after a Lanczos step, or `flips` alone
    conserves_sz: bool
    lanczos_coefficients: np.ndarray  # that state is phi = c[0] psi + c[1] (H - E0) psi
    row_fraction: float  # each configuration evaluates the pairs of this fraction of its sites
    row_offset: np.ndarray  # (1,) in [0, 1): selects these sites; random at the start of a batch
    is_coupled: np.ndarray  # (N, N): the pairs that every configuration evaluates
    exchanges: np.ndarray  # (N, N) complex sums; with their adjoint they add up to 2 <S+_i S-_j>
    pair_flips: np.ndarray  # (N, N) complex sums; with their transpose they add up to 2 <S+_i S+_j>
    exchange_total: np.ndarray  # (1,): the sum of weight Re(conj(a) b) over all exchanges
    triangles: np.ndarray  # (T, 3)
    chirality: np.ndarray  # (T,) sums
    neighbors: np.ndarray  # (M, 2)
    bond_values: np.ndarray  # (samples, components, M): (S_i . S_j psi)(y) / psi(x)
    flips: np.ndarray  # (F, 4): groups of sites
    flip_counts: np.ndarray  # (F,): the number of sites in each
    flip_terms: np.ndarray  # (samples, components, F) complex
    currents: np.ndarray  # (N, N) scratch: the imaginary parts of the last terms of `exchanges`
    sites_by_spin: np.ndarray  # (2, N) scratch: the up sites, and the down sites
    pair: np.ndarray  # (2,) scratch

    def clear_sums(self) -> None:
        for array in (self.exchanges, self.pair_flips, self.exchange_total, self.chirality, self.bond_values):
            array.fill(0)

    def select_samples(self, rows: slice) -> "CorrelationBuffers":
        return self._replace(bond_values=self.bond_values[rows], flip_terms=self.flip_terms[rows])


@inline
def _partition_sites_by_spin(spin: np.ndarray, by_spin: np.ndarray) -> tuple[int, int]:
    up_count = down_count = 0
    for site in range(len(spin) - 1):
        by_spin[0, up_count] = by_spin[1, down_count] = site
        up_count += spin[site] > 0
        down_count += spin[site] < 0
    return up_count, down_count


@inline
def _compute_term(weight: float, amplitude: complex, flipped: complex) -> complex:
    squared = compute_squared_modulus(amplitude)
    return (
        amplitude.conjugate()
        * flipped
        * (2 * weight * squared / (squared + compute_squared_modulus(flipped) + _MIN_NORM))
    )


@inline
def _compute_row_weight(buffers: CorrelationBuffers, row: int, count: int) -> float:
    """Systematic sampling of a fixed number of `count` rows: the inverse probability of a selected row, else 0."""
    selected_count = math.ceil(count * buffers.row_fraction)
    is_selected = (row * selected_count + int(buffers.row_offset[0] * count)) % count < selected_count
    return count / selected_count * is_selected


@routine
def accumulate_exchanges(
    walker: Walker, bonds: HamiltonianTable, buffers: CorrelationBuffers, weight: float, amplitude: complex
) -> None:
    """Add to exchanges[i, j] the term of lowering i and raising j. `amplitude` is psi or phi at y, over psi(x)."""
    up_count, down_count = _partition_sites_by_spin(walker.spin, buffers.sites_by_spin)
    buffers.row_offset[0] = (buffers.row_offset[0] + _GOLDEN_RATIO) % 1
    if buffers.mode == MEASURE_LANCZOS_STATE:
        save_walker_state(walker.stack, 1)
    total_amplitude = 0j
    for up in range(up_count):
        row_weight = _compute_row_weight(buffers, up, up_count)
        for down in range(down_count):
            i, j = buffers.sites_by_spin[0, up], buffers.sites_by_spin[1, down]
            pair_weight = 1.0 if buffers.is_coupled[i, j] else row_weight
            if pair_weight == 0:
                buffers.currents[i, j] = 0
                continue
            if buffers.mode == MEASURE_LANCZOS_STATE:
                value = apply_exchange(walker, i, j)
                diagonal, total = sum_matrix_row(walker, bonds)
                c0, c1 = buffers.lanczos_coefficients[0], buffers.lanczos_coefficients[1]
                value = c0 * value + c1 * (diagonal * value + total)
                restore_walker_state(walker.stack, 1)
            else:
                value = compute_connected_amplitude(walker, i, j)
            total_amplitude += row_weight * value  # whole rows only: in a singlet each adds up to -amplitude
            value = _compute_term(weight * pair_weight, amplitude, value)
            buffers.exchanges[i, j] += value
            buffers.currents[i, j] = value.imag
    buffers.exchange_total[0] += weight * (amplitude.conjugate() * total_amplitude).real


@routine
def accumulate_pair_flips(walker: Walker, buffers: CorrelationBuffers, weight: float, amplitude: complex) -> None:
    """Add to pair_flips[i, j] the term of lowering two up spins, or the conjugate term of raising two down spins."""
    spin, site_count = walker.spin, len(walker.spin) - 1
    for i in range(site_count):
        row_weight = _compute_row_weight(buffers, i, site_count)
        for j in range(i):
            pair_weight = 1.0 if buffers.is_coupled[i, j] else row_weight
            if pair_weight != 0 and spin[i] == spin[j]:
                buffers.pair[0], buffers.pair[1] = j, i
                value = compute_flipped_amplitude(walker, buffers.pair, to_signed_index(2))
                value = _compute_term(weight * pair_weight, amplitude, value)
                buffers.pair_flips[i, j] += value if spin[i] > 0 else value.conjugate()


@routine
def record_flip_terms(
    walker: Walker, buffers: CorrelationBuffers, weight: float, amplitude: complex, out: np.ndarray
) -> None:
    """out[f] = the term of flipping the group f. Groups that would change a conserved Sz get 0."""
    for f in range(len(buffers.flips)):
        count, total_spin = to_signed_index(buffers.flip_counts[f]), 0
        for k in range(count):
            total_spin += walker.spin[buffers.flips[f, k]]
        out[f] = 0
        if total_spin == 0 or not buffers.conserves_sz:
            out[f] = _compute_term(weight, amplitude, compute_flipped_amplitude(walker, buffers.flips[f], count))


@routine
def accumulate_chirality(spin: np.ndarray, buffers: CorrelationBuffers) -> None:
    """S_a . (S_b x S_c) is the cyclic sum of Sz_c (i/2) (S+_a S-_b - S-_a S+_b)."""
    for t in range(len(buffers.triangles)):
        a, b, c = buffers.triangles[t, 0], buffers.triangles[t, 1], buffers.triangles[t, 2]
        for _ in range(3):
            i, j = orient_exchange(spin, a, b)
            buffers.chirality[t] -= spin[c] * (spin[a] - spin[b]) / 8 * buffers.currents[i, j]
            a, b, c = b, c, a


@routine
def record_bond_values(walker: Walker, neighbors: np.ndarray, psi: complex, out: np.ndarray) -> None:
    for m in range(len(neighbors)):
        a, b = neighbors[m, 0], neighbors[m, 1]
        out[m] = 0.25 * walker.spin[a] * walker.spin[b] * psi
        if walker.spin[a] != walker.spin[b]:
            i, j = orient_exchange(walker.spin, a, b)
            out[m] += 0.5 * compute_connected_amplitude(walker, i, j)
