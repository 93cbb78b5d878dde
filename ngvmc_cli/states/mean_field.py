"""The mean-field state as a function of its variational parameters, and the choice of its boundary."""

import json
from collections.abc import Iterator
from itertools import product

import numpy as np

from ngvmc_cli.errors import StateError
from ngvmc_cli.spec.couplings import FermionBoundary, FieldCoupling, MeanFieldSpec
from ngvmc_cli.spec.presets import build_canting_fields
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.states.orbitals import GroundState, OpenShellError, Orbitals
from ngvmc_cli.states.quadratic import QuadraticHamiltonian
from ngvmc_cli.states.wick import compute_connected_energy
from ngvmc_cli.system.crystal import FloatArray
from ngvmc_cli.system.system import System

Boundary = tuple[FermionBoundary, ...]


class MeanField:
    """H0 for an input with a resolved boundary. `values` holds the initial couplings and angles."""

    def __init__(self, spec: InputSpec, system: System) -> None:
        assert spec.mean_field is not None and spec.mean_field.boundary is not None
        self.input_spec, self._system, self.up_count = spec, system, system.hamiltonian.up_count
        self.spec: MeanFieldSpec = spec.mean_field
        parameters = self.spec.parameters
        self.names = tuple(parameters)
        self.values: FloatArray = np.array([parameter.value for parameter in parameters.values()])
        self.is_free = np.array([not parameter.fixed for parameter in parameters.values()])
        self.hamiltonian = QuadraticHamiltonian(self.spec, system.lattice, self.up_count is not None)
        self.conserves_sz = self.spec.conserves_sz
        self._cache: tuple[bytes, GroundState] | None = None

    def compute_ground_state(self, values: FloatArray) -> GroundState:
        """Diagonalizes H0. The result of the last call is cached."""
        values = np.asarray(values, float)
        if not np.isfinite(values).all():
            raise StateError(f"mean_field: a coupling is not finite: {self.names} = {values.tolist()}")
        cached = self._cache
        if cached is None or cached[0] != values.tobytes():
            matrix = self.hamiltonian.build_matrix(values)
            state = GroundState(matrix, self.hamiltonian.form, self.up_count, self.conserves_sz)
            self._cache = cached = values.tobytes(), state
        return cached[1]

    def compute_orbitals(self, values: FloatArray, derivatives: bool = False) -> Orbitals:
        """Raises StateError for an open shell, and for a vacuum of the wrong parity or Sz."""
        try:
            state = self.compute_ground_state(values)
        except StateError as error:
            raise self._add_boundary_hint(error, values) from None
        free_indices = np.flatnonzero(self.is_free & derivatives)
        response = np.zeros((len(free_indices), self.hamiltonian.size, self.hamiltonian.size), state.coefficients.dtype)
        for out, parameter in zip(response, free_indices, strict=True):
            state.compute_response(self.hamiltonian.build_derivative(values, int(parameter)), out)
        return Orbitals(self.hamiltonian.form, state.coefficients, state.gap, response)

    def iter_boundary_variants(self, values: FloatArray) -> Iterator["MeanField"]:
        """The same couplings with each boundary that gives a state at these values."""
        for boundary in _list_boundaries(self.input_spec):
            spec = self.input_spec.replace_mean_field(boundary=boundary)
            other = self if boundary == self.spec.boundary else MeanField(spec, self._system)
            try:
                other.compute_ground_state(values)
            except StateError:
                continue
            yield other

    def _add_boundary_hint(self, error: StateError, values: FloatArray) -> StateError:
        valid_boundaries = [other.spec.boundary for other in self.iter_boundary_variants(values)]
        if valid_boundaries:
            hint = f"It works with mean_field.boundary = {' or '.join(map(json.dumps, valid_boundaries))}"
        elif isinstance(error, OpenShellError):
            hint = "No choice of mean_field.boundary closes it; change the cluster, or add a coupling that opens a gap"
        else:
            return error
        return type(error)(f"{error} with the boundary {json.dumps(self.spec.boundary)}. {hint}")


def build_mean_field(spec: InputSpec, system: System) -> MeanField:
    """The input's mean field. A preset whose spin symmetry excludes the model's sector gains fields that break it."""
    mean_field = _select_boundary(spec, system)
    table, up_count = mean_field.spec, mean_field.up_count
    if spec.provenance.preset is None or table.field or not table.conserves_sz:
        return mean_field
    if up_count is not None and (
        2 * up_count == system.lattice.site_count or any(mean_field.iter_boundary_variants(mean_field.values))
    ):
        return mean_field
    fields = {name: FieldCoupling(**field) for name, field in build_canting_fields(spec.lattice).items()}
    return _select_boundary(spec.replace_mean_field(field=fields), system)


def _select_boundary(spec: InputSpec, system: System) -> MeanField:
    """The mean field with the input's boundary, or else the closed-shell one of lowest estimated energy."""
    assert spec.mean_field is not None
    if spec.mean_field.boundary is not None:
        return MeanField(spec, system)
    first, *others = _list_boundaries(spec)
    selected = MeanField(spec.replace_mean_field(boundary=first), system)
    boundaries, energies = [], []
    for candidate in selected.iter_boundary_variants(selected.values) if others else ():
        state = candidate.compute_ground_state(candidate.values)
        boundaries.append(candidate.spec.boundary)
        model_energy = compute_connected_energy(state.coefficients, candidate.hamiltonian.form, system.operator.total)
        energies.append((model_energy, state.band_energy))
        index = _find_lowest_score(np.array(energies), system.operator.total.energy_scale, state.bandwidth)
        if index == len(boundaries) - 1:
            selected = candidate
        elif selected.spec.boundary != boundaries[index]:  # the new normalization reordered earlier candidates
            selected = MeanField(spec.replace_mean_field(boundary=boundaries[index]), system)
    return selected


def _find_lowest_score(energies: FloatArray, *scales: float) -> int:
    """`energies` is (boundaries, 2): the model's and H0's. A score sums them, each divided by its largest modulus.

    Either alone misranks some cluster of the Z2 state: the first 4 x 4, and the second 10 x 10.
    """
    floors = 1e-6 * np.array(scales) + np.finfo(float).tiny
    scores = (energies / np.maximum(np.abs(energies).max(axis=0), floors)).sum(axis=1)
    # Symmetry-related boundaries are degenerate: take the first, so that rounding does not affect the choice.
    return int(np.argmax(scores < scores.min() + 1e-8))


def _list_boundaries(spec: InputSpec) -> list[Boundary]:
    assert spec.mean_field is not None
    has_bonds = spec.mean_field.hopping or spec.mean_field.pairing
    choices: Boundary = ("periodic", "antiperiodic") if has_bonds else ("periodic",)
    open_choices: Boundary = ("open",)
    return list(product(*(choices if side == "periodic" else open_choices for side in spec.lattice.boundary)))
