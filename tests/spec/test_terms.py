"""Term keys through the whole schema: the sector that follows from them, expansion, and messages."""

import numpy as np
import pytest

from ngvmc_cli.errors import InputError
from ngvmc_cli.exact.state_vector import SpinBasis, apply_hamiltonian
from ngvmc_cli.jobs.input_diff import diff_inputs
from ngvmc_cli.spec.reader import dump_input, parse_input
from ngvmc_cli.states.signs import find_site_signs
from ngvmc_cli.system.space_group import is_sector_symmetry
from ngvmc_cli.system.system import build_system
from tests.inputs import make_heisenberg_spec

TERM = "model.term.a={value=1,operator={xx=1},sites=[[[0,0],[1,0]]]}"


def create_system(*overrides, kind="square", size=(4, 4)):
    return build_system(make_heisenberg_spec(kind, list(size), *overrides))


@pytest.mark.parametrize(
    ("overrides", "up_counts", "is_xxz"),
    [
        (["model.chirality=0.2"], range(8, 9), False),
        (["model.chirality=0"], range(8, 9), True),
        (["model.magnetic_field=[0,0,1]", "model.total_sz=2"], range(10, 11), True),
        (["model.magnetic_field=[1,0,0]"], range(17), False),
        (["model.j1=1", TERM], range(17), False),
        (["model.j1=1", TERM, "model.sz_parity=odd"], range(1, 17, 2), False),
    ],
)
def test_sector_follows_from_the_terms(overrides, up_counts, is_xxz):
    system = create_system(*overrides)
    assert (system.up_counts, system.is_xxz) == (up_counts, is_xxz)


def test_uniform_field_at_fixed_sz_shifts_the_hamiltonian():
    systems = [create_system("model.total_sz=2", f"model.magnetic_field=[0,0,{h}]", size=(4, 2)) for h in (0, 0.7)]
    vector = np.random.default_rng(0).normal(size=SpinBasis(systems[0]).size)
    without_field, with_field = (apply_hamiltonian(system, SpinBasis(system), vector) for system in systems)
    np.testing.assert_allclose(with_field - without_field, -1.4 * vector, atol=1e-12)


@pytest.mark.parametrize(("setting", "expected"), [("model.chirality=1", True), ("model.dm=1", False)])
def test_spin_flip_is_a_symmetry_only_if_every_term_has_it(setting, expected):
    system = create_system(setting, kind="triangular")
    assert is_sector_symmetry(system, np.arange(16), -1) == expected


def test_sign_rule_must_hold_for_every_term():
    assert find_site_signs(create_system("model.q=2")) == find_site_signs(create_system()) is not None
    for setting in ("model.q=-0.5", "model.chirality=0.1", "model.magnetic_field=[1,0,0]"):
        assert find_site_signs(create_system(setting)) is None


def test_expanded_input_has_the_same_operator():
    spec = make_heisenberg_spec("honeycomb", [3, 3], "model={j1=0.1,kitaev=-1,gamma=0.3,magnetic_field=[0.1,0.1,0.1]}")
    text = dump_input(spec.model_copy(update={"model": spec.model.expand_shorthands("honeycomb")}))
    assert "[model.term.gamma_z]" in text and "\nkitaev =" not in text
    assert build_system(parse_input(text)).operator.total.is_close(build_system(spec).operator.total)


def test_sector_tables_do_not_change_the_run():
    spec = make_heisenberg_spec("square", [4, 4], "sector.triplet={total_sz=1}", "sector.auto={}")
    assert parse_input(dump_input(spec)).sector == spec.sector != {}
    assert not diff_inputs(make_heisenberg_spec("square", [4, 4]), spec)


def test_scalar_size_applies_to_every_axis():
    assert make_heisenberg_spec("square", [4, 4], "lattice.size=6").lattice.size == (6, 6)
    assert make_heisenberg_spec("chain", [4], "lattice.size=6").lattice.size == (6,)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.field=1"], r"is model\.magnetic_field$"),
        (["model.h=1"], r"is model\.magnetic_field$"),
        (["model.kitaeev=1"], r"is model\.kitaev$"),
        (["model.hopping=1"], r"the keys of \[model\] are"),
        (["model.magnetic_field=0.5"], r"model\.magnetic_field: needs the three components"),
        (["model.magnetic_field=[0,0,1]"], r"model\.total_sz: is required"),
        (["model.magnetic_field=[1e13,0,0]"], r"model\.magnetic_field: gives a term of size"),
        (["model.j1=1", TERM, "model.term.a.pattern=[[1e13]]"], r"model\.term\.a: gives a term of size"),
        ([TERM], "give j1 too"),
        (["model.kitaev=1"], "give j1 too"),
        (["model.chirality=1", "lattice.size=3"], "9 sites cannot have Sz = 0"),
        (["model.chirality=1", "model.sz_parity=odd"], "Sz itself is conserved"),
        (["model.magnetic_field=[1,0,0]", "model.sz_parity=odd"], r"because model\.magnetic_field changes it"),
        (["sector.a.total_sz=0.5"], r"sector\.a\.total_sz: 16 sites cannot"),
    ],
)
def test_invalid_terms_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        create_system(*overrides)
