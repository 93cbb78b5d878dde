"""The interface of a factor of the wave function at fixed parameters."""

from typing import Any, NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.kernels.chain import GradientRecord
from ngvmc_cli.backends.cpu.packing import ArrayLayout


class PackedSamples(NamedTuple):
    """Configurations, with what the sampler recorded at them. Without a record, a factor works from the spins."""

    spins: np.ndarray  # (n, N) int8
    packed_spins: np.ndarray  # the transpose and a row of ones, padded with zeros to whole vectors
    gradient_record: GradientRecord | None


class Factor:
    """A factor has shared tables, and gives each walker a state that the kernels update.

    The defaults describe a factor that only weights single sites.
    """

    row_count = 0  # its log-derivatives: one for each real or complex parameter
    is_complex = False  # whether they have imaginary parts

    def get_site_factors(self) -> np.ndarray | float:
        """The part of the ratio that depends on one site alone: (2, N), for lowering and for raising its spin."""
        return 1.0

    def get_layouts(self) -> list[ArrayLayout]:
        """The arrays that a move changes."""
        return []

    def create_walker_fields(self, arrays: list[np.ndarray]) -> dict[str, Any]:
        """The fields that it adds to a `Walker`, given those arrays."""
        return {}

    def refresh_walker(self, walker: Any, force: bool) -> None:
        """Set the walker's state from its spins. Unless `force` is set, a state with negligible drift may be kept."""

    def compute_log_amplitudes(self, spins: np.ndarray) -> np.ndarray:
        """log psi for each row of spins, up to one constant."""
        raise NotImplementedError

    def write_log_derivatives(self, samples: PackedSamples, real: np.ndarray, imaginary: np.ndarray | None) -> None:
        """Write d log psi / d parameter into zeroed arrays of shape (row_count, padded samples)."""
        raise NotImplementedError


def write_real_and_imaginary(values: np.ndarray, real: np.ndarray, imaginary: np.ndarray | None) -> None:
    """Write (rows, samples) values into the padded arrays of `Factor.write_log_derivatives`."""
    real[:, : values.shape[1]] = values.real
    if imaginary is not None:
        imaginary[:, : values.shape[1]] = values.imag
