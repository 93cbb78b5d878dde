"""The sample count of each step, the learning-rate decay and the stopping criteria."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ngvmc_cli.optimization.parameter_blocks import list_blocks
from ngvmc_cli.states.ansatz import Ansatz


@dataclass(frozen=True)
class _ScheduleConstants:
    decay_fraction: float = 0.3  # of a run of given length
    level_changes: tuple[float, ...] = 0.4, 0.7  # where such a run, which starts on level 1, doubles its samples
    final_rate_factor: float = 0.2
    short_windows: tuple[int, ...] = 50, 50  # unless a block needs the long schedule
    typical_window_count: float = 2.5  # on a level
    samples_per_parameter: tuple[float, float] = 1.5, 12  # on the first level and the last
    fixed_method_steps: int = 500


@dataclass(frozen=True)
class _ConvergenceCriteria:
    energy_gain: float = 3e-3  # in one window, as a fraction of the estimated excess energy
    variance_ratio: float = 0.99  # to the last window. It shows progress below the noise of the energy.
    eigenstate_variance: float = 1e-13  # per site, over the square of the energy scale


_SCHEDULE = _ScheduleConstants()
_CONVERGENCE = _ConvergenceCriteria()


class OptimizerDefaults(NamedTuple):
    """The defaults that depend on the ansatz and on the objective."""

    initial_samples: int  # each level of an open-ended run doubles them
    window_lengths: tuple[int, ...]  # steps between convergence checks on each level
    max_learning_rate: float  # in units of 1 / (the energy scale of a site)
    initial_regularization: float
    regularization_decay_steps: int = 30  # the time constant of its exponential decay
    variance_exponent: int = 2  # of the variance, with which the damping falls
    max_steps_per_level: tuple[int, ...] = 3000, 1500, 800, 400, 200
    target_variance: float = 0.0  # per site, over the square of the energy scale: below it the rate decay starts


# Indexed by Lanczos steps. A run with one starts near the optimum, and its samples cost a hundred times more.
_DEFAULTS = (
    OptimizerDefaults(1536, (400, 200, 100, 100, 100), 0.15, 0.1),
    OptimizerDefaults(384, (100, 50, 50), 0.04, 0.01),
)
# The second-order correction permits less damping, but the direction cosine no longer detects a high learning rate.
_SECOND_ORDER_DEFAULTS = _DEFAULTS[0]._replace(
    max_learning_rate=0.06, regularization_decay_steps=10, variance_exponent=4
)

# A projected sample costs hundreds of ordinary ones, and most of the gain comes in the first steps.
_PROJECTED_DEFAULTS = OptimizerDefaults(
    768,
    (100, 50, 40),
    0.1,
    0.1,
    regularization_decay_steps=15,
    max_steps_per_level=(400, 200, 80),
    target_variance=1e-5,
)


class StepSettings(NamedTuple):
    defaults: OptimizerDefaults
    samples: int
    learning_rate: float | None
    regularization: float | None
    frozen: tuple[str, ...]
    rate_decay_progress: float  # from 0 to 1 over the last part of the run

    @property
    def rate_factor(self) -> float:
        return _SCHEDULE.final_rate_factor**self.rate_decay_progress

    @property
    def is_averaging(self) -> bool:
        return self.rate_decay_progress > 0.5


@dataclass
class ScheduleState:
    """The position in the schedule of a run without `optimize.steps`."""

    level: int = 0
    level_start_step: int = 0
    rate_decay_start_step: int = -1
    is_converged: bool = False
    is_eigenstate: bool = False
    window_sums: np.ndarray = field(default_factory=lambda: np.zeros(4))  # steps, and sums of E, its error^2, variance
    previous_window: np.ndarray = field(default_factory=lambda: np.zeros(4))


class Schedule:
    """Stages run in order. Steps past them, up to `optimize.steps`, take the settings of [optimize]."""

    def __init__(self, ansatz: Ansatz, energy_scale: float) -> None:
        self._options, self._given_samples = ansatz.spec.optimize, ansatz.spec.sampling.samples
        self._is_adaptive = self._options.method == "sr"
        self._energy_scale, self._site_count = energy_scale, ansatz.site_count
        self._stage_ends = np.cumsum([stage.steps for stage in self._options.stage], dtype=int)
        self.total_steps: int | None = max([self._options.steps or 0, *self._stage_ends.tolist()])
        if self._options.steps is None and not self._options.stage:
            self.total_steps = None if self._is_adaptive else _SCHEDULE.fixed_method_steps
        blocks = list_blocks(ansatz)
        is_corrected = any(block.corrects_second_order for block in blocks) and not self._options.lanczos
        self._defaults = _SECOND_ORDER_DEFAULTS if is_corrected else _DEFAULTS[self._options.lanczos]
        if ansatz.is_projected and not self._options.lanczos:
            self._defaults = _PROJECTED_DEFAULTS
        is_long = any(block.needs_long_schedule for block in blocks)
        self._windows = self._defaults.window_lengths if is_long else _SCHEDULE.short_windows
        self._decay_steps = 2 * self._windows[-1]
        target_samples = np.multiply(_SCHEDULE.samples_per_parameter, max(ansatz.parameter_count, 1))
        first, last = np.ceil(np.log2(target_samples / self._defaults.initial_samples)).astype(int).tolist()
        self._last_level: int = min(max(last, 2), len(self._windows) - 1)
        self.initial_level: int = 0 if ansatz.is_projected else min(max(first, 0), self._last_level - 1)

    @property
    def max_samples(self) -> int:
        level = self._last_level if self.total_steps is None else len(_SCHEDULE.level_changes) + 1
        return max([self._get_sample_count(level), *(stage.samples or 0 for stage in self._options.stage)])

    def _get_sample_count(self, level: int) -> int:
        return self._given_samples or self._defaults.initial_samples * 2**level

    def get_step_settings(self, step: int, state: ScheduleState) -> StepSettings:
        options = self._options
        if self.total_steps is None:
            decay_start = state.rate_decay_start_step
            decay_progress = (step - decay_start) / self._decay_steps if decay_start >= 0 else 0.0
            level = state.level
        else:
            progress = step / max(self.total_steps, 1)
            decay_progress = max(1 - (1 - progress) / _SCHEDULE.decay_fraction, 0.0) * self._is_adaptive
            level = int(np.searchsorted(_SCHEDULE.level_changes, progress, "right")) + 1 if self._is_adaptive else 2
            level = max(level, self.initial_level)
        samples, rate = self._get_sample_count(level), options.learning_rate
        settings = StepSettings(self._defaults, samples, rate, options.regularization, (), decay_progress)
        if (index := int(np.searchsorted(self._stage_ends, step, "right"))) < len(options.stage):
            stage = options.stage[index]
            return settings._replace(
                samples=stage.samples or settings.samples,
                learning_rate=stage.learning_rate or settings.learning_rate,
                regularization=settings.regularization if stage.regularization is None else stage.regularization,
                frozen=stage.frozen,
            )
        return settings

    def record_step(self, state: ScheduleState, step: int, energy: float, error: float, variance: float) -> None:
        """Add an accepted step to `state`. If a window gains too little, start the next level or the decay.

        A state lies about variance / (a few J) above the ground state, which sets the scale of the remaining gain.
        """
        if self.total_steps is not None or state.rate_decay_start_step >= 0:
            return
        state.window_sums = state.window_sums + np.array([1, energy, error**2, variance])
        steps = self._windows[state.level]
        if state.window_sums[0] < steps:
            return
        window, previous = state.window_sums / [steps, steps, steps**2, steps], state.previous_window
        state.window_sums, state.previous_window = np.zeros(4), window
        state.is_eigenstate = bool(
            window[3] / self._site_count < _CONVERGENCE.eigenstate_variance * self._energy_scale**2
        )
        noise = np.sqrt(window[2] + previous[2])
        min_energy_gain = max(_CONVERGENCE.energy_gain * window[3] / (4 * self._energy_scale), 0.75 * noise)
        is_variance_stationary = window[3] > _CONVERGENCE.variance_ratio * previous[3]
        state.is_converged = bool(previous[0] and previous[1] - window[1] < min_energy_gain and is_variance_stationary)
        is_level_exhausted = step - state.level_start_step >= self._defaults.max_steps_per_level[state.level]
        is_accurate = state.is_eigenstate or self._is_below_target_variance(state)
        if is_accurate or state.is_converged or is_level_exhausted:
            if is_accurate or state.level == self._last_level:
                state.rate_decay_start_step = step
            else:
                state.level, state.level_start_step = state.level + 1, step

    def _is_below_target_variance(self, state: ScheduleState) -> bool:
        step_count, _, _, variance = state.previous_window
        return bool(step_count and variance / self._site_count < self._defaults.target_variance * self._energy_scale**2)

    def start_rate_decay(self, state: ScheduleState, step: int) -> None:
        """Begin the learning-rate decay of an open-ended run at `step`, unless it has begun."""
        if self.total_steps is None and state.rate_decay_start_step < 0:
            state.rate_decay_start_step = step

    def estimate_progress(self, step: int, state: ScheduleState) -> float:
        """The completed fraction of the run; for an open-ended run, an estimate weighted by samples."""
        if self.total_steps is not None:
            return min(step / self.total_steps, 1.0) if self.total_steps else 1.0
        samples = np.array([self._get_sample_count(level) for level in range(self._last_level + 1)])
        weights = samples * _SCHEDULE.typical_window_count * self._windows[: len(samples)]
        weights = np.append(weights, samples[-1] * self._decay_steps)
        weights[: self.initial_level] = 0
        level, windows = (state.level, (step - state.level_start_step) / self._windows[state.level])
        level_progress = windows / max(_SCHEDULE.typical_window_count, windows + 1)
        if state.rate_decay_start_step >= 0:
            level, level_progress = (self._last_level + 1, (step - state.rate_decay_start_step) / self._decay_steps)
        return float((weights[:level].sum() + weights[level] * min(level_progress, 1)) / weights.sum())

    def get_stop_reason(self, step: int, state: ScheduleState) -> str | None:
        if self.total_steps is not None:
            return f"took the {self.total_steps} steps that were planned" if step >= self.total_steps else None
        if state.is_eigenstate:
            return "converged: the variance is zero, so this is an eigenstate"
        if state.rate_decay_start_step < 0 or step < state.rate_decay_start_step + self._decay_steps:
            return None
        if self._is_below_target_variance(state):
            return f"converged: the variance is below {self._defaults.target_variance:g} J^2 a site"
        if state.is_converged:
            steps, samples = self._windows[state.level], self._get_sample_count(state.level)
            return f"converged: {steps} steps of {samples} samples no longer lower the energy"
        return "used the default budget while the energy was still decreasing; increase optimize.steps to continue"
