"""A finite cluster of a crystal: sites, boundary wrapping, distances and momenta."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from ngvmc_cli.spec.schema import LatticeSpec
from ngvmc_cli.system.crystal import (
    LENGTH_TOLERANCE,
    Crystal,
    FloatArray,
    IntArray,
    SitePattern,
    find_minimum_images,
    group_lengths,
)

IndexArray = NDArray[np.int32]

_KEY_STRIDE = 1 << 20  # above any cell coordinate, so that x + stride * y sorts cells by y and then x


@dataclass(frozen=True, eq=False)
class Displacements:
    """The classes of ordered pairs i -> j that have the same cell offset and basis sites."""

    index: IndexArray  # (N, N): the class of each pair
    vectors: list[tuple[int, ...]]  # in cells; signed along open axes
    sites: list[tuple[int, int]] | None  # None without a basis
    distance: FloatArray  # of the nearest image
    cartesian: FloatArray  # (classes, 2): r_j - r_i of the nearest image


class Lattice:
    """Site index = basis site + (sites per cell) * cell, with cells in the order of y and then x.

    The rows of `supercell` are the cluster's two edges in cells. A chain is one cell wide and open across.
    """

    def __init__(self, spec: LatticeSpec) -> None:
        self.kind = spec.kind
        self.crystal = Crystal(spec.unit_cell)
        self.dimension = spec.dimension
        self.basis_site_count = self.crystal.basis_site_count
        self.site_count = spec.site_count
        self.supercell: IntArray = np.array(spec.supercell) if spec.size is None else np.diag((*spec.size, 1)[:2])
        self.is_periodic = np.array([side == "periodic" for side in (*spec.boundary, "open")[:2]])
        (a, b), (c, d) = self.supercell.tolist()
        self.cell_count: int = abs(a * d - b * c)
        self._adjugate = np.array([[d, -b], [-c, a]]) * np.sign(a * d - b * c)
        self.cells = _list_coset_representatives(self.supercell)
        self.cells -= self._compute_windings(self.cells) @ self.supercell
        self.cells = self.cells[np.argsort(_encode_cells(self.cells))]
        self.positions: FloatArray = ((self.cells @ self.crystal.vectors)[:, None] + self.crystal.basis).reshape(-1, 2)

    @property
    def periods(self) -> FloatArray:
        """The Cartesian vectors that wrap around the cluster, one row for each periodic axis."""
        return self.supercell[self.is_periodic] @ self.crystal.vectors

    def locate_sites(self, cells: IntArray, basis: IntArray | int) -> tuple[IntArray, IntArray]:
        """Return the site indices of `basis` in `cells` (..., 2), -1 beyond an open edge, and the windings (..., 2)."""
        windings = self._compute_windings(cells)
        cell = np.searchsorted(_encode_cells(self.cells), _encode_cells(cells - windings @ self.supercell))
        is_outside = windings[..., ~self.is_periodic].any(axis=-1)
        return np.where(is_outside, -1, cell * self.basis_site_count + basis), windings

    def expand_pattern(self, pattern: SitePattern) -> IntArray:
        """Return the site indices of `pattern`, one row for each start cell, without rows that cross an open edge."""
        corners = np.array(pattern)
        sites, _ = self.locate_sites(self.cells[:, None] + corners[:, :2], corners[:, 2])
        return sites[(sites >= 0).all(axis=1)]

    def translate_sites(self, vector: Sequence[int] | IntArray) -> IntArray:
        """Return the image (N,) of each site under a translation by `vector` cells, -1 beyond an open edge."""
        return self.locate_sites((self.cells + np.asarray(vector))[:, None], np.arange(self.basis_site_count))[
            0
        ].ravel()

    @cached_property
    def neighbor_pairs(self) -> IndexArray:
        """The distinct nearest-neighbour pairs i < j."""
        pairs = np.sort(np.concatenate([self.expand_pattern(bond) for bond in self.crystal.get_shell_bonds(1)]), axis=1)
        return np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0).astype(np.int32)

    @cached_property
    def displacements(self) -> Displacements:
        # Keys are linear in the cell, so the distinct offsets are found before any is wrapped.
        keys = _encode_cells(self.cells)
        differences = keys - keys[:, None]
        distinct = np.unique(differences)
        y = (distinct + _KEY_STRIDE // 2) // _KEY_STRIDE
        offsets = np.stack([distinct - y * _KEY_STRIDE, y], axis=1)
        offsets -= (self._compute_windings(offsets) * self.is_periodic) @ self.supercell
        _, first, classes = np.unique(_encode_cells(offsets), return_index=True, return_inverse=True)
        offsets = offsets[first]
        cell_classes = classes.astype(np.int32)[np.searchsorted(distinct, differences)]

        n, basis = self.basis_site_count, self.crystal.basis
        basis_pairs = np.arange(n * n, dtype=np.int32).reshape(n, 1, n)
        index = (cell_classes[:, None, :, None] * (n * n) + basis_pairs).reshape(self.site_count, self.site_count)
        separations = (offsets @ self.crystal.vectors)[:, None, None] + basis - basis[:, None]
        cartesian = find_minimum_images(separations.reshape(-1, 2), self.periods)
        vectors = [tuple(offset[: self.dimension]) for offset in offsets.tolist() for _ in range(n * n)]
        sites = [(start, end) for start in range(n) for end in range(n)] * len(offsets) if n > 1 else None
        return Displacements(index, vectors, sites, np.linalg.norm(cartesian, axis=1), cartesian)

    @cached_property
    def distances(self) -> FloatArray:
        """The distinct minimum-image distances between two sites, nearest first."""
        return group_lengths(self.displacements.distance)[0][1:]

    @cached_property
    def distance_shell(self) -> IndexArray:
        """(N, N): the index of each pair's distance in `distances`, and -1 on the diagonal."""
        return (group_lengths(self.displacements.distance)[1] - 1).astype(np.int32)[self.displacements.index]

    @cached_property
    def pairs_by_distance(self) -> tuple[NDArray[np.uint32], IntArray]:
        """The pairs i < j, nearest first, and the bounds of each distance among them."""
        pairs = np.column_stack(np.triu_indices(self.site_count, 1))
        shell = self.distance_shell[pairs[:, 0], pairs[:, 1]]
        return pairs[np.argsort(shell, kind="stable")].astype(np.uint32), np.append(0, np.cumsum(np.bincount(shell)))

    @cached_property
    def momenta(self) -> FloatArray:
        """The allowed momenta of the Brillouin zone, enlarged with a basis until it resolves nearest neighbours."""
        vectors, spacing = self.crystal.vectors.copy(), self.crystal.get_shell_distance(1)
        zones = np.ones(2, np.int64)
        if self.basis_site_count > 1:
            if self.dimension == 1:
                across = vectors[1] / np.linalg.norm(vectors[1])
                vectors[1] = across * (np.ptp(self.crystal.basis @ across) + spacing)
            zones = np.ceil(np.linalg.norm(vectors, axis=1) / spacing - LENGTH_TOLERANCE).astype(np.int64)
            zones = np.clip(zones, 2 if self.dimension == 2 else 1, 8)
        reciprocal = np.asarray(2 * np.pi * np.linalg.inv(vectors).T, float)
        multiples = _list_coset_representatives(zones[:, None] * self.supercell.T)
        steps: FloatArray = multiples @ np.linalg.inv(self.supercell).T @ reciprocal
        return np.round(find_minimum_images(steps, reciprocal * zones[:, None].astype(float)), 13) + 0.0

    @cached_property
    def _triangles_with_kind(self) -> IndexArray:
        rows = [np.zeros((0, 4), np.int64)]
        for kind, triangle in enumerate(self.crystal.triangles):
            sites = self.expand_pattern(triangle)
            rows.append(np.insert(sites[(sites != np.roll(sites, 1, axis=1)).all(axis=1)], 3, kind, axis=1))
        table = np.concatenate(rows)
        table[:, 3] = np.unique(table[:, 3], return_inverse=True)[1]
        return table.astype(np.int32)

    @cached_property
    def triangles(self) -> IndexArray:
        """(T, 3): the non-collinear site triples of minimum perimeter, counter-clockwise."""
        return np.ascontiguousarray(self._triangles_with_kind[:, :3])

    @cached_property
    def triangle_kind(self) -> IndexArray:
        """(T,): which triangle of the unit cell each one is a translate of."""
        return np.ascontiguousarray(self._triangles_with_kind[:, 3])

    @cached_property
    def translation_vectors(self) -> IntArray:
        """(G, 2): the translations of the cluster in cells, starting with zero; the a1 component varies fastest."""
        if self.is_periodic.all():
            return _list_coset_representatives(self.supercell)
        if not self.is_periodic.any():
            return np.zeros((1, 2), np.int64)
        (period,) = self.supercell[self.is_periodic]
        count = math.gcd(*period.tolist())
        return np.arange(count)[:, None] * (period // count)

    @cached_property
    def translations(self) -> IndexArray:
        """(G, N): the permutation of the sites for each of `translation_vectors`."""
        return np.array([self.translate_sites(vector) for vector in self.translation_vectors], np.int32)

    def _compute_windings(self, cells: IntArray) -> IntArray:
        return (cells @ self._adjugate) // self.cell_count


def _encode_cells(cells: IntArray) -> IntArray:
    return cells[..., 0] + _KEY_STRIDE * cells[..., 1]


def _list_coset_representatives(supercell: IntArray) -> IntArray:
    """List one integer point for each class modulo the rows of `supercell`, from its Hermite normal form."""
    (a, b), (c, d) = supercell.tolist()
    height = math.gcd(b, d)
    return np.array([(x, y) for y, x in product(range(height), range(abs(a * d - b * c) // height))], np.int64)
