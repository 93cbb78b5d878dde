import numpy as np
import pytest

from ngvmc_cli.errors import InputError
from ngvmc_cli.system.symmetry import build_symmetry_group
from ngvmc_cli.system.system import build_system
from tests.inputs import make_heisenberg_spec

FULL_SYMMETRY = "correlator.rbm.symmetry=full"
STRIPES = "model={j1=1, coupling.a={value=1, bonds=[{vector=[1,0]}]}}"
CORNERS = (
    "model={j1=1, coupling.a={value=1, bonds=["
    "{vector=[1,0], pattern=[[1,0],[0,0]]}, {vector=[0,1], pattern=[[2,0],[0,0]]}]}}"
)
SHASTRY_SUTHERLAND = (
    "model={j1=1, coupling.a={value=2, bonds=["
    "{vector=[1,1], pattern=[[1,0],[0,0]]}, {vector=[1,-1], pattern=[[0,0],[1,0]]}]}}"
)


def build_group_and_system(kind, size, *overrides):
    spec = make_heisenberg_spec(kind, size, "correlator.rbm.hidden=1", *overrides)
    system = build_system(spec)
    return build_symmetry_group(system, spec.correlator.rbm), system


@pytest.mark.parametrize(
    ("kind", "size", "overrides", "order"),
    [
        ("chain", [8], ["correlator.rbm.symmetry=none"], 1),
        ("chain", [8], [FULL_SYMMETRY], 16),
        ("chain", [8], [FULL_SYMMETRY, "lattice.boundary=open"], 2),
        ("square", [4, 4], [], 16),
        ("square", [4, 4], [FULL_SYMMETRY], 128),
        ("square", [2, 2], [FULL_SYMMETRY], 8),
        ("square", [6, 4], [FULL_SYMMETRY], 96),
        ("square", [4, 4], ["correlator.rbm.cell=[2,1]"], 8),
        ("square", [4, 4], ["correlator.rbm.cell=[2,1]", FULL_SYMMETRY], 32),
        ("square", [4, 4], [FULL_SYMMETRY, STRIPES], 64),
        ("square", [4, 4], [FULL_SYMMETRY, SHASTRY_SUTHERLAND, "correlator.rbm.cell=[2,2]"], 32),
        ("square", [4, 4], [FULL_SYMMETRY, "lattice.boundary=[open,open]"], 8),
        ("square", [5, 4], [FULL_SYMMETRY, "lattice.boundary=[open,periodic]"], 16),
        ("square", [[4, 2], [-2, 4]], [FULL_SYMMETRY], 80),
        ("triangular", [4, 4], [FULL_SYMMETRY], 192),
        ("triangular", [[4, 2], [-2, 6]], [FULL_SYMMETRY], 168),
        ("honeycomb", [3, 3], [FULL_SYMMETRY], 108),
        ("kagome", [4, 4], [FULL_SYMMETRY], 192),
    ],
)
def test_group_is_closed_and_preserves_bonds(kind, size, overrides, order):
    group, system = build_group_and_system(kind, size, *overrides)
    elements = {element.tobytes() for element in group}
    assert len(group) == len(elements) == order
    np.testing.assert_array_equal(group[0], np.arange(system.lattice.site_count))
    bonds = dict(zip(map(frozenset, system.hamiltonian.pairs.tolist()), system.hamiltonian.zz, strict=True))
    for element in group:
        assert {product.tobytes() for product in element[group]} == elements
        assert {frozenset(element[list(pair)].tolist()): strength for pair, strength in bonds.items()} == bonds


def test_group_order_varies_point_operation_fastest_then_a1():
    group, _ = build_group_and_system("square", [4, 4], FULL_SYMMETRY)
    np.testing.assert_array_equal(group[:, 0], np.repeat(np.arange(16), 8))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([SHASTRY_SUTHERLAND], r"do not repeat .* use cell = \[2, 2\]"),
        (["correlator.rbm.cell=[3,1]"], "do not tile"),
        (["lattice.boundary=[open,open]", "correlator.rbm.symmetry=translations"], "has no translations"),
        ([CORNERS, FULL_SYMMETRY, "correlator.rbm.cell=[2,2]"], "no rotation or mirror"),
    ],
)
def test_absent_symmetry_is_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        build_group_and_system("square", [4, 4], *overrides)
