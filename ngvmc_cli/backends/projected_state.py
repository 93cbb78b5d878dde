"""A projected state at fixed parameters: amplitudes, powers of H and derivatives at any configurations.

Nothing is divided by psi. Each configuration s has the unit sqrt(q(s)), where q = mean_k |phi(image_k(s))|^2.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from ngvmc_cli.states.ansatz import Ansatz, Parameters
from ngvmc_cli.states.image_tables import ImageTables, ImageValues
from ngvmc_cli.system.flip_table import FlipTable, compute_matrix_elements


class ImageEvaluator(Protocol):
    def evaluate(
        self, spins: np.ndarray, flips: np.ndarray, conserves_sz: bool, with_derivatives: bool
    ) -> ImageValues: ...


EvaluatorFactory = Callable[[ImageTables, type], ImageEvaluator]


class ProjectedValues(NamedTuple):
    """At S configurations. Amplitudes and derivatives are in the unit exp(log_units), and densities in its square."""

    log_units: np.ndarray  # (S,): log sqrt(q)
    amplitudes: np.ndarray  # (S, 1 + flips): psi, then psi after each flip; zero for a flip that leaves the sector
    densities: np.ndarray  # (S, 1 + flips): q at the same configurations
    derivatives: Any  # (rows of the ansatz, S) on the evaluator's device: d psi / d parameter; or None


def list_flips(operator: FlipTable, site_count: int) -> np.ndarray:
    """(F, 2): the operator's groups 1 to F, which flip one or two sites. A single site is paired with N."""
    flips = operator.flipped_sites[(operator.flip_counts > 0) & (operator.flip_counts <= 2), :2]
    return np.where(flips < 0, site_count, flips)


def apply_flips(spins: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Each row of `spins` with the sites of the same row of `sites` flipped. The sites -1 and N are padding."""
    padded = np.pad(spins, ((0, 0), (0, 1)))
    padded[np.arange(len(spins))[:, None], sites] *= -1
    return padded[:, :-1]


class ProjectedState:
    """psi(s) = mean_k conj(character_k) phi(image_k(s)). A Jastrow factor is symmetric, so it stays outside the sum."""

    def __init__(
        self, ansatz: Ansatz, parameters: Parameters, create_evaluator: EvaluatorFactory, precision: type | None = None
    ) -> None:
        """`precision` is the lowest to use. The default is single only for free pair amplitudes: they have no zeros."""
        self.ansatz, self._parameters, self._create_evaluator = ansatz, parameters, create_evaluator
        self.tables = ansatz.terms.create_tables(parameters, ansatz.terms.images)
        if precision is None:
            is_single = ansatz.pair_product and ansatz.spec.sampling.precision == "mixed"
            precision = np.float32 if is_single else np.float64
        self._evaluator = create_evaluator(self.tables, precision)
        tables, self._potential = self.tables, None
        complex_parts = (
            tables.pair_matrix,
            tables.weights,
            np.real_if_close(np.exp(2 * tables.field)),
            np.real_if_close(tables.images.characters),
        )
        self.is_real = not any(np.iscomplexobj(part) for part in complex_parts if part is not None)  # up to one phase
        if "jastrow" in parameters:
            self._potential = np.pad(np.append(parameters["jastrow"], 0)[ansatz.system.lattice.distance_shell], (0, 1))

    @cached_property
    def _double_evaluator(self) -> ImageEvaluator:
        return self._create_evaluator(self.tables, np.float64)

    def evaluate(
        self, spins: np.ndarray, flips: np.ndarray | None = None, with_derivatives: bool = False
    ) -> ProjectedValues:
        """`spins` is (S, N), and `flips` is (F, 2) as from `list_flips`."""
        flips = np.zeros((0, 2), int) if flips is None else flips
        request = spins, flips, self.ansatz.up_count is not None, with_derivatives
        values = self._evaluator.evaluate(*request)
        if not np.isfinite(values.densities).all():  # large weights leave the range of single precision
            values = self._double_evaluator.evaluate(*request)
        scales = (len(self.tables.images) * values.densities[:, 0]) ** -0.5
        amplitudes, densities = values.amplitudes * scales[:, None], values.densities / values.densities[:, :1]
        log_units = values.log_scales - np.log(scales)
        if self._potential is not None:
            padded = np.pad(spins, ((0, 0), (0, 1)))
            energies, (i, j) = padded @ self._potential * padded, flips.T
            ratios = np.exp(
                4 * self._potential[i, j] * padded[:, i] * padded[:, j] - 2 * (energies[:, i] + energies[:, j])
            )
            amplitudes[:, 1:] *= ratios
            densities[:, 1:] *= ratios**2
            log_units += energies.sum(axis=1) / 2
        derivatives = self._collect_derivatives(spins, values, scales) if with_derivatives else None
        return ProjectedValues(log_units, amplitudes, densities, derivatives)

    @cached_property
    def _coupling_slopes(self) -> np.ndarray:
        return self.ansatz.terms.compute_coupling_slopes(self._parameters)

    def _collect_derivatives(self, spins: np.ndarray, values: ImageValues, scales: np.ndarray) -> Any:
        ansatz, by_pair, by_unit = self.ansatz, values.pair_derivatives, values.unit_derivatives

        def upload(array: np.ndarray) -> Any:
            return np.asarray(array.astype(by_unit.dtype), like=by_unit)

        by_field = by_unit[:, :-1, -1].T
        out = np.zeros_like(by_unit, shape=(ansatz.row_count, len(spins)))
        if ansatz.pair_product:
            norm = np.sqrt(np.mean(np.abs(self._parameters["pair_product"]) ** 2))  # the tables hold f / norm
            out[ansatz.rows["pair_product"]] = ansatz.pair_product.ties.sum_derivatives(by_pair) * float(1 / norm)
        elif count := ansatz.free_coupling_count:
            out[:count] = upload(self._coupling_slopes) @ (by_field if self.tables.pair_matrix is None else by_pair.T)
        if "jastrow" in ansatz.rows:
            pairs, bounds = ansatz.system.lattice.pairs_by_distance
            sums = np.add.reduceat(spins[:, pairs[:, 0]] * spins[:, pairs[:, 1]], bounds[:-1], axis=1, dtype=int)
            out[ansatz.rows["jastrow"]] = upload(sums.T * values.amplitudes[:, 0])
        if ansatz.network:
            out[ansatz.rows["rbm"]] = ansatz.terms.filter_ties.sum_derivatives(by_unit.reshape(len(spins), -1))
            if rows := ansatz.rows.get("rbm/visible_bias"):
                out[rows] = upload(np.arange(rows.stop - rows.start)[:, None] == ansatz.network.orbit) @ by_field
        out *= upload(scales)
        return out

    def evaluate_large_flips(self, operator: FlipTable, spins: np.ndarray, log_units: np.ndarray) -> ProjectedValues:
        """As `evaluate`, for the operator's groups of more than two sites, without a column for the unflipped spins.

        Each distinct neighbour is evaluated once. Where the matrix element is zero, so are the amplitude and density.
        """
        is_large = operator.flip_counts > 2
        amplitudes, densities = (np.zeros((len(spins), is_large.sum()), dtype) for dtype in (complex, float))
        rows, groups = np.nonzero(
            compute_matrix_elements(operator, spins)[:, is_large] if is_large.any() else densities
        )
        if len(rows):
            flipped = apply_flips(spins[rows], operator.flipped_sites[is_large][groups])
            neighbors, indices = np.unique(flipped, axis=0, return_inverse=True)
            values = self.evaluate(neighbors)
            ratios = np.exp(values.log_units[indices] - log_units[rows])
            amplitudes[rows, groups], densities[rows, groups] = ratios * values.amplitudes[indices, 0], ratios**2
        return ProjectedValues(log_units, amplitudes, densities, None)

    def apply_operator(
        self,
        operator: FlipTable,
        shift: float,
        spins: np.ndarray,
        depth: int,
        values: ProjectedValues | None = None,
        large_values: ProjectedValues | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log units (S,), and ((O - shift)^k psi)(s) for k = 0 to `depth` as (S, depth + 1).

        `values` may hold `evaluate` at these spins, with flips that begin with `list_flips(operator)`, and
        `large_values` may hold `evaluate_large_flips`. Higher powers evaluate each distinct neighbour once.
        """
        flips = list_flips(operator, self.ansatz.site_count)
        values = values or self.evaluate(spins, flips if depth else None)
        powers = np.zeros((len(spins), depth + 1), complex)
        powers[:, 0] = values.amplitudes[:, 0]
        if not depth:
            return values.log_units, powers
        elements, known_count = compute_matrix_elements(operator, spins), len(flips) + 1
        diagonal = elements[:, 0] - shift
        elements[:, 0] = 0
        if depth == 1:
            large_values = large_values or self.evaluate_large_flips(operator, spins, values.log_units)
            amplitudes = np.hstack([values.amplitudes[:, :known_count], large_values.amplitudes])
            powers[:, 1] = (elements * amplitudes).sum(axis=1) + diagonal * powers[:, 0]
            return values.log_units, powers
        rows, groups = np.nonzero(elements)
        if len(rows):
            neighbors, indices = np.unique(
                apply_flips(spins[rows], operator.flipped_sites[groups]), axis=0, return_inverse=True
            )
            log_units, inner = self.apply_operator(operator, shift, neighbors, depth - 1)
            factors = elements[rows, groups] * np.exp(log_units[indices] - values.log_units[rows])
            np.add.at(powers[:, 1:], rows, factors[:, None] * inner[indices])
        for k in range(depth):
            powers[:, k + 1] += diagonal * powers[:, k]
        return values.log_units, powers
