"""A scan: one run for each point, and the table of their measurements."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ngvmc_cli.analysis.magnetization_curve import compute_magnetization_steps
from ngvmc_cli.analysis.momenta import normalize_momentum_name, validate_momentum
from ngvmc_cli.analysis.scan_data import read_scan_points
from ngvmc_cli.errors import InputError, RunError, StateError
from ngvmc_cli.jobs.choices import apply_stored_choices
from ngvmc_cli.jobs.grid import SWEEP_KEY, GridPoint, normalize_name
from ngvmc_cli.jobs.input_diff import diff_inputs, flatten_settings
from ngvmc_cli.jobs.measure import measure_state, save_report
from ngvmc_cli.jobs.memory import estimate_measurement_memory, estimate_optimization_memory
from ngvmc_cli.jobs.optimize import OptimizationRun, open_optimized_run, validate_run
from ngvmc_cli.jobs.replacement import replace_runs
from ngvmc_cli.jobs.scan_row import Row, extract_results
from ngvmc_cli.jobs.scan_table import (
    SCAN_TABLE_FILENAME,
    TableEntry,
    read_finished_point,
    read_table_keys,
    write_entries,
)
from ngvmc_cli.jobs.session import Session
from ngvmc_cli.measurement.measurement import MeasurementRequest
from ngvmc_cli.spec.reader import read_input
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.states.warm_start import compute_warm_start
from ngvmc_cli.storage.checkpoint import CHECKPOINT_FILENAME, Checkpoint
from ngvmc_cli.storage.files import lock_directory
from ngvmc_cli.storage.results import Report


class Scan:
    """The points with their inputs, all of which are validated before any is run."""

    def __init__(
        self,
        input_path: Path,
        overrides: Sequence[str],
        removed_keys: Sequence[str],
        points: list[GridPoint],
        directory: Path,
        warm_start: Path | None = None,
        overwrite: bool = False,
        momenta: Sequence[str] = (),
    ) -> None:
        self.points, self.output_directory, self._warm_start, self.overwrite = points, directory, warm_start, overwrite
        self._input_path, self._overrides, self._removed_keys = input_path, overrides, removed_keys
        self._specs: dict[str, InputSpec] = {}
        self._entries: dict[str, TableEntry] = {}  # by directory name, as are the next two
        self._outdated_names: set[str] = set()
        self._varied_values: dict[str, Row] = {}
        known_points: dict[str, str] = {}
        for point in points:
            try:
                input_spec = self._read_input(point)
            except InputError as error:
                raise InputError(f"{', '.join(point.overrides)}: {error}") from error
            settings = json.dumps([flatten_settings(input_spec), point.raw_values.get(SWEEP_KEY)], sort_keys=True)
            if settings in known_points or point.name in self._specs:
                raise InputError(f"--vary: {point.name} repeats the point {known_points.get(settings, point.name)}")
            known_points[settings], self._specs[point.name] = point.name, input_spec
        input_momenta = [name for spec in self._specs.values() if spec.scan for name in spec.scan.momenta]
        self.momenta = list(dict.fromkeys(map(normalize_momentum_name, [*input_momenta, *momenta])))
        names = sorted(path.name for path in directory.glob("*=*"))
        by_normal_form, exact_names = {normalize_name(name): name for name in names}, set(names)
        self._directory_names = {
            point.name: point.name if point.name in exact_names else point.find_directory_name(by_normal_form)
            for point in points
        }

    def _read_input(self, point: GridPoint) -> InputSpec:
        return read_input(self._input_path, [*self._overrides, *point.overrides], self._removed_keys)

    def _get_state_directory(self, directory: Path) -> Path:
        """The run that the table describes, given a point's directory."""
        return directory

    def _read_gaps(self, directory: Path) -> list[Report]:
        return []

    def list_runs(self, point: GridPoint) -> list[OptimizationRun]:
        """Every run of the point, starting with that of `create_run`."""
        return [self.create_run(point)]

    def get_directory(self, point: GridPoint) -> Path:
        return self.output_directory / self._directory_names[point.name]

    def create_run(self, point: GridPoint) -> OptimizationRun:
        input_spec, directory = self._specs[point.name], self._get_state_directory(self.get_directory(point))
        try:
            return OptimizationRun.resolve_input(input_spec, directory, self._find_warm_start(point), self.overwrite)
        except InputError as error:
            raise InputError(f"{point.name}: {error}") from error

    def _find_warm_start(self, point: GridPoint) -> Path | None:
        """--from, or in a sweep the predecessor's run. None while the predecessor has not started."""
        if point.predecessor is None:
            return self._warm_start
        source = self._get_state_directory(self.get_directory(point.predecessor))
        if (source / CHECKPOINT_FILENAME).exists():
            return source
        if (self._get_state_directory(self.get_directory(point)) / CHECKPOINT_FILENAME).exists() and not self.overwrite:
            raise InputError(
                f"its run exists, but that of its predecessor in the sweep, {source}, does not: "
                "choose another --out, or replace the runs with --overwrite"
            )
        return None

    def validate_point(self, point: GridPoint, run: OptimizationRun, full_sum: bool) -> None:
        """Raise in advance the input errors of a point, whose `run` is from `create_run`."""
        validate_run(run, self.overwrite, full_sum)
        try:
            for momentum in self.momenta:
                validate_momentum(momentum, run.ansatz.spec.lattice, run.ansatz.system.lattice)
            if point.predecessor and not run.warm_start_path:
                source = self.create_run(point.predecessor).ansatz
                compute_warm_start(run.ansatz, source.spec, source.create_small_parameters())
        except InputError as error:
            raise InputError(f"{point.name}: {error}") from error

    def require_finished_predecessor(self, point: GridPoint) -> None:
        if point.predecessor and not read_finished_point(
            self._get_state_directory(self.get_directory(point.predecessor))
        ):
            raise RunError(f"it starts from {point.predecessor.name}, which has not finished")

    def run_point(self, session: Session, point: GridPoint, request: MeasurementRequest, full_sum: bool) -> Report:
        """Complete and measure the point, unless its saved report is current. Collective."""
        request_record = {
            "samples": request.sample_count,
            "error": request.target_error,
            "seed": request.seed,
            "full_sum": full_sum,
        }
        report = session.workers.run_on_root(partial(self._find_report, point, request_record))
        if report is None:
            with open_optimized_run(session, self.create_run(point)) as (state, _):
                report = measure_state(session, state, request, full_sum) | {"request": request_record}
                save_report(session, state, "measure", report)
            session.has_progressed = True
        return report

    def _find_report(self, point: GridPoint, request_record: Row) -> Report | None:
        """The point's saved report, if running the point again would reproduce it."""
        if finished := read_finished_point(self.get_directory(point)):
            checkpoint, report = finished
            is_same_exact = checkpoint.spec.model.exact_energy == self._specs[point.name].model.exact_energy
            is_complete = "order_by_momentum" in report or not self.momenta
            is_same_request = report.get("request") == request_record
            if is_same_exact and is_complete and is_same_request and self._has_same_input(point, checkpoint):
                return report
        return None

    def write_table(self, updated_point: GridPoint | None = None) -> list[Row]:
        """Write scan.csv. Array tasks do so under a lock, so the last one includes every finished point."""
        if updated_point:
            self._entries.pop(self.get_directory(updated_point).name, None)
        path = self.output_directory / SCAN_TABLE_FILENAME
        points = {self._directory_names[point.name]: point for point in self.points}
        with lock_directory(self.output_directory, ".table.lock", timeout_seconds=600):
            varied_values, earlier_momenta = read_table_keys(path)
            self._varied_values |= varied_values
            momenta = list(dict.fromkeys([*earlier_momenta, *self.momenta]))
            names = [*(name for name in self._varied_values if name not in points), *points]
            for name in names:
                if name not in self._entries or name in self._outdated_names:
                    self._load_entry(name, points.get(name), momenta)
            earlier: list[TableEntry] = []
            current: list[TableEntry] = []
            for name in filter(self._entries.__contains__, names):
                is_current = name in points and name not in self._outdated_names
                (current if is_current else earlier).append(self._entries[name])
            return write_entries(path, list(self.points[0].raw_values), current, earlier)

    def _load_entry(self, name: str, point: GridPoint | None, momenta: Sequence[str]) -> None:
        self._entries.pop(name, None)
        self._outdated_names.discard(name)
        if finished := read_finished_point(self._get_state_directory(self.output_directory / name)):
            checkpoint, report = finished
            values = point.values if point else self._varied_values[name]
            automatic_keys = (
                ("mean_field.boundary",) if checkpoint.automatic_keys is None else checkpoint.automatic_keys
            )
            results = extract_results(name, checkpoint, report, momenta, self._read_gaps(self.output_directory / name))
            self._entries[name] = TableEntry(values, flatten_settings(checkpoint.spec), automatic_keys, results)
            if point and not self._has_same_input(point, checkpoint):  # another array task may still update it
                self._outdated_names.add(name)

    def _has_same_input(self, point: GridPoint, checkpoint: Checkpoint) -> bool:
        return not diff_inputs(checkpoint.spec, apply_stored_choices(self._specs[point.name], checkpoint))


def run_scan(
    session: Session, scan: Scan, points: list[GridPoint], request: MeasurementRequest, full_sum: bool
) -> Report:
    """Run `points` sequentially. A failed point is reported, and the remaining points still run."""
    workers, runs = session.workers, []
    for point in points:
        point_runs = scan.list_runs(point)
        for run in point_runs:
            estimators = estimate_optimization_memory, estimate_measurement_memory
            session.check_memory_limit(max(estimate(run.ansatz, workers.thread_count) for estimate in estimators))
        workers.run_on_root(partial(scan.validate_point, point, point_runs[0], full_sum))
        runs += point_runs
    try:
        with replace_runs(session, runs, scan.overwrite):
            failures = _run_points(session, scan, points, request, full_sum)
    except BaseException:
        if workers.rank == 0 and scan.overwrite:
            scan.write_table()  # the old runs may have been restored
        raise
    path, rows = scan.output_directory / SCAN_TABLE_FILENAME, workers.run_on_root(scan.write_table)
    report = {"table": str(path), "points": rows, "failures": failures}
    if steps := workers.run_on_root(lambda: compute_magnetization_steps(read_scan_points(path, path.parent.name))):
        report["magnetization_steps"] = steps
    return report


def _run_points(
    session: Session, scan: Scan, points: list[GridPoint], request: MeasurementRequest, full_sum: bool
) -> dict[str, str]:
    """Returns the error message of each point that failed."""
    workers, failures = session.workers, {}
    for number, point in enumerate(points, 1):
        workers.raise_if_stopped()
        session.display.print_message(f"Point {number} of {len(points)}: {point.name}")
        try:
            workers.run_on_root(partial(scan.require_finished_predecessor, point))
            report = scan.run_point(session, point, request, full_sum)
            for warning in report["warnings"]:
                session.display.print_message(f"Warning: {warning}")
        except (RunError, StateError) as error:
            if workers.is_stop_requested or not workers.has_failed_on_all_ranks():
                raise
            failures[point.name] = str(error)
            session.display.print_message(f"Error at {point.name}: {error}")
        workers.run_on_root(partial(scan.write_table, point))
    return failures
