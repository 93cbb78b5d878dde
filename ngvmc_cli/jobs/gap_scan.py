"""A scan whose points are gap runs: the table describes the ground state, and has a column for each sector's gap."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ngvmc_cli.errors import InputError
from ngvmc_cli.jobs.gap import GAP_FILENAME, GapRun, run_gap
from ngvmc_cli.jobs.gap_input import GROUND_NAME, read_gap_input
from ngvmc_cli.jobs.grid import GridPoint
from ngvmc_cli.jobs.optimize import OptimizationRun
from ngvmc_cli.jobs.scan import Scan
from ngvmc_cli.jobs.scan_table import read_finished_point
from ngvmc_cli.jobs.session import Session
from ngvmc_cli.measurement.measurement import MeasurementRequest
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.storage.backup import set_overwrite_pending
from ngvmc_cli.storage.results import Report


def create_scan(sector_names: Sequence[str], *arguments: Any) -> Scan:
    """A GapScan if there are `sector_names`, and otherwise a Scan. `arguments` are those of Scan."""
    return GapScan(sector_names, *arguments) if sector_names else Scan(*arguments)


class GapScan(Scan):
    def __init__(self, sector_names: Sequence[str], *arguments: Any) -> None:
        self._sector_names = sector_names
        super().__init__(*arguments)

    def _read_input(self, point: GridPoint) -> InputSpec:
        spec = read_gap_input(self._input_path, [*self._overrides, *point.overrides], self._removed_keys)
        return spec.model_copy(update={"sector": {}})

    def _get_state_directory(self, directory: Path) -> Path:
        return directory / GROUND_NAME

    def _read_gaps(self, directory: Path) -> list[Report]:
        """The gaps of gap.json whose two energies are those of the current measurements."""
        with suppress(FileNotFoundError, ValueError, KeyError):
            report = json.loads((directory / GAP_FILENAME).read_bytes())
            current_names = set()
            for state in report["states"]:
                name = state["sector"]
                finished = read_finished_point(directory / (name if name == GROUND_NAME else f"sector.{name}"))
                if finished and finished[1]["energy"]["mean"] == state["energy"]["mean"]:
                    current_names.add(name)
            return [gap for gap in report["gaps"] if {GROUND_NAME, gap["sector"]} <= current_names]
        return []

    def _create_gap_run(self, point: GridPoint) -> GapRun:
        try:
            return GapRun.from_input(
                self._input_path,
                [*self._overrides, *point.overrides],
                self._removed_keys,
                self._sector_names,
                self.get_directory(point),
                self._find_warm_start(point),
                self.overwrite,
            )
        except InputError as error:
            raise InputError(f"{point.name}: {error}") from error

    def list_runs(self, point: GridPoint) -> list[OptimizationRun]:
        return self._create_gap_run(point).runs

    def run_point(self, session: Session, point: GridPoint, request: MeasurementRequest, full_sum: bool) -> Report:
        gap_run = self._create_gap_run(point)  # the scan has made the backups of --overwrite
        report = run_gap(session, replace(gap_run, overwrite=False, full_sum=full_sum or gap_run.full_sum), request)
        for run in gap_run.runs if self.overwrite else ():  # so that the same command resumes after this point
            session.workers.run_on_root(partial(set_overwrite_pending, run.output_directory, True))
        return report
