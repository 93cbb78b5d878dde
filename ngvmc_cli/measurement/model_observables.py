"""Magnetization, correlation components, term and bond energies, total spin, and valence-bond structure factors."""

from itertools import product

import numpy as np

from ngvmc_cli.measurement.expectations import (
    Expectations,
    StringSums,
    count_string_sites,
    select_strings,
    sum_single_flips,
)
from ngvmc_cli.measurement.observables import Entry, Estimator, Observables, create_column_slices, sum_pair_terms
from ngvmc_cli.measurement.operator_estimator import OperatorEstimator, allows_odd_flips
from ngvmc_cli.measurement.valence_bonds import create_structure_factors
from ngvmc_cli.spec.terms import MAX_OPERATOR_SITES
from ngvmc_cli.system.flip_table import build_flip_table
from ngvmc_cli.system.system import System

_COMPONENTS = [first + second for first, second in product("xyz", repeat=2)]


class ModelObservables:
    """All observables of a report. The packed columns start with those of `Observables`.

    Without `has_flips`, `Expectations` has no field after `total_spin_squared`, and what needs one is omitted.
    """

    def __init__(self, system: System, has_flips: bool = True) -> None:
        self._lattice = lattice = system.lattice
        self.base = Observables(system, has_four_spin=has_flips)
        self._terms = terms = system.operator.terms
        multi_site = [select_strings(term, count_string_sites(term) > 2) for term in terms.values()]
        self._multi_site = OperatorEstimator(system, [build_flip_table(part) for part in multi_site])
        single_sites = np.arange(lattice.site_count if allows_odd_flips(system) else 0)
        self._single_count = len(single_sites)
        single_flips = np.pad(single_sites[:, None], ((0, 0), (0, MAX_OPERATOR_SITES - 1)), constant_values=-1)
        self.flips = np.vstack([single_flips, self._multi_site.flips])  # (F, 4), padded with -1
        rows = [np.full(len(term.keys), row) for row, term in enumerate(terms.values())]
        self._term_sums = StringSums(list(terms.values()), rows, len(terms))
        pair_terms = sum_pair_terms(system)
        self.bond_pairs, bond_rows = np.unique(pair_terms.sites[:, :2], axis=0, return_inverse=True)
        self._bond_sums = StringSums([pair_terms], [bond_rows], len(self.bond_pairs))
        self.has_components = not system.operator.total.is_isotropic
        self.uses_currents = self.has_components or not all(term.is_real for term in terms.values())  # Im <S+_i S-_j>
        self._structure_factors = {
            "dimer_structure_factor": create_structure_factors(lattice, lattice.crystal.get_shell_bonds(1)),
            "plaquette_structure_factor": create_structure_factors(lattice, lattice.crystal.plaquettes),
        }
        sizes = {"base": self.base.size, "total_spin_squared": 1, "magnetization": 3 * lattice.site_count}
        sizes |= {"term_energies": len(terms), "bonds": len(self.bond_pairs)}
        if self.has_components:
            sizes["components"] = len(_COMPONENTS) * len(lattice.displacements.distance)
        sizes |= {key: sum(factor.size for factor in factors) for key, factors in self._structure_factors.items()}
        self.omitted_keys = [] if has_flips else self._list_keys_with_flips(system)
        excluded = [] if has_flips else [*self.omitted_keys, *self._structure_factors]
        self._slices = create_column_slices({key: size for key, size in sizes.items() if size and key not in excluded})

    def _list_keys_with_flips(self, system: System) -> list[str]:
        """The keys that need flips other than exchanges."""
        changes_sz = system.hamiltonian.up_count is None
        is_needed = {
            "magnetization": changes_sz,
            "components": changes_sz and self.has_components,
            "term_energies": (changes_sz and self._term_sums.changes_sz) or not self._multi_site.is_zero,
            "bonds": changes_sz and self._bond_sums.changes_sz,
        }
        return [key for key, flag in is_needed.items() if flag]

    def sum_flip_moments(self, spins: np.ndarray, weights: np.ndarray, terms: np.ndarray) -> dict[str, np.ndarray]:
        """Fields of `Expectations`, from spins (S, N), their weights |psi|^2 (S,), and the terms (S, F) of `flips`."""
        moments = {"multi_site": self._multi_site.compute_sums(spins, weights, terms[:, self._single_count :])}
        if self._single_count:
            moments["raising"], moments["raising_sz"] = sum_single_flips(spins, terms[:, : self._single_count])
        return moments

    def pack_expectations(self, values: Expectations) -> np.ndarray:
        """Reduce to O(N) numbers, linearly."""
        return np.concatenate([self._pack_key(key, values) for key in self._slices])

    def _pack_key(self, key: str, values: Expectations) -> np.ndarray:
        match key:
            case "base":
                in_plane = values.exchange.real / 2
                return self.base.pack_expectations(in_plane, values.sz_sz, values.dimer_products, values.chirality)
            case "total_spin_squared":
                return np.array([values.total_spin_squared])
            case "magnetization":
                raising = np.zeros_like(values.sz) if values.raising is None else values.raising
                return np.column_stack([raising.real, raising.imag, values.sz]).ravel()
            case "term_energies":
                multi_site = 0 if values.multi_site is None else values.multi_site
                return (self._term_sums.compute_sums(values) + multi_site) / self._lattice.site_count
            case "bonds":
                return self._bond_sums.compute_sums(values)
            case "components":
                return self._pack_components(values)
        assert values.dimers is not None and values.dimer_products is not None
        factors = self._structure_factors[key]
        return np.concatenate([factor.pack_expectations(values.dimers, values.dimer_products) for factor in factors])

    def _pack_components(self, values: Expectations) -> np.ndarray:
        """Re <Sa_i Sb_j> for each displacement, in the order of `_COMPONENTS`.

        S+_i S-_j = xx + yy + i (yx - xy), S+_i S+_j = xx - yy + i (xy + yx) and S+_i Sz_j = xz + i yz.
        """
        average, mixed = self.base.average_pairs, values.raising_sz
        zz = average(values.sz_sz)
        exchange, double, first, second = (
            0 * zz if part is None else average(part.real) + 1j * average(part.imag)
            for part in (values.exchange, values.double_raising, mixed, None if mixed is None else mixed.T)
        )
        plus, minus = (double + exchange) / 2, (double - exchange) / 2
        parts = [plus.real, minus.imag, first.real, plus.imag, -minus.real, first.imag, second.real, second.imag, zz]
        return np.column_stack(parts).ravel()

    def build_report(self, estimator: Estimator) -> Entry:
        """The report's keys; `estimator` applies a function to the means of the output of `pack_expectations`."""
        report = self.base.build_report(lambda f: estimator(lambda packed: f(packed[..., self._slices["base"]])))
        for key, columns in self._slices.items():
            if key in self._structure_factors:
                report[key], start = [], columns.start
                for factor in self._structure_factors[key]:
                    report[key] += factor.list_entries(estimator, slice(start, start := start + factor.size))
            elif key != "base":
                self._add_means(report, key, estimator, columns)
        return report

    def _add_means(self, report: Entry, key: str, estimator: Estimator, columns: slice) -> None:
        values = estimator(lambda packed: packed[..., columns]).iter_entries()
        match key:
            case "total_spin_squared":
                report[key] = next(values)
            case "magnetization":
                report[key] = [
                    {"site": site, "position": position} | {axis: next(values) for axis in "xyz"}
                    for site, position in enumerate(self._lattice.positions.tolist())
                ]
            case "term_energies":
                report[key] = [{"name": name, "energy": next(values)} for name in self._terms]
            case "bonds":
                report[key] = [{"sites": sites, "energy": next(values)} for sites in self.bond_pairs.tolist()]
            case "components":
                for entry in report["correlations"]:
                    entry[key] = {name: next(values) for name in _COMPONENTS}
