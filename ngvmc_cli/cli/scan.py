"""ngvmc scan."""

from pathlib import Path

import click

from ngvmc_cli.cli import options
from ngvmc_cli.cli.gap import further_sectors_argument, join_sector_names, sector_option
from ngvmc_cli.cli.session import open_session, print_result
from ngvmc_cli.errors import InputError, RunError


@click.command()
@options.input_argument
@further_sectors_argument
@options.vary_options
@sector_option
@click.option(
    "--momentum",
    "momenta",
    multiple=True,
    metavar="NAME",
    help="Tabulate the order at this momentum: a point such as K, or components such as [pi,0]. Repeatable.",
)
@options.out_option
@options.override_options
@options.sample_options
@options.full_sum_option
@options.warm_start_option
@options.overwrite_option
@click.option(
    "--point", type=options.make_integer_type(1, 10**6), help="Run only this point, counted from 1, as job arrays do."
)
@options.time_limit_option
@options.threads_option
@options.device_option
@options.json_option
def scan(
    input_path: Path,
    further_names: tuple[str, ...],
    sector_names: tuple[str, ...],
    vary: tuple[str, ...],
    zipped: bool,
    sweep: str | None,
    sweep_key: str | None,
    momenta: tuple[str, ...],
    out: Path | None,
    overrides: tuple[str, ...],
    removed_keys: tuple[str, ...],
    samples: int | None,
    error: float | None,
    seed: int | None,
    full_sum: bool,
    warm_start: Path | None,
    overwrite: bool,
    point: int | None,
    time_limit: float | None,
    threads: int | None,
    device: str,
    as_json: bool,
) -> None:
    """Optimise and measure each point of a grid of inputs.

    The table goes to scan.csv, and repeating the command resumes the scan.
    --samples, --error, --seed and --full-sum apply to the measurement of each point.
    With --sector, each point is a gap run.
    """
    sector_names = join_sector_names(sector_names, further_names)
    with open_session(threads, time_limit, device) as session:
        from ngvmc_cli.cli.scan_report import print_scan
        from ngvmc_cli.jobs.gap_scan import create_scan
        from ngvmc_cli.jobs.grid import build_scan_points
        from ngvmc_cli.jobs.scan import run_scan
        from ngvmc_cli.jobs.state import get_default_output_directory
        from ngvmc_cli.measurement.measurement import MeasurementRequest

        points = build_scan_points(vary, zipped, sweep, sweep_key)
        if point and point > len(points):
            raise InputError(f"--point {point}: the scan has {len(points)} points")
        directory = out or get_default_output_directory(input_path)
        scan_job = create_scan(
            sector_names, input_path, overrides, removed_keys, points, directory, warm_start, overwrite, momenta
        )
        request = MeasurementRequest(samples, error, seed, has_correlations=True)
        report = run_scan(session, scan_job, [points[point - 1]] if point else points, request, full_sum)
        if as_json:
            print_result(session, report, as_json)
        elif session.workers.rank == 0:
            print_scan(list(points[0].raw_values), report)
        session.display.print_message(f"Saved {report['table']}")
        if report["failures"]:
            raise RunError(f"these points failed, and are not in the table: {'; '.join(report['failures'])}")
