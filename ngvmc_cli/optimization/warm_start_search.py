"""Selects by sampled energy among the candidates of a warm start that has no exact map."""

import numpy as np

from ngvmc_cli.measurement.measurement import Measurement, MeasurementRequest
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.states.ansatz import Ansatz, Parameters
from ngvmc_cli.states.warm_start import WarmStart, compute_warm_start

_STRENGTHS = 1.0, 0.8, 0.6, 0.4, 0.2, 0.1, 0.03  # zero filters would be a saddle point
_SAMPLE_COUNT = 2000
_SIGNIFICANCE_SIGMAS = 3  # by which a candidate must be lower to replace one that is closer to the source


def search_warm_start(
    ansatz: Ansatz, source_spec: InputSpec, source_parameters: Parameters, workers: Workers
) -> WarmStart:
    """The result of `compute_warm_start`, with less of the source where that lowers the energy. All ranks must call it.

    Parameters that suit a smaller cluster or group can be poor for the new one. An exact map needs no samples.
    """
    best = compute_warm_start(ansatz, source_spec, source_parameters)
    energies: dict[bytes, tuple[float, float]] = {}

    def select_lower(current: WarmStart, candidate: WarmStart) -> WarmStart:
        keys = [ansatz.to_vector(start.parameters).tobytes() for start in (current, candidate)]
        if keys[0] == keys[1]:
            return current
        for key, start in zip(keys, (current, candidate), strict=True):
            if key not in energies:
                energies[key] = estimate_energy(ansatz, start.parameters, workers)
        (mean, error), (new_mean, new_error) = (energies[key] for key in keys)
        return candidate if new_mean < mean - _SIGNIFICANCE_SIGMAS * np.hypot(error, new_error) else current

    for strength in _STRENGTHS[1:]:
        best = select_lower(best, compute_warm_start(ansatz, source_spec, source_parameters, strength))
    if ansatz.spec.lattice == source_spec.lattice or ansatz.pair_product:
        return best
    couplings = {key: value for key, value in ansatz.create_small_parameters().items() if key.startswith("mean_field/")}
    note = "The couplings were reset to the input's values, whose energy is lower on this cluster."
    return select_lower(best, WarmStart(best.parameters | couplings, [*best.notes, note]))


def estimate_energy(ansatz: Ansatz, parameters: Parameters, workers: Workers) -> tuple[float, float]:
    """The mean and its error."""
    measurement = Measurement(
        ansatz, parameters, MeasurementRequest(sample_count=_SAMPLE_COUNT, has_correlations=False), workers
    )
    while not measurement.is_done:
        measurement.advance()
    energy = measurement.build_report()["energy"]
    return energy["mean"], energy["error"]
