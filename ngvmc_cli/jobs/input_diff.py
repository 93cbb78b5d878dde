"""Differences between two inputs, and which of them allow a run to resume."""

import json
from pathlib import Path
from typing import Any

import tomli
from pydantic import BaseModel

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.reader import dump_input
from ngvmc_cli.spec.run_options import OptimizeSpec
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.storage.checkpoint import Checkpoint

_NO_EFFECT_PREFIXES = ("job.", "scan.", "sector.", "model.exact_energy")

# The keys that format 1 writes even at their defaults; * is a coupling's name. Saved samples are found by a hash
# of these, so this set must never change.
_FORMAT_1_DEFAULT_KEYS = frozenset(
    {
        *("model.kind", "model.j1", "model.coupling.*.bonds.sites", "model.coupling.*.bonds.factor"),
        *(f"mean_field.{kind}.*.fixed" for kind in ("hopping", "pairing", "field", "angle")),
        *(f"mean_field.{kind}.*.bonds.{key}" for kind in ("hopping", "pairing") for key in ("sites", "factor")),
        *("mean_field.field.*.axis", "correlator.jastrow.values"),
        *(f"correlator.rbm.{key}" for key in ("hidden", "symmetry", "complex", "visible_bias")),
        *("sampling", "sampling.seed", "sampling.sweeps", "sampling.replicas", "sampling.precision"),
    }
)


def flatten_settings(spec: InputSpec) -> dict[str, Any]:
    """Every setting that can affect a numerical result, by dotted key."""
    return _select_effective(tomli.loads(dump_input(spec)))


def get_stable_settings(spec: InputSpec) -> dict[str, Any]:
    """The settings without keys newer than format 1 that have their defaults, so that a new key changes no hash."""
    document = tomli.loads(dump_input(spec))
    _remove_new_defaults(document, spec, "")
    return _select_effective(document)


def _select_effective(document: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in _flatten_table(document).items() if not key.startswith(_NO_EFFECT_PREFIXES)}


def _remove_new_defaults(dumped: Any, value: Any, prefix: str) -> None:
    """Edit `dumped`, the TOML form of `value`, in place."""
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            if name not in dumped:
                continue
            is_default = getattr(value, name) == field.get_default(call_default_factory=True)
            if is_default and prefix + name not in _FORMAT_1_DEFAULT_KEYS:
                del dumped[name]
            else:
                _remove_new_defaults(dumped[name], getattr(value, name), f"{prefix}{name}.")
    elif isinstance(value, dict):
        for name, entry in value.items():
            _remove_new_defaults(dumped[name], entry, f"{prefix}*.")
    elif isinstance(value, tuple):
        for dumped_entry, entry in zip(dumped, value, strict=True):
            _remove_new_defaults(dumped_entry, entry, prefix)


def diff_inputs(old: InputSpec, new: InputSpec) -> dict[str, str]:
    """A `key: old -> new` line for each key that differs."""
    before, after = flatten_settings(old), flatten_settings(new)
    return {
        key: f"{key}: {_format_setting(before.get(key))} -> {_format_setting(after.get(key))}"
        for key in before | after
        if before.get(key) != after.get(key)
    }


def check_resume_compatibility(directory: Path, checkpoint: Checkpoint, spec: InputSpec) -> None:
    """Raises InputError unless `spec` equals or extends the input of `checkpoint`."""
    differences = diff_inputs(checkpoint.spec, spec)
    if spec.optimize.steps is not None and spec.optimize.steps >= checkpoint.step_count:
        differences.pop("optimize.steps", None)
    if _extends_stages(checkpoint.spec.optimize, spec.optimize):
        differences.pop("optimize.stage", None)
    if differences:
        lines = "".join(f"\n  {line}" for line in differences.values())
        raise InputError(
            f"{directory} has {checkpoint.step_count} steps of a run with a different input (saved -> given):{lines}\n"
            "Choose another --out (with --from to keep the parameters), or replace the run with --overwrite."
        )


def _extends_stages(old: OptimizeSpec, new: OptimizeSpec) -> bool:
    """Whether the old stages are a prefix of the new ones, allowing more steps in the last."""
    if not old.stage or len(new.stage) < len(old.stage):
        return False
    *earlier, last = new.stage[: len(old.stage)]
    return (*earlier, last.model_copy(update={"steps": min(last.steps, old.stage[-1].steps)})) == old.stage


def _flatten_table(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= _flatten_table(value, f"{prefix}{key}.") if value else {prefix + key: {}}
        else:
            flat[prefix + key] = value
    return flat


def _format_setting(value: Any) -> str:
    return "(not set)" if value is None else json.dumps(value)
