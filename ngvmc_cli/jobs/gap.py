"""The gap job: one run for the ground state and one for each named sector, and their energy differences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from ngvmc_cli.errors import InputError, StateError
from ngvmc_cli.jobs.gap_input import GROUND_NAME, build_sector_input, read_gap_input, select_sector_names
from ngvmc_cli.jobs.measure import measure_state, save_report
from ngvmc_cli.jobs.memory import estimate_measurement_memory, estimate_optimization_memory
from ngvmc_cli.jobs.optimize import OptimizationRun, open_optimized_run, validate_run
from ngvmc_cli.jobs.replacement import replace_runs
from ngvmc_cli.jobs.session import Session
from ngvmc_cli.jobs.state import LoadedState
from ngvmc_cli.measurement.measurement import MeasurementRequest
from ngvmc_cli.optimization.excited_start import search_excited_start
from ngvmc_cli.storage.checkpoint import Checkpoint, write_checkpoint
from ngvmc_cli.storage.files import lock_directory
from ngvmc_cli.storage.results import Report, write_result

GAP_FILENAME = "gap.json"
_START_FILENAME = "start.h5"
_SIGNIFICANCE_SIGMAS = 3


@dataclass(frozen=True)
class GapRun:
    """`runs` has the ground state's run, then one for each of `sector_names`. All are validated before any starts."""

    output_directory: Path
    sector_names: list[str]
    runs: list[OptimizationRun]
    overwrite: bool
    full_sum: bool

    @classmethod
    def from_input(
        cls,
        source: Path,
        overrides: Sequence[str],
        removed_keys: Sequence[str],
        sector_names: Sequence[str],
        directory: Path,
        warm_start: Path | None = None,
        overwrite: bool = False,
        full_sum: bool = False,
    ) -> Self:
        """`warm_start` is a checkpoint or an earlier gap run, for the ground state. `full_sum` applies to every sum."""
        spec = read_gap_input(source, [*overrides, "optimize.full_sum=true"] if full_sum else overrides, removed_keys)
        names = select_sector_names(spec, sector_names)
        if warm_start and (warm_start / GROUND_NAME).is_dir():
            warm_start /= GROUND_NAME
        ground_spec = spec.model_copy(update={"sector": {}})
        runs = [OptimizationRun.resolve_input(ground_spec, directory / GROUND_NAME, warm_start, overwrite)]
        validate_run(runs[0], overwrite)
        for name in names:
            sector_spec, sector_directory = build_sector_input(spec, runs[0].ansatz, name), directory / f"sector.{name}"
            try:
                run = OptimizationRun.resolve_input(sector_spec, sector_directory, None, overwrite)
                validate_run(run, overwrite)
                run.ansatz.create_initial_parameters()  # refuses a sector in which this form of state has no weight
            except (InputError, StateError) as error:
                raise type(error)(f"sector.{name}: {error}") from error
            runs.append(replace(run, warm_start_path=sector_directory / _START_FILENAME))
        return cls(directory, names, runs, overwrite, spec.optimize.full_sum)


def run_gap(session: Session, gap_run: GapRun, request: MeasurementRequest) -> Report:
    """Complete and measure each run in turn, and save the gaps."""
    workers, request = session.workers, replace(request, has_correlations=True)
    for run in gap_run.runs:
        estimators = estimate_optimization_memory, estimate_measurement_memory
        session.check_memory_limit(max(estimate(run.ansatz, workers.thread_count) for estimate in estimators))
    states: list[LoadedState] = []
    reports: list[Report] = []
    with replace_runs(session, gap_run.runs, gap_run.overwrite):
        for name, run in zip([GROUND_NAME, *gap_run.sector_names], gap_run.runs, strict=True):
            sector = run.ansatz.sector
            session.display.print_message(f"State {name}{f': {sector.description}' if sector else ''}")
            if states and not workers.run_on_root(run.checkpoint_path.exists):
                _write_excited_start(session, run, states[0])
            with open_optimized_run(session, run) as (state, _):
                reports.append(measure_state(session, state, request, gap_run.full_sum))
                save_report(session, state, "measure", reports[-1])
            states.append(state)
    report = _build_gap_report(gap_run.sector_names, states, reports)
    workers.run_on_root(partial(write_result, gap_run.output_directory / GAP_FILENAME, report))
    return report


def _write_excited_start(session: Session, run: OptimizationRun, ground: LoadedState) -> None:
    parameters, notes = search_excited_start(run.ansatz, ground.ansatz, ground.parameters, session.workers)
    for note in notes:
        session.display.print_message(note)
    checkpoint = Checkpoint(run.ansatz.spec, parameters, {"energy": np.zeros(0), "variance": np.zeros(0)})

    def write_start() -> None:
        with lock_directory(run.output_directory):
            write_checkpoint(run.output_directory / _START_FILENAME, checkpoint)

    session.workers.run_on_root(write_start)


def _build_gap_report(sector_names: list[str], states: list[LoadedState], reports: list[Report]) -> Report:
    names, site_count = [GROUND_NAME, *sector_names], states[0].ansatz.site_count
    entries = [_describe_state(*row) for row in zip(names, states, reports, strict=True)]
    warnings = [f"{name}: {text}" for name, report in zip(names, reports, strict=True) for text in report["warnings"]]
    gaps, ground_energy = [], entries[0]["total_energy"]
    for name, entry, report in zip(sector_names, entries[1:], reports[1:], strict=True):
        mean = entry["total_energy"]["mean"] - ground_energy["mean"]
        error = math.hypot(entry["total_energy"]["error"], ground_energy["error"])
        gaps.append({"sector": name, "gap": {"mean": mean, "error": error}})
        if "exact_energy" in report and "exact_energy" in reports[0]:
            gaps[-1]["exact_gap"] = site_count * (report["exact_energy"] - reports[0]["exact_energy"])
        if mean < -_SIGNIFICANCE_SIGMAS * error:
            warnings.append(
                f"{name}: its gap is negative. Either the ground state is not in the sector of [projection], or that "
                "run has not converged."
            )
    return {"gaps": gaps, "states": entries, "sites": site_count, "warnings": warnings}


def _describe_state(name: str, state: LoadedState, report: Report) -> Report:
    energy, site_count = report["energy"], state.ansatz.site_count
    return {
        "sector": name,
        "projection": report.get("projection"),
        "total_sz": state.ansatz.system.total_sz,
        "energy": energy,
        "total_energy": {key: site_count * energy[key] for key in ("mean", "error")},
        "variance": report["variance"],
        "total_spin_squared": report.get("total_spin_squared"),
        "steps": report["state"]["steps"],
        "checkpoint": str(state.path),
    }
