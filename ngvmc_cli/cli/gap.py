"""ngvmc gap."""

from pathlib import Path
from typing import Any

import click

from ngvmc_cli.cli import options
from ngvmc_cli.cli.session import open_session, print_result

# A click option takes a fixed number of values, so that the further names of `--sector a b` are arguments.
further_sectors_argument = click.argument("further_names", metavar="", nargs=-1)
sector_option = click.option(
    "--sector", "sector_names", multiple=True, metavar="NAME...", help="The [sector.NAME] tables to find gaps for."
)


def join_sector_names(sector_names: tuple[str, ...], further_names: tuple[str, ...]) -> tuple[str, ...]:
    if further_names and not sector_names:
        raise click.UsageError(f"Got unexpected extra argument ({further_names[0]})")
    return sector_names + further_names


@click.command()
@options.input_argument
@further_sectors_argument
@sector_option
@options.out_option
@options.override_options
@options.sample_options
@options.full_sum_option
@options.warm_start_option
@options.overwrite_option
@options.time_limit_option
@options.threads_option
@options.device_option
@options.json_option
def gap(
    input_path: Path,
    further_names: tuple[str, ...],
    sector_names: tuple[str, ...],
    out: Path | None,
    overrides: tuple[str, ...],
    removed_keys: tuple[str, ...],
    samples: int | None,
    error: float | None,
    seed: int | None,
    full_sum: bool,
    warm_start: Path | None,
    overwrite: bool,
    time_limit: float | None,
    threads: int | None,
    device: str,
    as_json: bool,
) -> None:
    """Optimise the ground state and excited sectors, and report the gaps.

    Without --sector it runs every [sector.NAME] table, and repeating the command resumes it.
    --samples, --error and --seed apply to the measurement of each state.
    """
    names = join_sector_names(sector_names, further_names)
    with open_session(threads, time_limit, device) as session:
        from ngvmc_cli.jobs.gap import GAP_FILENAME, GapRun, run_gap
        from ngvmc_cli.jobs.state import get_default_output_directory
        from ngvmc_cli.measurement.measurement import MeasurementRequest

        directory = out or get_default_output_directory(input_path)
        gap_run = GapRun.from_input(
            input_path, overrides, removed_keys, names, directory, warm_start, overwrite, full_sum
        )
        report = run_gap(session, gap_run, MeasurementRequest(samples, error, seed))
        session.display.print_message(f"Saved {directory / GAP_FILENAME}")
        if as_json:
            print_result(session, report, as_json)
        elif session.workers.rank == 0:
            _print_states(report)
            for warning in report["warnings"]:
                session.display.print_message(f"Warning: {warning}")


def _print_states(report: dict[str, Any]) -> None:
    from ngvmc_cli.cli.table import print_table
    from ngvmc_cli.measurement.statistics import format_estimate

    rows, gaps = [], {entry["sector"]: entry for entry in report["gaps"]}
    for state in report["states"]:
        entry = gaps.get(state["sector"], {})
        estimates = (state["total_energy"], state["variance"], state["total_spin_squared"], entry.get("gap"))
        rows.append(
            [
                state["sector"],
                *(format_estimate(value["mean"], value["error"]) if value else "" for value in estimates),
                f"{entry['exact_gap']:.6f}" if "exact_gap" in entry else "",
            ]
        )
    print_table(["sector", "total energy", "variance per site", "S(S+1)", "gap", "exact gap"], rows)
