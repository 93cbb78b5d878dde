"""A Markov chain with tempered replicas, run in batches by the compiled sampling loop."""

import copy
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.kernels.chain import GradientRecord, MixtureSamples, run_chain
from ngvmc_cli.backends.cpu.kernels.correlations import MEASURE_NONE, CorrelationBuffers
from ngvmc_cli.backends.cpu.kernels.metropolis import SweepPlan, compute_log_density
from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.sampler import Density, Sampler

_SAMPLES_BETWEEN_SWAPS = 4
_MAX_DRIFT, _MAX_RELATIVE_DRIFT = 5e-3, 1e-2  # of a single-precision W at the end of a batch
_MIN_SAMPLES_FOR_STD = 8
_BLOCK_COUNT, _MIN_BLOCK_LENGTH = 6, 6  # of a batch in burn-in or in an ordered state; lengths are in samples
_MIN_MEASUREMENT_BLOCK_LENGTH = 32  # a measurement has at least one batch per bin
_MIN_AMPLITUDE_RATIO = 1e-15  # of a displaced configuration to its sample
_BORN_DENSITY = Density()
_NO_FLIPS, _NO_TRIANGLES, _NO_PAIRS = (np.zeros((0, size), int) for size in (4, 3, 2))


class WeightedSamples(NamedTuple):
    """M configurations y of non-zero amplitude. sum(weights f(y)) / sum(weights) estimates <f> under |psi|^2."""

    spins: np.ndarray  # (M, N)
    gradient_record: GradientRecord  # for `Wavefunction.pack_samples`; empty unless gradients were requested
    weights: np.ndarray  # (M,)
    local_energies: np.ndarray  # (M,): ((H - E0) psi)(y) / psi(y)


def _select_rows(record: GradientRecord, rows: slice | np.ndarray) -> GradientRecord:
    if not record.is_enabled:
        return record
    shape, row_count = record.activations.shape[1:], len(record.couplings)
    activations = record.activations.reshape(row_count, len(record.activations) // row_count, *shape)
    return record._replace(couplings=record.couplings[rows], activations=activations[rows].reshape(-1, *shape))


class SampleBatch(NamedTuple):
    mixture: MixtureSamples
    mixture_record: GradientRecord  # the rows of the samples, then those of the displaced configurations
    accepted_count: int  # local moves and replica swaps

    @property
    def gradient_record(self) -> GradientRecord:
        """The rows of the samples alone."""
        return _select_rows(self.mixture_record, slice(len(self.spins)))

    @property
    def weighted_samples(self) -> WeightedSamples:
        """All mixture configurations of non-zero amplitude, the samples first. Recomputed on each access."""
        mixture = self.mixture
        amplitudes = np.abs(mixture.powers[..., 0])
        is_valid = (mixture.weights > 0) & (mixture.rows >= 0) & (amplitudes > _MIN_AMPLITUDE_RATIO)
        hops, samples = np.nonzero(is_valid.T)
        rows, powers = mixture.rows[samples, hops], mixture.powers[samples, hops]
        has_all_rows = len(rows) == len(self.mixture_record.couplings)
        return WeightedSamples(
            mixture.spins[samples, hops, :-1],
            self.mixture_record if has_all_rows else _select_rows(self.mixture_record, rows),
            mixture.weights[samples, hops] * amplitudes[samples, hops] ** 2,
            powers[:, 1] / powers[:, 0],
        )

    @property
    def is_finite(self) -> bool:
        mixture, record = self.mixture, self.mixture_record
        derivatives = record.couplings[mixture.rows[mixture.rows >= 0]] if record.is_enabled else 0
        return bool(np.isfinite(mixture.powers.sum() + mixture.weights.sum() + np.sum(derivatives)))

    @property
    def max_omitted_energy(self) -> float:
        """The largest |(H psi)(y) / psi(x)| at the zeros y of psi, which `weighted_samples` omits."""
        mixture = self.mixture
        is_zero = (mixture.rows < 0) | (np.abs(mixture.powers[..., 0]) <= _MIN_AMPLITUDE_RATIO)
        return float(np.abs(mixture.powers[is_zero & (mixture.weights > 0), 1]).max(initial=0))

    @property
    def spins(self) -> np.ndarray:
        return self.mixture.spins[:, 0, :-1]

    @property
    def local_energies(self) -> np.ndarray:
        """((H - E0) psi)(x) / psi(x) at the samples. Estimators use `weighted_samples` or `compute_moments`."""
        return self.mixture.powers[:, 0, 1]

    def compute_moments(self) -> np.ndarray:
        """The sum over samples of Re <(H - E0)^a psi | (H - E0)^b psi>, configurations of zero amplitude included."""
        powers = self.mixture.powers.reshape(self.mixture.weights.size, -1)
        return ((powers.T.conj() * self.mixture.weights.ravel()) @ powers).real


def create_correlation_buffers(
    mode: int,
    site_count: int = 0,
    sample_count: int = 0,
    conserves_sz: bool = True,
    flips: np.ndarray = _NO_FLIPS,
    triangles: np.ndarray = _NO_TRIANGLES,
    neighbors: np.ndarray = _NO_PAIRS,
) -> CorrelationBuffers:
    """Buffers that evaluate every pair of `site_count` sites. `flips` is (F, 4), padded with -1."""
    pair_shape = (site_count, site_count)
    return CorrelationBuffers(
        mode,
        conserves_sz,
        lanczos_coefficients=np.zeros(2),
        row_fraction=1.0,
        row_offset=np.zeros(1),
        is_coupled=np.zeros(pair_shape, bool),
        exchanges=np.zeros(pair_shape, complex),
        pair_flips=np.zeros((0, 0) if conserves_sz else pair_shape, complex),
        exchange_total=np.zeros(1),
        triangles=triangles.astype(np.uint32),
        chirality=np.zeros(len(triangles)),
        neighbors=neighbors.astype(np.uint32),
        bond_values=np.zeros((sample_count, 2, len(neighbors)), complex),
        flips=np.ascontiguousarray(np.maximum(flips, 0), np.uint32),
        flip_counts=np.count_nonzero(flips >= 0, axis=1),
        flip_terms=np.zeros((sample_count, 2, len(flips)), complex),
        currents=np.zeros(pair_shape),
        sites_by_spin=np.zeros((2, site_count + 1), np.uint32),
        pair=np.zeros(2, np.uint32),
    )


NO_PROBES = create_correlation_buffers(MEASURE_NONE)


class MarkovChain:
    """Replica r samples the density to the power beta = 1 - r / replicas. Only replica 0 is measured."""

    def __init__(
        self,
        sampler: Sampler,
        state: Wavefunction,
        spins: np.ndarray | None,
        rng: np.random.Generator,
        shift: float,
        density: Density = _BORN_DENSITY,
    ) -> None:
        """`spins` is (replicas, N), or None for random configurations. `shift` is E0, an estimate of the energy."""
        self._sampler, self._double, self._rng, self._density = sampler, state, rng, density
        self.is_tracking_log_weights = False  # whether to fill `MixtureSamples.log_weights` at exponent 1
        self._max_drift = 0.0
        replicas = sampler.ansatz.spec.sampling.replicas
        initial_spins = [state.draw_initial_spins(rng) for _ in range(replicas)] if spins is None else spins
        is_single = sampler.is_single_precision_allowed and density.exponent == 1
        self._create_walkers(state.single_precision_variant if is_single else state, initial_spins)
        self._betas = 1 - np.arange(replicas) / replicas
        self._shift, self._bonds = shift, sampler.create_bond_table(shift)

    def _create_walkers(self, state: Wavefunction, initial_spins: Iterable[np.ndarray]) -> None:
        self._state, self._needs_refresh = state, False
        self._walkers = [state.create_walker(start, self._sampler.depth) for start in initial_spins]

    @property
    def spins(self) -> np.ndarray:
        return np.array([walker.spin[:-1] for walker in self._walkers])

    @property
    def rng(self) -> np.random.Generator:
        return self._rng

    def with_sampler(self, sampler: Sampler) -> "MarkovChain":
        """A view of the same walkers and generator with a sampler of lower depth. Requires double precision."""
        other = copy.copy(self)
        other._sampler = sampler
        return other

    def run_burn_in(self, sweep_count: int, workers: Workers) -> int:
        """Run `sweep_count` burn-in sweeps. Return the number of accepted moves."""
        sampler = self._sampler
        size = sampler.choose_batch_size(sampler.cost.sweep * len(self._walkers))
        return sum(
            self._run_batch(count, 0, False, NO_PROBES, sampler.ansatz.site_count).accepted_count
            for count in iter_batch_sizes(sweep_count, size, workers)
        )

    def sample_batch(
        self, count: int, gradients: bool = False, buffers: CorrelationBuffers = NO_PROBES, discarded_count: int = 0
    ) -> SampleBatch:
        """Draw `count` samples after `discarded_count` unmeasured ones, accumulating correlations in `buffers`.

        If single precision overflows or drifts too far, the batch is repeated in double precision with the same seed.
        """
        start, rng_state, row_offset = self.spins, self._rng.bit_generator.state, buffers.row_offset[0]
        batch = self._run_batch(discarded_count, count, gradients, buffers, self._sampler.proposals_per_sample)
        if self._state is self._double or (batch.is_finite and self._is_drift_acceptable(batch.local_energies)):
            return batch
        self._create_walkers(self._double, start)
        self._rng.bit_generator.state, buffers.row_offset[0] = rng_state, row_offset
        buffers.clear_sums()
        return MarkovChain.sample_batch(self, count, gradients, buffers, discarded_count)

    def _is_drift_acceptable(self, energies: np.ndarray) -> bool:
        """Whether the drift of W, equivalent to a change of the orbitals, is far below the statistical noise."""
        self._update_max_drift()
        energy_std = energies.std() if len(energies) >= _MIN_SAMPLES_FOR_STD else np.abs(energies).max()  # about E0
        energy_std /= self._sampler.energy_scale
        return bool(self._max_drift < np.minimum(_MAX_DRIFT, _MAX_RELATIVE_DRIFT * energy_std))

    def _update_max_drift(self) -> None:
        """Record the maximum drift of a single-precision W within a batch."""
        factor, fermions = self._state.fermions, self._walkers[0].fermions
        if self._state is not self._double and factor and fermions:
            self._max_drift = max(self._max_drift, factor.compute_drift(fermions))

    def _allocate_mixture(self, count: int) -> MixtureSamples:
        sampler, component_count = self._sampler, self._sampler.depth + 1
        probabilities, mixture_weights = sampler.compute_mixture_probabilities(self._density)
        uniforms = self._rng.random((count, component_count, component_count))
        is_evaluated = (uniforms[..., 0] < probabilities).T
        return MixtureSamples(
            probabilities,
            mixture_weights,
            uniforms,
            spins=np.zeros((count, component_count, sampler.ansatz.site_count + 1), np.int8),
            powers=np.zeros((count, component_count, component_count), complex),
            weights=np.zeros((count, component_count)),
            rows=(is_evaluated.cumsum() - 1).reshape(component_count, count).T.copy(),
            log_weights=np.zeros(count),
        )

    def _run_batch(
        self, discarded_count: int, count: int, gradients: bool, buffers: CorrelationBuffers, proposal_count: int
    ) -> SampleBatch:
        """The batch runs in blocks, with a symmetry move before each."""
        for walker in self._walkers if self._needs_refresh else ():
            self._state.refresh_walker(walker)
        self._needs_refresh, self._max_drift = True, 0.0
        mixture, moves, accepted_count = self._allocate_mixture(count), self._sampler.draw_moves(self._rng), 0
        record = self._state.create_gradient_record(self._walkers[0], int(mixture.rows.max(initial=-1) + 1) * gradients)
        is_ordered = self._density.is_ordered
        if is_ordered is None:
            is_ordered = self._sampler.symmetry_moves.is_ordered(self._walkers[0].spin)
        block_length = discarded_count + count
        if is_ordered or not count:
            min_length = _MIN_BLOCK_LENGTH if self._density.is_ordered is None else _MIN_MEASUREMENT_BLOCK_LENGTH
            block_length = max(-(-block_length // _BLOCK_COUNT), min_length)
        for start in range(-discarded_count, count, block_length):
            block = range(start, min(start + block_length, count))
            accepted_count += self._run_block(block, moves, mixture, record, buffers, proposal_count)
        return SampleBatch(mixture, record, accepted_count)

    def _run_block(
        self,
        block: range,
        moves: np.ndarray,
        mixture: MixtureSamples,
        record: GradientRecord,
        buffers: CorrelationBuffers,
        proposal_count: int,
    ) -> int:
        """Draw the samples with indices in `block`; negative ones are discarded. Return the accepted-move count."""
        walkers, exponent, accepted_count = self._walkers, self._density.exponent, 0
        is_tempered = len(walkers) > 1
        is_tracked = is_tempered or exponent < 1 or self.is_tracking_log_weights
        log_weights = np.array([self._try_symmetry_move(replica, is_tracked) for replica in range(len(walkers))])
        stride = _SAMPLES_BETWEEN_SWAPS if is_tempered else len(block)
        for first in block[::stride]:
            last = min(first + stride, block.stop)
            for replica, beta in enumerate(self._betas.tolist()):
                rows = slice(0) if replica else slice(max(first, 0), max(last, 0))
                uniforms = self._rng.random((last - first, proposal_count))
                plan = SweepPlan(
                    moves,
                    uniforms,
                    beta,
                    exponent,
                    is_tracked,
                    log_weights[replica : replica + 1],
                    self._sampler.flips_parallel_pairs,
                )
                output = MixtureSamples._make([*mixture[:2], *(array[rows] for array in mixture[2:])])
                block_buffers = buffers.select_samples(rows)
                move_count = run_chain(walkers[replica], plan, self._bonds, output, record, block_buffers)
                accepted_count += 0 if replica else move_count
            if is_tempered:
                accepted_count += self._swap_replicas(log_weights)
        return accepted_count

    def _compute_log_density(self, log_weight: float) -> float:
        return compute_log_density.py_func(log_weight, self._density.exponent)  # type: ignore[attr-defined]

    def _try_symmetry_move(self, replica: int, needs_log_weight: bool) -> float:
        """One Metropolis step. Return the walker's log |psi|^2 minus the reference, if `needs_log_weight`."""
        walker = self._walkers[replica]
        spins = walker.spin[:-1]
        image = self._sampler.symmetry_moves.propose_image(spins, self._rng)
        reference = self._density.reference
        if image is None:
            return self._state.compute_log_weights(spins[None])[0] - reference if needs_log_weight else 0.0
        current, proposed = (self._state.compute_log_weights(np.array([spins, image])) - reference).tolist()
        log_odds = self._betas[replica] * (self._compute_log_density(proposed) - self._compute_log_density(current))
        if not -self._rng.exponential() < log_odds:
            return float(current)
        self._update_max_drift()
        spins[:] = image
        self._state.refresh_walker(walker, force=True)
        return float(proposed)

    def _swap_replicas(self, log_weights: np.ndarray) -> bool:
        """Attempt replica exchanges, permuting `log_weights` in place. Return whether replica 0 changed."""
        walkers, rng, has_changed = self._walkers, self._rng, False
        for r in range(rng.integers(2), len(walkers) - 1, 2):
            log_ratio = self._compute_log_density(log_weights[r + 1]) - self._compute_log_density(log_weights[r])
            if -rng.exponential() < (self._betas[r] - self._betas[r + 1]) * log_ratio:
                walkers[r], walkers[r + 1] = walkers[r + 1], walkers[r]
                log_weights[r], log_weights[r + 1] = log_weights[r + 1], log_weights[r]
                has_changed |= r == 0 and not np.array_equal(walkers[0].spin, walkers[1].spin)
        return has_changed


def iter_batch_sizes(total: int, max_size: int, workers: Workers) -> Iterator[int]:
    """Split `total` evenly. Ends early on a stop request; the caller's `raise_if_stopped` discards the work."""
    batch_count = -(-total // max_size)
    for k in range(batch_count):
        if workers.is_stop_requested:
            return
        yield total * (k + 1) // batch_count - total * k // batch_count
