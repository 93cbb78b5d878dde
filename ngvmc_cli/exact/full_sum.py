"""Sums over every configuration of a small cluster, with no noise."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ngvmc_cli.backends.cpu.wavefunction import WRONG_PARITY_MESSAGE, Wavefunction
from ngvmc_cli.errors import RunError, StateError
from ngvmc_cli.exact.projection import project_vector
from ngvmc_cli.exact.state_vector import HamiltonianOperator, SpinBasis, build_vector_report
from ngvmc_cli.measurement.lanczos import build_lanczos_report, solve_lanczos_coefficients
from ngvmc_cli.measurement.measurement import MeasurementRequest
from ngvmc_cli.measurement.statistics import EstimateArray
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.states.ansatz import Ansatz, Parameters
from ngvmc_cli.states.occupation import MAX_AMPLITUDE_RATIO

_BLOCK_ELEMENTS = 2**19


def map_basis_blocks(
    state: Wavefunction, basis: SpinBasis, function: Callable[[slice, np.ndarray], Any], workers: Workers
) -> Any:
    """function(rows, their spins) for blocks of the basis, in order."""
    ansatz = state.ansatz
    unit_count = ansatz.network.unit_count if ansatz.network else 0
    size = max(_BLOCK_ELEMENTS // (ansatz.site_count + ansatz.row_count + unit_count), 64)
    blocks = [slice(start, min(start + size, basis.size)) for start in range(0, basis.size, size)]
    return workers.map(
        lambda rows: function(rows, np.ascontiguousarray(basis.get_spins(rows.start, rows.stop))), blocks
    )


def compute_amplitude_factors(state: Wavefunction, basis: SpinBasis, workers: Workers) -> tuple[np.ndarray, np.ndarray]:
    """The fermion matrix's part of psi, and the correlator, scaled so that their product has norm one."""
    logs = np.concatenate(list(map_basis_blocks(state, basis, lambda _, x: state.compute_log_correlator(x), workers)))
    fermions = np.ones(basis.size)
    if matrix := state.fermions:
        blocks = map_basis_blocks(state, basis, lambda _, x: matrix.compute_amplitudes(x), workers)
        fermions = np.concatenate(list(blocks))
        if state.ansatz.spec.model.sz_parity and np.abs(fermions).max() < 1 / MAX_AMPLITUDE_RATIO:
            raise StateError(WRONG_PARITY_MESSAGE)
    logs -= logs.real[np.abs(fermions) > 1e-13 * np.abs(fermions).max()].max()
    correlator = np.exp(np.where(logs.real > 300, 300, logs))
    return fermions, correlator / np.linalg.norm(fermions * correlator)


def compute_state_vector(ansatz: Ansatz, parameters: Parameters, basis: SpinBasis, workers: Workers) -> np.ndarray:
    """The normalised state vector."""
    state = Wavefunction(ansatz, parameters, precision=np.float64)
    fermions, correlator = compute_amplitude_factors(state, basis, workers)
    vector = fermions * correlator
    if ansatz.sector:
        vector = project_vector(basis, ansatz.terms.images, vector)
        vector /= np.linalg.norm(vector)
    if not np.isfinite(vector).all():
        raise RunError("the amplitudes are not finite: the parameters are out of range")
    return vector


def build_full_sum_report(
    ansatz: Ansatz, parameters: Parameters, request: MeasurementRequest, workers: Workers
) -> dict[str, Any]:
    system, basis = ansatz.system, SpinBasis(ansatz.system)
    vector = compute_state_vector(ansatz, parameters, basis, workers)
    report = build_vector_report(
        system, basis, vector, request.has_correlations and not request.lanczos_steps, workers.thread_count
    )
    report |= {"configurations": basis.size, "warnings": []}
    if not request.lanczos_steps:
        return report
    hamiltonian = HamiltonianOperator(system, basis, workers.thread_count)
    shift = report["energy"]["mean"] * ansatz.site_count
    powers = [vector]
    for _ in range(request.lanczos_steps + 1):
        powers.append(hamiltonian.multiply_vector(powers[-1]) - shift * powers[-1])
    moments = np.array([[np.vdot(a, b).real for b in powers] for a in powers])
    report |= build_lanczos_report(
        moments[None, None], shift, ansatz, lambda sums, f: EstimateArray.from_exact_values(f(sums[0, 0]))
    )
    if request.has_correlations:
        phi = solve_lanczos_coefficients(moments, 1, ansatz) @ np.array(powers[:2])
        observables = build_vector_report(system, basis, phi / np.linalg.norm(phi), True, workers.thread_count)
        report = observables | report | {"correlations_after_steps": 1}
    return report
