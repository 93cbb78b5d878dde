"""The diagonal shift D that `sr` adds to S. It suppresses noise in directions with small eigenvalues of S."""

from dataclasses import dataclass

import numpy as np

from ngvmc_cli.optimization.gradient import GradientEstimate
from ngvmc_cli.optimization.parameter_blocks import map_blocks
from ngvmc_cli.optimization.schedule import StepSettings
from ngvmc_cli.states.ansatz import Ansatz


@dataclass(frozen=True)
class _DampingConstants:
    """Variances are per site, over the square of the energy scale."""

    regularization: float = 1e-3
    floor: float = 1e-4
    reference_samples: int = 3072  # above it, the damping scales as 1 / samples
    reference_variance: float = 6e-3  # below it, epsilon scales with a power of the variance
    min_variance_ratio: float = 0.1**0.5  # to reference_variance, at which epsilon stops decreasing


_DAMPING = _DampingConstants()


def compute_base_damping(
    ansatz: Ansatz, estimate: GradientEstimate, scales: np.ndarray, settings: StepSettings, step: int, unit: float
) -> np.ndarray:
    """D = epsilon * (block scale of diag S) + floor / scales^2, decaying with `step`. `unit` is the energy scale."""
    defaults, metric_diagonal = settings.defaults, estimate.linear_system.metric_diagonal
    diagonal = map_blocks(ansatz, lambda block: block.compute_damping_scale(metric_diagonal[block.rows]))
    noise_factor = min(_DAMPING.reference_samples / settings.samples, 1.0)
    variance_ratio = estimate.variance / ansatz.site_count / unit**2 / _DAMPING.reference_variance
    variance_factor = np.clip(variance_ratio, _DAMPING.min_variance_ratio, 1) ** defaults.variance_exponent
    default_epsilon = noise_factor * variance_factor * _DAMPING.regularization
    epsilon = default_epsilon if settings.regularization is None else settings.regularization
    transient = defaults.initial_regularization * np.exp(-step / defaults.regularization_decay_steps)
    floor = _DAMPING.floor * (noise_factor + transient / _DAMPING.regularization) / scales**2
    return (epsilon + transient) * diagonal + floor


def compute_weight_range_damping(ansatz: Ansatz, vector: np.ndarray) -> np.ndarray:
    """Factors on the damping that keep each block's parameters in their efficient range."""
    return map_blocks(ansatz, lambda block: block.compute_damping_factors(vector[block.rows]))
