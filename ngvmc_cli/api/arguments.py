"""Validation of the arguments of the Python interface, and their conversion to those of the jobs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from numpy.typing import ArrayLike

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.reader import format_value, parse_input
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.system.system import System

type PathArgument = str | os.PathLike[str]
type Table = Mapping[str, Any]


def validate_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InputError(f"{name}: must be a path, not {value!r:.80}")
    return Path(value).expanduser()


def _convert_to_toml_types(value: Any, key: str) -> Any:
    """Convert NumPy values and tuples, and write complex numbers as the input's expressions."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): _convert_to_toml_types(entry, f"{key}.{name}") for name, entry in value.items()}
    if isinstance(value, list | tuple | range):
        return [_convert_to_toml_types(entry, f"{key}.{index}") for index, entry in enumerate(value)]
    if isinstance(value, complex):
        return f"{value.real!r}{value.imag:+}j" if value.imag else value.real
    if not isinstance(value, str | int | float):
        raise InputError(f"{key}: must be a number, a string, a boolean, a list or a dict, not {value!r:.80}")
    return value


def convert_operator(operator: object) -> Any:
    """An operator as in a term table of the input, whose complex coefficients are expressions."""
    return _convert_to_toml_types(operator, "operator")


def split_overrides(overrides: Table | None) -> tuple[list[str], list[str]]:
    """The arguments of --set, and of --unset for the keys whose value is None."""
    overrides = {} if overrides is None else overrides
    if not isinstance(overrides, Mapping) or not all(isinstance(key, str) and "=" not in key for key in overrides):
        raise InputError(f'overrides: must map dotted keys to values, as in {{"model.j2": 0.5}}, not {overrides!r:.80}')
    values = {key: _convert_to_toml_types(value, key) for key, value in overrides.items() if value is not None}
    assignments = [f"{key}={format_value(value)}" for key, value in values.items()]
    return assignments, [key for key in overrides if key not in values]


def parse_input_table(table: Table, overrides: Table | None) -> InputSpec:
    """The input that a TOML file with the contents of `table` would give."""
    document = {str(name): _convert_to_toml_types(entry, str(name)) for name, entry in table.items()}
    return parse_input(tomli_w.dumps(document), *split_overrides(overrides), selects_sign_rule=True)


def validate_spins(spins: ArrayLike, system: System) -> np.ndarray:
    """An int8 array of shape (..., N) whose rows are configurations of the model's sector."""
    site_count, up_count = system.lattice.site_count, system.hamiltonian.up_count
    try:
        array = np.asarray(spins)
    except ValueError:
        raise InputError(f"spins: must have shape (..., {site_count}), but its rows differ in length") from None
    if array.shape[-1:] != (site_count,):
        raise InputError(f"spins: must have shape (..., {site_count}), one value for each site, not {array.shape}")
    if array.dtype.kind not in "iuf":
        raise InputError(f"spins: must be the numbers +1 and -1, not of dtype {array.dtype}")
    if (is_invalid := np.abs(array) != 1).any():
        index = np.argwhere(is_invalid)[0].tolist()
        raise InputError(f"spins{index}: must be +1 or -1, which is 2 Sz, not {array[*index]}")
    up_counts = (array > 0).sum(axis=-1)
    if up_count is not None and (is_outside := up_counts != up_count).any():
        index = np.argwhere(is_outside)[0].tolist()
        raise InputError(
            f"spins{index or ''}: has total Sz = {up_counts[*index] - site_count / 2:g}, outside the state's sector, "
            f"model.total_sz = {up_count - site_count / 2:g}"
        )
    parity = system.model.sz_parity
    if parity and (is_outside := (site_count - up_counts) % 2 != (parity == "odd")).any():
        index = np.argwhere(is_outside)[0].tolist()
        raise InputError(
            f"spins{index or ''}: has {site_count - up_counts[*index]} down spins, outside the state's sector, "
            f'model.sz_parity = "{parity}"'
        )
    return array.astype(np.int8)
