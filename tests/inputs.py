"""Input builders and directories shared by the tests."""

from pathlib import Path

from ngvmc_cli.spec.reader import parse_input
from ngvmc_cli.states.mean_field import build_mean_field
from ngvmc_cli.states.signs import resolve_signs
from ngvmc_cli.system.system import build_system

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "inputs"
CASES_DIRECTORY = Path(__file__).parent / "cases"


def make_heisenberg_spec(kind, size, *overrides, removed_keys=()):
    """The Heisenberg model on a cluster, with overrides. A size with rows is a supercell."""
    key = "supercell" if isinstance(size[0], list) else "size"
    return parse_input(f'[lattice]\nkind = "{kind}"\n{key} = {size}\n[model]\n', overrides, removed_keys)


def build_mean_field_and_system(spec):
    """The mean field and the system of an input."""
    system = build_system(spec)
    return build_mean_field(resolve_signs(spec, system), system), system
