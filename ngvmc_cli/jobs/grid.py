"""The grid of a scan: --vary options expanded to overrides and a directory name for each point."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from urllib.parse import quote

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.reader import parse_value

SWEEP_KEY = "sweep"
MAX_POINTS = 10_000
MAX_NAME_LENGTH = 200  # file systems allow 255 bytes
_RANGE = re.compile(r"([+-]?\d{1,18})\s*\.\.\s*([+-]?\d{1,18})")
_DECIMAL = r"\s*([+-]?(?:\d{1,18}\.?\d{0,18}|\.\d{1,18})(?:[eE][+-]?\d{1,2})?)\s*"
_STEPPED_RANGE = re.compile(f"{_DECIMAL}:{_DECIMAL}(?::{_DECIMAL})?")
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|.""", re.DOTALL)


@dataclass(frozen=True)
class GridPoint:
    """One unparsed value for each varied key. In a sweep, SWEEP_KEY has the direction and is not an input key."""

    raw_values: dict[str, str]
    is_in_sweep: bool = False
    predecessor: "GridPoint | None" = field(default=None, repr=False, compare=False)  # the source of its warm start

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={text}" for key, text in self.raw_values.items() if key != SWEEP_KEY or not self.is_in_sweep]

    @property
    def values(self) -> dict[str, object]:
        return {key: parse_value(text) for key, text in self.raw_values.items()}

    @property
    def name(self) -> str:
        """Such as model.j2=0.5,lattice.size=6x6. Percent-encoding prevents path traversal."""
        name = quote(",".join(f"{key}={format_value(value)}" for key, value in self.values.items()), safe="=,+")
        if len(name) > MAX_NAME_LENGTH:
            return f"{name[: MAX_NAME_LENGTH - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        return name

    def find_directory_name(self, existing_names: Mapping[str, str]) -> str:
        """The name of this point's directory, in any order of the keys. `existing_names` is by normalize_name."""
        name = self.name
        if len(name) == MAX_NAME_LENGTH and normalize_name(name) not in existing_names:  # its hash depends on the order
            name = GridPoint(dict(sorted(self.raw_values.items()))).name
        return existing_names.get(normalize_name(name), name)


def normalize_name(name: str) -> str:
    """A point's name without the order and the letter case of its keys."""
    return ",".join(sorted(name.lower().split(",")))


def build_grid(vary: Sequence[str], zipped: bool) -> list[GridPoint]:
    """The Cartesian product, with the last key varying fastest; with `zipped`, the element-wise tuples."""
    axes: dict[str, list[str]] = {}
    for option in vary:
        key, equals, values = option.partition("=")
        key = key.strip()
        if not key or not equals:
            raise InputError(f"--vary {option}: write KEY=VALUES, as in model.j2=0.4,0.5 or sampling.seed=1..8")
        if key in axes:
            raise InputError(f"--vary {key}: this key is varied twice")
        axes[key] = _parse_values(key, values)
    if not axes:
        raise InputError("a scan needs at least one --vary KEY=VALUES")
    lengths = [len(values) for values in axes.values()]
    if zipped and len(set(lengths)) > 1:
        counts = ", ".join(f"{key} has {len(values)}" for key, values in axes.items())
        raise InputError(f"--zip needs the same number of values for each key: {counts}")
    _check_point_count("--vary", lengths[0] if zipped else math.prod(lengths))
    rows = zip(*axes.values(), strict=True) if zipped else itertools.product(*axes.values())
    return [GridPoint(dict(zip(axes, row, strict=True))) for row in rows]


def build_scan_points(vary: Sequence[str], zipped: bool, sweep: str | None, sweep_key: str | None) -> list[GridPoint]:
    """The points of --vary, --zip, --sweep and --along, in the order in which they run."""
    if sweep_key and not sweep:
        raise InputError(f"--along {sweep_key}: this option requires --sweep")
    points = build_grid(vary, zipped)
    return build_sweeps(points, sweep, sweep_key, zipped) if sweep else points


def build_sweeps(points: Sequence[GridPoint], direction: str, key: str | None, zipped: bool) -> list[GridPoint]:
    """Chain the points along `key`, in the order in which they must run. `direction` is up, down or both.

    Up is ascending for numbers, and otherwise the listed order. A zipped grid is a single chain.
    """
    key = _select_sweep_key(points, key, zipped)
    if all(type(point.values[key]) in (int, float) for point in points):
        points = sorted(points, key=lambda point: float(str(point.values[key])))
    chains: dict[tuple[str, ...], list[GridPoint]] = {}
    for point in points:
        other_values = tuple(text for name, text in point.raw_values.items() if name != key and not zipped)
        chains.setdefault(other_values, []).append(point)
    directions = ("up", "down") if direction == "both" else (direction,)
    _check_point_count("--sweep", len(directions) * len(points))
    sweep_points: list[GridPoint] = []
    for chain, name in itertools.product(chains.values(), directions):
        for index, point in enumerate(chain if name == "up" else reversed(chain)):
            predecessor = sweep_points[-1] if index else None
            sweep_points.append(GridPoint(point.raw_values | {SWEEP_KEY: name}, True, predecessor))
    return sweep_points


def _select_sweep_key(points: Sequence[GridPoint], key: str | None, zipped: bool) -> str:
    """`key`, or by default the varied key that is not a seed or a size, or else the size."""
    keys = list(points[0].raw_values)
    if SWEEP_KEY in keys:
        raise InputError(f"--vary {SWEEP_KEY}: this is not an input key")
    if key is not None:
        if matches := [name for name in keys if name.lower() == key.strip().lower()]:
            return matches[0]
        raise InputError(f"--along {key}: this key is not varied; choose from {', '.join(keys)}")
    unseeded = [name for name in keys if name.lower() != "sampling.seed"] or keys
    candidates = [name for name in unseeded if not name.lower().startswith("lattice.")] or unseeded
    if len(candidates) > 1 and not zipped:
        raise InputError(f"--sweep: name its key with --along; choose from {', '.join(candidates)}")
    return candidates[0]


def _parse_values(key: str, text: str) -> list[str]:
    values: list[str] = []
    for entry in _split_entries(text.strip().removesuffix(",")):
        if not entry:
            raise InputError(f"--vary {key}: a value is missing in {text!r}")
        if match := _RANGE.fullmatch(entry):
            first, last = map(int, match.groups())
            if last < first:
                raise InputError(f"--vary {key}: the range {entry} is empty")
            _check_point_count(f"--vary {key}", len(values) + last - first + 1)
            values += map(str, range(first, last + 1))
        elif re.fullmatch(r"[-+\d.\s]*\.\.[-+\d.\s]*", entry):
            raise InputError(
                f"--vary {key}: the bounds of the range {entry} must be whole numbers; or write START:STOP:STEP"
            )
        elif (match := _STEPPED_RANGE.fullmatch(entry)) and not key.lower().startswith("job."):  # 12:00:00 is a time
            values += _expand_stepped_range(key, match, len(values))
        else:
            values.append(entry)
    return values


def _expand_stepped_range(key: str, match: re.Match[str], previous_count: int) -> list[str]:
    """START:STOP:STEP, including STOP where a step reaches it. Decimal arithmetic keeps 0.4 + 3 * 0.05 at 0.55."""
    if match[3] is None:
        raise InputError(f"--vary {key}: the range {match[0]} needs a step, as in 0.4:0.6:0.05")
    start, stop, step = map(Decimal, match.groups())
    if not step or (stop - start) * step < 0:
        raise InputError(f"--vary {key}: the step {match[3]} does not lead from {match[1]} to {match[2]}")
    count = int((stop - start) / step) + 1
    _check_point_count(f"--vary {key}", previous_count + count)
    return [f"{start + index * step:f}" for index in range(count)]


def _split_entries(text: str) -> Iterator[str]:
    """Split at the commas outside brackets and quotes. A TOML parser would reject bare words and ranges."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "," and depth == 0:
            yield text[start : token.start()].strip()
            start = token.end()
    yield text[start:].strip()


def _check_point_count(option: str, point_count: int) -> None:
    if point_count > MAX_POINTS:
        raise InputError(f"{option}: {point_count} points are more than the scan limit of {MAX_POINTS}")


def format_value(value: object) -> str:
    match value:
        case list():
            return "x".join(map(format_value, value))
        case dict():
            return "+".join(f"{key}-{format_value(entry)}" for key, entry in value.items())
        case float():
            return repr(value + 0.0).removesuffix(".0")  # 6.0 and 6 are one point, as are -0.0 and 0
        case _:
            return str(value).lower()
