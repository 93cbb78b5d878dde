"""Means with errors, from bins of independent Markov chains."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

DerivedFunction = Callable[[np.ndarray], np.ndarray]

_ROUNDING_TOLERANCE = 4 * np.finfo(float).eps
_FIXED_POINT_DECIMALS = 12
_MAX_FOLDS = 12
# The between-chain variance is used when it exceeds the within-chain one by this many standard deviations.
_BETWEEN_CHAIN_SIGMAS = 1.5


def format_estimate(mean: float, error: float) -> str:
    """-0.50175(3): one digit of the error, or two when the first is a 1."""
    if not (math.isfinite(mean) and math.isfinite(error)):
        return f"{mean:.10g}({error:g})"
    if error <= _ROUNDING_TOLERANCE * abs(mean):
        return f"{mean:.10g}"
    leading, exponent = f"{error:.1e}".split("e")
    decimals = -int(exponent) + (float(leading) < 2)
    if decimals <= 0:
        return f"{mean:z.0f}({error:.0f})"
    digits = round(error * 10.0**decimals)
    power = math.floor(math.log10(max(abs(mean), error)))
    if decimals > _FIXED_POINT_DECIMALS and power < -3:
        return f"{mean / 10.0**power:z.{decimals + power}f}({digits})e{power}"
    return f"{mean:z.{decimals}f}({digits})"


def compute_relative_error(value: dict[str, float], exact: float) -> dict[str, float]:
    """(value - exact) / |exact|, for an estimate in report format."""
    return {"mean": (value["mean"] - exact) / abs(exact), "error": value["error"] / abs(exact)}


@dataclass(frozen=True)
class Estimate:
    """A mean and its one-sigma error. The integrated autocorrelation time is 1/2 for independent bins."""

    mean: float
    error: float = 0.0
    autocorrelation_time: float = 0.5
    r_hat: float = 1.0

    def to_dict(self) -> dict[str, float | None]:
        """The JSON entry. Non-finite values, such as the R-hat of chains stuck at different values, become null."""
        values = {
            "mean": self.mean,
            "error": self.error,
            "autocorrelation_time": self.autocorrelation_time,
            "r_hat": self.r_hat,
        }
        return {name: float(value) if math.isfinite(value) else None for name, value in values.items()}

    def __str__(self) -> str:
        return format_estimate(self.mean, self.error)


@dataclass(frozen=True)
class EstimateArray:
    """Many estimates, as arrays of one length. Autocorrelation times count bins."""

    mean: np.ndarray
    error: np.ndarray
    autocorrelation_time: np.ndarray
    r_hat: np.ndarray

    @classmethod
    def from_exact_values(cls, values: np.ndarray) -> "EstimateArray":
        return cls(values, np.zeros(len(values)), np.full(len(values), 0.5), np.ones(len(values)))

    def __len__(self) -> int:
        return len(self.mean)

    def __getitem__(self, index: int) -> Estimate:
        columns = (self.mean, self.error, self.autocorrelation_time, self.r_hat)
        return Estimate(*(float(column[index]) for column in columns))

    def iter_entries(self) -> Iterator[dict[str, float | None]]:
        """JSON entries, without the autocorrelation times, whose unit (bins) is internal."""
        for index in range(len(self)):
            yield {key: value for key, value in self[index].to_dict().items() if key != "autocorrelation_time"}


def make_fold_masks(chain_count: int) -> np.ndarray:
    """(folds, chain_count): the chains that each cross-validation fold holds out."""
    return np.arange(chain_count) % _MAX_FOLDS == np.arange(min(chain_count, _MAX_FOLDS))[:, None]


def estimate_from_bins(bins: np.ndarray, function: DerivedFunction | None = None) -> EstimateArray:
    """Estimate function(mean) from equal-weight bin means of shape (chains, bins in time order, K).

    `function` maps (..., K) to (..., R). Jackknife pseudo-values turn it into a time series of its own.
    """
    chain_count, length, _ = bins.shape
    if chain_count < 2:
        raise ValueError(f"bins has {chain_count} chain; an error estimate requires at least 2")
    count = chain_count * length
    series = np.subtract(bins, bins[0, 0], dtype=float)  # a constant column becomes exactly zero
    shift = series.mean(axis=(0, 1))
    series -= shift
    mean = bins[0, 0] + shift
    if function is not None:
        series = (1 - count) * function(mean - series / (count - 1))
        series -= series.mean(axis=(0, 1))
        mean = function(mean)
    bin_variance = np.einsum("cbr,cbr->r", series, series) / (count - 1)
    is_varying = ~(np.sqrt(bin_variance) <= _ROUNDING_TOLERANCE * np.abs(mean) * (1 if function is None else count))
    with np.errstate(divide="ignore", invalid="ignore"):
        variance, dof = _estimate_variance_of_mean(series)
        return EstimateArray(
            mean=mean,
            error=np.where(is_varying, np.sqrt(variance) * _compute_student_factor(dof), 0.0),
            autocorrelation_time=np.where(is_varying, 0.5 * count * variance / bin_variance, 0.5),
            r_hat=np.where(is_varying, _compute_split_r_hat(series), 1.0),
        )


def _estimate_variance_of_mean(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variance of the mean of a centred series (chains, bins, R), and its degrees of freedom.

    With n bins, variance = sum d d' / (n^2 - pairs), over the ordered pairs of bins of a chain within a window.
    The window grows by two lags while they add to the sum (Geyer's initial positive sequence). At its widest this
    is the between-chain variance, which holds for any autocorrelation time.
    """
    chain_count, length, _ = series.shape
    count = chain_count * length
    between = series.mean(axis=1).var(axis=0, ddof=1) / chain_count
    if length < 4:
        return between, np.full_like(between, chain_count - 1)

    def sum_lag_products(lag: int) -> np.ndarray:
        return np.einsum("cbr,cbr->r", series[:, lag:], series[:, : length - lag])

    squares = sum_lag_products(0)
    total = squares + 2 * sum_lag_products(1)
    pairs = np.full_like(total, count + 2 * (count - chain_count))
    is_growing = np.ones(total.shape, bool)
    for lag in range(2, length, 2):
        increment = sum_lag_products(lag) + sum_lag_products(lag + 1)
        is_growing &= increment > 0
        if not is_growing.any():
            break
        total += 2 * increment * is_growing
        pairs += 2 * chain_count * (2 * (length - lag) - 1) * is_growing
    # Noise can make the sum small or negative; real chains never halve the variance of independent bins.
    within = np.maximum(total / (count**2 - pairs), 0.5 * squares / (count**2 - count))
    use_between = between > within * (1 + _BETWEEN_CHAIN_SIGMAS * math.sqrt(2 / (chain_count - 1)))
    return np.where(use_between, between, within), np.where(use_between, chain_count - 1, count**2 / pairs - 1)


def _compute_student_factor(dof: np.ndarray) -> np.ndarray:
    """The 84.13% quantile of Student's t as a series in 1 / dof, which gives 68% coverage with few bins."""
    return 1 + 1 / (2 * dof) + 1 / (4 * dof**2) + 1 / (16 * dof**3)


def _compute_split_r_hat(series: np.ndarray) -> np.ndarray:
    """sqrt(pooled variance / variance within half chains). Under four bins the chains stay whole; one bin gives 1."""
    length = series.shape[1]
    if length >= 4:
        length //= 2
        series = np.concatenate([series[:, :length], series[:, -length:]])
    if length < 2:
        return np.ones(series.shape[2])
    within = (series - series[:, :1]).var(axis=1, ddof=1).mean(axis=0)
    return np.sqrt((length - 1) / length + series.mean(axis=1).var(axis=0, ddof=1) / within)
