"""A cluster together with its spin Hamiltonian, and the configurations of the model's sector."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.schema import InputSpec, ModelSpec, check_total_sz
from ngvmc_cli.system.flip_table import FlipTable, build_flip_table
from ngvmc_cli.system.hamiltonian import Hamiltonian, build_hamiltonian
from ngvmc_cli.system.lattice import Lattice
from ngvmc_cli.system.model_operator import (
    ModelOperator,
    build_model_operator,
    require_conserved_parity,
    resolve_total_sz,
    split_constant,
    split_xxz,
)
from ngvmc_cli.system.operators import OperatorTable


@dataclass(frozen=True, eq=False)
class System:
    """In the model's sector, H = hamiltonian + remainder + energy_offset."""

    lattice: Lattice
    hamiltonian: Hamiltonian  # the XXZ part only
    model: ModelSpec
    remainder: OperatorTable | None = None  # None where the XXZ kernels evaluate H
    energy_offset: float = 0.0

    @cached_property
    def operator(self) -> ModelOperator:
        """All of H, and its named terms."""
        return build_model_operator(self.lattice, self.model)

    @cached_property
    def flip_table(self) -> FlipTable:
        return build_flip_table(self.operator.total)

    @property
    def is_xxz(self) -> bool:
        """Whether H is XXZ exchange at fixed Sz or the transverse-field Ising model, up to a constant."""
        return self.remainder is None

    @property
    def total_sz(self) -> float | None:
        return None if self.hamiltonian.up_count is None else self.hamiltonian.up_count - self.lattice.site_count / 2

    @property
    def up_counts(self) -> range:
        """The numbers of up spins in the sector: one, every second one, or all."""
        site_count, up_count = self.lattice.site_count, self.hamiltonian.up_count
        if up_count is not None:
            return range(up_count, up_count + 1)
        if self.model.sz_parity is None:
            return range(site_count + 1)
        return range((site_count + (self.model.sz_parity == "odd")) % 2, site_count + 1, 2)

    @property
    def allows_global_flip(self) -> bool:
        """Whether flipping every spin maps the sector onto itself."""
        return self.lattice.site_count - self.up_counts[0] in self.up_counts

    def is_in_sector(self, spins: np.ndarray) -> np.ndarray:
        """For configurations along the last axis of `spins`."""
        return np.isin(np.count_nonzero(spins > 0, axis=-1), self.up_counts)


def build_system(spec: InputSpec) -> System:
    lattice, model = Lattice(spec.lattice), spec.model
    if not model.has_terms:
        return System(lattice, build_hamiltonian(lattice, model), model)
    operator, site_count = build_model_operator(lattice, model), lattice.site_count
    total_sz = None if model.kind == "ising" else resolve_total_sz(operator, model.total_sz)
    try:
        check_total_sz("model.total_sz", total_sz, site_count)
    except ValueError as error:
        raise InputError(str(error)) from None
    if model.sz_parity:
        require_conserved_parity(operator)
    split = split_xxz(operator.total, site_count)
    up_count = None if total_sz is None else round(site_count / 2 + total_sz)
    hamiltonian = Hamiltonian(split.pairs, split.exchange, split.zz, split.transverse_field, up_count)
    remainder, energy_offset = split_constant(split.remainder, site_count, total_sz)
    is_xxz = remainder.is_zero and up_count is not None
    system = System(lattice, hamiltonian, model, None if is_xxz else remainder, energy_offset)
    vars(system)["operator"] = operator  # fills the cached property
    return system
