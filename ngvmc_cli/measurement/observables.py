"""Spin, bond, dimer and chiral observables from two-, three- and four-spin expectation values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ngvmc_cli.measurement.expectations import count_string_sites
from ngvmc_cli.measurement.statistics import DerivedFunction, EstimateArray
from ngvmc_cli.system.model_operator import split_xxz
from ngvmc_cli.system.operators import OperatorTable, sum_operators
from ngvmc_cli.system.system import System

Estimator = Callable[[DerivedFunction], EstimateArray]
Entry = dict[str, Any]

_TOLERANCE = 1e-9


def create_exact_estimator(packed: np.ndarray) -> Estimator:
    """The estimator for exact means, with zero errors."""
    return lambda function: EstimateArray.from_exact_values(function(packed))


def create_column_slices(sizes: dict[str, int]) -> dict[str, slice]:
    ends = np.cumsum(list(sizes.values())).tolist()
    return {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}


def sum_pair_terms(system: System) -> OperatorTable:
    """The sum of the model's named terms that act on exactly two sites."""
    return sum_operators(term for term in system.operator.terms.values() if (count_string_sites(term) == 2).all())


class Observables:
    """Averages expectation values over translations into O(N) numbers, and reports from their means.

    The packed layout is that of the measurement files of format 1. `ModelObservables` appends further columns.
    """

    def __init__(self, system: System, has_four_spin: bool = True) -> None:
        self._lattice = lattice = system.lattice
        self._up_count, self._is_ising = system.hamiltonian.up_count, system.model.kind == "ising"
        self._bonds = split_xxz(sum_pair_terms(system), lattice.site_count)
        self._has_four_spin = has_four_spin
        self._pair_class = lattice.displacements.index.ravel().astype(np.intp)
        self._class_size = np.bincount(self._pair_class)
        class_count = len(self._class_size)
        sizes = {"in_plane": class_count, "out_of_plane": class_count, "bonds": len(self._bonds.pairs)}
        if has_four_spin:
            self._bond_images = self._translate_bonds()
            self._references = self._choose_reference_bonds()
            self._kind_size = np.bincount(lattice.triangle_kind)
            bonds = len(lattice.neighbor_pairs)
            sizes |= {"dimers": bonds, "products": len(self._references) * bonds, "chirality": len(self._kind_size)}
        self._slices, self.size = create_column_slices(sizes), sum(sizes.values())

    def average_pairs(self, values: np.ndarray) -> np.ndarray:
        """The mean of an (N, N) matrix over the pairs of each displacement."""
        return np.bincount(self._pair_class, values.ravel()) / self._class_size

    def pack_expectations(
        self,
        in_plane: np.ndarray,
        out_of_plane: np.ndarray,
        dimer_products: np.ndarray | None = None,
        chirality: np.ndarray | None = None,
    ) -> np.ndarray:
        """Reduce to `size` numbers, linearly.

        in_plane = <SxSx + SySy>/2 and out_of_plane = <SzSz> are (N, N); dimer_products = Re <(S.S)_b (S.S)_c> is
        (M, M) on the lattice's neighbour pairs; chirality = <Si.(Sj x Sk)> is (T,) on its triangles.
        """
        model = self._bonds
        parts = [self.average_pairs(in_plane), self.average_pairs(out_of_plane)]
        i, j = model.pairs.T
        parts.append(2 * model.exchange * in_plane[i, j] + model.zz * out_of_plane[i, j])
        if self._has_four_spin:
            if dimer_products is None or chirality is None:
                raise ValueError("dimer_products and chirality are required when has_four_spin=True")
            images = self._bond_images
            i, j = self._lattice.neighbor_pairs.T
            parts.append(2 * in_plane[i, j] + out_of_plane[i, j])
            parts += [dimer_products[images[:, [bond]], images].mean(axis=0) for bond in self._references]
            parts.append(np.bincount(self._lattice.triangle_kind, chirality) / self._kind_size)
        return np.concatenate(parts)

    def build_report(self, estimator: Estimator) -> Entry:
        """The report's keys; `estimator` applies a function to the means of the output of `pack_expectations`."""
        direct = estimator(lambda packed: packed)
        values = list(direct.iter_entries())
        reciprocal = 2 * np.pi * np.linalg.inv(self._lattice.crystal.vectors).T
        report = {
            "correlations": self._report_correlations(values),
            "structure_factor": self._report_structure_factor(estimator),
            "reciprocal_vectors": reciprocal[: self._lattice.dimension].tolist(),
            **self._report_order(estimator, direct.mean),
        }
        if self._bonds.remainder.is_zero:  # otherwise these columns hold only the XXZ part of each bond
            rows = zip(self._bonds.pairs.tolist(), values[self._slices["bonds"]], strict=True)
            report["bonds"] = [{"sites": sites, "energy": energy} for sites, energy in rows]
        if self._has_four_spin:
            report |= {
                "dimer_correlations": self._report_dimer_correlations(estimator),
                "chirality": self._report_chirality(values),
            }
        return report

    def _report_correlations(self, values: list[Entry]) -> list[Entry]:
        displacements = self._lattice.displacements
        in_plane, out_of_plane = values[self._slices["in_plane"]], values[self._slices["out_of_plane"]]
        return [
            {
                "vector": [int(cells) for cells in vector],
                **({} if displacements.sites is None else {"sites": [int(site) for site in displacements.sites[k]]}),
                "distance": float(displacements.distance[k]),
                "in_plane": in_plane[k],
                "out_of_plane": out_of_plane[k],
            }
            for k, vector in enumerate(displacements.vectors)
        ]

    def _compute_fourier_weights(self, momenta: np.ndarray) -> np.ndarray:
        """(momenta, classes) weights of (1/N) sum_ij exp(i q.(r_j - r_i)) C_ij."""
        phases = momenta @ self._lattice.displacements.cartesian.T
        return np.exp(1j * phases) * (self._class_size / self._lattice.site_count)

    def _report_structure_factor(self, estimator: Estimator) -> list[Entry]:
        momenta = self._lattice.momenta
        cosines = np.ascontiguousarray(self._compute_fourier_weights(momenta).real.T)

        def compute_transform(packed: np.ndarray) -> np.ndarray:
            in_plane, out_of_plane = (packed[..., self._slices[key]] @ cosines for key in ("in_plane", "out_of_plane"))
            return np.stack([in_plane, out_of_plane, 2 * in_plane + out_of_plane], -1).reshape(*packed.shape[:-1], -1)

        values = estimator(compute_transform).iter_entries()
        return [
            {"q": q, "in_plane": next(values), "out_of_plane": next(values), "total": next(values)}
            for q in momenta.tolist()
        ]

    def _compute_order_correlations(self, packed: np.ndarray) -> np.ndarray:
        """<Si.Sj> minus the square of a conserved magnetization; in the Ising model, which orders along z, <SzSz>."""
        out_of_plane = packed[..., self._slices["out_of_plane"]]
        if self._is_ising:
            return out_of_plane
        magnetization = 0.0 if self._up_count is None else self._up_count / self._lattice.site_count - 0.5
        return 2 * packed[..., self._slices["in_plane"]] + out_of_plane - magnetization**2

    def _report_order(self, estimator: Estimator, means: np.ndarray) -> Entry:
        """m^2 = S(Q)/N and 1 - S(Q + dq)/S(Q) in the strongest mode, at the peak and at every momentum.

        With a basis the mode is the leading eigenvector of S_ab(q) between basis sites, so that Neel order on the
        honeycomb counts in full. The mode is chosen once, from the means, and fixed in the jackknife.
        """
        momenta, displacements = self._lattice.momenta, self._lattice.displacements
        first, second = np.array(displacements.sites or [(0, 0)] * len(self._class_size)).T
        basis = np.eye(first.max() + 1)
        terms = self._compute_fourier_weights(momenta) * self._compute_order_correlations(means)
        blocks = (basis[first, :, None] * basis[second, None, :]).reshape(len(first), -1)
        eigenvalues, modes = np.linalg.eigh((terms @ blocks).reshape(-1, *basis.shape))
        ties = np.flatnonzero(eigenvalues[:, -1] >= eigenvalues.max() - _TOLERANCE)
        peak = min(ties, key=lambda k: (round(float(np.hypot(*momenta[k])), 9), *-momenta[k].round(9)))
        mode = modes[peak, :, -1]
        weights = (
            len(basis) * self._compute_fourier_weights(momenta) * modes[:, first, -1].conj() * modes[:, second, -1]
        )
        step_phases = np.exp(1j * _find_momentum_steps(momenta) @ displacements.cartesian.T).mean(axis=0)
        at_weights, off_weights = (np.ascontiguousarray(part.real.T) for part in (weights, weights * step_phases))

        def compute_order(packed: np.ndarray) -> np.ndarray:
            correlations = self._compute_order_correlations(packed)
            at_peak, off_peak = correlations @ at_weights, correlations @ off_weights
            ratios = 1 - off_peak / np.maximum(at_peak, _TOLERANCE)
            return np.stack([at_peak / self._lattice.site_count, ratios], axis=-1).reshape(*packed.shape[:-1], -1)

        values = estimator(compute_order).iter_entries()
        rows: list[Entry] = [
            {"q": q, "order_parameter": next(values), "correlation_ratio": next(values)} for q in momenta.tolist()
        ]
        squared, ratio = dict(rows[peak]["order_parameter"]), rows[peak]["correlation_ratio"]
        squared["q"] = momenta[peak].tolist()
        if len(basis) > 1:
            mode = mode / mode[np.argmax(np.abs(mode).round(6))]
            squared["mode"] = np.column_stack([mode.real, mode.imag]).round(6).tolist()
        return {"order_parameter": squared, "correlation_ratio": ratio, "order_by_momentum": rows}

    def _translate_bonds(self) -> np.ndarray:
        """(translations, M): the neighbour pair onto which each translation maps each one."""
        lattice = self._lattice
        i, j = lattice.neighbor_pairs.T
        bond = np.full((lattice.site_count, lattice.site_count), -1)
        bond[i, j] = bond[j, i] = np.arange(len(i))
        return bond[lattice.translations[:, i], lattice.translations[:, j]]

    def _choose_reference_bonds(self) -> list[int]:
        """One neighbour pair for each displacement: the first, or with open edges the most central."""
        lattice = self._lattice
        i, j = lattice.neighbor_pairs.T
        kinds = np.minimum(lattice.displacements.index[i, j], lattice.displacements.index[j, i])
        squared_radii = np.square(lattice.positions - lattice.positions.mean(axis=0)).sum(axis=1)
        mean_radii = (squared_radii[i] + squared_radii[j])[self._bond_images].mean(axis=0).round(6)
        return sorted(int(np.argmin(np.where(kinds == kind, mean_radii, np.inf))) for kind in np.unique(kinds))

    def _report_dimer_correlations(self, estimator: Estimator) -> list[Entry]:
        """<D_b D_c> - <D_b><D_c>, each of the three means averaged over translations."""
        _, orbit = np.unique(self._bond_images.min(axis=0), return_inverse=True)
        members = orbit[:, None] == np.unique(orbit)
        average = members / members.sum(axis=0)

        def compute_connected(packed: np.ndarray) -> np.ndarray:
            dimers = (packed[..., self._slices["dimers"]] @ average)[..., orbit]
            disconnected = dimers[..., self._references, None] * dimers[..., None, :]
            return packed[..., self._slices["products"]] - disconnected.reshape(*packed.shape[:-1], -1)

        pairs = self._lattice.neighbor_pairs.tolist()
        values = estimator(compute_connected).iter_entries()
        return [
            {"reference": pairs[reference], "sites": sites, "connected": next(values)}
            for reference in self._references
            for sites in pairs
        ]

    def _report_chirality(self, values: list[Entry]) -> list[Entry]:
        _, first = np.unique(self._lattice.triangle_kind, return_index=True)
        rows = zip(self._lattice.triangles[first], self._kind_size, values[self._slices["chirality"]], strict=True)
        return [{"sites": sites.tolist(), "count": int(count), "value": value} for sites, count, value in rows]


def _find_momentum_steps(momenta: np.ndarray) -> np.ndarray:
    """The shortest vectors between allowed momenta, in both directions."""
    steps = momenta - momenta[np.argmin(np.hypot(*momenta.T))]
    steps = np.vstack([steps, -steps])
    lengths = np.hypot(*steps.T)
    shortest = lengths[lengths > _TOLERANCE].min(initial=np.inf)
    steps = steps[np.abs(lengths - shortest) < _TOLERANCE]
    return steps[np.unique(steps.round(6), axis=0, return_index=True)[1]] if len(steps) else np.zeros((1, 2))
