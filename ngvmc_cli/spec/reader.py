"""Input parsing (TOML, --unset and --set, preset expansion, schema validation) and serialization."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import tomli
import tomli_w

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.couplings import COUPLING_KINDS
from ngvmc_cli.spec.energy_scale import check_energy_scale
from ngvmc_cli.spec.presets import PRESETS, Document, build_preset_table
from ngvmc_cli.spec.provenance import Provenance
from ngvmc_cli.spec.schema import InputSpec, LatticeSpec, ModelSpec
from ngvmc_cli.spec.toml_syntax import describe_syntax_error
from ngvmc_cli.spec.validation import find_closest_match, match_choice, normalize_key, validate_table

MAX_INPUT_CHARACTERS = 2**20
_KEEP_EMPTY_TABLES = ("projection", "pair_product")  # they have an effect even when empty


def read_input(path: str | Path, overrides: Sequence[str] = (), removed_keys: Sequence[str] = ()) -> InputSpec:
    """Parse an input file, remove the keys in `removed_keys` and apply the `KEY=VALUE` overrides in `overrides`."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_INPUT_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text; an input is a TOML file saved as UTF-8") from None
    if len(text) > MAX_INPUT_CHARACTERS:
        raise InputError(f"{path}: is larger than 1 MiB, the limit for an input")
    return _resolve_document(_parse_toml(text, str(path)), overrides, removed_keys, selects_sign_rule=True)


def parse_input(
    text: str, overrides: Sequence[str] = (), removed_keys: Sequence[str] = (), selects_sign_rule: bool = False
) -> InputSpec:
    """Parse TOML text, remove the keys in `removed_keys` and apply the `KEY=VALUE` overrides in `overrides`.

    By default the text is a checkpoint's, whose state has no sign rule unless `correlator.sign_rule` gives one. Pass
    `selects_sign_rule` for a text that a user wrote.
    """
    return _resolve_document(_parse_toml(text, "the input"), overrides, removed_keys, selects_sign_rule)


def dump_input(spec: InputSpec) -> str:
    """Serialize to TOML with presets and defaults expanded. Parsing the result gives an equal spec."""
    document = spec.model_dump(exclude_none=True)
    for table in (document["model"], document.get("mean_field", {}), document):
        for key in [key for key, value in table.items() if value == {} and key not in _KEEP_EMPTY_TABLES]:
            del table[key]
    return "\n".join(_format_sections(document, ()))


def parse_value(text: str) -> object:
    """Parse a TOML value, an unquoted string, or a flat array of either."""
    text = text.strip()
    try:
        (value,) = tomli.loads(f"value = {text}").values()
    except (ValueError, RecursionError):
        if text.startswith("[") and text.endswith("]") and "[" not in text[1:]:
            return [parse_value(entry) for entry in text[1:-1].split(",")]
        return text
    return value


def _format_sections(table: Document, path: tuple[str, ...]) -> list[str]:
    """Format one TOML section for each table, with inline lists and one bond on each line."""
    lines = [
        f"{_format_key(key)} = {format_value(value)}\n" for key, value in table.items() if not isinstance(value, dict)
    ]
    blocks = [f"[{'.'.join(map(_format_key, path))}]\n{''.join(lines)}"] if lines or not table else []
    for key, value in table.items():
        if isinstance(value, dict):
            blocks += _format_sections(value, (*path, key))
    return blocks


def _format_key(key: str) -> str:
    return tomli_w.dumps({key: 0}).removesuffix(" = 0\n")


def format_value(value: Any) -> str:
    """An inline TOML value, the inverse of `parse_value`."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_format_key(key)} = {format_value(entry)}" for key, entry in value.items()) + " }"
    if not isinstance(value, list | tuple):
        return tomli_w.dumps({"value": value}).removeprefix("value = ").removesuffix("\n")
    if value and isinstance(value[0], dict):
        return "[\n" + "".join(f"  {format_value(entry)},\n" for entry in value) + "]"
    return f"[{', '.join(map(format_value, value))}]"


def _parse_toml(text: str, source: str) -> Document:
    try:
        return tomli.loads(text.replace("\N{NO-BREAK SPACE}", " "))  # as pasted from a web page
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}: {describe_syntax_error(text, error)}") from None


def _resolve_document(
    document: Document, overrides: Sequence[str], removed_keys: Sequence[str], selects_sign_rule: bool
) -> InputSpec:
    assignments = [_parse_assignment(text) for text in overrides]
    removals = [_parse_key_path(key, f"--unset {key}") for key in removed_keys]
    original_system = _copy_system_tables(document)
    was_removed = [_remove_path(document, path) for path in removals]
    # The preset depends on the lattice and the model, so overrides of its couplings are applied after its expansion.
    for path, value in assignments:
        if not _is_coupling_path(path):
            _assign_path(document, path, value)
    sets_exact_energy = any("exact_energy" in normalize_key(text) for text in overrides)
    is_system_changed = _copy_system_tables(document) != original_system
    if is_system_changed and not sets_exact_energy:
        _remove_path(document, ["model", "exact_energy"])  # it is valid only for the original lattice and model
    typed_keys = _list_dotted_keys(document)
    for path, value in assignments:
        typed_keys += _list_dotted_keys({".".join(path): value})
    typed_keys += [".".join(path) for path in removals if _is_coupling_path(path)]
    preset_name, preset = _pop_preset(document)
    if preset:
        for index, path in enumerate(removals):
            if len(path) > 1:
                was_removed[index] |= _remove_path(preset, path)
        document = _merge_tables(preset, document)
    for path, value in assignments:
        if _is_coupling_path(path):
            _assign_path(document, path, value)
    for key, was_found in zip(removed_keys, was_removed, strict=True):
        if not was_found:
            existing_keys = list(_list_dotted_keys(document))
            hint = f"; the nearest is {find_closest_match(key, existing_keys)}" if existing_keys else ""
            raise InputError(f"--unset {key}: the input has no such key{hint}")
    provenance = Provenance(preset_name, frozenset(map(normalize_key, typed_keys)), selects_sign_rule)
    spec = validate_table(InputSpec, document).replace_provenance(provenance)
    if selects_sign_rule or is_system_changed:  # version 0.1.0 stored runs of any scale
        check_energy_scale(spec)
    return spec


def _copy_system_tables(document: Document) -> list[object]:
    """Copy [lattice] and [model], which define the physical system."""
    return [deepcopy(document.get(_find_key(document, key))) for key in ("lattice", "model")]


def _pop_preset(document: Document) -> tuple[str | None, Document]:
    """Remove `mean_field.ansatz` from `document`, and return the preset's name and its expansion."""
    mean_field = document.get(_find_key(document, "mean_field"))
    if not isinstance(mean_field, dict) or _find_key(mean_field, "ansatz") not in mean_field:
        return None, {}
    name = match_choice(mean_field.pop(_find_key(mean_field, "ansatz")), PRESETS, "mean_field.ansatz")
    lattice, model = (document.get(_find_key(document, key)) for key in ("lattice", "model"))
    if lattice is None or model is None:
        return None, {}  # the schema names the missing or mistyped table
    lattice_spec = validate_table(LatticeSpec, lattice, ("lattice",))
    preset = build_preset_table(name, lattice_spec, validate_table(ModelSpec, model, ("model",)))
    return name, {"mean_field": tomli.loads(tomli_w.dumps(preset))}  # a copy, as overrides edit its lists


def _is_coupling_path(path: list[str]) -> bool:
    return len(path) > 1 and normalize_key(path[0]) == "mean_field" and normalize_key(path[1]) in COUPLING_KINDS


def _parse_key_path(key: str, option: str) -> list[str]:
    path = [part.strip() for part in key.split(".")]
    if not all(path) or len(path) > 16:
        raise InputError(f"{option}: needs a dotted key, such as model.j2")
    return path


def _parse_assignment(text: str) -> tuple[list[str], object]:
    key, _, value = text.partition("=")
    if not value.strip():
        raise InputError(f"--set {text}: needs KEY=VALUE, such as model.j2=0.5")
    return _parse_key_path(key, f"--set {text}"), parse_value(value)


def _find_key(table: Document, key: str) -> str:
    """Return the key of `table` that equals `key` after normalization, or `key` if there is none."""
    return key if key in table else next((name for name in table if normalize_key(name) == normalize_key(key)), key)


def _find_subscript(container: object, part: str) -> Any:
    """Convert one component of a dotted key to a dict key or a list index of `container`. None if invalid."""
    if isinstance(container, dict):
        return _find_key(container, part)
    if isinstance(container, list) and part in map(str, range(len(container))):
        return int(part)
    return None


def _assign_path(document: Document, path: list[str], value: object) -> None:
    container: Any = document
    for depth, part in enumerate(path):
        subscript = _find_subscript(container, part)
        if subscript is None:
            kind = f"a list of {len(container)}, counted from 0" if isinstance(container, list) else "not a table"
            raise InputError(f"--set {'.'.join(path)}: {'.'.join(path[:depth])} is {kind}")
        if isinstance(container, dict):
            container.setdefault(subscript, {})
        if depth == len(path) - 1:
            container[subscript] = _merge_tables(container[subscript], value)
        container = container[subscript]


def _remove_path(container: Any, path: list[str]) -> bool:
    subscript = _find_subscript(container, path[0])
    if subscript is None or (isinstance(container, dict) and subscript not in container):
        return False
    if len(path) > 1:
        return _remove_path(container[subscript], path[1:])
    del container[subscript]
    return True


def _merge_tables(base: Any, override: Any) -> Any:
    """Merge tables recursively. Any other value is replaced by `override`."""
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    result, merged_keys = dict(base), set()
    for raw_key, value in override.items():
        key = _find_key(base, raw_key)
        if key in merged_keys:
            raise InputError(f"{key}: is given twice, in different spellings")
        if key != raw_key and isinstance(value, dict) and _find_key(value, "bonds") in value:
            raise InputError(f"{raw_key}: differs from the coupling {key} only in letter case; use {key} or rename it")
        merged_keys.add(key)
        result[key] = _merge_tables(base.get(key), value)
    return result


def _list_dotted_keys(table: Document) -> list[str]:
    keys = list(table)
    for key, value in table.items():
        if isinstance(value, dict):
            keys += [f"{key}.{inner}" for inner in _list_dotted_keys(value)]
    return keys
