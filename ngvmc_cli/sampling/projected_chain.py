"""Samples of a projected state: the chain samples one term |phi|^2, and the sum over images is evaluated afterwards.

A random image of a sample has the density q = mean_k |phi(image_k)|^2, so the weight |psi|^2 / q is at most 1. Some
samples then make one random move of H, which covers the configurations where q vanishes but H psi does not.
"""

import numpy as np

from ngvmc_cli.backends.cpu.kernels.correlations import MEASURE_LANCZOS_STATE, MEASURE_STATE, CorrelationBuffers
from ngvmc_cli.backends.cpu.kernels.metropolis import LOG_WEIGHT_FLOOR
from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.backends.projected_state import apply_flips, list_flips
from ngvmc_cli.sampling.chain import NO_PROBES, MarkovChain, SampleBatch
from ngvmc_cli.sampling.projected_terms import accumulate_pair_terms, record_flip_terms
from ngvmc_cli.sampling.sampler import Density, Sampler
from ngvmc_cli.states.image_tables import Images
from ngvmc_cli.system.flip_table import compute_matrix_elements

_MOVE_PROBABILITY = 1 / 16


def create_chain(
    sampler: Sampler,
    state: Wavefunction,
    spins: np.ndarray | None,
    rng: np.random.Generator,
    shift: float,
    density: Density,
) -> MarkovChain:
    """The chain whose batches are those of the whole state, with any projection."""
    return (ProjectedChain if state.ansatz.is_projected else MarkovChain)(sampler, state, spins, rng, shift, density)


class ProjectedChain(MarkovChain):
    """Each sample has one visit. Its powers of H and its derivatives are in the unit sqrt(q) of that visit."""

    def sample_batch(
        self, count: int, gradients: bool = False, buffers: CorrelationBuffers = NO_PROBES, discarded_count: int = 0
    ) -> SampleBatch:
        ansatz, state, rng = self._sampler.ansatz, self._double.projected, self._rng
        batch = super().sample_batch(count, discarded_count=discarded_count)
        visits, operator, sector = batch.mixture, ansatz.system.flip_table, ansatz.sector
        # The whole group: inverses of the terms' coset representatives need not cover every coset.
        images = Images(sector.permutations, sector.spin_flips, sector.characters) if sector else state.tables.images
        moves = list_flips(operator, ansatz.site_count)
        flips = moves
        has_pairs = buffers.mode in (MEASURE_STATE, MEASURE_LANCZOS_STATE)
        if has_pairs:
            moves = np.vstack([moves, buffers.neighbors])
            flips = np.vstack([moves, np.column_stack(np.triu_indices(ansatz.site_count, 1))])
        is_large = operator.flip_counts > 2
        move_count = len(moves) + int(is_large.sum())
        move_probability = _MOVE_PROBABILITY if move_count else 0.0
        spins = images.apply(rng.integers(len(images), size=count), batch.spins)
        moved = np.flatnonzero(rng.random(count) < move_probability)
        choices = rng.integers(max(move_count, 1), size=len(moved))
        move_sites = np.vstack([np.pad(moves, ((0, 0), (0, 2)), constant_values=-1), operator.flipped_sites[is_large]])
        is_allowed = self._find_allowed_moves(spins[moved], moves)[np.arange(len(moved)), choices]
        spins[moved[is_allowed]] = apply_flips(spins[moved[is_allowed]], move_sites[choices[is_allowed]])

        values = state.evaluate(spins, flips, gradients)
        large_values = state.evaluate_large_flips(operator, spins, values.log_units)
        densities = np.hstack([values.densities[:, 1 : 1 + len(moves)], large_values.densities])
        after_move = np.where(self._find_allowed_moves(spins, moves), densities, 1).sum(axis=1) / max(move_count, 1)
        weights = np.exp((1 - self._density.exponent) * np.maximum(visits.log_weights, LOG_WEIGHT_FLOOR))
        weights /= 1 - move_probability + move_probability * after_move
        visits.weights[:], visits.rows[:, 1:] = 0, -1
        visits.weights[:, 0], visits.spins[:, 0, :-1] = weights, spins
        visits.powers[:, 0] = state.apply_operator(
            operator, self._shift, spins, self._sampler.depth, values, large_values
        )[1]
        if has_pairs:
            accumulate_pair_terms(state, buffers, spins, weights, visits.powers[:, 0], values, self._shift)
        if len(buffers.flips):
            record_flip_terms(state, buffers, spins, weights)
        if not gradients:
            return batch
        amplitudes = values.amplitudes[:, 0]
        reciprocals = np.divide(1, amplitudes, out=np.zeros_like(amplitudes), where=amplitudes != 0)
        derivatives = values.derivatives
        derivatives *= np.asarray(reciprocals.astype(derivatives.dtype), like=derivatives)
        record = batch.mixture_record._replace(
            is_enabled=True, couplings=(derivatives.real if state.is_real else derivatives).T
        )
        return batch._replace(mixture_record=record)

    def _find_allowed_moves(self, spins: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """(S, pairs + groups of more than two sites): whether the move is made, which holds in both directions.

        A pair must conserve a conserved Sz. A larger group must have a matrix element, since its density is costly.
        """
        ansatz, padded = self._sampler.ansatz, np.pad(spins, ((0, 0), (0, 1)))
        is_allowed = (padded[:, pairs[:, 0]] != padded[:, pairs[:, 1]]) | (ansatz.up_count is None)
        operator = ansatz.system.flip_table
        if not (is_large := operator.flip_counts > 2).any():
            return is_allowed
        return np.hstack([is_allowed, compute_matrix_elements(operator, spins)[:, is_large] != 0])
