"""ngvmc exact."""

from pathlib import Path
from typing import Any

import click

from ngvmc_cli.cli import options
from ngvmc_cli.cli.session import open_session, print_result
from ngvmc_cli.cli.spectrum import path_option, print_spectrum

_MAX_LEVELS = 1000


@click.command()
@options.input_argument
@click.option(
    "--levels",
    "level_count",
    type=options.make_integer_type(1, _MAX_LEVELS),
    help="Also list this many of the sector's lowest levels, with their total spins.",
)
@click.option("--spectrum", "has_spectrum", is_flag=True, help="Also compute the dynamical structure factor.")
@path_option
@options.override_options
@options.threads_option
@options.json_option
def exact(
    input_path: Path,
    level_count: int | None,
    has_spectrum: bool,
    path: str | None,
    overrides: tuple[str, ...],
    removed_keys: tuple[str, ...],
    threads: int | None,
    as_json: bool,
) -> None:
    """Find the exact ground state of a small cluster, in the sector of [projection]."""
    if path is not None and not has_spectrum:
        raise click.UsageError("--path needs --spectrum")
    with open_session(threads) as session:
        from ngvmc_cli.exact.diagonalization import build_exact_report, resolve_sector
        from ngvmc_cli.jobs.measure import describe_system
        from ngvmc_cli.spec.reader import read_input
        from ngvmc_cli.system.system import build_system

        spec, workers = read_input(input_path, overrides, removed_keys), session.workers
        system = build_system(spec)
        if sector := resolve_sector(system, spec):
            session.display.print_message(f"Sector: {sector.description}")
        report = workers.run_on_root(
            lambda: build_exact_report(system, workers.thread_count, sector, level_count, has_spectrum, path)
        )
        report |= describe_system(system, spec.model_copy(update={"projection": sector and sector.spec}))
        print_result(session, report, as_json)
        if not as_json and workers.rank == 0:
            _print_excitations(report)


def _print_excitations(report: dict[str, Any]) -> None:
    from ngvmc_cli.cli.table import print_table

    if levels := report.get("levels"):
        rows = [
            [
                f"{level['energy']:.10g}",
                f"{level['energy'] - levels[0]['energy']:z.8f}",
                "" if level["total_spin"] is None else f"{level['total_spin']:g}",
            ]
            for level in levels
        ]
        print_table(["total energy", "above the lowest", "total spin"], rows)
    if "spectrum" in report:
        print_spectrum(report)
