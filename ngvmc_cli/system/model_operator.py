"""The model's Hamiltonian as an operator table: its named terms, its sector, and its XXZ part."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.couplings import Bond
from ngvmc_cli.spec.schema import ModelSpec
from ngvmc_cli.spec.terms import TermSpec, expand_operator
from ngvmc_cli.system.bonds import compute_bond_weights, expand_bond
from ngvmc_cli.system.crystal import FloatArray
from ngvmc_cli.system.hamiltonian import iter_named_bonds
from ngvmc_cli.system.lattice import IndexArray, Lattice
from ngvmc_cli.system.operators import (
    IDENTITY,
    LOWER,
    RAISE,
    SZ,
    ConservedQuantity,
    OperatorTable,
    embed_operator,
    find_repeated_sites,
    sum_operators,
)


@dataclass(frozen=True, eq=False)
class ModelOperator:
    total: OperatorTable
    terms: dict[str, OperatorTable]  # by key under [model], as "j2", "coupling.d" or "term.dm"; their sum is total


class XxzSplit(NamedTuple):
    """H = sum over pairs of [exchange (SxSx + SySy) + zz SzSz] - transverse_field sum Sx + remainder."""

    pairs: IndexArray  # (B, 2) with i < j, sorted
    exchange: FloatArray
    zz: FloatArray
    transverse_field: float
    remainder: OperatorTable


def build_model_operator(lattice: Lattice, model: ModelSpec) -> ModelOperator:
    terms = {}
    in_plane = 0.0 if model.kind == "ising" else 0.5
    for index, bonds in enumerate(iter_named_bonds(lattice, model)):
        name = bonds.name if index < len(model.shells) else f"coupling.{bonds.name}"
        zz_ratio = float(model.kind != "xy") if bonds.anisotropy is None else bonds.anisotropy
        strings = {"+-": in_plane, "-+": in_plane, "zz": zz_ratio}
        terms[name] = embed_operator(strings, bonds.pairs, bonds.value * bonds.weight, f"model.{name}")
    fields = {"transverse_field": (model.transverse_field,), "magnetic_field": model.magnetic_field or ()}
    for name, components in fields.items():
        if strings := {axis: -value for axis, value in zip("xyz", components, strict=False) if value}:
            terms[name] = embed_operator(strings, np.arange(lattice.site_count)[:, None], 1.0, f"model.{name}")
    for name, term in model.expand_terms(lattice.kind).items():
        terms[f"term.{name}"] = embed_term(lattice, term, f"model.term.{name}")
    total = sum_operators(terms.values())
    if (total.factors == IDENTITY).all():
        raise InputError("model: no coupling acts on this cluster, so the Hamiltonian is zero")
    return ModelOperator(total, terms)


def embed_term(lattice: Lattice, term: TermSpec, key: str) -> OperatorTable:
    """Every translate of each group that lies in the cluster. Translates that an open edge cuts are omitted."""
    pattern = _convert_pattern(lattice, term, key)
    groups, weights = [], []
    for index, raw_group in enumerate(term.sites):
        group, group_key = np.array([(*site, 0, 0)[:3] for site in raw_group]), f"{key}.sites.{index}"
        for site in group[(group[:, 2] < 0) | (group[:, 2] >= lattice.basis_site_count)]:
            raise InputError(
                f"{group_key}: basis sites run from 0 to {lattice.basis_site_count - 1} here, not {site[2]}"
            )
        if lattice.dimension == 1 and group[:, 1].any():
            raise InputError(f"{group_key}: in one dimension y is 0; write a site as [x] or [x, 0, basis site]")
        if lattice.dimension == 2 and min(map(len, raw_group)) == 1:
            raise InputError(f"{group_key}: in two dimensions a site is [x, y] or [x, y, basis site]")
        origins = lattice.cells - group[0, :2]
        sites, _ = lattice.locate_sites(origins[:, None] + group[:, :2], group[:, 2])
        is_inside = (sites >= 0).all(axis=1)
        if find_repeated_sites(sites[is_inside]).any():
            raise InputError(
                f"{group_key}: {list(map(list, raw_group))} wraps around the cluster and repeats a site; "
                "use a larger cluster or an open boundary"
            )
        groups.append(sites[is_inside])
        weights.append(compute_bond_weights(pattern, origins[is_inside]))
    if not any(map(len, groups)):
        raise InputError(f"{key}.sites: no group fits between the open edges of the cluster")
    operator = embed_operator(expand_operator(term.operator), np.concatenate(groups), np.concatenate(weights), key)
    return operator.scale(term.value)


def _convert_pattern(lattice: Lattice, term: TermSpec, key: str) -> Bond:
    """An on-site bond entry with the term's pattern, which must fit the cluster."""
    if term.pattern is not None:
        has_rows = isinstance(term.pattern[0], tuple)
        if lattice.dimension == 2 and not has_rows:
            raise InputError(f"{key}.pattern: needs rows on a lattice of two dimensions: [[1], [-1]] or [[1, -1]]")
        if lattice.dimension == 1 and has_rows and len(term.pattern[0]) > 1:
            raise InputError(f"{key}.pattern: in one dimension it is a plain list, such as [1, -1]")
    bond = Bond.model_validate({"vector": [0], "pattern": term.pattern})
    expand_bond(lattice, bond, key)
    return bond


def resolve_total_sz(operator: ModelOperator, total_sz: float | None) -> float | None:
    """The model's Sz sector, or None where Sz is not conserved. `total_sz` is None unless the input gives it."""
    if operator.total.conserved_quantity is not ConservedQuantity.SZ:
        if total_sz is None:
            return None
        names = [name for name, term in operator.terms.items() if term.conserved_quantity is not ConservedQuantity.SZ]
        raise InputError(f"model.total_sz: Sz is not conserved, because model.{names[0]} changes it; remove total_sz")
    if total_sz is not None:
        return total_sz
    _, fields = _select_strings(operator.total, (SZ,))
    if abs(fields.sum()) > 1e-12 * np.abs(fields).sum():
        raise InputError(
            "model.total_sz: is required with a net field along z, because Sz is conserved and the ground state need "
            "not have Sz = 0; give it, or compare the sectors with a scan over model.total_sz"
        )
    return 0.0


def require_conserved_parity(operator: ModelOperator) -> None:
    """Raises InputError unless `model.sz_parity` selects a sector of this operator."""
    if operator.total.conserved_quantity is ConservedQuantity.SZ:
        raise InputError("model.sz_parity: Sz itself is conserved; select the sector with total_sz")
    if operator.total.conserved_quantity is ConservedQuantity.NONE:
        name = next(name for name, term in operator.terms.items() if term.conserved_quantity is ConservedQuantity.NONE)
        raise InputError(f"model.sz_parity: is not conserved, because model.{name} changes it; remove sz_parity")


def split_constant(operator: OperatorTable, site_count: int, total_sz: float | None) -> tuple[OperatorTable, float]:
    """The operator without its constant, and that constant. At fixed Sz, a uniform field along z is one too."""
    is_constant = operator.factors[:, 0] == IDENTITY
    constant = float(operator.coefficients[is_constant].real.sum())
    is_field = (operator.factors[:, :2] == (SZ, IDENTITY)).all(axis=1)
    fields = operator.coefficients[is_field].real
    if total_sz is not None and len(fields) == site_count and (fields == fields[0]).all():
        is_constant, constant = is_constant | is_field, constant + float(fields[0]) * total_sz
    return OperatorTable(operator.keys[~is_constant], operator.coefficients[~is_constant]), constant


def split_xxz(operator: OperatorTable, site_count: int) -> XxzSplit:
    """Separate the terms that the XXZ kernels evaluate. A field along x counts only if it is the same on every site."""
    hopping_pairs, hopping = _select_strings(operator, (RAISE, LOWER))
    zz_pairs, zz_values = _select_strings(operator, (SZ, SZ))
    pairs, inverse = np.unique(np.concatenate([hopping_pairs, zz_pairs]), axis=0, return_inverse=True)
    exchange, zz = np.zeros((2, len(pairs)))
    exchange[inverse[: len(hopping)]], zz[inverse[len(hopping) :]] = 2 * hopping, zz_values
    sites, raising = _select_strings(operator, (RAISE,))
    field = float(-2 * raising[0]) if len(sites) == site_count and (raising == raising[0]).all() else 0.0
    negated_parts = [
        embed_operator({"+-": -0.5, "-+": -0.5}, pairs, exchange, "model"),
        embed_operator({"zz": -1}, pairs, zz, "model"),
        embed_operator({"x": 1}, sites, field, "model"),
    ]
    return XxzSplit(pairs.astype(np.int32), exchange, zz, field, sum_operators([operator, *negated_parts]))


def _select_strings(operator: OperatorTable, factors: tuple[int, ...]) -> tuple[np.ndarray, FloatArray]:
    """The sites and the non-zero real parts of the coefficients of the strings with exactly these factors."""
    padded = (*factors, IDENTITY, IDENTITY, IDENTITY)[:4]
    is_selected = (operator.factors == padded).all(axis=1) & (operator.coefficients.real != 0)
    return operator.sites[is_selected, : len(factors)], operator.coefficients.real[is_selected]
