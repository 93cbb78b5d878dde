"""The input tables, and all validation that does not require building the cluster."""

import math
import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, PrivateAttr, field_validator, model_validator

from ngvmc_cli.spec.base import SpecTable
from ngvmc_cli.spec.couplings import Bond, CellOffset, CouplingName, ExchangeCoupling, MeanFieldSpec
from ngvmc_cli.spec.job import JobSpec
from ngvmc_cli.spec.lattices import UNIT_CELLS, Points, UnitCell
from ngvmc_cli.spec.numbers import Real, RealExpression, evaluate_expression
from ngvmc_cli.spec.projection import PairProductSpec, ProjectionSpec, SectorSpec
from ngvmc_cli.spec.provenance import Provenance
from ngvmc_cli.spec.run_options import OptimizeSpec, SamplingSpec, ScanSpec
from ngvmc_cli.spec.terms import TermKeys

MAX_SITES = 4096
MAX_BASIS = 64
MAX_SHELL = 100
MAX_HIDDEN = 100_000
PROJECTED_HIDDEN = 16
SHELL_KEY = re.compile(r"j[1-9]\d{0,8}")

Length = Annotated[int, Field(ge=1)]
Point = Annotated[tuple[RealExpression, ...], Field(min_length=1, max_length=2)]


class LatticeSpec(SpecTable):
    kind: str
    size: tuple[Length, ...] | None = None
    supercell: tuple[tuple[CellOffset, CellOffset], tuple[CellOffset, CellOffset]] | None = None
    boundary: tuple[Literal["periodic", "open"], ...] = ()
    vectors: Annotated[tuple[Point, ...], Field(min_length=1, max_length=2)] | None = None
    basis: Annotated[tuple[Point, ...], Field(min_length=1, max_length=MAX_BASIS)] | None = None

    @property
    def unit_cell(self) -> UnitCell:
        if self.vectors is None:
            return UNIT_CELLS[self.kind]
        return UnitCell(_evaluate_points(self.vectors), _evaluate_points(self.basis or ((0.0, 0.0),)))

    @property
    def dimension(self) -> int:
        return len(self.unit_cell.vectors)

    @property
    def site_count(self) -> int:
        if self.supercell is None:
            return math.prod(self.size or ()) * len(self.unit_cell.basis)
        (a, b), (c, d) = self.supercell
        return abs(a * d - b * c) * len(self.unit_cell.basis)

    @field_validator("kind")
    @classmethod
    def _validate_kind(cls, kind: str) -> str:
        if kind.strip().lower() not in (*UNIT_CELLS, "custom"):
            raise ValueError(f"must be one of {', '.join(UNIT_CELLS)} or custom, not {kind!r}")
        return kind.strip().lower()

    @model_validator(mode="after")
    def _validate_cluster(self) -> Self:
        if self.kind == "custom" and self.vectors is None:
            raise ValueError('kind = "custom" needs vectors')
        if self.kind != "custom" and (self.vectors or self.basis):
            raise ValueError('vectors and basis require kind = "custom"')
        if (self.size is None) == (self.supercell is None):
            raise ValueError("needs either size or supercell, and only one of them")
        if self.supercell and self.dimension == 1:
            raise ValueError("a supercell needs a lattice of two dimensions; give size")
        if not self.boundary:
            _fill_default(self, "boundary", ("periodic",) * self.dimension)
        _require_per_axis("lattice.size", self.size, self)
        _require_per_axis("lattice.boundary", self.boundary, self)
        if self.site_count == 0:
            raise ValueError(f"the rows of supercell are parallel: {list(map(list, self.supercell or ()))}")
        if not 2 <= self.site_count <= MAX_SITES:
            raise ValueError(f"the size gives {self.site_count} sites; the valid range is from 2 to {MAX_SITES}")
        return self


class ModelSpec(TermKeys):
    """The [model] table. The extra keys j2, j3, ... are collected by `shells`.

    Beside the keys of `TermKeys`, total_sz has no default here: `System.total_sz` follows from the terms.
    """

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Real]

    kind: Literal["heisenberg", "xy", "xxz", "ising"] = "heisenberg"
    j1: Real = 1.0
    anisotropy: Real | None = None
    transverse_field: Real | None = None
    total_sz: Real | None = None
    sz_parity: Literal["even", "odd"] | None = None  # of the number of down spins, N / 2 - Sz
    exact_energy: Real | None = None
    coupling: dict[CouplingName, ExchangeCoupling] = Field(default_factory=dict)

    @property
    def shells(self) -> dict[int, float]:
        """The non-zero couplings by neighbor shell, starting at 1."""
        values = {"j1": self.j1, **(self.model_extra or {})}
        return dict(sorted((int(key[1:]), value) for key, value in values.items() if value))

    @model_validator(mode="after")
    def _validate_keys_for_kind(self) -> Self:
        for key in self.model_extra or {}:
            if not SHELL_KEY.fullmatch(key) or int(key[1:]) > MAX_SHELL:
                raise ValueError(f"{key} is not a neighbour shell; the range is j1 to j{MAX_SHELL}")
        for key, kind in (("anisotropy", "xxz"), ("transverse_field", "ising")):
            if self.kind == kind and getattr(self, key) is None:
                raise ValueError(f'kind = "{kind}" needs {key}')
            if self.kind != kind and getattr(self, key) is not None:
                raise ValueError(f'{key} requires kind = "{kind}", not "{self.kind}"')
        if self.kind != "xxz" and any(table.anisotropy is not None for table in self.coupling.values()):
            raise ValueError(f'a coupling\'s anisotropy requires kind = "xxz", not "{self.kind}"')
        for key in ("coupling", "term", "kitaev", "gamma"):
            if getattr(self, key) not in (None, {}) and "j1" not in self.model_fields_set:
                name = f"[model.{key}]" if isinstance(getattr(self, key), dict) else key
                raise ValueError(f"{name} adds to the neighbour shells, so give j1 too (0 disables the shell)")
        if self.sz_parity and not self.has_terms:
            raise ValueError("sz_parity requires terms that conserve only the parity of Sz; remove it")
        if self.kind == "ising" and self.total_sz is not None:
            raise ValueError("the ising model does not conserve Sz; remove total_sz")
        if self.kind != "ising" and self.total_sz is None and not self.has_terms:
            _fill_default(self, "total_sz", 0.0)
        return self


class JastrowSpec(SpecTable):
    values: tuple[Real, ...] = ()


class RbmSpec(SpecTable):
    hidden: Annotated[int, Field(ge=1, le=MAX_HIDDEN)] = 4
    symmetry: Literal["none", "translations", "full"] = "translations"
    complex: bool = False
    visible_bias: bool = False
    cell: tuple[Annotated[int, Field(ge=1, le=MAX_SITES)], ...] | None = None
    start_scale: Annotated[float, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _validate_cell(self) -> Self:
        if self.cell is not None and self.symmetry == "none":
            raise ValueError('cell selects translations, and symmetry = "none" uses no translations')
        return self


class CorrelatorSpec(SpecTable):
    sign_rule: tuple[int, ...] | None = None
    jastrow: JastrowSpec | None = None
    rbm: RbmSpec | None = None


class InputSpec(SpecTable):
    lattice: LatticeSpec
    model: ModelSpec
    mean_field: MeanFieldSpec | None = None
    pair_product: PairProductSpec | None = None
    correlator: CorrelatorSpec = CorrelatorSpec()
    projection: ProjectionSpec | None = None
    sector: dict[CouplingName, SectorSpec] = Field(default_factory=dict)
    sampling: SamplingSpec = SamplingSpec()
    optimize: OptimizeSpec = OptimizeSpec()
    scan: ScanSpec | None = None
    job: JobSpec = JobSpec()

    _provenance: Provenance = PrivateAttr(default=Provenance())

    @property
    def provenance(self) -> Provenance:
        return self._provenance

    def replace_provenance(self, provenance: Provenance) -> Self:
        result = self.model_copy()
        result._provenance = provenance
        return result

    def freeze_signs(self) -> Self:
        """Return a copy with automatic selection of the sign rule and the classical order disabled."""
        return self.replace_provenance(replace(self.provenance, preset=None, selects_sign_rule=False))

    def replace_sign_rule(self, site_signs: tuple[int, ...] | None) -> Self:
        return self.model_copy(update={"correlator": self.correlator.model_copy(update={"sign_rule": site_signs})})

    def replace_mean_field(self, **values: Any) -> Self:
        assert self.mean_field is not None
        return self.model_copy(update={"mean_field": self.mean_field.model_copy(update=values)})

    @model_validator(mode="after")
    def _validate_across_tables(self) -> Self:
        check_total_sz("model.total_sz", self.model.total_sz, self.lattice.site_count)
        for name, sector in self.sector.items():
            check_total_sz(f"sector.{name}.total_sz", sector.total_sz, self.lattice.site_count)
        for name, coupling in self.model.coupling.items():
            for index, bond in enumerate(coupling.bonds):
                _check_bond(f"model.coupling.{name}.bonds.{index}", bond, self.lattice)
        if self.mean_field is not None:
            if self.model.kind == "ising" and not self.model.has_terms:
                raise ValueError("mean_field: the ising model takes no fermionic factor; remove the table")
            _check_mean_field(self.mean_field, self.lattice)
        _check_sign_rule(self.correlator.sign_rule, self.lattice.site_count)
        if self.pair_product:
            _require_per_axis("pair_product.cell", self.pair_product.cell, self.lattice)
            if self.mean_field is None:
                raise ValueError("pair_product: needs a [mean_field] table, which gives its starting values")
        if rbm := self.correlator.rbm:
            if self.projection:
                _fill_projected_rbm_defaults(rbm, self)
            _require_per_axis("correlator.rbm.cell", rbm.cell, self.lattice)
            if "periodic" not in self.lattice.boundary and not {"symmetry", "cell"} & rbm.model_fields_set:
                _fill_default(rbm, "symmetry", "none")
        return self


def _fill_default(table: SpecTable, key: str, value: object) -> None:
    """Set a default that depends on other keys, by mutating the frozen `table` during its validation."""
    object.__setattr__(table, key, value)


def _fill_projected_rbm_defaults(rbm: RbmSpec, spec: InputSpec) -> None:
    """The projector supplies the symmetry, so the network is complex and keeps only the pair amplitudes' cell."""
    explicit_keys, cell = set(rbm.model_fields_set), spec.pair_product and spec.pair_product.cell
    if not {"symmetry", "cell"} & explicit_keys:
        has_cell = cell and "periodic" in spec.lattice.boundary
        _fill_default(rbm, *(("cell", cell) if has_cell else ("symmetry", "none")))
    if "complex" not in explicit_keys:
        _fill_default(rbm, "complex", True)
    if "hidden" not in explicit_keys:
        cell_sites = math.prod(rbm.cell or (1,)) * len(spec.lattice.unit_cell.basis)
        hidden = PROJECTED_HIDDEN if rbm.symmetry == "none" else min(max(cell_sites, 4), PROJECTED_HIDDEN)
        _fill_default(rbm, "hidden", hidden)


def _evaluate_points(points: tuple[tuple[float | str, ...], ...]) -> Points:
    return tuple((*(evaluate_expression(entry).real for entry in point), 0.0)[:2] for point in points)


def _require_per_axis(key: str, entries: tuple[Any, ...] | None, lattice: LatticeSpec) -> None:
    if entries is not None and len(entries) != lattice.dimension:
        count = "one entry" if lattice.dimension == 1 else "two entries, one for each axis,"
        raise ValueError(f"{key}: needs {count} on this {lattice.kind} lattice, not {list(entries)}")


def check_total_sz(key: str, total_sz: float | None, site_count: int) -> None:
    if total_sz is None:
        return
    if abs(total_sz) > site_count / 2:
        raise ValueError(f"{key}: {site_count} spins have |Sz| of at most {site_count / 2:g}, not {total_sz:g}")
    if (site_count / 2 + total_sz) % 1:
        cause = (
            "an odd number needs a half-integer, such as 0.5" if site_count % 2 else "an even number needs an integer"
        )
        raise ValueError(f"{key}: {site_count} sites cannot have Sz = {total_sz:g}; {cause}")


def _check_sign_rule(site_signs: tuple[int, ...] | None, site_count: int) -> None:
    if site_signs and len(site_signs) != site_count:
        raise ValueError(
            f"correlator.sign_rule: has {len(site_signs)} entries for {site_count} sites; "
            "remove the key to use the model's sign rule"
        )
    for sign in site_signs or ():
        if abs(sign) != 1:
            raise ValueError(f"correlator.sign_rule: each entry must be 1 or -1, not {sign}")


def _check_bond(key: str, bond: Bond, lattice: LatticeSpec) -> None:
    _require_per_axis(f"{key}.vector", bond.vector, lattice)
    basis_count = len(lattice.unit_cell.basis)
    if max(bond.sites) >= basis_count:
        raise ValueError(f"{key}.sites: basis sites run from 0 to {basis_count - 1} here, not {list(bond.sites)}")
    if bond.pattern and lattice.dimension == 1 and len(bond.pattern[0]) > 1:
        raise ValueError(f"{key}.pattern: in one dimension it is a plain list, such as [1, -1]")


def _check_mean_field(mean_field: MeanFieldSpec, lattice: LatticeSpec) -> None:
    _require_per_axis("mean_field.boundary", mean_field.boundary, lattice)
    if ("open", "periodic") in zip(mean_field.boundary or (), lattice.boundary, strict=False):
        raise ValueError('mean_field.boundary: "open" needs an axis that is open in lattice.boundary')
    for key, _, _, bond in mean_field.iter_bonds():
        _check_bond(key, bond, lattice)
    basis_count = len(lattice.unit_cell.basis)
    for name, field in mean_field.field.items():
        if lattice.dimension == 2:
            _require_per_axis(f"mean_field.field.{name}.q", field.q, lattice)
        if field.factors is not None and len(field.factors) != basis_count:
            raise ValueError(f"mean_field.field.{name}.factors: needs one entry per basis site ({basis_count})")
