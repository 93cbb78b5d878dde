"""Resumable sampling of the particle-hole matrices.

Excited states do not vanish at the nodes of psi, so sampling |psi|^2 would miss some of their weight and give the rest
an infinite variance. Each sample x is therefore displaced, with probability p, by a random flip of H. The resulting y
has the density q(y) = sum_x |psi(x)|^2 T(x -> y), and the weight |psi(y)|^2 / q(y).
"""

from itertools import count
from typing import Any

import numpy as np

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.errors import InputError, StateError
from ngvmc_cli.measurement.binning import Tree
from ngvmc_cli.measurement.measurement import Measurement, MeasurementRequest
from ngvmc_cli.measurement.spectrum import ParticleHoleBasis
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.chain import MarkovChain, iter_batch_sizes
from ngvmc_cli.sampling.sampler import Sampler, create_chain_rng, get_default_chain_count
from ngvmc_cli.states.ansatz import Ansatz, Parameters

_STREAM_KEY = 7  # the first key of the random streams
_MIN_BLOCKS = 12  # of the jackknife
_DEFAULT_SAMPLES = 60_000
_MIN_SAMPLES_PER_STATE = 20  # of the basis
_PILOT_SAMPLES_PER_CHAIN = 256
_BURN_IN_SWEEPS = 100  # after the pilot run, whose density may be broader than |psi|^2
_THINNING = 4  # a sweep costs far less than the amplitudes
_BATCHES_PER_ROUND = 2
_DISPLACEMENT_PROBABILITY = 0.5


class SpectrumSampler:
    """Chain c adds to jackknife block c modulo the block count. `snapshot` is replaced, never modified."""

    def __init__(
        self,
        ansatz: Ansatz,
        parameters: Parameters,
        basis: ParticleHoleBasis,
        request: MeasurementRequest,
        workers: Workers,
        snapshot: Tree | None = None,
    ) -> None:
        self._ansatz, self._parameters, self._basis, self._workers = ansatz, parameters, basis, workers
        self._state, self._sampler = Wavefunction(ansatz, parameters), Sampler(ansatz)
        self._seed = ansatz.spec.sampling.seed if request.seed is None else request.seed
        self.snapshot: Tree = snapshot or {}
        chain_count = ansatz.spec.sampling.chains or get_default_chain_count(workers.rank_count * workers.thread_count)
        self._chain_count = len(self.snapshot.get("spins", ())) or max(chain_count, _MIN_BLOCKS)
        self._block_count = next(size for size in count(_MIN_BLOCKS) if self._chain_count % size == 0)
        min_samples = _MIN_SAMPLES_PER_STATE * basis.size
        if request.sample_count and request.sample_count < min_samples:
            raise InputError(
                f"--samples: {request.sample_count} samples cannot determine the matrices of {basis.size} basis "
                f"states; use at least {min_samples}"
            )
        self._target_length = -(-(request.sample_count or _DEFAULT_SAMPLES) // self._chain_count)

    def estimate_memory(self) -> int:
        """Bytes on one rank: the blocks, a round's sums and their reduction, and the arrays of each thread."""
        sector_count, size, _ = self._basis.matrix_shape
        thread_count = self._workers.thread_count
        batch_elements = 4 * self._basis.batch_size * sector_count * size + 64 * self._ansatz.site_count**2
        solver_elements = 8 * self._block_count * size**2
        matrix_elements = (3 * self._block_count + 2 * thread_count) * sector_count * size**2
        return 16 * (matrix_elements + thread_count * max(batch_elements, solver_elements))

    @property
    def progress(self) -> float:
        return float(min(self.snapshot.get("length", 0) / self._target_length, 1))

    def advance(self) -> None:
        """Run the pilot measurement, or one round of every chain. Collective."""
        if not self.snapshot:
            self.snapshot = self._run_pilot()
            return
        snapshot, workers = self.snapshot, self._workers
        length = min(_BATCHES_PER_ROUND * self._basis.batch_size, self._target_length - snapshot["length"])
        indices = workers.get_local_range(self._chain_count)
        blocks, results = np.zeros((self._block_count, *self._basis.matrix_shape), complex), []
        for index, (result, sums) in zip(
            indices, workers.map(lambda k: self._run_chain(k, length), indices), strict=True
        ):
            blocks[index % self._block_count] += sums
            results.append(result)
        workers.raise_if_stopped()
        results = workers.gather(results)
        for result in results:
            if isinstance(result, StateError):
                raise result
        blocks = workers.sum(blocks)
        blocks += snapshot.get("blocks", 0)
        self.snapshot = snapshot | {"spins": np.array(results), "blocks": blocks, "length": snapshot["length"] + length}

    def _run_pilot(self) -> Tree:
        """A short measurement of the energy, which equilibrates the chains and raises if they do not mix."""
        sample_count = self._chain_count * _PILOT_SAMPLES_PER_CHAIN
        pilot = Measurement(
            self._ansatz, self._parameters, MeasurementRequest(sample_count, seed=self._seed), self._workers
        )
        while not pilot.is_done:
            pilot.advance()
        report, tally = pilot.build_report(), pilot.create_snapshot()["tally"]
        spins = tally["spins"][np.arange(self._chain_count) % len(tally["spins"])]
        return {"spins": spins, "shift": tally["shift"], "length": 0, "warnings": report["warnings"]}

    def _run_chain(self, index: int, length: int) -> tuple[np.ndarray | StateError, np.ndarray]:
        """The final spins or the error of one chain, and its sums over `length` samples."""
        snapshot, sums = self.snapshot, np.zeros(self._basis.matrix_shape, complex)
        rng = create_chain_rng(self._seed, _STREAM_KEY, index, snapshot["length"])
        try:
            chain = MarkovChain(self._sampler, self._state, snapshot["spins"][index], rng, snapshot["shift"])
            chain.run_burn_in(0 if snapshot["length"] else _BURN_IN_SWEEPS, self._workers)
            for size in iter_batch_sizes(length, self._basis.batch_size, self._workers):
                self._accumulate_samples(sums, chain.sample_batch(size * _THINNING).spins[::_THINNING], rng)
        except StateError as error:  # re-raised on every rank
            return error, sums
        return chain.spins, sums

    def _accumulate_samples(self, sums: np.ndarray, spins: np.ndarray, rng: np.random.Generator) -> None:
        """Displace `spins` and add their weighted matrices to `sums`."""
        evaluator, samples = self._basis.evaluator, np.arange(len(spins))
        group_count = len(evaluator.flipped_sites)
        flip_probability = _DISPLACEMENT_PROBABILITY / max(group_count, 1)
        groups = (rng.random(len(spins)) / flip_probability).astype(int)
        moved = samples[groups < group_count]
        moved = moved[evaluator.find_allowed_flips(spins)[moved, groups[moved]]]
        padded = np.pad(spins, ((0, 0), (0, 1)))
        padded[moved[:, None], evaluator.flipped_sites[groups[moved]]] *= -1
        spins = np.ascontiguousarray(padded[:, :-1])
        local = self._basis.evaluate_batch(spins)
        densities = 1 + flip_probability * (local.neighbor_weights - evaluator.find_allowed_flips(spins).sum(axis=1))
        self._basis.accumulate_matrices(sums, local, 1 / densities)

    def build_report(self) -> dict[str, Any]:
        """Collective."""
        return self._basis.build_report(self.snapshot["blocks"], self._workers) | {
            "samples": self.snapshot["length"] * self._chain_count,
            "chains": self._chain_count,
            "warnings": list(self.snapshot["warnings"]),
        }
