"""H0 as a sparse matrix that is linear in the couplings.

With Psi+ = (f+_up, f+_dn, f_up, f_dn), N entries each, H0 = Psi+ H Psi / 2 up to a constant. Each form of state needs
only some rows and columns of H, and `QuadraticHamiltonian` keeps just those.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.couplings import FermionBond, FieldCoupling, MeanFieldSpec
from ngvmc_cli.spec.numbers import evaluate_expression
from ngvmc_cli.system.bonds import ComplexArray, expand_bond
from ngvmc_cli.system.crystal import FloatArray, IntArray
from ngvmc_cli.system.lattice import Lattice

StateForm = Literal["product", "hopping", "paired", "pfaffian"]
Matrix = NDArray[Any]

NAMBU_BLOCKS: dict[StateForm, list[int]] = {
    "product": [0, 1],
    "hopping": [0, 1],
    "paired": [0, 3],
    "pfaffian": [0, 1, 2, 3],
}
PAULI_MATRICES: dict[str | None, Matrix] = {
    None: np.eye(2),
    "x": np.array([[0, 1], [1, 0]]),
    "y": np.array([[0, -1j], [1j, 0]]),
    "z": np.array([[1, 0], [0, -1]]),
}
_PERIODICITY_TOLERANCE = 1e-4  # a field may differ from its periodic image by this fraction, as q = 3.141593 does


class _Term(NamedTuple):
    """value[coupling] * exp(i phase . values) * sum of weight Psi+_row Psi_column, plus its conjugate."""

    coupling: int
    phase: FloatArray
    rows: IntArray
    columns: IntArray
    weight: ComplexArray


def get_state_form(table: MeanFieldSpec, has_fixed_sz: bool) -> StateForm:
    """`has_fixed_sz` describes the model's sector. The "paired" form has no matrix elements that change Sz."""
    if table.pairing:
        return "paired" if table.conserves_sz and has_fixed_sz else "pfaffian"
    return "hopping" if table.hopping else "product"


def get_phase_coefficients(bond: FermionBond, names: tuple[str, ...]) -> FloatArray:
    """The coefficient of each parameter in the phase of `bond`."""
    coefficients = {name.lower(): multiple for name, multiple in (bond.phase or {}).items()}
    return np.array([coefficients.get(name.lower(), 0.0) for name in names])


class QuadraticHamiltonian:
    """The matrix of H0 and its derivatives, for the table's couplings and boundary."""

    def __init__(self, table: MeanFieldSpec, lattice: Lattice, has_fixed_sz: bool) -> None:
        self.form = get_state_form(table, has_fixed_sz)
        self._site_count = n = lattice.site_count
        self._names = tuple(table.parameters)
        blocks = NAMBU_BLOCKS[self.form]
        self.size = len(blocks) * n
        indices = np.full((4, n), -1)
        indices[blocks] = np.arange(self.size).reshape(-1, n)
        self._terms: list[_Term] = []
        for term in (*self._iter_bond_terms(table, lattice), *self._iter_field_terms(table, lattice)):
            # Psi+_a Psi_b = -Psi+_b' Psi_a' up to a constant, where ' swaps particle and hole.
            rows = indices.ravel()[np.concatenate([term.rows, (term.columns + 2 * n) % (4 * n)])]
            columns = indices.ravel()[np.concatenate([term.columns, (term.rows + 2 * n) % (4 * n)])]
            weight = np.concatenate([term.weight, -term.weight])
            is_retained = (rows >= 0) & (columns >= 0)
            self._terms.append(
                term._replace(rows=rows[is_retained], columns=columns[is_retained], weight=weight[is_retained])
            )
        self.is_real = not any(
            term.phase.any() or (np.abs(term.weight.imag) > 1e-11 * np.abs(term.weight)).any() for term in self._terms
        )

    def build_matrix(self, values: FloatArray) -> Matrix:
        return self._assemble_matrix(values, [values[term.coupling] for term in self._terms])

    def build_derivative(self, values: FloatArray, parameter: int) -> Matrix:
        """dH / d values[parameter], for a coupling or an angle."""
        coefficients = [
            (term.coupling == parameter) + 1j * term.phase[parameter] * values[term.coupling] for term in self._terms
        ]
        return self._assemble_matrix(values, coefficients)

    def _assemble_matrix(self, values: FloatArray, amplitudes: list[Any]) -> Matrix:
        matrix = np.zeros((self.size, self.size), float if self.is_real else complex)
        for term, amplitude in zip(self._terms, amplitudes, strict=True):
            if amplitude:
                entries = amplitude * np.exp(1j * (term.phase @ values)) * term.weight
                entries = entries.real if self.is_real else entries
                np.add.at(matrix, (term.rows, term.columns), entries)
                np.add.at(matrix, (term.columns, term.rows), entries.conj())
        return matrix

    def _iter_bond_terms(self, table: MeanFieldSpec, lattice: Lattice) -> Iterator[_Term]:
        n = self._site_count
        antiperiodic = np.array([side == "antiperiodic" for side in (*(table.boundary or ()), "", "")[:2]])
        for key, kind, name, bond in table.iter_bonds():
            i, j, weight, windings = expand_bond(lattice, bond, key)
            weight = weight * (1 - 2 * (windings @ antiperiodic % 2))
            phase = get_phase_coefficients(bond, self._names)
            spin = getattr(table, kind)[name].spin
            spin_matrix = PAULI_MATRICES[spin]
            if kind == "pairing":
                spin_matrix, j = spin_matrix @ (1j * PAULI_MATRICES["y"]), 2 * n + j
            if bond.is_on_site:
                if kind == "pairing" and spin:
                    raise InputError(f'{key}: pairing with spin = "{spin}" vanishes on one site; give a vector')
                if kind == "hopping" and (phase.any() or (np.abs(weight.imag) > 1e-14 * np.abs(weight)).any()):
                    raise InputError(f"{key}: an on-site hopping must be real, or H0 is not Hermitian")
                weight = weight / 2  # a hopping is its own conjugate, and the two parts of a singlet are equal
            for a, b in np.argwhere(spin_matrix):
                yield _Term(self._names.index(name), phase, a * n + i, b * n + j, weight * spin_matrix[a, b])

    def _iter_field_terms(self, table: MeanFieldSpec, lattice: Lattice) -> Iterator[_Term]:
        up, down = np.arange(2 * self._site_count).reshape(2, -1)
        for name, field in sorted(table.field.items()):
            profile = compute_field_profile(field, lattice, f"mean_field.field.{name}")
            if field.is_disabled:
                continue
            z_entries = [(up, up, profile / 2), (down, down, -profile / 2)]
            for rows, columns, weight in [(up, down, profile)] if field.axis == "xy" else z_entries:
                yield _Term(self._names.index(name), np.zeros(len(self._names)), rows, columns, weight)


def compute_field_profile(field: FieldCoupling, lattice: Lattice, key: str) -> ComplexArray:
    """exp(i q . R_i) * factors[basis site], or its real part along z. q must be commensurate."""
    q = np.array([evaluate_expression(entry).real for entry in (*(field.q or ()), 0.0, 0.0)[:2]])
    for span, period in zip(lattice.supercell[lattice.is_periodic], lattice.periods, strict=True):
        is_rung = np.abs(span).sum() == 2  # a ring of two is a doubled bond, so this is a ladder and has no boundary
        if not is_rung and abs(np.exp(1j * (q @ period)) - 1) > _PERIODICITY_TOLERANCE:
            raise InputError(
                f"{key}.q: {list(field.q or ())} does not fit the cluster: the field turns "
                f"{q @ period / (2 * np.pi):.6g} times over {span[: lattice.dimension].tolist()} cells, not a whole "
                "number. Neel order needs even lengths, and 120-degree order multiples of 3"
            )
    factors = np.array([evaluate_expression(entry) for entry in field.factors or (1.0,) * lattice.basis_site_count])
    profile = np.exp(1j * (lattice.positions @ q)) * np.tile(factors, lattice.cell_count)
    return profile if field.axis == "xy" else profile.real + 0j
