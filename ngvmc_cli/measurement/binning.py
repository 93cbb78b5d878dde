"""Burn-in and sampling of a fixed state, with sums accumulated in a bounded number of bins."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.errors import RunError, StateError
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.broadening import (
    DENSITY_EXPONENTS,
    BroadeningCriteria,
    PilotSummary,
    compute_mean_log_weight,
    summarize_pilot,
)
from ngvmc_cli.sampling.chain import MarkovChain, iter_batch_sizes
from ngvmc_cli.sampling.projected_chain import create_chain
from ngvmc_cli.sampling.sampler import Density, Sampler, create_chain_rng

Tree = dict[str, Any]  # nested arrays, numbers and strings, as stored in a checkpoint

_MAX_BINS = 32  # per chain; when all are full, adjacent bins are merged
_ROUND_SECONDS, _MIN_ROUND_REBUILDS = 0.4, 12  # per chain, whichever is longer: each round rebuilds W
_BURN_IN_SWEEP_RANGE = 50, 1000  # per half of the burn-in; within the range, length / 20
_PILOT_LENGTH_RANGE = 16, 128  # samples per chain
_MIN_ACCEPTED_PER_SWEEP = 0.01  # a chain below this rate is stuck
_MAJORITY_FRACTION = 0.75


class BinAccumulator:
    """`sample_sums(chain, count)` returns the sums over `count` samples, with the accepted-move count first."""

    def __init__(
        self,
        sampler: Sampler,
        state: Wavefunction,
        sample_sums: Callable[[MarkovChain, int], np.ndarray],
        seconds_per_sample: float,
        stream_key: tuple[int, ...],
        workers: Workers,
        broadening: BroadeningCriteria,
    ) -> None:
        self.sampler, self._state, self._sample_sums, self._workers = sampler, state, sample_sums, workers
        self._batch_size = sampler.choose_batch_size(seconds_per_sample)
        rebuild_seconds = sampler.cost.pivot * sampler.ansatz.site_count
        round_seconds = max(_ROUND_SECONDS, _MIN_ROUND_REBUILDS * rebuild_seconds)
        self._samples_per_round = max(int(round_seconds / seconds_per_sample), 1)
        sweep_seconds = sampler.cost.sweep * sampler.ansatz.spec.sampling.replicas
        self._sweeps_per_round = max(int(round_seconds / sweep_seconds), 1)
        self._stream_key, self._broadening = stream_key, broadening
        self.snapshot: Tree = {}  # empty until the first round of the burn-in

    @property
    def samples_per_chain(self) -> int:
        """Samples taken by each chain."""
        return self.snapshot.get("length", 0)

    @property
    def is_burnt_in(self) -> bool:
        return "bin_length" in self.snapshot

    @property
    def density(self) -> Density:
        """Format 1 has no such entry: its chains sampled |psi|^2."""
        entry = self.snapshot.get("density", {"exponent": 1, "reference": 0, "is_ordered": False})
        return Density(float(entry["exponent"]), float(entry["reference"]), bool(entry["is_ordered"]))

    @property
    def has_unit_norm(self) -> bool:
        """Whether the mean weight of a sample is exactly 1."""
        return self.density.exponent == 1 and not self.sampler.ansatz.is_projected

    def compute_progress(self, length: int) -> float:
        """The completed fraction of the burn-in plus `length` samples per chain."""
        total = 2 * self.snapshot.get("burn_in", _BURN_IN_SWEEP_RANGE[0])
        completed = total if self.is_burnt_in else self.snapshot.get("burn_in_done", 0)
        return float(min((completed + self.samples_per_chain) / (total + length), 1))

    def advance_burn_in(self, chain_count: int, length: int) -> None:
        """Run one burn-in round for `length` samples per chain. `snapshot` changes only if the round completes.

        The first half samples |psi|^2 from random configurations. Pilot runs then determine the energy shift and the
        density, one exponent per round, and the second half samples that density.
        """
        snapshot = dict(self.snapshot) or {
            "burn_in": int(np.clip(length // 20, *_BURN_IN_SWEEP_RANGE)),
            "burn_in_done": 0,  # sweeps of both halves
            "burn_in_round": 0,
            "burn_in_accepted": np.zeros(chain_count, int),  # in the second half
            "next_exponent": 0,  # the index in DENSITY_EXPONENTS of the next pilot run; past the end if none
        }
        half_sweeps, completed, index = snapshot["burn_in"], snapshot["burn_in_done"], snapshot["next_exponent"]
        is_second_half = index == len(DENSITY_EXPONENTS)
        sweeps = min((1 + is_second_half) * half_sweeps - completed, self._sweeps_per_round)
        has_pilot = not is_second_half and completed + sweeps == half_sweeps
        density = self.density._replace(exponent=DENSITY_EXPONENTS[index]) if has_pilot else self.density
        sampler = Sampler(self.sampler.ansatz, lanczos=True) if self.sampler.depth > 1 else self.sampler
        pilot_length = int(np.clip(length // 32, *_PILOT_LENGTH_RANGE))

        def run_chain(chain_index: int) -> tuple[np.ndarray, int, PilotSummary | None]:
            rng = create_chain_rng(*self._stream_key, chain_index, 0, snapshot["burn_in_round"])
            spins = snapshot["spins"][chain_index] if "spins" in snapshot else None
            chain = MarkovChain(sampler, self._state, spins, rng, 0.0, density)
            accepted = chain.run_burn_in(sweeps, self._workers)
            chain.is_tracking_log_weights = True
            sizes = iter_batch_sizes(pilot_length * has_pilot, self._batch_size, self._workers)
            batches = [chain.sample_batch(size) for size in sizes]
            return chain.spins, accepted, summarize_pilot(batches) if batches else None

        spins, accepted, pilots = zip(*self._map_chains(run_chain, chain_count), strict=True)
        snapshot |= {
            "spins": np.array(spins),
            "burn_in_done": completed + sweeps,
            "burn_in_round": snapshot["burn_in_round"] + 1,
        }
        if has_pilot:
            snapshot |= self._evaluate_pilots(pilots, density, index, snapshot["spins"])
        elif is_second_half:
            snapshot["burn_in_accepted"] = snapshot["burn_in_accepted"] + accepted
            if completed + sweeps == 2 * half_sweeps:
                snapshot |= {"bin_length": -(-length // _MAX_BINS), "length": 0}
        self.snapshot = snapshot

    def _evaluate_pilots(self, pilots: Sequence[PilotSummary], density: Density, index: int, spins: np.ndarray) -> Tree:
        """The `snapshot` entries updated by pilot runs with `density`, of exponent DENSITY_EXPONENTS[index]."""
        if index and not self._broadening.is_efficient(pilots, density.exponent):
            return {"next_exponent": len(DENSITY_EXPONENTS)}
        moments = np.sum([pilot.moments for pilot in pilots], axis=0)
        density = density._replace(reference=density.reference + compute_mean_log_weight(pilots, density.exponent))
        entries: Tree = {"shift": float(moments[0, 1] / moments[0, 0]), "next_exponent": index + 1}
        if not index:
            ordered_fraction = np.mean([self.sampler.symmetry_moves.is_ordered(row) for row in spins[:, 0]])
            density = density._replace(is_ordered=bool(ordered_fraction >= _MAJORITY_FRACTION))
            entries["typical_spins"] = spins
            if not self._broadening.is_needed(pilots, self.sampler.energy_scale):
                entries["next_exponent"] = len(DENSITY_EXPONENTS)
        encoded = {"exponent": density.exponent, "reference": density.reference, "is_ordered": density.is_ordered}
        return entries | {"density": encoded}

    def round_up_to_bins(self, length: int) -> int:
        """The smallest chain length >= `length` that is a whole number of bins."""
        bin_length = self.snapshot["bin_length"]
        while length > _MAX_BINS * bin_length:
            bin_length *= 2
        return -(-length // bin_length) * bin_length

    def advance(self, length: int) -> None:
        """Sample one round towards `length`, a whole number of bins. `snapshot` changes only if it completes."""
        snapshot, completed = dict(self.snapshot), self.samples_per_chain
        if completed == _MAX_BINS * snapshot["bin_length"]:
            snapshot["bin_length"] *= 2
            merged = snapshot["bins"][:, ::2] + snapshot["bins"][:, 1::2]
            snapshot["bins"] = np.concatenate([merged, np.zeros_like(merged)], axis=1)
        size = snapshot["bin_length"]
        end = min(length, completed + self._samples_per_round, _MAX_BINS * size)
        edges = [completed, *range(completed // size * size + size, end, size), end]

        def run_chain(index: int) -> tuple[np.ndarray, list[Any]]:
            rng = create_chain_rng(*self._stream_key, index, completed)
            spins = snapshot["spins"][index]
            chain = create_chain(self.sampler, self._state, spins, rng, snapshot["shift"], self.density)
            counts = (iter_batch_sizes(count, self._batch_size, self._workers) for count in np.diff(edges).tolist())
            sums = [sum(self._sample_sums(chain, count) for count in bin_sizes) for bin_sizes in counts]
            return chain.spins, sums

        spins, sums = map(np.array, zip(*self._map_chains(run_chain, len(snapshot["spins"])), strict=True))
        if not np.isfinite(sums).all():
            raise RunError("a local estimator is not finite: the parameters are out of range, or a chain is stuck")
        bins = snapshot["bins"].copy() if "bins" in snapshot else np.zeros((len(sums), _MAX_BINS, sums.shape[2]))
        bins[:, completed // size :][:, : sums.shape[1]] += sums
        self.snapshot = snapshot | {"spins": spins, "bins": bins, "length": end}

    def _map_chains(self, run_chain: Callable[[int], Any], chain_count: int) -> list[Any]:
        def run_or_return_error(index: int) -> Any:
            try:
                return run_chain(index)
            except StateError as error:  # re-raised on every rank
                return error

        local = list(self._workers.map(run_or_return_error, self._workers.get_local_range(chain_count)))
        self._workers.raise_if_stopped()
        results = self._workers.gather(local)
        for result in results:
            if isinstance(result, StateError):
                raise result
        return results

    def compute_bin_means(self) -> np.ndarray:
        """(chains, full bins, K)"""
        size = self.snapshot["bin_length"]
        return self.snapshot["bins"][:, : self.samples_per_chain // size] / size

    def check_chain_acceptance(self) -> None:
        """Raise RunError for stuck chains, unless most chains have the same configuration up to symmetry."""
        proposals = self.samples_per_chain * self.sampler.proposals_per_sample
        sweeps = self.snapshot["burn_in"] + proposals / self.sampler.ansatz.site_count
        accepted = self.snapshot["burn_in_accepted"] + self.snapshot["bins"][:, :, 0].sum(axis=1)
        is_stuck = accepted < _MIN_ACCEPTED_PER_SWEEP * sweeps
        if is_stuck.any():
            keys = [self.sampler.symmetry_moves.find_representative(spins) for spins in self.snapshot["spins"][:, 0]]
            is_stuck &= np.array([keys.count(key) for key in keys]) < _MAJORITY_FRACTION * len(keys)
        if is_stuck.any():
            raise RunError(
                f"{is_stuck.sum()} of {len(is_stuck)} chains are frozen in different configurations (under "
                f"{_MIN_ACCEPTED_PER_SWEEP} accepted moves per sweep). Use sampling.replicas = 8 or --full-sum"
            )
