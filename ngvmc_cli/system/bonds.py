"""Expansion of a bond entry of the input to its translates on a cluster."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.couplings import Bond
from ngvmc_cli.spec.numbers import evaluate_expression
from ngvmc_cli.system.crystal import IntArray
from ngvmc_cli.system.lattice import Lattice

ComplexArray = NDArray[np.complex128]


class BondInstances(NamedTuple):
    """The translates of a bond entry that lie in the cluster and have a non-zero weight."""

    start: IntArray
    end: IntArray
    weight: ComplexArray  # factor * pattern
    windings: IntArray  # (bonds, 2): the signed number of boundary crossings along each axis


def get_cell_offset(bond: Bond) -> IntArray:
    """Return `bond.vector`, zero-padded to two components."""
    return np.array((*bond.vector, 0)[:2])


def compute_bond_weights(bond: Bond, cells: IntArray) -> ComplexArray:
    """Return factor * pattern[x % rows][y % columns] for each start cell (x, y) of `cells`, shape (M, 2)."""
    pattern = np.array([[evaluate_expression(entry) for entry in row] for row in bond.pattern or ((1.0,),)])
    return evaluate_expression(bond.factor) * pattern[cells[:, 0] % pattern.shape[0], cells[:, 1] % pattern.shape[1]]


def expand_bond(lattice: Lattice, bond: Bond, key: str) -> BondInstances:
    """Raise an InputError that names `key` if the pattern is incommensurate or the bond wraps to its own start."""
    weight = compute_bond_weights(bond, lattice.cells)
    shape = (len(bond.pattern), len(bond.pattern[0])) if bond.pattern else (1, 1)
    period = np.indices(shape).reshape(2, -1).T
    for edge in lattice.supercell[lattice.is_periodic]:
        if not np.allclose(
            compute_bond_weights(bond, period + edge), compute_bond_weights(bond, period), rtol=1e-12, atol=0
        ):
            raise InputError(
                f"{key}.pattern: its period of {list(shape[: lattice.dimension])} cells does not fit the cluster, "
                f"which repeats after {edge[: lattice.dimension].tolist()}; use multiples of the period"
            )
    start = np.arange(lattice.cell_count) * lattice.basis_site_count + bond.sites[0]
    end, windings = lattice.locate_sites(lattice.cells + get_cell_offset(bond), bond.sites[1])
    is_present = (end >= 0) & (weight != 0)
    if not bond.is_on_site and (start == end)[is_present].any():
        raise InputError(
            f"{key}: the vector {list(bond.vector)} wraps around the cluster and joins a site to itself; "
            "use a larger cluster or an open boundary"
        )
    return BondInstances(start[is_present], end[is_present], weight[is_present], windings[is_present])
