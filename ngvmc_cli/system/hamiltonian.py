"""The spin Hamiltonian as one table of bonds.

H = sum over pairs of [exchange (SxSx + SySy) + zz SzSz] - transverse_field sum Sx
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.couplings import Bond
from ngvmc_cli.spec.schema import ModelSpec
from ngvmc_cli.system.bonds import expand_bond
from ngvmc_cli.system.crystal import FloatArray, IntArray
from ngvmc_cli.system.lattice import IndexArray, Lattice


@dataclass(frozen=True, eq=False)
class Hamiltonian:
    pairs: IndexArray  # (B, 2) with i < j, sorted; bonds on the same pair are summed
    exchange: FloatArray
    zz: FloatArray
    transverse_field: float
    up_count: int | None  # None when Sz is not conserved


class NamedBonds(NamedTuple):
    """The bonds of one shell or custom coupling, before bonds on the same pair are summed."""

    name: str
    value: float
    anisotropy: float | None
    pairs: IntArray
    weight: FloatArray


def iter_named_bonds(lattice: Lattice, model: ModelSpec) -> Iterator[NamedBonds]:
    for shell, value in model.shells.items():
        entries = [
            (f"model.j{shell}", Bond(vector=end[: lattice.dimension], sites=(start.basis, end.basis)))
            for start, end in lattice.crystal.get_shell_bonds(shell)
        ]
        yield NamedBonds(f"j{shell}", value, model.anisotropy, *_expand_bonds(lattice, entries))
    for name, coupling in sorted(model.coupling.items()):
        entries = [(f"model.coupling.{name}.bonds.{index}", bond) for index, bond in enumerate(coupling.bonds)]
        anisotropy = model.anisotropy if coupling.anisotropy is None else coupling.anisotropy
        yield NamedBonds(name, coupling.value, anisotropy, *_expand_bonds(lattice, entries))


def build_hamiltonian(lattice: Lattice, model: ModelSpec) -> Hamiltonian:
    in_plane = 0.0 if model.kind == "ising" else 1.0
    keys, strengths = [np.zeros(0, np.int64)], [np.zeros((0, 2))]
    for bonds in iter_named_bonds(lattice, model):
        zz_ratio = float(model.kind != "xy") if bonds.anisotropy is None else bonds.anisotropy
        keys.append(bonds.pairs.min(axis=1) * lattice.site_count + bonds.pairs.max(axis=1))
        strengths.append(np.outer(bonds.value * bonds.weight, [in_plane, zz_ratio]))
    pair_keys, pair_indices = np.unique(np.concatenate(keys), return_inverse=True)
    total = np.zeros((len(pair_keys), 2))
    np.add.at(total, pair_indices, np.concatenate(strengths))
    is_nonzero = total.any(axis=1)
    if not is_nonzero.any() and not model.transverse_field:
        raise InputError("model: no coupling acts on this cluster, so the Hamiltonian is zero")
    return Hamiltonian(
        pairs=np.stack(np.divmod(pair_keys[is_nonzero], lattice.site_count), axis=1).astype(np.int32),
        exchange=np.ascontiguousarray(total[is_nonzero, 0]),
        zz=np.ascontiguousarray(total[is_nonzero, 1]),
        transverse_field=model.transverse_field or 0.0,
        up_count=None if model.total_sz is None else round(lattice.site_count / 2 + model.total_sz),
    )


def _expand_bonds(lattice: Lattice, entries: list[tuple[str, Bond]]) -> tuple[IntArray, FloatArray]:
    pairs, weights = [], []
    for key, bond in entries:
        if bond.is_on_site:
            raise InputError(f"{key}: joins a site to itself; give a vector or two different sites")
        instances = expand_bond(lattice, bond, key)
        if (np.abs(instances.weight.imag) > 1e-14 * np.abs(instances.weight)).any():
            raise InputError(f"{key}: the factor and pattern of a spin coupling must be real")
        pairs.append(np.stack([instances.start, instances.end], axis=1))
        weights.append(instances.weight.real)
    return np.concatenate(pairs), np.concatenate(weights)
