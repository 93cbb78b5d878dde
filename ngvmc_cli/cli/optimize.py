"""ngvmc optimize."""

from pathlib import Path

import click

from ngvmc_cli.cli import options
from ngvmc_cli.cli.session import open_session, print_result


@click.command()
@options.input_argument
@options.out_option
@options.override_options
@options.warm_start_option
@options.overwrite_option
@options.full_sum_option
@options.time_limit_option
@options.threads_option
@options.device_option
@options.json_option
def optimize(
    input_path: Path,
    out: Path | None,
    overrides: tuple[str, ...],
    removed_keys: tuple[str, ...],
    warm_start: Path | None,
    overwrite: bool,
    full_sum: bool,
    time_limit: float | None,
    threads: int | None,
    device: str,
    as_json: bool,
) -> None:
    """Optimise a state; repeating the command resumes the run.

    Increase optimize.steps to extend a run that has finished.
    """
    with open_session(threads, time_limit, device) as session:
        from ngvmc_cli.jobs.optimize import OptimizationRun, optimize_run
        from ngvmc_cli.jobs.state import get_default_output_directory

        directory = out or get_default_output_directory(input_path)
        run = OptimizationRun.from_input(
            input_path, overrides, removed_keys, full_sum, directory, warm_start, overwrite
        )
        report = optimize_run(session, run, overwrite)
        session.display.print_message(f"Saved {run.checkpoint_path}")
        print_result(session, report, as_json)
