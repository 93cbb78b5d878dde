"""The expectation values of a full state vector that swaps of two spins do not give."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ngvmc_cli.measurement.expectations import Expectations
from ngvmc_cli.measurement.model_observables import ModelObservables
from ngvmc_cli.system.system import System

if TYPE_CHECKING:
    from ngvmc_cli.exact.state_vector import SpinBasis

_BLOCK_SIZE = 2**12


def complete_expectations(
    system: System,
    basis: "SpinBasis",
    vector: np.ndarray,
    observables: ModelObservables,
    swap_values: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
) -> Expectations:
    """`swap_values` are the arguments of `Observables.pack_expectations`. The vector may have any norm."""
    in_plane, sz_sz, dimer_products, chirality = swap_values
    norm, flips = np.vdot(vector, vector).real, observables.flips
    masks = np.where(flips < 0, 0, 1 << np.maximum(flips, 0).astype(np.int64)).sum(axis=1)
    sums: dict[str, np.ndarray] = {}
    for rows in _iter_blocks(basis.size):
        spins, amplitudes = basis.get_spins(rows.start, rows.stop), vector[rows]
        weights = np.abs(amplitudes) ** 2 / norm
        terms = amplitudes.conj()[:, None] / norm * _get_amplitudes(basis, vector, basis.states[rows, None] ^ masks)
        for name, value in {"sz": weights @ spins / 2, **observables.sum_flip_moments(spins, weights, terms)}.items():
            sums[name] = sums.get(name, 0) + value
    exchange = 2 * in_plane + 0j
    if system.total_sz is None or (np.iscomplexobj(vector) and observables.uses_currents and basis.size > 1):
        products, double_raising = _compute_ladder_products(system, basis, vector)
        exchange.imag, sums["double_raising"] = products.imag / norm, double_raising / norm
    sums["dimers"] = (2 * in_plane + sz_sz)[*system.lattice.neighbor_pairs.T]
    total_spin_squared = float((2 * in_plane + sz_sz).sum())
    return Expectations(1.0, sums.pop("sz"), sz_sz, exchange, total_spin_squared, dimer_products, chirality, **sums)


def _iter_blocks(size: int) -> Iterator[slice]:
    return (slice(start, min(start + _BLOCK_SIZE, size)) for start in range(0, size, _BLOCK_SIZE))


def _get_amplitudes(basis: "SpinBasis", vector: np.ndarray, states: np.ndarray) -> np.ndarray:
    """psi at these bit patterns, and 0 outside the sector."""
    low_bits, row_start, _, rank = basis.tables
    indices = np.minimum(row_start[states >> low_bits] + rank[states & (1 << low_bits) - 1], basis.size - 1)
    return np.asarray(vector[indices] * (basis.states[indices] == states))


def _compute_ladder_products(system: System, basis: "SpinBasis", vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """<S+_i S-_j> and <S+_i S+_j> for i != j, as overlaps of the vectors S-_i psi and S+_i psi."""
    site_count, up_count = basis.site_count, system.hamiltonian.up_count
    is_raised = up_count is not None and 2 * up_count > site_count  # whichever adjacent sector is smaller
    if up_count is None:
        states = basis.states ^ np.uint32(system.up_counts.step - 1)
    else:
        hamiltonian = replace(system.hamiltonian, up_count=up_count + 1 if is_raised else up_count - 1)
        states = type(basis)(replace(system, hamiltonian=hamiltonian)).states
    masks = 1 << np.arange(site_count, dtype=np.int64)
    overlaps = np.zeros((2 * site_count, 2 * site_count), vector.dtype)
    for rows in _iter_blocks(len(states)):
        flipped, is_up = _get_amplitudes(basis, vector, states[rows, None] ^ masks), states[rows, None] & masks > 0
        lowered_and_raised = np.hstack([flipped * ~is_up, flipped * is_up])
        overlaps += lowered_and_raised.T.conj() @ lowered_and_raised
    exchange = overlaps[site_count:, site_count:].T if is_raised else overlaps[:site_count, :site_count]
    return exchange, overlaps[:site_count, site_count:]
