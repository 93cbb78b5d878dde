"""The measurement job, which can be interrupted, resumed and extended with more samples."""

import copy
import hashlib
import json
import tomllib
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from ngvmc_cli.errors import InputError, RunError
from ngvmc_cli.exact.diagonalization import compute_accuracy_metrics
from ngvmc_cli.jobs.input_diff import get_stable_settings
from ngvmc_cli.jobs.memory import estimate_measurement_memory
from ngvmc_cli.jobs.session import ProgressUpdate, Session
from ngvmc_cli.jobs.state import LoadedState, get_default_output_directory
from ngvmc_cli.measurement.measurement import Measurement, MeasurementRequest
from ngvmc_cli.optimization.history import estimate_coupling_errors
from ngvmc_cli.optimization.optimizer import extract_couplings
from ngvmc_cli.spec.job import parse_duration
from ngvmc_cli.spec.reader import dump_input
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.storage import hdf5
from ngvmc_cli.storage.checkpoint import CHECKPOINT_FILENAME, hash_parameters, read_checkpoint
from ngvmc_cli.storage.results import MEASUREMENTS_DIRECTORY, Report, get_result_path, store_result
from ngvmc_cli.system.system import System


def measure_state(
    session: Session,
    state: LoadedState,
    request: MeasurementRequest,
    full_sum: bool,
    out: Path | None = None,
    label: str = "samples",
) -> Report:
    """Measure `state`. Samples are stored under `label`, in `out` or else in the checkpoint's directory."""
    ansatz, workers = state.ansatz, session.workers
    session.check_memory_limit(estimate_measurement_memory(ansatz, workers.thread_count))
    if full_sum:
        from ngvmc_cli.exact.full_sum import build_full_sum_report

        session.display.print_message("Summing over all configurations.")
        report = build_full_sum_report(ansatz, state.parameters, request, workers)
    else:
        report = _run_sampling(session, state, request, out, label)
    if ansatz.sector:
        report["projection"] = ansatz.sector.spec.model_dump(exclude_none=True)
    report |= compute_accuracy_metrics(report, ansatz.system, ansatz.spec)
    report["sign_rule"] = ansatz.sign_rule_description
    if checkpoint := state.checkpoint:
        report["couplings"] = extract_couplings(state.parameters)
        report["coupling_errors"] = estimate_coupling_errors(checkpoint.history, checkpoint.optimizer)
    return report | {
        **describe_system(ansatz.system, ansatz.spec),
        "state": state.build_description(),
        "warnings": [*state.list_warnings(), *report.get("warnings", [])],
    }


def describe_system(system: System, spec: InputSpec) -> Report:
    """The keys that make a report self-contained: the resolved input, the geometry and the program's version."""
    return {
        "input": tomllib.loads(dump_input(spec)),
        "positions": system.lattice.positions.tolist(),
        "periods": system.lattice.periods.tolist(),
        "version": version("ngvmc"),
    }


def save_report(session: Session, state: LoadedState, name: str, report: Report, out: Path | None = None) -> None:
    """Save in `out` or beside the checkpoint; an input's report is saved only in `out`. Collective."""
    if out or state.checkpoint:
        session.workers.run_on_root(lambda: _store_report(session, state, name, report, out))


def _store_report(session: Session, state: LoadedState, name: str, report: Report, out: Path | None) -> None:
    checkpoint_file = out / CHECKPOINT_FILENAME if out else state.path
    is_own_run = _contains_state(checkpoint_file, state)
    if state.model_overrides or state.checkpoint is None or (checkpoint_file.exists() and not is_own_run):
        name += f"-{hash_measurement_settings(state, MeasurementRequest())[:8]}"  # the plain name is reserved
    path = get_result_path(checkpoint_file, name)
    saved_path = store_result(path, report, is_own_run)
    reason = "" if saved_path == path else f", since {path} has more samples or Lanczos steps"
    session.display.print_message(f"Saved {saved_path}{reason}")


def _contains_state(checkpoint_file: Path, state: LoadedState) -> bool:
    """Whether `checkpoint_file` is the source of `state`, and still has the same parameters."""
    if state.checkpoint and checkpoint_file.resolve() == state.path.resolve():
        with suppress(InputError):
            return hash_parameters(read_checkpoint(checkpoint_file).parameters) == hash_parameters(
                state.checkpoint.parameters
            )
    return False


def _run_sampling(
    session: Session, state: LoadedState, request: MeasurementRequest, out: Path | None, label: str
) -> Report:
    directory = out or (state.path.parent if state.checkpoint else get_default_output_directory(state.path))
    stem = f"{label}-{hash_measurement_settings(state, request)}"
    path, snapshot = session.workers.run_on_root(
        lambda: _find_sample_file(directory / MEASUREMENTS_DIRECTORY, stem, request)
    )
    if snapshot is not None:
        session.display.print_message(f"Continuing from the samples in {path}")
    task = _MeasurementTask(session, state, request, snapshot, path)
    if not task.is_done:
        session.display.start_activity("measure")
        # A short measurement of an input file writes no files.
        has_directory = bool(out or state.checkpoint)
        session.run_task(task, parse_duration(state.ansatz.spec.job.checkpoint_every), save_early=has_directory)
        if has_directory or session.workers.broadcast(path.exists()):
            session.save_task(task)
    return task.measurement.build_report()


class _MeasurementTask:
    def __init__(
        self, session: Session, state: LoadedState, request: MeasurementRequest, snapshot: hdf5.Tree | None, path: Path
    ) -> None:
        self.measurement = Measurement(state.ansatz, state.parameters, request, session.workers, snapshot)
        self._session, self._request, self._path = session, request, path
        self._is_foreign = state.path.resolve() != (path.parent.parent / CHECKPOINT_FILENAME).resolve()
        self._has_warned = False

    @property
    def is_done(self) -> bool:
        return self.measurement.is_done

    def advance(self) -> ProgressUpdate:
        self.measurement.advance()
        energy = self.measurement.estimate_energy()
        if energy is None:
            return ProgressUpdate(self.measurement.progress)
        return ProgressUpdate(self.measurement.progress, energy=energy.mean, error=energy.error)

    def create_snapshot_writer(self) -> Callable[[], None]:
        snapshot = copy.deepcopy(self.measurement.create_snapshot())
        return lambda: self._write_snapshot(snapshot)

    def _write_snapshot(self, snapshot: hdf5.Tree) -> None:
        try:
            with hdf5.create_file(self._path, "measurement") as file:
                file.attrs["is_foreign"] = self._is_foreign  # then --overwrite of this directory's run keeps it
                hdf5.write_tree(file, "request", _encode_request(self._request))
                hdf5.write_tree(file, "samples", snapshot)
        except RunError as error:  # a read-only run can be measured, although without resuming
            if self._session.workers.is_stop_requested:
                raise
            if not self._has_warned:
                self._session.display.print_message(
                    f"Warning: {error}. Without --out, this measurement cannot be continued."
                )
            self._has_warned = True


def _encode_request(request: MeasurementRequest) -> hdf5.Tree:
    return {
        "samples": request.sample_count,
        "error": request.target_error,
        "seed": request.seed,
        "correlations": request.has_correlations,
        "lanczos": request.lanczos_steps,
    }


def hash_measurement_settings(state: LoadedState, request: MeasurementRequest) -> str:
    """A hash of everything that determines the samples and observables, excluding the sample count."""
    values = get_stable_settings(state.ansatz.spec)
    spec = {key: value for key, value in values.items() if not key.startswith("optimize.")}
    parts = [spec, hash_parameters(state.parameters), request.seed, request.has_correlations, request.lanczos_steps]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _find_sample_file(directory: Path, stem: str, request: MeasurementRequest) -> tuple[Path, hdf5.Tree | None]:
    """The path of the sample file, and its snapshot if any. A smaller request gets a separate file."""
    for name in (stem, f"{stem}-{request.sample_count}-{request.target_error}"):
        path = directory / f"{name}.h5"
        if not path.exists():
            break
        try:
            with hdf5.open_file(path, "measurement") as file:
                if not _is_smaller_request(request, hdf5.read_tree(file["request"])):
                    return path, hdf5.read_tree(file["samples"])
        except InputError as error:
            raise InputError(f"{error}. Delete it to restart the measurement") from error
    return path, None


def _is_smaller_request(request: MeasurementRequest, stored: hdf5.Tree) -> bool:
    has_fewer_samples = request.sample_count and stored["samples"] and request.sample_count < stored["samples"]
    has_larger_error = request.target_error and stored["error"] and request.target_error > stored["error"]
    return bool(has_fewer_samples or has_larger_error)
