"""The optimization loop: sample, validate the last update, then update or roll back."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.errors import RunError, StateError
from ngvmc_cli.measurement.binning import Tree
from ngvmc_cli.measurement.measurement import MeasurementRequest
from ngvmc_cli.optimization import updates
from ngvmc_cli.optimization.density_control import create_density, update_exponent
from ngvmc_cli.optimization.full_sum_gradient import FullSumGradient
from ngvmc_cli.optimization.gradient import GradientEstimate, estimate_gradient
from ngvmc_cli.optimization.lanczos_gradient import estimate_lanczos_gradient
from ngvmc_cli.optimization.optimizer_state import (
    Iterate,
    OptimizerState,
    decode_optimizer_state,
    encode_optimizer_state,
)
from ngvmc_cli.optimization.parameter_blocks import MIN_OPTIMIZATION_GAP, compute_second_order, map_blocks
from ngvmc_cli.optimization.schedule import Schedule, ScheduleState, StepSettings
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.domains import has_growing_domains
from ngvmc_cli.sampling.sampler import Sampler, get_default_chain_count
from ngvmc_cli.sampling.task import SamplingTask
from ngvmc_cli.states.ansatz import Ansatz, Parameters


@dataclass(frozen=True)
class _RollbackRules:
    backup_interval: int = 5  # a rollback restores the second most recent backup, since faults are detected late
    max_backoff: float = 1000
    jump_deviations: float = 0.5  # the minimum size of an energy jump, in standard deviations of H
    jump_sigmas: float = 3.0  # the minimum significance of an energy jump
    continuity_check_backoff: float = 1.02  # one rollback keeps the backoff above this for about 170 steps
    smoothing: float = 0.2  # the weight of a new step in the running means


@dataclass(frozen=True)
class _SamplingRules:
    restart_interval: int = 4  # a chain restarts and domains are probed, to find weight that no chain visits
    clip_deviations: float = 4.0
    unclipped_steps: int = 30  # until then the running mean lags too far behind the energy to clip around
    min_omitted_energy: float = 1e-3  # above it, zeros of psi hide a part of the force
    final_sample_fraction: float = 0.04
    final_sample_range: tuple[int, int] = 12_000, 2_000_000


_ROLLBACK = _RollbackRules()
_SAMPLING = _SamplingRules()


class StepRecord(NamedTuple):
    """Energies are per site. `is_rolled_back` is set if this step's parameters failed validation.

    `couplings` are the mean-field couplings at which the step sampled.
    """

    step: int
    energy: float
    error: float
    variance: float
    acceptance: float
    sample_count: int
    learning_rate: float
    is_rolled_back: bool
    couplings: dict[str, float]


def extract_couplings(parameters: Parameters) -> dict[str, float]:
    """The mean-field couplings among `parameters`, by name."""
    prefix = "mean_field/"
    return {name.removeprefix(prefix): float(value) for name, value in parameters.items() if name.startswith(prefix)}


class Optimizer:
    def __init__(
        self, ansatz: Ansatz, workers: Workers, start: Parameters | None = None, snapshot: Tree | None = None
    ) -> None:
        self._ansatz, self._workers, self._options = ansatz, workers, ansatz.spec.optimize
        self._sampler = Sampler(ansatz, self._options.lanczos + 1, device=workers.device)
        self._energy_scale = self._sampler.energy_scale
        self._schedule = Schedule(ansatz, self._energy_scale)
        self._full_sum = FullSumGradient(ansatz, workers) if self._options.full_sum else None
        ansatz.validate_frozen_names()
        if snapshot:
            self._state = decode_optimizer_state(snapshot)
        else:
            iterate = Iterate(ansatz.to_vector(start or ansatz.create_initial_parameters()))
            chain_count = ansatz.spec.sampling.chains or get_default_chain_count(
                workers.rank_count * workers.thread_count
            )
            update_state, schedule_state = (
                updates.UpdateState(0 * iterate.vector),
                ScheduleState(self._schedule.initial_level),
            )
            self._state = OptimizerState(
                iterate, iterate, iterate, update_state, schedule_state, iterate.vector, chain_count
            )

    @property
    def step_count(self) -> int:
        return self._state.step

    @property
    def progress(self) -> float:
        return self._schedule.estimate_progress(self._state.step, self._state.schedule_state)

    @property
    def stop_reason(self) -> str | None:
        if not self._ansatz.parameter_count:
            return "the state has no free parameters"
        return self._schedule.get_stop_reason(self._state.step, self._state.schedule_state)

    @property
    def parameters(self) -> Parameters:
        """The mean over the last steps during learning-rate decay, and the current parameters before."""
        return self._ansatz.from_vector(self._state.averaged_vector)

    def create_snapshot(self) -> Tree:
        return encode_optimizer_state(self._state)

    def create_final_request(self) -> MeasurementRequest:
        samples = np.clip(_SAMPLING.final_sample_fraction * self._state.total_samples, *_SAMPLING.final_sample_range)
        return MeasurementRequest(sample_count=int(samples), lanczos_steps=self._options.lanczos)

    def run_step(self) -> StepRecord:
        state = copy.copy(self._state)  # arrays are never mutated, so an exception leaves self._state intact
        state.update_state, state.schedule_state = copy.copy(state.update_state), copy.copy(state.schedule_state)
        settings, n = self._schedule.get_step_settings(state.step, state.schedule_state), self._ansatz.site_count
        parameters = self._ansatz.from_vector(state.current_iterate.vector)
        estimate, fault = self._evaluate_parameters(parameters, state, settings)
        iterate, couplings = state.current_iterate, extract_couplings(parameters)
        record = StepRecord(state.step + 1, iterate.energy / n, 0.0, iterate.variance / n, 0.0, 0, 0.0, True, couplings)
        if fault or not estimate:
            self._roll_back(state, fault, settings)
        else:
            self._accept_step(state, estimate, settings)
            rate = state.update_state.learning_rate * settings.rate_factor
            record = record._replace(learning_rate=rate, is_rolled_back=False)
        if estimate and np.isfinite(estimate.energy + estimate.variance):
            energy, error, variance = estimate.energy / n, estimate.error / n, estimate.variance / n
            record = record._replace(energy=energy, error=error, variance=variance, sample_count=estimate.sample_count)
            record = record._replace(acceptance=float(estimate.acceptance.mean()))
        state.step, state.total_samples = state.step + 1, state.total_samples + record.sample_count
        self._state = state
        return record

    def _evaluate_parameters(
        self, parameters: Parameters, state: OptimizerState, settings: StepSettings
    ) -> tuple[GradientEstimate | None, str]:
        """Return the gradient estimate at the current iterate, and a description of its fault (empty if none)."""
        try:
            with np.errstate(all="ignore"):
                if self._full_sum:
                    estimate = self._full_sum.compute_gradient(parameters)
                else:
                    psi = Wavefunction(self._ansatz, parameters, derivatives=True, device=self._workers.device)
                    if state.step and psi.gap < MIN_OPTIMIZATION_GAP:
                        return None, "the mean-field gap closed"
                    estimate = self._sample_gradient(psi, state, settings)
        except StateError as error:
            if not state.step:
                raise
            return None, f"the couplings left the range in which the state exists ({error})"
        # A chain that enters a known domain raises the energy at any parameters, and its force removes the domain.
        return estimate, self._detect_fault(
            state.current_iterate, estimate, state.update_state.has_recent_domain_growth
        )

    def _sample_gradient(self, psi: Wavefunction, state: OptimizerState, settings: StepSettings) -> GradientEstimate:
        iterate, step, is_adaptive = state.current_iterate, state.step, self._options.method == "sr"
        spins = [None] * state.chain_count if iterate.spins is None else list(iterate.spins)
        if is_restart_step := step % _SAMPLING.restart_interval == 0:
            spins[step // _SAMPLING.restart_interval % state.chain_count] = None
        density = create_density(psi, iterate.spins, iterate.density_exponent)
        task = SamplingTask(self._sampler, psi, spins, settings.samples, step, iterate.energy, self._workers, density)
        is_clipping = is_adaptive and step > _SAMPLING.unclipped_steps and not settings.rate_decay_progress
        limit = _SAMPLING.clip_deviations * np.sqrt(iterate.variance) if is_clipping and iterate.variance else np.inf
        estimate = estimate_lanczos_gradient(task) if self._options.lanczos else estimate_gradient(task, limit)
        is_probing = is_adaptive and (is_restart_step or state.update_state.has_recent_domain_growth)
        if is_probing and estimate.spins is not None:
            return estimate._replace(has_growing_domains=has_growing_domains(psi, estimate.spins, step))
        return estimate

    def _detect_fault(self, iterate: Iterate, estimate: GradientEstimate, allows_high_energy: bool) -> str:
        system, sample_count, acceptance = estimate.linear_system, estimate.sample_count, estimate.acceptance
        if not np.isfinite(estimate.energy + estimate.variance + system.force.sum() + system.metric_diagonal.sum()):
            return "the energy or the force is not finite"
        if iterate.acceptance < 0 or allows_high_energy:
            return ""
        expected_moves = iterate.acceptance * self._sampler.proposals_per_sample * sample_count / len(acceptance)
        deviation = np.sqrt(iterate.variance) + 1e-7 * self._energy_scale * self._ansatz.site_count
        # A stalled chain in a dominant ordered configuration has a typical local energy, and is not a fault.
        is_stalled = (expected_moves > 30) & (acceptance < 0.05 * iterate.acceptance)
        if np.any(is_stalled & (estimate.chain_energies - iterate.energy > deviation)):
            return f"a chain is stuck at a high energy (acceptance rate {acceptance[is_stalled].min():.2g})"
        increase, threshold = (
            estimate.energy - iterate.energy,
            deviation * (_ROLLBACK.jump_deviations + 12 / np.sqrt(sample_count)),
        )
        # k outliers among the samples shift the mean by sqrt(k) times this error, although the state has not changed.
        error = min(estimate.error, np.sqrt(estimate.variance / sample_count))
        if self._options.method == "sr" and increase > max(threshold, _ROLLBACK.jump_sigmas * error):
            return f"the energy jumped by {increase / self._ansatz.site_count:.3g} per site"
        return ""

    def _roll_back(self, state: OptimizerState, fault: str, settings: StepSettings) -> None:
        """Restore the backup. When the backoff is exhausted, a run that has converged proceeds to its end."""
        update, schedule = state.update_state, state.schedule_state
        is_exhausted = update.backoff_factor > _ROLLBACK.max_backoff
        has_converged = schedule.is_converged or schedule.rate_decay_start_step >= 0 or settings.rate_decay_progress > 0
        if self._options.method != "sr" or not state.step or (is_exhausted and not has_converged):
            advice = "lower optimize.learning_rate, or raise optimize.regularization or sampling.samples"
            raise RunError(f"step {state.step + 1}: {fault}; {advice}")
        state.current_iterate = state.recent_backup = state.rollback_target
        state.averaged_vector, state.averaged_count = state.current_iterate.vector, 0
        update.direction = 0 * update.direction
        if is_exhausted:
            self._schedule.start_rate_decay(schedule, state.step)
        else:
            update.learning_rate, update.backoff_factor = update.learning_rate / 2, 2 * update.backoff_factor

    def _accept_step(self, state: OptimizerState, estimate: GradientEstimate, settings: StepSettings) -> None:
        iterate, acceptance = state.current_iterate, float(estimate.acceptance.mean())
        weight, variance = 1.0, estimate.variance
        if iterate.acceptance >= 0:  # one sample near a node can inflate the variance, and with it the jump threshold
            weight, variance = _ROLLBACK.smoothing, min(variance, 3 * iterate.variance + 1e-12 * self._energy_scale**2)
        energy_change = estimate.energy - iterate.energy
        if variance < estimate.variance:  # that sample must not lower the mean, or the next step would seem to jump
            energy_change = max(energy_change, -_ROLLBACK.jump_deviations * np.sqrt(iterate.variance))
        accepted = Iterate(
            iterate.vector,
            estimate.spins,
            energy=iterate.energy + weight * energy_change,
            variance=iterate.variance + weight * (variance - iterate.variance),
            acceptance=iterate.acceptance + weight * (acceptance - iterate.acceptance),
        )
        if not self._options.lanczos:
            moves = acceptance * self._ansatz.site_count  # per sweep
            pairs = self._ansatz.pair_product
            has_untied_pairs = pairs is not None and len(pairs.translation_vectors) == 1
            accepted.density_exponent = update_exponent(
                iterate.density_exponent, moves, estimate.effective_fraction, has_untied_pairs
            )
        if state.step % _ROLLBACK.backup_interval == 0:
            state.rollback_target, state.recent_backup = state.recent_backup if state.step else accepted, accepted
        state.current_iterate = copy.copy(accepted)
        state.current_iterate.vector = vector = self._compute_next_vector(state, estimate, settings)
        state.averaged_count = state.averaged_count + 1 if settings.is_averaging else 0
        state.averaged_vector = self._compute_running_average(state, estimate) if state.averaged_count else vector
        self._schedule.record_step(state.schedule_state, state.step + 1, estimate.energy, estimate.error, variance)

    def _compute_running_average(self, state: OptimizerState, estimate: GradientEstimate) -> np.ndarray:
        """The running mean of log psi: a fraction w of a change has only w^2 of its second order, so add w (1 - w)."""
        change, weight = state.current_iterate.vector - state.averaged_vector, 1 / state.averaged_count
        second_order = compute_second_order(self._ansatz, state.averaged_vector, change, estimate.spins)
        return state.averaged_vector + change / state.averaged_count + weight * (1 - weight) * second_order

    def _compute_next_vector(
        self, state: OptimizerState, estimate: GradientEstimate, settings: StepSettings
    ) -> np.ndarray:
        """After a rollback, freeze blocks whose update crosses a discontinuity, or every retry would fail again."""
        ansatz, vector, saved_state = self._ansatz, state.current_iterate.vector, copy.copy(state.update_state)

        def compute_update(frozen: np.ndarray) -> np.ndarray:
            system, update, scale = estimate.linear_system, state.update_state, self._energy_scale
            if self._options.method == "plain_sr":
                return updates.compute_plain_sr_update(system, settings, frozen, update)
            if self._options.method == "momentum":
                return updates.compute_momentum_update(ansatz, system, settings, frozen, update)
            return updates.compute_adaptive_sr_update(ansatz, estimate, vector, settings, frozen, update, scale)

        frozen = ansatz.select_parameters(settings.frozen)
        next_vector = vector + compute_update(frozen)
        if estimate.max_omitted_energy > _SAMPLING.min_omitted_energy * self._energy_scale:
            is_first_update = ~frozen & (saved_state.direction == 0)
            next_vector += is_first_update * map_blocks(ansatz, lambda block: block.draw_displacement(state.step))
        if saved_state.backoff_factor < _ROLLBACK.continuity_check_backoff:
            return next_vector
        is_blocked = map_blocks(ansatz, lambda block: not block.is_continuous(vector, next_vector))
        if not is_blocked.any():
            return next_vector
        state.update_state = saved_state
        return vector + compute_update(frozen | is_blocked)
