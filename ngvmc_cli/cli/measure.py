"""ngvmc measure, energy and correlations, which differ only in what they report."""

from pathlib import Path

import click

from ngvmc_cli.cli import options
from ngvmc_cli.cli.session import open_session, print_result
from ngvmc_cli.errors import RunError

_STATE_HELP = """STATE is a checkpoint, a run directory, or an input file (its unoptimised starting state).
Repeating the command resumes a measurement, and a larger --samples or a smaller --error extends it."""


def _create_measurement_command(name: str, summary: str) -> click.Command:
    @click.command(name, help=f"{summary}\n\n{_STATE_HELP}")
    @click.argument("state_path", metavar="STATE", type=options.PATH_TYPE)
    @options.sample_options
    @options.lanczos_option
    @options.full_sum_option
    @options.override_options
    @click.option("--out", type=options.PATH_TYPE, metavar="DIR", help="Output directory.  [default: the run's]")
    @options.time_limit_option
    @options.threads_option
    @options.device_option
    @options.json_option
    def command(
        state_path: Path,
        samples: int | None,
        error: float | None,
        seed: int | None,
        lanczos: int,
        full_sum: bool,
        overrides: tuple[str, ...],
        removed_keys: tuple[str, ...],
        out: Path | None,
        time_limit: float | None,
        threads: int | None,
        device: str,
        as_json: bool,
    ) -> None:
        with open_session(threads, time_limit, device) as session:
            from ngvmc_cli.jobs.measure import measure_state, save_report
            from ngvmc_cli.jobs.state import load_state
            from ngvmc_cli.measurement.measurement import MeasurementRequest
            from ngvmc_cli.storage.results import get_report_name

            state = load_state(state_path, overrides, removed_keys, session.workers)
            request = MeasurementRequest(samples, error, seed, has_correlations=name != "energy", lanczos_steps=lanczos)
            report = measure_state(session, state, request, full_sum, out)
            try:
                save_report(session, state, get_report_name(name, lanczos), report, out)
            except RunError as cause:
                raise RunError(f"{cause}. The report is printed but not saved: choose another --out") from cause
            finally:
                print_result(session, report, as_json)

    return command


measure = _create_measurement_command("measure", "Measure energy, variance and correlations in one run.")
energy = _create_measurement_command("energy", "Measure energy and variance, with optional Lanczos steps.")
correlations = _create_measurement_command("correlations", "Measure spin correlations and structure factors.")
