"""A resumable, extensible Monte Carlo measurement of a fixed state."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.errors import RunError
from ngvmc_cli.measurement.binning import BinAccumulator, Tree
from ngvmc_cli.measurement.correlations import CorrelationSampler
from ngvmc_cli.measurement.lanczos import build_lanczos_report, solve_lanczos_coefficients
from ngvmc_cli.measurement.multilevel import BinMeans, MultilevelSampler
from ngvmc_cli.measurement.statistics import DerivedFunction, Estimate, EstimateArray, estimate_from_bins
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.broadening import CORRELATION_CRITERIA, ENERGY_CRITERIA
from ngvmc_cli.sampling.chain import MarkovChain
from ngvmc_cli.sampling.domains import check_unsampled_domains
from ngvmc_cli.sampling.sampler import Sampler, get_default_chain_count
from ngvmc_cli.states.ansatz import Ansatz, Parameters

_MAIN_STREAM_KEY, _LANCZOS_STREAM_KEY = 1, 2  # the first key of the random streams
_DEFAULT_SAMPLES, _DEFAULT_SECONDS = 120_000, 60  # whichever is less
_MIN_SAMPLES_PER_CHAIN = 32  # the minimum default length; shorter chains get a warning
_R_HAT_WARNING, _R_HAT_FAILURE = 1.2, 3.0


@dataclass(frozen=True)
class MeasurementRequest:
    """Sampling continues until the energy per site has `target_error`, if given, but never beyond `sample_count`."""

    sample_count: int | None = None
    target_error: float | None = None
    seed: int | None = None
    has_correlations: bool = False
    lanczos_steps: int = 0


class Measurement:
    def __init__(
        self,
        ansatz: Ansatz,
        parameters: Parameters,
        request: MeasurementRequest,
        workers: Workers,
        snapshot: Tree | None = None,
    ) -> None:
        self._ansatz, self._request, self._workers = ansatz, request, workers
        self._state = Wavefunction(ansatz, parameters, device=workers.device)
        self._seed = ansatz.spec.sampling.seed if request.seed is None else request.seed
        is_single_pass = request.has_correlations and not request.lanczos_steps
        self._is_format_1 = bool(snapshot and snapshot.get("is_format_1", True))  # format 1 has no such entry
        self._correlations = CorrelationSampler(ansatz, None, self._is_format_1) if is_single_pass else None
        sampler = Sampler(ansatz, request.lanczos_steps + 1, all_neighbors=is_single_pass, device=workers.device)
        self._restored = snapshot or {}
        counts = snapshot.get("ladder", np.zeros(0, int)) if snapshot else None
        self._multilevel = MultilevelSampler(sampler, counts, workers)
        ratios = self._correlations.ratios_per_sample if self._correlations else 0
        self._seconds_per_sample = sampler.estimate_seconds_per_sample(ratios) + self._multilevel.seconds_per_sample
        broadening = CORRELATION_CRITERIA if self._correlations else ENERGY_CRITERIA
        stream = self._seed, _MAIN_STREAM_KEY
        self._accumulator = accumulator = BinAccumulator(
            sampler, self._state, self._sample_sums, self._seconds_per_sample, stream, workers, broadening
        )
        accumulator.snapshot = self._restored.get("tally", {})
        cores = workers.rank_count * workers.thread_count
        restored_count = len(accumulator.snapshot.get("spins", ()))
        self._chain_count = restored_count or ansatz.spec.sampling.chains or get_default_chain_count(cores)
        self._target_length: int = self._restored.get("goal", 0)  # samples per chain
        self._coefficients: np.ndarray | None = self._restored.get("step")
        self._check_domains()
        if accumulator.is_burnt_in:
            if request.target_error is None:
                length = max(self._get_initial_length(), accumulator.samples_per_chain)
                self._target_length = accumulator.round_up_to_bins(length)
            else:
                self._extend_target_length()

    def _check_domains(self) -> None:
        """Run the domain check against samples of |psi|^2, once the burn-in has drawn them."""
        snapshot = self._accumulator.snapshot
        if "shift" in snapshot:
            check_unsampled_domains(self._state, snapshot["typical_spins" if "typical_spins" in snapshot else "spins"])

    def _sample_sums(self, chain: MarkovChain, count: int) -> np.ndarray:
        batch, sums = (
            self._correlations.sample_sums(chain, count) if self._correlations else (chain.sample_batch(count), [])
        )
        return np.concatenate([[batch.accepted_count], *self._multilevel.iter_level_sums(chain, batch), sums])

    def _get_initial_length(self) -> int:
        request = self._request
        default = get_default_length(
            self._seconds_per_sample, self._chain_count, 1 if request.target_error is None else 4
        )
        requested = -(-(request.sample_count or 0) // self._chain_count)
        return (requested if request.target_error is None else min(requested, default)) or default

    def _extend_target_length(self) -> None:
        """At the target length, extend it to 10% beyond what `target_error` requires, to limit stopping bias."""
        request, length = self._request, self._accumulator.samples_per_chain
        if request.target_error is None or length < self._target_length:
            return
        if (error := self._estimate_final_energy().error) > request.target_error:
            required = int(length * np.clip(1.1 * (error / request.target_error) ** 2, 1.1, 4)) + 1
            limit = -(-request.sample_count // self._chain_count) if request.sample_count else required
            self._target_length = self._accumulator.round_up_to_bins(max(min(required, limit), length))

    @cached_property
    def _lanczos_pass(self) -> tuple[BinAccumulator, CorrelationSampler]:
        """The second pass, which measures correlations in the state after one Lanczos step."""
        correlations = CorrelationSampler(self._ansatz, self._coefficients, self._is_format_1)
        sampler = Sampler(self._ansatz, lanczos=True, device=self._workers.device)

        def sample_sums(chain: MarkovChain, count: int) -> np.ndarray:
            batch, sums = correlations.sample_sums(chain, count)
            return np.concatenate([[batch.accepted_count], sums])

        pair_count = self._ansatz.site_count**2 / 4
        seconds = sampler.estimate_seconds_per_sample(pair_count * sampler.typical_antiparallel_count)
        seconds += pair_count * (2 * sampler.cost.pivot + sampler.cost.images)
        accumulator = BinAccumulator(
            sampler,
            self._state,
            sample_sums,
            seconds,
            (self._seed, _LANCZOS_STREAM_KEY),
            self._workers,
            CORRELATION_CRITERIA,
        )
        accumulator.snapshot = self._restored.get("stepped", {})
        return accumulator, correlations

    def _list_passes(self) -> list[tuple[BinAccumulator | None, int]]:
        """For each pass, its accumulator (None until it exists) and its target samples per chain."""
        target = self._target_length or self._get_initial_length()
        passes: list[tuple[BinAccumulator | None, int]] = [(self._accumulator, target)]
        if self._request.has_correlations and self._request.lanczos_steps:
            accumulator = None if self._coefficients is None else self._lanczos_pass[0]
            length = accumulator.round_up_to_bins(target) if accumulator and accumulator.is_burnt_in else target
            passes.append((accumulator, length))
        return passes

    @property
    def is_done(self) -> bool:
        return all(bins and bins.samples_per_chain >= target for bins, target in self._list_passes())

    @property
    def progress(self) -> float:
        return float(np.mean([bins.compute_progress(target) if bins else 0 for bins, target in self._list_passes()]))

    def advance(self) -> None:
        accumulator = self._accumulator
        if not accumulator.is_burnt_in:
            accumulator.advance_burn_in(self._chain_count, self._get_initial_length())
            self._check_domains()
            if accumulator.is_burnt_in:
                self._target_length = accumulator.round_up_to_bins(self._get_initial_length())
        elif accumulator.samples_per_chain < self._target_length:
            accumulator.advance(self._target_length)
            if accumulator.samples_per_chain == self._target_length:
                accumulator.check_chain_acceptance()
            self._extend_target_length()
        elif not self.is_done:
            if self._coefficients is None:
                moments = self._compute_bin_means().moments.sum(axis=(0, 1))
                self._coefficients = solve_lanczos_coefficients(moments, 1, self._ansatz)
            second_pass = self._lanczos_pass[0]
            if second_pass.is_burnt_in:
                second_pass.advance(second_pass.round_up_to_bins(self._target_length))
            else:
                second_pass.advance_burn_in(self._chain_count, self._target_length)
                second_pass.snapshot["shift"] = accumulator.snapshot["shift"]  # the coefficients refer to this E0

    def create_snapshot(self) -> Tree:
        counts = self._multilevel.sample_counts
        tree: Tree = {"tally": self._accumulator.snapshot, "goal": self._target_length, "ladder": counts}
        tree["is_format_1"] = self._is_format_1
        if self._coefficients is not None:
            tree |= {"step": self._coefficients, "stepped": self._lanczos_pass[0].snapshot}
        return tree

    def _compute_bin_means(self) -> BinMeans:
        means = self._accumulator.compute_bin_means()[..., 1:]
        return self._multilevel.split_bin_means(means, self._accumulator.has_unit_norm)

    def _build_lanczos_report(self) -> dict[str, Any]:
        shift = self._accumulator.snapshot["shift"]
        return build_lanczos_report(self._compute_bin_means().moments, shift, self._ansatz, estimate_from_bins)

    def _estimate_energy_and_variance(self) -> tuple[Estimate, Estimate]:
        """The energy and the variance per site, with autocorrelation times in samples."""
        n, (energies, squares, norms, moments, _) = self._ansatz.site_count, self._compute_bin_means()
        if self._accumulator.has_unit_norm:
            norms = np.ones_like(norms)  # their exact mean
        columns = np.stack([norms, energies, moments[..., 0, 0], moments[..., 0, 1], moments[..., 1, 1]], axis=-1)

        def compute_per_site(sums: np.ndarray) -> np.ndarray:
            energy_norm, energy, norm, first, second = np.moveaxis(sums, -1, 0)
            return np.stack([energy / energy_norm, second / norm - (first / norm) ** 2], axis=-1) / n

        values = estimate_from_bins(columns, compute_per_site)
        size = self._accumulator.snapshot["bin_length"] * self._multilevel.sample_counts.max(initial=1)
        energy, variance = values[0], values[1]
        local_variance = squares.mean() / norms.mean() / n**2 - energy.mean**2
        has_variance = local_variance > 1e-24 * self._accumulator.sampler.energy_scale**2
        time = 0.5 * energies.size * size * energy.error**2 / local_variance if has_variance else 0.5
        return (
            replace(energy, mean=energy.mean + self._accumulator.snapshot["shift"] / n, autocorrelation_time=time),
            replace(variance, mean=max(variance.mean, 0.0), autocorrelation_time=np.nan),
        )

    def _estimate_final_energy(self) -> Estimate:
        if not self._request.lanczos_steps:
            return self._estimate_energy_and_variance()[0]
        energy = self._build_lanczos_report()["lanczos"][-1]["energy"]
        return Estimate(energy["mean"], energy["error"])

    def estimate_energy(self) -> Estimate | None:
        """The estimate so far, after any Lanczos steps."""
        has_bins = "bins" in self._accumulator.snapshot and self._accumulator.compute_bin_means().size
        return self._estimate_final_energy() if has_bins else None

    def build_report(self) -> dict[str, Any]:
        accumulator, request = self._accumulator, self._request
        accumulator.check_chain_acceptance()
        energy, variance = self._estimate_energy_and_variance()
        report: dict[str, Any] = {
            "energy": energy.to_dict(),
            "variance": {key: value for key, value in variance.to_dict().items() if key != "autocorrelation_time"},
            "samples": accumulator.samples_per_chain * self._chain_count,
            "chains": self._chain_count,
            "sampling_exponent": accumulator.density.exponent,
            "acceptance": float(
                accumulator.compute_bin_means()[..., 0].mean() / accumulator.sampler.proposals_per_sample
            ),
        }
        if request.lanczos_steps:
            report |= self._build_lanczos_report()
        if self._correlations:
            report |= _report_observables(self._correlations, self._compute_bin_means().remaining_columns)
        elif request.has_correlations:
            second_pass, correlations = self._lanczos_pass
            report |= _report_observables(correlations, second_pass.compute_bin_means()[..., 1:])
            report["correlations_after_steps"] = 1
        return report | {"warnings": [*report.get("warnings", ()), *self._collect_warnings(report, energy)]}

    def _collect_warnings(self, report: dict[str, Any], energy: Estimate) -> list[str]:
        """Raise RunError if R-hat exceeds `_R_HAT_FAILURE`; otherwise return the report's warnings."""
        entries = [report["energy"] | {"error": energy.error / self._accumulator.sampler.energy_scale}]
        entries += [row[part] for row in report.get("correlations", ()) for part in ("in_plane", "out_of_plane")]
        if self._accumulator.density.exponent < 1:  # ratios would mask the disagreement of low-weight chains
            entries.append(estimate_from_bins(self._compute_bin_means().moments[..., 0, :1])[0].to_dict())
        warnings = check_mixing(entries, self._accumulator.samples_per_chain)
        if (
            self._request.target_error is not None
            and (error := self._estimate_final_energy().error) > self._request.target_error
        ):
            warnings.append(f"--samples ended the measurement at an error of {error:.1e}, above --error")
        return warnings


def get_default_length(seconds_per_sample: float, chain_count: int, divisor: int = 1) -> int:
    """Samples per chain."""
    total = min(_DEFAULT_SAMPLES, _DEFAULT_SECONDS / seconds_per_sample) / divisor
    return max(int(total / chain_count), _MIN_SAMPLES_PER_CHAIN)


def check_mixing(entries: list[dict[str, Any]], length: int) -> list[str]:
    """Raise RunError if the R-hat of an estimate exceeds `_R_HAT_FAILURE`; otherwise return warnings."""
    max_r_hat = max((entry["r_hat"] or np.inf for entry in entries if entry["error"] > 1e-9), default=1.0)
    message = (
        f"the chains disagree (R-hat {max_r_hat:.2f}): they mix too slowly for this number of samples. "
        "Increase --samples, or use parallel tempering (sampling.replicas = 8)"
    )
    is_long_enough = length >= _MIN_SAMPLES_PER_CHAIN
    if max_r_hat > _R_HAT_FAILURE and is_long_enough:
        raise RunError(message)
    warnings = [message] if max_r_hat > _R_HAT_WARNING else []
    if not is_long_enough:
        warnings.append(f"error estimates are imprecise with {length} samples per chain")
    return warnings


def _report_observables(correlations: CorrelationSampler, means: np.ndarray) -> dict[str, Any]:
    """The first column of `means` is the norm."""

    def estimate(function: DerivedFunction) -> EstimateArray:
        return estimate_from_bins(means, lambda sums: function(sums[..., 1:] / sums[..., :1]))

    observables = correlations.observables
    if correlations.is_format_1:
        warning = (
            "the stored samples are from an earlier version, and give no magnetization, term energies, total spin, or "
            "dimer and plaquette structure factors. Another --seed starts a complete measurement"
        )
        return observables.base.build_report(estimate) | {"warnings": [warning]}
    report = observables.build_report(estimate)
    if keys := observables.omitted_keys:
        report["warnings"] = [
            f"omitted: {', '.join(keys)}. After a Lanczos step only exchanges and Sz are sampled; "
            "measure without --lanczos, or with --full-sum"
        ]
    return report
