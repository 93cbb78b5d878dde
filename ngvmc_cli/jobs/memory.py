"""Estimates of a job's memory per rank and of its step time, computed before any allocation."""

from ngvmc_cli.optimization.parameter_blocks import estimate_total_cost
from ngvmc_cli.optimization.schedule import Schedule, ScheduleState
from ngvmc_cli.optimization.solvers import choose_solver, estimate_solver_costs
from ngvmc_cli.sampling.sampler import MAX_BATCH_SIZE, Sampler, compute_energy_scale, get_default_chain_count
from ngvmc_cli.states.ansatz import Ansatz

_CYCLES_PER_SECOND = 2.5e9
_PROJECTED_BATCH_BYTES = 100e6  # one batch's derivatives, before and after the sum over tied elements
_INTERPRETER_BYTES = 250e6  # Python, numba and the compiled kernels


def _estimate_sampling_bytes(ansatz: Ansatz, threads: int) -> float:
    n, sampling = ansatz.site_count, ansatz.spec.sampling
    units = estimate_total_cost(ansatz).recorded_values
    orbitals = ansatz.initial_orbitals
    matrix = orbitals.coefficients.nbytes / 2 if orbitals else 0
    shared = 24 * matrix + 60 * n**2 + 24 * n * units / (1 if units > n**2 else 4)
    batch = MAX_BATCH_SIZE * 8 * (n * sampling.sweeps + 2 * units)
    chains = (sampling.chains or get_default_chain_count(threads)) * n * sampling.replicas
    if ansatz.is_projected:
        image_count = len(ansatz.sector.characters) if ansatz.sector else 1
        tables = 64 * (6 * ansatz.terms.matrix_size**2 + 4 * n * (units + 3))
        shared += 60 * image_count * n + threads * (tables + _PROJECTED_BATCH_BYTES)
    return _INTERPRETER_BYTES + shared + threads * ((3 + 3 * sampling.replicas) * matrix + batch) + 4 * chains


def estimate_measurement_memory(ansatz: Ansatz, threads: int) -> int:
    """Bytes for a measurement with correlations, at any number of samples."""
    n, bonds = ansatz.site_count, len(ansatz.system.lattice.neighbor_pairs)
    column_count = (4 + 12 * ansatz.system.lattice.basis_site_count) * n + 12 * bonds
    bins = (ansatz.spec.sampling.chains or get_default_chain_count(threads)) * 32 * 8 * column_count
    bytes_per_thread = 8 * (14 * n**2 + bonds**2 + 6 * MAX_BATCH_SIZE * bonds)
    return int(_estimate_sampling_bytes(ansatz, threads) + threads * bytes_per_thread + 6 * bins)


def _estimate_solver_bytes(ansatz: Ansatz, samples: int, threads: int) -> float:
    solver = choose_solver(ansatz, samples)
    has_thread_buffers = solver == "parameter_space" and not ansatz.is_projected
    buffer_bytes = 16 * ansatz.row_count**2 * (threads - 1) if has_thread_buffers else 0
    return estimate_solver_costs(ansatz, samples)[solver][1] + buffer_bytes


def _estimate_lanczos_solver_bytes(ansatz: Ansatz, samples: int, threads: int) -> float:
    """Bytes for S, the complex (2 row_count)^2 overlap matrices, and the tangents at connected configurations."""
    neighbor_count = 3 * len(ansatz.system.flip_table.flip_counts)
    units = estimate_total_cost(ansatz).recorded_values
    buffer_bytes = 64 * ansatz.row_count**2 * (3 * threads + 1)
    buffer_bytes += threads * neighbor_count * (64 * ansatz.row_count + 16 * units)
    return estimate_solver_costs(ansatz, samples)["parameter_space"][1] + buffer_bytes


def estimate_step_seconds(ansatz: Ansatz, threads: int) -> tuple[int, float]:
    """The sample count of the first optimization step, and its approximate duration on `threads` cores."""
    sampler = Sampler(ansatz, ansatz.spec.optimize.lanczos + 1)
    schedule = Schedule(ansatz, sampler.energy_scale)
    samples = schedule.get_step_settings(0, ScheduleState(schedule.initial_level)).samples
    cycles = estimate_solver_costs(ansatz, samples)[choose_solver(ansatz, samples)][0]
    return samples, (samples * sampler.estimate_seconds_per_sample() + cycles / _CYCLES_PER_SECOND) / threads


def estimate_optimization_memory(ansatz: Ansatz, threads: int) -> int:
    """Peak bytes per rank for an optimization."""
    samples = Schedule(ansatz, compute_energy_scale(ansatz)).max_samples
    table_bytes = estimate_total_cost(ansatz).table_bytes
    estimate_solver = _estimate_lanczos_solver_bytes if ansatz.spec.optimize.lanczos else _estimate_solver_bytes
    return int(_estimate_sampling_bytes(ansatz, threads) + table_bytes + estimate_solver(ansatz, samples, threads))
