"""The inputs of a gap run's states: the ground state's, with the tables that it omits, and one for each sector."""

from collections.abc import Sequence
from pathlib import Path

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.projection import ProjectionSpec
from ngvmc_cli.spec.reader import read_input
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.spec.validation import normalize_key
from ngvmc_cli.states.ansatz import Ansatz
from ngvmc_cli.system.sectors import list_sectors
from ngvmc_cli.system.system import build_system

GROUND_NAME = "ground"


def read_gap_input(path: Path, overrides: Sequence[str], removed_keys: Sequence[str]) -> InputSpec:
    """The input with [projection], [pair_product] and [correlator.rbm], unless `removed_keys` names the table.

    A state with less freedom has no weight in most sectors, and the errors of unlike states do not cancel in a gap.
    """
    names = ("projection", "pair_product", "correlator.rbm")
    removals = {key: name for key in removed_keys for name in names if normalize_key(key) == normalize_key(name)}
    other_removed_keys = [key for key in removed_keys if key not in removals]
    spec = read_input(path, overrides, other_removed_keys)
    tables = dict(zip(names, (spec.projection, spec.pair_product, spec.correlator.rbm), strict=True))
    if spec.mean_field is None:
        del tables["pair_product"]
    additions = [f"{name}={{}}" for name, table in tables.items() if table is None and name not in removals.values()]
    return read_input(
        path, [*additions, *overrides], [*other_removed_keys, *(k for k in removals if tables.get(removals[k]))]
    )


def select_sector_names(spec: InputSpec, requested_names: Sequence[str]) -> list[str]:
    """The table names that `requested_names` refer to, or all of them if it is empty."""
    if not spec.sector:
        raise InputError(
            "sector: the input has no [sector.NAME] table; add one for each excited state, such as [sector.triplet] "
            'with momentum = ["pi", "pi"] and spin_parity = "odd"'
        )
    spellings = {normalize_key(name): name for name in spec.sector}
    for name in requested_names:
        if normalize_key(name) not in spellings:
            raise InputError(f"--sector {name}: the input has no such table; choose from {', '.join(spec.sector)}")
    names = [name if name in spec.sector else spellings[normalize_key(name)] for name in requested_names or spec.sector]
    if GROUND_NAME in map(normalize_key, names):
        raise InputError(f"sector.{GROUND_NAME}: the name is reserved for the sector of [projection]; rename it")
    return list(dict.fromkeys(names))


def build_sector_input(spec: InputSpec, ground: Ansatz, name: str) -> InputSpec:
    """The ground state's input in the sector `name` of `spec`.

    At the ground state's Sz, "auto" keeps its quantum number where it can. Another Sz gets its own mean field.
    """
    sector, key = spec.sector[name], f"sector.{name}"
    has_same_sz = sector.total_sz in (None, ground.system.total_sz)
    if not has_same_sz and ground.system.total_sz is None:
        raise InputError(f"{key}.total_sz: the model does not conserve Sz; remove the key")
    base = ground.spec if has_same_sz else spec
    model = base.model.model_copy(
        update={"exact_energy": None} | ({} if has_same_sz else {"total_sz": sector.total_sz})
    )
    base = base.model_copy(update={"model": model, "projection": sector.projection, "sector": {}})
    choices = list_sectors(build_system(base), sector.projection, key)
    if not has_same_sz or ground.sector is None:
        return base
    ground_projection = ground.sector.spec
    projection = max(choices, key=lambda choice: _count_equal_keys(choice, ground_projection))
    if _count_equal_keys(projection, ground_projection) == len(projection.model_dump(exclude_none=True)):
        raise InputError(
            f"{key}: contains the ground state ({ground.sector.description.split(';')[0]}), so its gap is zero; "
            "give a key with another value, or set the ground state's sector in [projection]"
        )
    return base.model_copy(update={"projection": projection})


def _count_equal_keys(projection: ProjectionSpec, other: ProjectionSpec) -> int:
    return sum(value == getattr(other, key) for key, value in projection if value is not None)
