"""The optimization job: start, resume or replace a run, and measure its final energy."""

import copy
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from ngvmc_cli.backends.devices import select_evaluator
from ngvmc_cli.errors import InputError, RunError, StateError
from ngvmc_cli.exact.state_vector import SpinBasis
from ngvmc_cli.jobs.choices import apply_stored_choices, list_automatic_keys
from ngvmc_cli.jobs.input_diff import check_resume_compatibility, flatten_settings
from ngvmc_cli.jobs.measure import measure_state, save_report
from ngvmc_cli.jobs.memory import estimate_optimization_memory, estimate_step_seconds
from ngvmc_cli.jobs.session import ProgressUpdate, Session
from ngvmc_cli.jobs.state import LoadedState
from ngvmc_cli.measurement.measurement import MeasurementRequest
from ngvmc_cli.optimization.history import History
from ngvmc_cli.optimization.optimizer import Optimizer
from ngvmc_cli.optimization.warm_start_search import search_warm_start
from ngvmc_cli.spec.job import parse_duration
from ngvmc_cli.spec.reader import read_input
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.states.ansatz import Ansatz
from ngvmc_cli.states.warm_start import compute_warm_start, inherit_from_source
from ngvmc_cli.storage.backup import (
    BACKUP_DIRECTORY,
    back_up_run,
    delete_backups,
    has_progress,
    is_overwrite_pending,
    restore_run,
    set_overwrite_pending,
)
from ngvmc_cli.storage.checkpoint import (
    CHECKPOINT_FILENAME,
    Checkpoint,
    RunStatus,
    get_checkpoint_path,
    hash_parameters,
    read_checkpoint,
    write_checkpoint,
)
from ngvmc_cli.storage.files import lock_directory, remove_temporary_files
from ngvmc_cli.storage.results import Report

_LONG_STEP_SECONDS = 5.0


@dataclass(frozen=True)
class OptimizationRun:
    """The resolved input and the paths of an optimization."""

    ansatz: Ansatz
    output_directory: Path
    warm_start_path: Path | None = None
    automatic_keys: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def from_input(
        cls,
        source: Path,
        overrides: Sequence[str],
        removed_keys: Sequence[str],
        full_sum: bool,
        directory: Path,
        warm_start: Path | None,
        overwrite: bool = False,
    ) -> Self:
        input_spec = read_input(source, [*overrides, "optimize.full_sum=true"] if full_sum else overrides, removed_keys)
        return cls.resolve_input(input_spec, directory, warm_start, overwrite)

    @classmethod
    def resolve_input(cls, input_spec: InputSpec, directory: Path, warm_start: Path | None, overwrite: bool) -> Self:
        """Keys that `input_spec` omits get their values from the stored run, or else from the warm start."""
        if (directory / CHECKPOINT_FILENAME).exists() and (not overwrite or is_overwrite_pending(directory)):
            try:
                spec = apply_stored_choices(input_spec, read_checkpoint(directory))
                ansatz = Ansatz(spec)
            except InputError:
                if not overwrite:
                    raise
            else:
                automatic_keys = list_automatic_keys(input_spec, ansatz.spec)
                run = cls(ansatz, directory, warm_start, automatic_keys, _describe_stored_choices(input_spec, spec))
                if not overwrite or run.is_own_replacement():
                    return run
        ansatz = Ansatz(input_spec)
        if warm_start:
            source = read_checkpoint(warm_start)
            ansatz = inherit_from_source(ansatz, source.spec, source.parameters)
        return cls(ansatz, directory, warm_start, list_automatic_keys(input_spec, ansatz.spec))

    @property
    def checkpoint_path(self) -> Path:
        return self.output_directory / CHECKPOINT_FILENAME

    def load_checkpoint(self) -> Checkpoint | None:
        """The checkpoint to resume from, if any. Raises InputError if it belongs to a different run."""
        if not self.checkpoint_path.exists():
            return None
        checkpoint = read_checkpoint(self.checkpoint_path)
        check_resume_compatibility(self.output_directory, checkpoint, self.ansatz.spec)
        if self.warm_start_path and not _is_started_from(checkpoint.status, self.warm_start_path):
            raise InputError(
                f"{self.output_directory} contains a run that did not start from {self.warm_start_path}: "
                "choose another --out, or replace the run with --overwrite"
            )
        return checkpoint

    def is_own_replacement(self) -> bool:
        """Whether an earlier, interrupted call of this same --overwrite command started the stored run."""
        if is_overwrite_pending(self.output_directory):
            with suppress(InputError):
                checkpoint = self.load_checkpoint()
                return checkpoint is not None and bool(checkpoint.status.warm_start_path) == bool(self.warm_start_path)
        return False


def optimize_run(session: Session, run: OptimizationRun, overwrite: bool = False) -> Report:
    """Complete the optimization, then measure the saved state with independent chains."""
    with open_optimized_run(session, run, overwrite) as (state, request):
        report = measure_state(session, state, request, run.ansatz.spec.optimize.full_sum, label="closing")
        assert state.checkpoint is not None
        report |= {
            "steps": state.checkpoint.step_count,
            "stop_reason": state.checkpoint.status.stop_reason,
            "checkpoint": str(run.checkpoint_path),
        }
        save_report(session, state, "optimize", report)
        session.workers.run_on_root(partial(set_overwrite_pending, run.output_directory, False))
        return report


@contextmanager
def open_optimized_run(
    session: Session, run: OptimizationRun, overwrite: bool = False
) -> Iterator[tuple[LoadedState, MeasurementRequest]]:
    """Complete a run and hold its lock. Yields the final state and the request for its final energy."""
    workers = session.workers
    select_evaluator(run.ansatz, workers.device)
    session.check_memory_limit(estimate_optimization_memory(run.ansatz, workers.thread_count))
    with ExitStack() as stack:
        workers.run_on_root(lambda: stack.enter_context(lock_directory(run.output_directory)))
        is_replacing = overwrite and not workers.run_on_root(run.is_own_replacement)
        task = _OptimizationTask(session, run, None if is_replacing else workers.run_on_root(run.load_checkpoint))
        if is_replacing:
            workers.run_on_root(lambda: stack.enter_context(_replace_run(session, run.output_directory)))
        session.save_task(task)
        workers.run_on_root(partial(remove_temporary_files, run.checkpoint_path))
        try:
            if not task.is_done:
                _announce_long_steps(session, run.ansatz)
                session.display.start_activity("optimize")
                session.run_task(task, parse_duration(run.ansatz.spec.job.checkpoint_every))
                session.save_task(task)
            final = task.create_checkpoint()
            session.display.print_message(f"Finished after {final.step_count} steps: {final.status.stop_reason}")
            yield (
                LoadedState(run.ansatz, final.parameters, run.checkpoint_path, final),
                task.optimizer.create_final_request(),
            )
        except (RunError, StateError) as error:
            if workers.rank == 0 and not workers.is_stop_requested:
                task.record_failure(error)
                if overwrite:  # a failure ends the command, so the next --overwrite starts a new run
                    set_overwrite_pending(run.output_directory, False)
            raise
        workers.run_on_root(partial(delete_backups, run.output_directory))


@contextmanager
def _replace_run(session: Session, directory: Path) -> Iterator[None]:
    """Back up the stored run, and restore it if the new one ends without a step."""
    if backup := back_up_run(directory):
        session.display.print_message(
            f"The old run stays in {directory / BACKUP_DIRECTORY} until this one has finished."
        )
    try:
        set_overwrite_pending(directory, True)
        yield
    except BaseException:
        if backup and not has_progress(directory):
            restore_run(backup)
            session.display.print_message(f"Restored the old run in {directory}.")
        raise


def validate_run(run: OptimizationRun, overwrite: bool, full_sum: bool = False) -> None:
    """Raise in advance the input errors that a scan point or a queued job would raise when it starts."""
    run.ansatz.validate_frozen_names()
    if full_sum or run.ansatz.spec.optimize.full_sum:
        SpinBasis(run.ansatz.system)
    if (overwrite or not run.load_checkpoint()) and run.warm_start_path:
        if overwrite and _resolve_path(run.warm_start_path) == _resolve_path(run.checkpoint_path):
            raise InputError(f"--from {run.warm_start_path}: --overwrite would remove it before it is read")
        source = read_checkpoint(run.warm_start_path)
        compute_warm_start(run.ansatz, source.spec, source.parameters)


class _OptimizationTask:
    def __init__(self, session: Session, run: OptimizationRun, checkpoint: Checkpoint | None) -> None:
        self._run = run
        self._status = checkpoint.status if checkpoint else RunStatus()
        self._history = History(checkpoint.history if checkpoint else None)
        self._start_time = time.monotonic()
        initial_parameters = None
        if checkpoint:
            session.display.print_message(f"Continuing {run.output_directory} after step {checkpoint.step_count}.")
            for note in run.notes:
                session.display.print_message(note)
        elif run.warm_start_path:
            source = session.workers.run_on_root(partial(read_checkpoint, run.warm_start_path))
            initial_parameters, notes = search_warm_start(run.ansatz, source.spec, source.parameters, session.workers)
            for note in notes:
                session.display.print_message(note)
            self._status = RunStatus(
                warm_start_path=_resolve_path(run.warm_start_path), warm_start_digest=hash_parameters(source.parameters)
            )
        snapshot = checkpoint.optimizer if checkpoint else None
        self.optimizer = Optimizer(run.ansatz, session.workers, initial_parameters, snapshot)
        self._last_checkpoint: Checkpoint | None = None

    @property
    def is_done(self) -> bool:
        return self.optimizer.stop_reason is not None

    def advance(self) -> ProgressUpdate:
        record = self.optimizer.run_step()
        self._history.append_step(record)
        progress, steps = self.optimizer.progress, self.optimizer.step_count
        return ProgressUpdate(progress, steps, record.energy, record.error, record.variance, record.acceptance)

    def create_checkpoint(self) -> Checkpoint:
        optimizer = self.optimizer
        status = replace(
            self._status,
            progress=1.0 if self.is_done else optimizer.progress,
            elapsed_seconds=self._status.elapsed_seconds + time.monotonic() - self._start_time,
            stop_reason=optimizer.stop_reason or "",
            failure_message="",
        )
        history = self._history.to_arrays()
        parameters, snapshot = copy.deepcopy((optimizer.parameters, optimizer.create_snapshot()))
        self._last_checkpoint = Checkpoint(
            self._run.ansatz.spec, parameters, history, snapshot, status, self._run.automatic_keys
        )
        return self._last_checkpoint

    def create_snapshot_writer(self) -> Callable[[], None]:
        return partial(write_checkpoint, self._run.checkpoint_path, self.create_checkpoint())

    def record_failure(self, error: Exception) -> None:
        """Save the last snapshot with the error. A new snapshot is collective, and other ranks may be running."""
        if self._last_checkpoint:
            with suppress(RunError):  # the original error may be a write error
                status = replace(self._last_checkpoint.status, failure_message=str(error))
                write_checkpoint(self._run.checkpoint_path, replace(self._last_checkpoint, status=status))


def _announce_long_steps(session: Session, ansatz: Ansatz) -> None:
    """The display changes only after a step."""
    workers = session.workers
    sample_count, seconds = estimate_step_seconds(ansatz, workers.thread_count * workers.rank_count)
    if seconds > _LONG_STEP_SECONDS and workers.device == "cpu":
        session.display.print_message(f"A step of {sample_count} samples takes roughly {float(f'{seconds:.1g}'):g} s.")


def _describe_stored_choices(input_spec: InputSpec, resolved_spec: InputSpec) -> tuple[str, ...]:
    """A note for each preset value that the stored run overrides."""
    values = flatten_settings(resolved_spec)
    return tuple(
        f"Keeping the stored run's {key} = {json.dumps(values.get(key))}, not the preset's {json.dumps(value)}."
        for key, value in flatten_settings(input_spec).items()
        if value not in (values.get(key), {}, "auto")  # the last two leave the choice to the run
    )


def _resolve_path(run: Path) -> str:
    return str(get_checkpoint_path(run).resolve())


def _is_started_from(status: RunStatus, source: Path) -> bool:
    """`source` may have advanced, moved or been deleted, so either its path or its digest identifies it."""
    if status.warm_start_path in (_resolve_path(source), _resolve_path(source / CHECKPOINT_FILENAME)):
        return True
    return status.warm_start_digest == hash_parameters(read_checkpoint(source).parameters)
