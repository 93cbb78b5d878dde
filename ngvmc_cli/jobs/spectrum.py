"""The spectrum job, which can be interrupted and resumed, and its JSON and CSV files."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ngvmc_cli.errors import InputError
from ngvmc_cli.exact.state_vector import SpinBasis, get_basis_size
from ngvmc_cli.jobs.measure import describe_system, hash_measurement_settings
from ngvmc_cli.jobs.session import ProgressUpdate, Session
from ngvmc_cli.jobs.state import LoadedState, get_default_output_directory
from ngvmc_cli.measurement.measurement import MeasurementRequest
from ngvmc_cli.measurement.spectrum import ParticleHoleBasis
from ngvmc_cli.measurement.spectrum_report import POLE_COLUMNS, list_pole_rows
from ngvmc_cli.measurement.spectrum_sampling import SpectrumSampler
from ngvmc_cli.spec.job import parse_duration
from ngvmc_cli.storage import hdf5
from ngvmc_cli.storage.checkpoint import CHECKPOINT_FILENAME
from ngvmc_cli.storage.files import format_csv, translate_write_errors, write_atomically
from ngvmc_cli.storage.results import MEASUREMENTS_DIRECTORY, Report, get_result_path, write_result

MAX_FULL_SUM_CONFIGURATIONS = 200_000


def compute_spectrum(
    session: Session,
    state: LoadedState,
    request: MeasurementRequest,
    path: str | None = None,
    full_sum: bool = False,
    out: Path | None = None,
) -> Report:
    """S(q, omega) of `state` at every momentum, or along `path`. An interrupted run resumes from its directory."""
    if full_sum and (size := get_basis_size(state.ansatz.system)) > MAX_FULL_SUM_CONFIGURATIONS:
        raise InputError(
            f"--full-sum: the cluster has about 10^{len(str(size)) - 1} configurations, and a spectrum sums at most "
            f"{MAX_FULL_SUM_CONFIGURATIONS:,} (20 sites at Sz = 0)"
        )
    basis = ParticleHoleBasis(state.ansatz, state.parameters, path)
    if full_sum:
        report = _sum_configurations(session, state, basis)
    else:
        digest = _hash_content(f"{hash_measurement_settings(state, request)} {path}".encode())
        sample_file = _get_checkpoint_file(state, out).parent / MEASUREMENTS_DIRECTORY / f"spectrum-{digest}.h5"
        report = _run_sampling(session, state, basis, request, sample_file)
    report |= describe_system(state.ansatz.system, state.ansatz.spec)
    warnings = [*state.list_warnings(), *report.get("warnings", ())]
    return report | {"state": state.build_description(), "warnings": warnings}


def save_spectrum(session: Session, state: LoadedState, report: Report, out: Path | None = None) -> None:
    """Write spectrum.json and spectrum.csv. Earlier files are kept, under names with a digest. Collective."""
    checkpoint_file, name = _get_checkpoint_file(state, out), "spectrum"
    if state.model_overrides or (checkpoint_file.exists() and checkpoint_file.resolve() != state.path.resolve()):
        name += f"-{report['state']['input_digest'][:8]}"  # the plain name is that of the directory's own run
    json_path = get_result_path(checkpoint_file, name)

    def write_files() -> None:
        csv_path = json_path.with_suffix(".csv")
        with translate_write_errors(json_path):
            if previous_files := [path for path in (json_path, csv_path) if path.is_file()]:
                stem = f"{json_path.stem}-{_hash_content(previous_files[0].read_bytes())}"
                for path in previous_files:
                    path.rename(path.with_stem(stem))
        write_result(json_path, report)
        write_atomically(csv_path, format_csv(POLE_COLUMNS, list_pole_rows(report)).encode())
        session.display.print_message(f"Saved {json_path} and {csv_path}")

    session.workers.run_on_root(write_files)


def _get_checkpoint_file(state: LoadedState, out: Path | None) -> Path:
    """The checkpoint, existing or not, beside which the files are written."""
    if state.checkpoint and not out:
        return state.path
    return (out or get_default_output_directory(state.path)) / CHECKPOINT_FILENAME


def _hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _sum_configurations(session: Session, state: LoadedState, basis: ParticleHoleBasis) -> Report:
    workers, configurations = session.workers, SpinBasis(state.ansatz.system)
    session.check_memory_limit(16 * (2 * workers.thread_count + 4) * int(np.prod(basis.matrix_shape)))
    session.display.print_message("Summing over all configurations.")

    def sum_batch(index: int) -> tuple[np.ndarray, float]:
        """The sums of one batch, and the logarithm of their unit."""
        sums = np.zeros(basis.matrix_shape, complex)
        if workers.is_stop_requested:
            return sums, -np.inf
        spins = configurations.get_spins(index * basis.batch_size, (index + 1) * basis.batch_size)
        local = basis.evaluate_batch(spins)
        logs = np.maximum(basis.evaluator.compute_log_weights(spins, local.is_node), np.finfo(float).min)
        basis.accumulate_matrices(sums, local, np.exp(logs - logs.max()))
        return sums, logs.max()

    total, log_unit = np.zeros(basis.matrix_shape, complex), float(np.finfo(float).min)
    for sums, log in workers.map(sum_batch, workers.get_local_range(-(-configurations.size // basis.batch_size))):
        largest = max(log, log_unit)
        total, log_unit = total * np.exp(log_unit - largest) + sums * np.exp(log - largest), largest
    workers.raise_if_stopped()
    total = workers.sum(total * np.exp(log_unit - max(workers.gather([log_unit]))))
    return basis.build_report(total[None], workers)


def _run_sampling(
    session: Session, state: LoadedState, basis: ParticleHoleBasis, request: MeasurementRequest, sample_file: Path
) -> Report:
    """The sample file holds the matrices of every block, so it is deleted once the report is complete."""
    workers = session.workers
    snapshot = workers.run_on_root(lambda: _read_snapshot(sample_file))
    if snapshot is not None:
        session.display.print_message(f"Continuing from the samples in {sample_file}")
    sampler = SpectrumSampler(state.ansatz, state.parameters, basis, request, workers, snapshot)
    try:
        session.check_memory_limit(sampler.estimate_memory())
    except InputError as error:
        raise InputError(f"spectrum: {error}. With --path, fewer momenta are stored") from None
    session.display.start_activity("spectrum")
    save_interval = parse_duration(state.ansatz.spec.job.checkpoint_every)
    session.run_task(_SpectrumTask(sampler, sample_file), save_interval, save_early=False)
    report = sampler.build_report()
    session.write_last_snapshot = None
    workers.run_on_root(lambda: _delete_file(sample_file))
    return report


def _read_snapshot(sample_file: Path) -> hdf5.Tree | None:
    if not sample_file.exists():
        return None
    try:
        with hdf5.open_file(sample_file, "spectrum") as file:
            return hdf5.read_tree(file["samples"])
    except InputError as error:
        raise InputError(f"{error}. Delete it to restart the spectrum") from error


def _delete_file(path: Path) -> None:
    if path.exists():
        with translate_write_errors(path):
            path.unlink()


class _SpectrumTask:
    def __init__(self, sampler: SpectrumSampler, sample_file: Path) -> None:
        self._sampler, self._sample_file = sampler, sample_file

    @property
    def is_done(self) -> bool:
        return self._sampler.progress == 1

    def advance(self) -> ProgressUpdate:
        self._sampler.advance()
        return ProgressUpdate(self._sampler.progress)

    def create_snapshot_writer(self) -> Callable[[], None]:
        snapshot = self._sampler.snapshot

        def write_snapshot() -> None:
            with hdf5.create_file(self._sample_file, "spectrum") as file:
                hdf5.write_tree(file, "samples", snapshot)

        return write_snapshot
