"""Structure factors of dimers and plaquettes, from the products of nearest-neighbour bond operators D_b = Si.Sj."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ngvmc_cli.measurement.observables import Estimator
from ngvmc_cli.system.crystal import SitePattern
from ngvmc_cli.system.lattice import Lattice


class BondSumStructureFactor:
    """S(q) = (1/n) sum_ab cos(q.(r_b - r_a)) (Re <B_a B_b> - <B_a><B_b>), over the n translates a, b of a pattern.

    B is D on a bond, or the sum of D around a plaquette. <B> is averaged over the cluster's translations.
    """

    def __init__(self, lattice: Lattice, sites: np.ndarray, edges: np.ndarray) -> None:
        """`sites` and `edges` have one row for each translate. `edges` holds indices of `lattice.neighbour_pairs`."""
        self._lattice, self._sites, self._edges = lattice, sites, edges
        anchors = sites[:, 0]
        self._classes, inverse = np.unique(lattice.displacements.index[np.ix_(anchors, anchors)], return_inverse=True)
        self._class_of_pair = inverse.ravel()
        _, self._orbits = np.unique(lattice.translations[:, anchors].min(axis=0), return_inverse=True)
        self.size = len(self._classes) + int(self._orbits.max()) + 1

    def pack_expectations(self, dimers: np.ndarray, dimer_products: np.ndarray) -> np.ndarray:
        """The sums of <B_a B_b> by displacement, then the means of <B> by orbit."""
        rows: Any = sum(dimer_products[edge] for edge in self._edges.T)
        products: Any = sum(rows.take(edge, axis=1) for edge in self._edges.T)
        means = np.bincount(self._orbits, dimers[self._edges].sum(axis=1)) / np.bincount(self._orbits)
        return np.concatenate([np.bincount(self._class_of_pair, products.ravel()), means])

    def list_entries(self, estimator: Estimator, columns: slice) -> list[dict[str, Any]]:
        """`columns` locates the output of `pack_expectations` in the argument of the estimator's function."""
        lattice, class_count = self._lattice, len(self._classes)
        momenta = _list_first_zone_momenta(lattice)
        cosines = np.cos(lattice.displacements.cartesian[self._classes] @ momenta.T)
        waves = np.zeros((self.size - class_count, len(momenta)), complex)
        np.add.at(waves, self._orbits, np.exp(1j * lattice.positions[self._sites[:, 0]] @ momenta.T))

        def compute_transform(packed: np.ndarray) -> np.ndarray:
            products, means = np.split(packed[..., columns], [class_count], axis=-1)
            return np.asarray(products @ cosines - np.abs(means @ waves) ** 2) / len(self._sites)

        rows = zip(momenta.tolist(), estimator(compute_transform).iter_entries(), strict=True)
        return [{"q": q, "sites": self._sites[0].tolist(), "value": value} for q, value in rows]


def create_structure_factors(lattice: Lattice, patterns: Sequence[SitePattern]) -> list[BondSumStructureFactor]:
    """One for each bond or ring of `patterns` that fits the cluster and has nearest-neighbour edges only."""
    pair_index = np.full((lattice.site_count, lattice.site_count), -1)
    i, j = lattice.neighbor_pairs.T
    pair_index[i, j] = pair_index[j, i] = np.arange(len(i))
    factors = []
    for pattern in patterns:
        sites = lattice.expand_pattern(pattern)
        edges = pair_index[sites, np.roll(sites, -1, axis=1)][:, : 1 if len(pattern) == 2 else None]
        if len(sites) and (edges >= 0).all():
            factors.append(BondSumStructureFactor(lattice, sites, edges))
    return factors


def _list_first_zone_momenta(lattice: Lattice) -> np.ndarray:
    """The shortest of each set of allowed momenta that differ by reciprocal lattice vectors."""
    momenta = lattice.momenta[np.argsort(np.hypot(*lattice.momenta.T).round(9), kind="stable")]
    turns = momenta @ lattice.crystal.vectors[: lattice.dimension].T / (2 * np.pi)
    labels = np.rint(turns * lattice.cell_count).astype(int) % lattice.cell_count
    return momenta[np.sort(np.unique(labels, axis=0, return_index=True)[1])]
