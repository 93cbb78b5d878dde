"""ngvmc spectrum."""

from pathlib import Path
from typing import Any

import click

from ngvmc_cli.cli import options
from ngvmc_cli.cli.session import open_session
from ngvmc_cli.errors import RunError

_PRINTED_POLES = 3

path_option = click.option(
    "--path", metavar="G,X,M,G", help="Only the momenta on this path through high-symmetry points.  [default: all]"
)


@click.command()
@click.argument("state_path", metavar="STATE", type=options.PATH_TYPE)
@path_option
@click.option("--samples", type=options.make_integer_type(2, 10**13), help="Samples to measure.  [default: 60000]")
@click.option("--seed", type=options.make_integer_type(0, 2**63 - 1), help="Seed of the measuring chains.")
@options.full_sum_option
@options.override_options
@click.option("--out", type=options.PATH_TYPE, metavar="DIR", help="Output directory.  [default: the run's]")
@options.time_limit_option
@options.threads_option
@options.json_option
def spectrum(
    state_path: Path,
    path: str | None,
    samples: int | None,
    seed: int | None,
    full_sum: bool,
    overrides: tuple[str, ...],
    removed_keys: tuple[str, ...],
    out: Path | None,
    time_limit: float | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Measure the dynamical structure factor S(q, omega).

    STATE is a checkpoint, a run directory, or an input file (its unoptimised starting state).
    Repeating the command resumes an interrupted run.
    """
    with open_session(threads, time_limit) as session:
        from ngvmc_cli.jobs.spectrum import compute_spectrum, save_spectrum
        from ngvmc_cli.jobs.state import load_state
        from ngvmc_cli.measurement.measurement import MeasurementRequest
        from ngvmc_cli.storage.files import format_json

        state = load_state(state_path, overrides, removed_keys, session.workers)
        report = compute_spectrum(session, state, MeasurementRequest(samples, seed=seed), path, full_sum, out)
        try:
            save_spectrum(session, state, report, out)
        except RunError as cause:
            raise RunError(f"{cause}. The report is printed but not saved: choose another --out") from cause
        finally:
            if session.workers.rank == 0:
                click.echo(format_json(report)) if as_json else print_spectrum(report)
                for warning in report["warnings"]:
                    session.display.print_message(f"Warning: {warning}")


def print_spectrum(report: dict[str, Any]) -> None:
    """One row for each momentum: the total weight, and the strongest poles in rising energy."""
    import math

    from ngvmc_cli.cli.table import print_table
    from ngvmc_cli.measurement.statistics import format_estimate

    def format_value(value: dict[str, float]) -> str:
        return format_estimate(value["mean"], value["error"]) if value["error"] > 1e-9 else f"{value['mean']:z.6f}"

    rows = []
    for entry in report["spectrum"]:
        poles = entry["poles"]
        total = entry.get("structure_factor", {"mean": sum(pole["weight"]["mean"] for pole in poles), "error": 0.0})
        strongest = sorted(range(len(poles)), key=lambda index: -poles[index]["weight"]["mean"])[:_PRINTED_POLES]
        cells = [format_value(poles[index][key]) for index in sorted(strongest) for key in ("energy", "weight")]
        momentum = ", ".join(f"{component / math.pi:z.3f}" for component in entry["q"])
        padding = [""] * (2 * _PRINTED_POLES - len(cells))
        rows.append([momentum, format_value(total), str(len(poles)), *cells, *padding])
    print_table(["q / pi", "S(q)", "poles", *["energy", "weight"] * _PRINTED_POLES], rows, justify_right=True)
