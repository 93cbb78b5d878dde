"""The density that the chains of an optimization sample: |psi|^(2 exponent), with exponent < 1 in two cases.

Under |psi|^2 an ordered state's chains stay in one configuration. They then miss those a few moves away, which carry
the variance and constrain most of the parameters. Free pair amplitudes without a cell fit the likely configurations so
well that the rare ones carry the force too. With a cell, broadening showed no gain.
"""

from dataclasses import dataclass

import numpy as np

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.sampling.sampler import Density


@dataclass(frozen=True)
class _ExponentControl:
    target_moves_per_sweep: float = 1.0
    min_effective_fraction: float = 0.3  # of the samples
    min_pair_product_fraction: float = 0.15
    min_exponent: float = 0.2
    gain: float = 0.1  # the largest relative change in one step
    reference_chain_count: int = 12


_CONTROL = _ExponentControl()


def update_exponent(
    exponent: float, moves_per_sweep: float, effective_fraction: float, has_untied_pairs: bool = False
) -> float:
    """Lower the exponent while chains accept too few moves, unless the weights leave too few effective samples."""
    ratio = max(moves_per_sweep / _CONTROL.target_moves_per_sweep, _CONTROL.min_effective_fraction / effective_fraction)
    if has_untied_pairs:
        ratio = _CONTROL.min_pair_product_fraction / effective_fraction
    return float(np.clip(exponent * np.clip(ratio, 1 / np.e, np.e) ** _CONTROL.gain, _CONTROL.min_exponent, 1))


def create_density(state: Wavefunction, spins: np.ndarray | None, exponent: float) -> Density:
    """`spins` is (chains, replicas, N), or None before the first step."""
    if spins is None or exponent == 1:
        return Density()
    return Density(exponent, float(state.compute_log_weights(spins[: _CONTROL.reference_chain_count, 0]).max()))
