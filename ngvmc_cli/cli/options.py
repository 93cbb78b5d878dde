"""Options that several commands share. Nothing here imports more than click, so that --help is quick."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from ngvmc_cli import limits

Command = TypeVar("Command", bound=Callable[..., Any])

PATH_TYPE = click.Path(path_type=Path)


class _DurationType(click.ParamType):
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        from ngvmc_cli.spec.job import parse_duration

        try:
            return parse_duration(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class _NumberType(click.ParamType):
    def __init__(self, number_range: limits.NumberRange) -> None:
        self.name, self._range = "n" if number_range.is_integer else "number", number_range

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._range.parse_number(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def make_integer_type(minimum: int, maximum: int) -> click.ParamType:
    return _NumberType(limits.NumberRange(minimum, maximum))


def _combine_options(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


input_argument = click.argument("input_path", metavar="INPUT", type=PATH_TYPE)
override_options = _combine_options(
    click.option(
        "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override an input key by its dotted name."
    ),
    click.option("--unset", "removed_keys", multiple=True, metavar="KEY", help="Remove an input key or table."),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on standard output.")
threads_option = click.option(
    "--threads",
    type=_NumberType(limits.THREAD_RANGE),
    help="Computing threads of each rank.  [default: the allocated cores]",
)
device_option = click.option(
    "--device",
    type=click.Choice(limits.DEVICES, case_sensitive=False),
    default="cpu",
    show_default=True,
    help="Where projected pair states are evaluated. With cuda, each rank takes one GPU.",
)
time_limit_option = click.option(
    "--time-limit", type=_DurationType(), help="Save and exit with status 75 after this long: 90s, 30m or 12:00:00."
)
out_option = click.option(
    "--out", type=PATH_TYPE, metavar="DIR", help="Output directory.  [default: runs/<input name>]"
)
warm_start_option = click.option(
    "--from", "warm_start", type=PATH_TYPE, metavar="CHECKPOINT", help="Start a new run from these parameters."
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an existing run and its results.")
full_sum_option = click.option(
    "--full-sum", is_flag=True, help="Sum over all configurations, with no noise (small clusters)."
)
sample_options = _combine_options(
    click.option("--samples", type=_NumberType(limits.SAMPLE_RANGE), help="Samples to measure."),
    click.option("--error", type=_NumberType(limits.ERROR_RANGE), help="Target error of the energy per site."),
    click.option("--seed", type=_NumberType(limits.SEED_RANGE), help="Seed of the measuring chains."),
)
lanczos_option = click.option(
    "--lanczos", type=_NumberType(limits.LANCZOS_RANGE), default=0, help="Lanczos steps on the state: 1 or 2."
)
vary_options = _combine_options(
    click.option(
        "--vary",
        multiple=True,
        metavar="KEY=VALUES",
        help="Values of a key: 1,2,4 or [6,6],[8,8] or a range, 1..40 or 0.4:0.6:0.05.",
    ),
    click.option("--zip", "zipped", is_flag=True, help="Pair the values element-wise, not in every combination."),
    click.option(
        "--sweep",
        type=click.Choice(["up", "down", "both"], case_sensitive=False),
        help="Start each point from the previous one, in ascending or descending order of a key.",
    ),
    click.option("--along", "sweep_key", metavar="KEY", help="The key of --sweep.  [default: the varied coupling]"),
)
