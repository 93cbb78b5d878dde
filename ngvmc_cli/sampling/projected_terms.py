"""The sums of `kernels.correlations` for a projected state. The factor that bounds a term has q in place of |psi|^2."""

import numpy as np

from ngvmc_cli.backends.cpu.kernels.correlations import MEASURE_STATE, CorrelationBuffers
from ngvmc_cli.backends.projected_state import ProjectedState, ProjectedValues, apply_flips


def record_flip_terms(
    state: ProjectedState, buffers: CorrelationBuffers, spins: np.ndarray, weights: np.ndarray
) -> None:
    """Fill component 0 of `buffers.flip_terms`, for spins (S, N) with the weights (S,)."""
    is_short, site_count = buffers.flip_counts <= 2, spins.shape[1]
    flips = np.where(np.arange(buffers.flips.shape[1]) < buffers.flip_counts[:, None], buffers.flips, site_count)
    values = state.evaluate(spins, flips[is_short, :2])
    bounded = np.zeros((len(spins), len(flips)), complex)
    bounded[:, is_short] = values.amplitudes[:, 1:] / (1 + values.densities[:, 1:])
    for column in np.flatnonzero(~is_short):
        neighbors = apply_flips(spins, flips[column])
        rows = np.flatnonzero(state.ansatz.system.is_in_sector(neighbors))
        if len(rows):
            flipped = state.evaluate(neighbors[rows])
            log_ratios = flipped.log_units - values.log_units[rows]
            bounded[rows, column] = flipped.amplitudes[:, 0] * np.exp(-np.logaddexp(log_ratios, -log_ratios))
    buffers.flip_terms[:, 0] = 2 * (weights * values.amplitudes[:, 0].conj())[:, None] * bounded


def accumulate_pair_terms(
    state: ProjectedState,
    buffers: CorrelationBuffers,
    spins: np.ndarray,
    weights: np.ndarray,
    powers: np.ndarray,
    values: ProjectedValues,
    shift: float,
) -> None:
    """The last flips of `values` are all pairs i < j. `powers` holds psi and (H - shift) psi."""
    site_count = spins.shape[1]
    i, j = np.triu_indices(site_count, 1)
    is_exchange = spins[:, i] != spins[:, j]
    own, flipped = values.amplitudes[:, 0], values.amplitudes[:, -len(i) :]
    exchanged = flipped * is_exchange
    pair_index = np.zeros((site_count, site_count), int)
    pair_index[i, j] = pair_index[j, i] = np.arange(len(i))
    if buffers.mode == MEASURE_STATE:
        a, b = buffers.neighbors.T
        buffers.bond_values[:, 0] = spins[:, a] * spins[:, b] / 4 * own[:, None] + exchanged[:, pair_index[a, b]] / 2
    else:
        own, operator = powers @ buffers.lanczos_coefficients, state.ansatz.system.flip_table
        for sample, pairs in enumerate(map(np.flatnonzero, is_exchange)):
            if len(pairs):
                neighbors = apply_flips(np.tile(spins[sample], (len(pairs), 1)), np.column_stack([i, j])[pairs])
                log_units, inner = state.apply_operator(operator, shift, neighbors, 1)
                scales = np.exp(log_units - values.log_units[sample])
                exchanged[sample, pairs] = inner @ buffers.lanczos_coefficients * scales
    buffers.exchange_total[0] += (weights * own.conj() @ exchanged.sum(axis=1)).real
    factors = 2 * (weights * own.conj())[:, None] / (1 + values.densities[:, -len(i) :])

    def sum_raising_terms(terms: np.ndarray) -> np.ndarray:
        """Terms that start from a down spin at i are conjugated."""
        return np.asarray(terms.real.sum(axis=0) + 1j * (spins[:, i] * terms.imag).sum(axis=0))

    terms = factors * exchanged
    buffers.exchanges[i, j] += sum_raising_terms(terms)
    if buffers.mode == MEASURE_STATE and not buffers.conserves_sz:
        buffers.pair_flips[i, j] += sum_raising_terms(factors * flipped * ~is_exchange)
    for a, b, c in (np.roll(buffers.triangles, offset, axis=1).T for offset in range(3)):
        signs = spins[:, c] * (spins[:, a] - spins[:, b]) / 8
        buffers.chirality[:] -= (signs * terms.imag[:, pair_index[a, b]]).sum(axis=0)
