"""Schema validation: normalizes keys and values, and formats the first pydantic error as one message."""

import difflib
import re
from collections.abc import Iterable, Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.couplings import MeanFieldSpec
from ngvmc_cli.spec.lattices import UNIT_CELLS
from ngvmc_cli.spec.schema import SHELL_KEY, InputSpec, LatticeSpec, ModelSpec

Model = TypeVar("Model", bound=BaseModel)
KeyPath = tuple[str, ...]

# Valid keys that are not fields of the schema.
_EXTRA_KEYS: dict[type, tuple[str, ...]] = {MeanFieldSpec: ("ansatz",), ModelSpec: ("j2", "j3")}
_RUN_TABLES = ("sampling.", "optimize.", "job.")
# Physics that has another key here. Spelling alone would suggest a different quantity.
_MODEL_SYNONYMS = {
    "magnetic_field": ("field", "h", "b", "hx", "hy", "hz", "h_x", "h_y", "h_z", "zeeman", "longitudinal_field"),
    "chirality": ("chi", "jchi", "j_chi", "scalar_chirality"),
    "ring_exchange": ("ring", "jring", "j_ring", "cyclic_exchange"),
    "dm": ("dmi", "dz", "dzyaloshinskii_moriya"),
    "anisotropy": ("delta", "jz"),
    "total_sz": ("sz", "magnetization", "magnetisation"),
    "term": ("operator", "sites", "value", "pattern"),
}


def normalize_key(text: str) -> str:
    """Return the canonical form of a key or choice: lower case, with underscores for hyphens and spaces."""
    return re.sub(r"[-\s]", "_", text.strip().lower())


def find_closest_match(text: str, candidates: Iterable[str]) -> str:
    """Return the candidate that is most similar to `text`."""
    return difflib.get_close_matches(normalize_key(text), list(candidates), n=1, cutoff=0)[0]


def match_choice(text: object, choices: Iterable[str], key: str) -> str:
    """Return the choice that equals `text` after normalization, or raise an InputError that names `key`."""
    choice_by_key = {normalize_key(choice): choice for choice in choices}
    if isinstance(text, str) and normalize_key(text) in choice_by_key:
        return choice_by_key[normalize_key(text)]
    matches = difflib.get_close_matches(normalize_key(str(text)), choice_by_key, n=1)
    hint = f"; did you mean {matches[0]}?" if matches else ""
    raise InputError(f"{key}: must be one of {', '.join(choice_by_key.values())}, not {text!r}{hint}")


def validate_table(schema: type[Model], document: object, path: KeyPath = ()) -> Model:
    """Validate `document` against `schema`. `path` is the table's key path, for error messages."""
    try:
        return schema.model_validate(_normalize_value(document, schema, path))
    except ValidationError as error:
        raise InputError(_format_error(error.errors()[0], path)) from None


def _list_allowed_types(annotation: Any) -> list[Any]:
    """Flatten Annotated and unions to their member types, excluding None."""
    if get_origin(annotation) is Annotated:
        return _list_allowed_types(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [leaf_type for member in get_args(annotation) for leaf_type in _list_allowed_types(member)]
    return [] if annotation is NoneType else [annotation]


def _is_table(annotation: Any) -> bool:
    return get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _normalize_value(value: Any, annotation: Any, path: KeyPath) -> Any:
    allowed = _list_allowed_types(annotation)
    key = ".".join(path)
    if isinstance(value, bool) and set(allowed) <= {int, float, str} and allowed != [str]:
        raise InputError(f"{key}: must be a number, not {str(value).lower()}")
    if len(allowed) != 1:
        return value
    expected, origin, arguments = allowed[0], get_origin(allowed[0]), get_args(allowed[0])
    if _is_table(expected) or origin is dict:
        if not isinstance(value, dict):
            raise InputError(f"{key}: must be a table, not {value!r}")
        if origin is dict:
            return {name: _normalize_value(entry, arguments[1], (*path, name)) for name, entry in value.items()}
        return _normalize_table(value, expected, path)
    if origin is tuple:
        if not isinstance(value, list) and path[-1].isdecimal():
            return value  # a scalar is wrapped in a list only at the top level, never as a row
        entries = value if isinstance(value, list) else [value]
        return [_normalize_value(entry, arguments[0], (*path, str(index))) for index, entry in enumerate(entries)]
    if origin is Literal and all(isinstance(choice, str) for choice in arguments):
        return match_choice(value, arguments, key)
    return value


def _normalize_table(table: dict[str, Any], schema: type[BaseModel], path: KeyPath) -> dict[str, Any]:
    normalized: dict[str, Any] = {}
    scalar_keys = [normalize_key(key) for key, value in table.items() if not isinstance(value, list)]
    for raw_key, value in table.items():
        key = normalize_key(raw_key)
        if key in normalized:
            raise InputError(f"{'.'.join((*path, key))}: is given twice, in different spellings")
        if key in schema.model_fields:
            normalized[key] = _normalize_value(value, schema.model_fields[key].annotation, (*path, key))
        elif schema is ModelSpec and SHELL_KEY.fullmatch(key):
            normalized[key] = _normalize_value(value, float, (*path, key))
        else:
            raise InputError(f"{'.'.join((*path, raw_key))}: unknown key; {_suggest_key(key, schema, path)}")
    if schema is LatticeSpec and "size" in scalar_keys:  # one length for every axis
        unit_cell = UNIT_CELLS.get(str(normalized.get("kind")).strip().lower())
        normalized["size"] *= len(unit_cell.vectors if unit_cell else normalized.get("vectors") or [0])
    return normalized


def _list_keys(schema: type[BaseModel]) -> tuple[str, ...]:
    return (*schema.model_fields, *_EXTRA_KEYS.get(schema, ()))


def _iter_key_paths(schema: type[BaseModel], path: KeyPath = ()) -> Iterator[KeyPath]:
    yield from ((*path, key) for key in _list_keys(schema))
    for key, field in schema.model_fields.items():
        for table in filter(_is_table, _list_allowed_types(field.annotation)):
            yield from _iter_key_paths(table, (*path, key))


def _suggest_key(key: str, schema: type[BaseModel], path: KeyPath) -> str:
    other_paths = [".".join(other) for other in _iter_key_paths(InputSpec) if other[-1] == key]
    if schema is ModelSpec and not any(other.startswith(_RUN_TABLES) for other in other_paths):
        return _suggest_model_key(key)
    if schema is InputSpec:
        other_paths = [f"model.{name}" for name, keys in _MODEL_SYNONYMS.items() if key in keys] + other_paths
    if other_paths and not difflib.get_close_matches(key, _list_keys(schema), cutoff=0.8):
        return f"did you mean {' or '.join(other_paths)}?"
    return f"the nearest valid one is {'.'.join((*path, find_closest_match(key, _list_keys(schema))))}"


def _suggest_model_key(key: str) -> str:
    """Name one key only for a synonym or a misspelling. A key of the variational state is never suggested."""
    keys = _list_keys(ModelSpec)
    matches = [name for name, synonyms in _MODEL_SYNONYMS.items() if key in synonyms]
    if matches := matches or difflib.get_close_matches(key, keys, n=1, cutoff=0.75):
        return f"the nearest valid one is model.{matches[0]}"
    return f"the keys of [model] are {', '.join(sorted(keys))}"


def _format_error(error: Any, path: KeyPath) -> str:
    key = ".".join((*path, *(str(part) for part in error["loc"] if part != "[key]")))
    if error["type"] == "missing":
        return f"{key}: is missing"
    if error["type"] == "value_error":
        cause = str(error["ctx"]["error"])
        return cause if cause.startswith(f"{key}.") or not key else f"{key}: {cause}"
    if error["type"] == "tuple_type":
        return f"{key}: must be a list, not {error['input']!r:.80}"
    cause = error["msg"].replace("Input should", "must").replace("Tuple should", "must")
    cause = cause.replace(" after validation", "")
    return f"{key}: {cause}" if error["type"].startswith("too_") else f"{key}: {cause} (got {error['input']!r:.80})"
