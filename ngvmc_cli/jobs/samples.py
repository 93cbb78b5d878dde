"""The sampling job: configurations distributed as |psi|^2, without weights.

The chain of a projected state samples one term |phi|^2. A uniformly random image of its sample has the density
q = mean_k |phi(image_k)|^2. Since |psi|^2 <= q, keeping it with probability |psi|^2 / q is rejection sampling.
"""

import numpy as np

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.errors import RunError
from ngvmc_cli.jobs.memory import estimate_measurement_memory
from ngvmc_cli.jobs.session import ProgressUpdate, Session
from ngvmc_cli.jobs.state import LoadedState
from ngvmc_cli.measurement.measurement import Measurement, MeasurementRequest
from ngvmc_cli.sampling.chain import MarkovChain
from ngvmc_cli.sampling.sampler import MAX_BATCH_SIZE, Density, Sampler, create_chain_rng
from ngvmc_cli.states.image_tables import Images

_SAMPLE_STREAM_KEY = 11  # the first key of the random streams
_PILOT_FRACTION, _PILOT_SAMPLE_RANGE = 1 / 8, (768, 240_000)
_BURN_IN_SWEEPS = 100  # the pilot measurement may end in a broadened density
_MIN_KEPT_FRACTION, _KEPT_COUNT_MARGIN = 1e-4, 20  # rejection sampling fails once it lags this far behind that rate


class _SampleCollector:
    """Fills `quota` rows from one chain."""

    def __init__(
        self, sampler: Sampler, state: Wavefunction, chain: MarkovChain, rng: np.random.Generator, quota: int
    ) -> None:
        self._state, self._chain, self._rng = state, chain, rng
        site_count = sampler.ansatz.site_count
        sweeps = sampler.proposals_per_sample // site_count
        self._discarded_count = -(-_BURN_IN_SWEEPS // sweeps)
        seconds = sweeps * sampler.cost.sweep * sampler.ansatz.spec.sampling.replicas + sampler.cost.images
        self._batch_size = min(sampler.choose_batch_size(seconds), max(2 * MAX_BATCH_SIZE // sweeps, 1), quota + 1)
        self._rows, self._row_count = np.empty((quota + 1, site_count), np.int8), 0

    @property
    def samples(self) -> np.ndarray:
        """The first kept row is dropped: in a correlated chain, the wait for it biases its distribution."""
        return self._rows[1:]

    def collect_batch(self) -> tuple[int, int, int]:
        """Draw one batch, unless all rows are filled. Return the counts of proposed, kept and still missing rows."""
        missing_rows = self._rows[self._row_count :]
        if not len(missing_rows):
            return 0, 0, 0
        spins = self._chain.sample_batch(self._batch_size, discarded_count=self._discarded_count).spins
        kept = self._select_images(spins)[: len(missing_rows)]
        missing_rows[: len(kept)] = kept
        self._row_count, self._discarded_count = self._row_count + len(kept), 0
        return len(spins), len(kept), len(missing_rows) - len(kept)

    def _select_images(self, spins: np.ndarray) -> np.ndarray:
        """Images are drawn from the whole group: the terms of the sum are only coset representatives."""
        sector, rng = self._state.ansatz.sector, self._rng
        if sector is None:
            return spins
        group = Images(sector.permutations, sector.spin_flips, sector.characters)
        images = group.apply(rng.integers(len(group), size=len(spins)), spins)
        probabilities = np.abs(self._state.projected.evaluate(images).amplitudes[:, 0]) ** 2
        return images[rng.random(len(images)) < probabilities]


def draw_state_samples(session: Session, state: LoadedState, count: int, seed: int | None, sweeps: int) -> np.ndarray:
    """(count, N) int8, chain after chain, at least `sweeps` sweeps apart. Collective."""
    ansatz, workers = state.ansatz, session.workers
    session.check_memory_limit(
        estimate_measurement_memory(ansatz, workers.thread_count) + 2 * count * ansatz.site_count
    )
    seed = ansatz.spec.sampling.seed if seed is None else seed
    starts, density = _run_pilot_measurement(session, state, count, seed)
    sampler = Sampler(ansatz, device=workers.device)
    sampler.proposals_per_sample = max(sampler.proposals_per_sample, sweeps * ansatz.site_count)
    wavefunction, collectors = Wavefunction(ansatz, state.parameters, device=workers.device), []
    for index in workers.get_local_range(len(starts)):
        rng = create_chain_rng(seed, _SAMPLE_STREAM_KEY, index)
        chain = MarkovChain(sampler, wavefunction, starts[index], rng, 0.0, density)
        collectors.append(_SampleCollector(sampler, wavefunction, chain, rng, -(-count // len(starts))))
    proposed_total, kept_total, missing_count = 0, 0, count
    while missing_count:
        workers.raise_if_stopped()
        counts = workers.gather(list(workers.map(_SampleCollector.collect_batch, collectors)))
        proposed_count, kept_count, missing_count = np.sum(counts, axis=0).tolist()
        proposed_total, kept_total = proposed_total + proposed_count, kept_total + kept_count
        if proposed_total * _MIN_KEPT_FRACTION > kept_total + _KEPT_COUNT_MARGIN:
            raise RunError(
                f"projection: the sector holds under {_MIN_KEPT_FRACTION:g} of the unprojected state, too little to "
                "draw unweighted samples. Measurements use weights, and have no such limit"
            )
        progress = kept_total / (kept_total + missing_count)
        session.display.update_progress(ProgressUpdate(progress), is_final=not missing_count)
    return np.concatenate(workers.gather([collector.samples for collector in collectors]))[:count]


def _run_pilot_measurement(session: Session, state: LoadedState, count: int, seed: int) -> tuple[np.ndarray, Density]:
    """The equilibrated spins (chains, replicas, N) and |psi|^2. Raises RunError for frozen or disagreeing chains."""
    request = MeasurementRequest(int(np.clip(_PILOT_FRACTION * count, *_PILOT_SAMPLE_RANGE)), seed=seed)
    measurement = Measurement(state.ansatz, state.parameters, request, session.workers)
    while not measurement.is_done:
        measurement.advance()
        session.display.update_progress(ProgressUpdate(0.0), is_final=False)
    measurement.build_report()
    snapshot = measurement.create_snapshot()["tally"]
    return snapshot["spins"], Density(is_ordered=bool(snapshot["density"]["is_ordered"]))
