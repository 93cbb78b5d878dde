"""ngvmc submit."""

from pathlib import Path
from typing import Any

import click

from ngvmc_cli.cli import options
from ngvmc_cli.cli.gap import further_sectors_argument, join_sector_names, sector_option
from ngvmc_cli.cli.spectrum import path_option

_RESOURCE_OPTIONS = ("scheduler", "name", "time", "nodes", "ranks", "threads", "memory", "queue", "account", "launcher")
_OPTION_NAMES = {
    "zipped": "zip",
    "sweep_key": "along",
    "warm_start": "from",
    "full_sum": "full-sum",
    "sector_names": "sector",
}
_COMMANDS = ("optimize", "gap", "scan", "measure", "energy", "correlations", "spectrum")


@click.command()
@options.input_argument
@further_sectors_argument
@click.option(
    "--command",
    type=click.Choice(_COMMANDS, case_sensitive=False),
    help="What the job runs.  [default: optimize; scan with --vary; gap with --sector; measure for a checkpoint]",
)
@click.option("--scheduler", metavar="slurm|pbs", help="[default: the one that is installed, else slurm]")
@click.option("--name", help="Name of the job.  [default: the run directory's name]")
@click.option("--time", metavar="DURATION", help="Walltime limit of each attempt.  [default: 12:00:00]")
@click.option("--nodes", type=options.make_integer_type(1, 100_000), help="[default: 1]")
@click.option(
    "--ranks", type=options.make_integer_type(1, 100_000), help="Total MPI ranks.  [default: one for each node]"
)
@click.option("--threads", type=options.make_integer_type(1, 4096), help="Cores of each rank.  [default: 1]")
@click.option("--memory", help="Memory of each node, such as 4G.")
@click.option("--queue", "--partition", help="Partition or queue.")
@click.option("--account", help="Account to charge.")
@click.option("--launcher", help="Shell command that starts the ranks, instead of srun or mpiexec.")
@options.vary_options
@sector_option
@click.option("--momentum", multiple=True, metavar="NAME", help="As for scan.")
@options.out_option
@options.override_options
@options.sample_options
@options.lanczos_option
@path_option
@options.full_sum_option
@options.warm_start_option
@options.overwrite_option
@options.device_option
@click.option("--dry-run", is_flag=True, help="Print the script, and neither write nor submit it.")
@options.json_option
def submit(
    input_path: Path,
    further_names: tuple[str, ...],
    command: str | None,
    out: Path | None,
    overrides: tuple[str, ...],
    removed_keys: tuple[str, ...],
    dry_run: bool,
    as_json: bool,
    **other_options: Any,
) -> None:
    """Submit a Slurm or PBS job that requeues itself until done.

    Resources come from the input's [job] table, and these options override it. With --vary the job is an array,
    unless it is a --sweep.
    """
    from ngvmc_cli.jobs.submit import SubmitRequest, submit_job
    from ngvmc_cli.storage import files

    other_options["sector_names"] = join_sector_names(other_options["sector_names"], further_names)
    if other_options["device"] == "cpu":
        del other_options["device"]
    set_options = {key: value for key, value in other_options.items() if value or (key == "seed" and value is not None)}
    resources = {key: set_options.pop(key) for key in _RESOURCE_OPTIONS if key in set_options}
    command_options = {_OPTION_NAMES.get(key, key): value for key, value in set_options.items()}
    result = submit_job(
        SubmitRequest(input_path, command, out, overrides, removed_keys, command_options, resources), dry_run
    )
    if as_json:
        click.echo(files.format_json(result))
    elif dry_run:
        click.echo(result["script"], nl=False)
    else:
        click.echo(f"Submitted job {result['job_id']}. Its script and logs are in {result['logs']}")
