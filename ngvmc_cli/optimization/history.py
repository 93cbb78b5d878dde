"""The per-step history of an optimization, and the errors of the mean-field couplings that follow from it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from ngvmc_cli.measurement.binning import Tree
from ngvmc_cli.measurement.statistics import estimate_from_bins

if TYPE_CHECKING:  # plots read histories, and do not load the engine
    from ngvmc_cli.optimization.optimizer import StepRecord

_COUPLING_PREFIX = "coupling_"
_MIN_WINDOW_LENGTH = 16
_MAX_STATIONARY_R_HAT = 1.5  # between the quarters of the window
_WINDOW_PER_AVERAGED_STEP = 4

# The datasets under /history, besides one for each coupling.
_COLUMNS: dict[str, Callable[["StepRecord"], float]] = {
    "step": lambda record: record.step,
    "energy": lambda record: record.energy,
    "error": lambda record: record.error,
    "variance": lambda record: record.variance,
    "acceptance": lambda record: record.acceptance,
    "samples": lambda record: record.sample_count,
    "learning_rate": lambda record: record.learning_rate,
    "undone": lambda record: record.is_rolled_back,
}


class History:
    """Columns of equal length. A coupling is NaN at the steps of a checkpoint that did not record it."""

    def __init__(self, arrays: Mapping[str, np.ndarray] | None = None) -> None:
        self._columns: dict[str, list[float]] = {name: [] for name in _COLUMNS}
        self._columns |= {name: values.tolist() for name, values in (arrays or {}).items()}

    def append_step(self, record: "StepRecord") -> None:
        step_count = len(self._columns["step"])
        for name, value in record.couplings.items():
            if (column := _COUPLING_PREFIX + name) not in self._columns:
                self._columns[column] = [np.nan] * step_count
            self._columns[column].append(value)
        for name, get_value in _COLUMNS.items():
            self._columns[name].append(get_value(record))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {name: np.array(values) for name, values in self._columns.items()}


def get_coupling_series(history: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each recorded coupling's value at each step, by the coupling's name."""
    return {
        column.removeprefix(_COUPLING_PREFIX): values
        for column, values in history.items()
        if column.startswith(_COUPLING_PREFIX)
    }


def estimate_coupling_errors(history: Mapping[str, np.ndarray], optimizer_snapshot: Tree) -> dict[str, float]:
    """The statistical error of each saved coupling: 0 if it is constant, and absent if too few steps recorded it.

    The saved value is the mean of the last n iterates (n = 1 without averaging). The window is the last 4 n steps, or
    the second half of the run if that is shorter or n = 1. With the window's variance s^2 and integrated
    autocorrelation time tau, error^2 = s^2 min(1, 2 tau / n).

    If the window is not stationary, tau is longer than it can resolve. The error is then at least the root-mean-square
    distance from the last value over the run, without its first tenth.
    """
    averaged_count = max(int(optimizer_snapshot.get("averaged", 0)), 1)
    errors = {}
    for name, values in get_coupling_series(history).items():
        window_length = len(values) // 2
        if averaged_count > 1:
            window_length = min(window_length, _WINDOW_PER_AVERAGED_STEP * averaged_count)
        is_valid = np.isfinite(values) & (history["undone"] == 0)
        window = values[len(values) - window_length :][is_valid[len(values) - window_length :]]
        if len(window) >= _MIN_WINDOW_LENGTH:
            halves = window[len(window) % 2 :].reshape(2, -1, 1)
            estimate = estimate_from_bins(halves)[0]
            mean_variance = estimate.error**2
            step_variance = (window - window[0]).var() + mean_variance  # the sample variance lacks that of the mean
            variance = min(step_variance, mean_variance * halves.size / averaged_count)
            if estimate.r_hat > _MAX_STATIONARY_R_HAT:
                trajectory = values[len(values) // 10 :][is_valid[len(values) // 10 :]]
                variance = max(variance, np.square(trajectory - window[-1]).mean())
            errors[name] = float(np.sqrt(variance))
    return errors
