"""The variational ansatz of an input: its parameters, their initial values and the parameter vector's layout."""

from functools import cached_property

import numpy as np

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.states.mean_field import build_mean_field
from ngvmc_cli.states.orbitals import Orbitals
from ngvmc_cli.states.pair_matrix import compute_pair_orbitals
from ngvmc_cli.states.pair_product import PairProduct
from ngvmc_cli.states.projection import TermFactory
from ngvmc_cli.states.rbm_initialization import create_local_weights, create_small_filters
from ngvmc_cli.states.rbm_network import RbmNetwork
from ngvmc_cli.states.sector_choice import choose_sector, require_nonzero_projection
from ngvmc_cli.states.signs import check_sign_structure, describe_sign_rule, resolve_signs
from ngvmc_cli.system.sectors import build_sector
from ngvmc_cli.system.symmetry import build_symmetry_group
from ngvmc_cli.system.system import build_system

Parameters = dict[str, np.ndarray]  # keyed by their path under /parameters in a checkpoint

_MIN_WIDE_DENSITY = 16  # real hidden units per site


def stack_filters(parameters: Parameters) -> np.ndarray:
    return np.column_stack([parameters["rbm/weights"], parameters["rbm/bias"]])


class Ansatz:
    """The parameter vector holds free couplings, Jastrow values, pair amplitudes, RBM filters and the visible bias.

    These are the *rows* of the log-derivatives, with complex blocks last. Their imaginary parts follow in order.
    """

    def __init__(self, spec: InputSpec) -> None:
        self.system = build_system(spec)
        spec = resolve_signs(spec, self.system)
        self.mean_field = build_mean_field(spec, self.system) if spec.mean_field else None
        self.spec = self.mean_field.input_spec if self.mean_field else spec
        self.sign_rule_description = describe_sign_rule(self.spec.correlator.sign_rule)
        self.site_count, self.up_count = self.system.lattice.site_count, self.system.hamiltonian.up_count
        rbm = spec.correlator.rbm
        magnetization = None if self.up_count is None else 2 * self.up_count - self.site_count
        self.network = RbmNetwork(build_symmetry_group(self.system, rbm), rbm.hidden, magnetization) if rbm else None
        self.has_complex_network = bool(rbm and rbm.complex)
        self.has_wide_network = bool(
            self.network and self.network.density >= _MIN_WIDE_DENSITY and not self.has_complex_network
        )

        self.pair_product = None
        if spec.pair_product and self.mean_field:
            self.pair_product = PairProduct(spec.pair_product, self.mean_field, self.system.lattice)
        self.is_projected = bool(spec.projection or spec.pair_product)
        self.has_wide_network &= not self.is_projected

        names = self.mean_field.names if self.mean_field and not self.pair_product else ()
        self._coupling_keys = [f"mean_field/{name}" for name in names]
        angles = self.spec.mean_field.angle if self.spec.mean_field else {}
        self.is_amplitude = np.array([name not in angles for name in names], bool)
        blocks = [
            (key, 1, False)
            for k, key in enumerate(self._coupling_keys)
            if self.mean_field and self.mean_field.is_free[k]
        ]
        self.free_coupling_count = len(blocks)
        if spec.correlator.jastrow:
            blocks.append(("jastrow", len(self.system.lattice.distances), False))
        if self.pair_product:
            blocks.append(("pair_product", self.pair_product.count, self.pair_product.is_complex))
        if rbm and self.network:
            blocks.append(("rbm", rbm.hidden * (self.site_count + 1), rbm.complex))
            if rbm.visible_bias:
                blocks.append(("rbm/visible_bias", int(self.network.orbit.max()) + 1, rbm.complex))
        blocks.sort(key=lambda block: block[2])
        ends = np.cumsum([0, *(size for _, size, _ in blocks)])
        self.rows = {key: slice(int(ends[k]), int(ends[k + 1])) for k, (key, _, _) in enumerate(blocks)}
        self.row_count = int(ends[-1])
        self.first_complex_row = sum(size for _, size, is_complex in blocks if not is_complex)
        self.parameter_count = 2 * self.row_count - self.first_complex_row

        self.terms, self.sector = TermFactory(self), None
        if projection := spec.projection:
            self.sector = build_sector(
                self.system, projection if projection.is_explicit else choose_sector(self, projection)
            )
            self.spec = self.spec.model_copy(update={"projection": self.sector.spec})

    def get_coupling_values(self, parameters: Parameters) -> np.ndarray:
        """The couplings in `parameters`; with free pair amplitudes, those of the input."""
        assert self.mean_field is not None
        return (
            np.array([parameters[key] for key in self._coupling_keys])
            if self._coupling_keys
            else self.mean_field.values
        )

    def compute_orbitals(self, parameters: Parameters, derivatives: bool) -> Orbitals | None:
        if self.pair_product:
            return compute_pair_orbitals(parameters["pair_product"], self.site_count)
        if self.mean_field is None:
            return None
        return self.mean_field.compute_orbitals(self.get_coupling_values(parameters), derivatives)

    @cached_property
    def initial_orbitals(self) -> Orbitals | None:
        """The orbitals at the input's couplings. Their form, shape and dtype are constant during a run."""
        return self.mean_field.compute_orbitals(self.mean_field.values) if self.mean_field else None

    def create_initial_parameters(self) -> Parameters:
        parameters, rbm = self.create_small_parameters(), self.spec.correlator.rbm
        if rbm and self.network and self.has_wide_network and rbm.start_scale is None:
            parameters["rbm/weights"] = create_local_weights(self.network, self.system.lattice, self.spec.sampling.seed)
        self.require_nonzero_state(parameters)
        return parameters

    def require_nonzero_state(self, parameters: Parameters) -> None:
        """Raises StateError if the projection annihilates the state."""
        if self.sector:
            require_nonzero_projection(self, parameters)

    def get_input_couplings(self) -> Parameters:
        values = self.mean_field.values if self.mean_field else ()
        return {key: np.array(float(value)) for key, value in zip(self._coupling_keys, values, strict=False)}

    def create_small_parameters(self) -> Parameters:
        """The input's values, with small random filters. Raises InputError for an invalid sign structure."""
        check_sign_structure(self.spec, self.system)
        correlator, parameters = self.spec.correlator, self.get_input_couplings()
        if correlator.jastrow:
            values, count = correlator.jastrow.values, len(self.system.lattice.distances)
            if len(values) > count:
                raise InputError(f"correlator.jastrow.values: {len(values)} values for the cluster's {count} distances")
            parameters["jastrow"] = np.pad(np.array(values, float), (0, count - len(values)))
        if self.pair_product:
            parameters["pair_product"] = self.pair_product.add_noise(self.pair_product.start, self.spec.sampling.seed)
        if correlator.rbm and self.network:
            filters = create_small_filters(
                self.network, self.has_complex_network, self.spec.sampling.seed, correlator.rbm.start_scale
            )
            parameters |= {"rbm/weights": filters[:, :-1].copy(), "rbm/bias": filters[:, -1].copy()}
            if correlator.rbm.visible_bias:
                parameters["rbm/visible_bias"] = np.zeros(self.network.orbit.max() + 1, filters.dtype)
        return parameters

    def to_vector(self, parameters: Parameters) -> np.ndarray:
        blocks = parameters | ({"rbm": stack_filters(parameters)} if self.network else {})
        if self.pair_product:
            blocks["pair_product"] = self.pair_product.extract_values(parameters["pair_product"])
        rows = np.concatenate([np.zeros(0), *(np.ravel(blocks[key]) for key in self.rows)])
        return np.concatenate([rows.real, rows.imag[self.first_complex_row :]])

    def from_vector(self, vector: np.ndarray) -> Parameters:
        parameters = self.get_input_couplings()
        for key, rows in self.rows.items():
            values = vector[rows].copy()
            if rows.start >= self.first_complex_row:
                values = values + 1j * vector[self.row_count - self.first_complex_row :][rows]
            if key == "rbm":
                filters = values.reshape(-1, self.site_count + 1)
                parameters |= {"rbm/weights": filters[:, :-1].copy(), "rbm/bias": filters[:, -1].copy()}
            elif key == "pair_product" and self.pair_product:
                parameters[key] = self.pair_product.expand_values(values)
            else:
                parameters[key] = values.reshape(()) if key in self._coupling_keys else values
        return parameters

    def expand_rows_to_parameters(self, row_values: np.ndarray) -> np.ndarray:
        """Repeat the entries of complex rows for their imaginary parts."""
        return np.concatenate([row_values, row_values[self.first_complex_row :]])

    def select_parameters(self, names: tuple[str, ...]) -> np.ndarray:
        """A mask of the named parameters: `mean_field`, a coupling, `jastrow`, `rbm` or `visible_bias`."""
        mask, selected = np.zeros(self.row_count, bool), {name.lower() for name in names}
        for path, rows in self.rows.items():
            mask[rows] = not selected.isdisjoint(self._list_selectors(path))
        return self.expand_rows_to_parameters(mask)

    def _list_selectors(self, path: str) -> list[str]:
        """The names that select a path of `rows`. A coupling that is named like a block is `mean_field.NAME` only."""
        if path not in self._coupling_keys:
            return path.split("/")
        name = path.removeprefix("mean_field/").lower()
        blocks = {part for other in self.rows if other not in self._coupling_keys for part in other.split("/")}
        return ["mean_field", f"mean_field.{name}", *([] if name in blocks else [name])]

    def validate_frozen_names(self) -> None:
        for index, stage in enumerate(self.spec.optimize.stage):
            for name in stage.frozen:
                if not self.select_parameters((name,)).any():
                    names = ", ".join(sorted({part for path in self.rows for part in self._list_selectors(path)}))
                    raise InputError(
                        f"optimize.stage.{index}.frozen: {name!r} is not a free parameter here; choose from {names}"
                    )
