"""The infinite lattice: neighbour shells, plaquettes, smallest triangles and point operations."""

from functools import cached_property
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.lattices import UnitCell

IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]

LENGTH_TOLERANCE = 1e-6  # relative difference below which two lengths are equal
_MIN_SHELL_SEPARATION = 2e-3  # relative; a smaller one indicates truncated decimals in the input
_MAX_PLAQUETTE_SITES = 12


class Site(NamedTuple):
    """Basis site `basis` of the cell (x, y)."""

    x: int
    y: int
    basis: int


SitePattern = tuple[Site, ...]  # a bond, a triangle or a plaquette, representing all its translates


def group_lengths(lengths: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the distinct lengths in ascending order, and the index of each of `lengths` among them."""
    order = np.argsort(lengths, kind="stable")
    ascending = lengths[order]
    is_new = np.concatenate([[True], np.diff(ascending) > LENGTH_TOLERANCE * ascending[1:]])
    group_indices = np.empty(len(lengths), np.int64)
    group_indices[order] = np.cumsum(is_new) - 1
    return ascending[is_new], group_indices


def find_minimum_images(points: FloatArray, periods: FloatArray) -> FloatArray:
    """Return the shortest image of each of `points` (M, 2) modulo `periods`, which has 0, 1 or 2 rows.

    Ties are broken by the largest x, then the largest y.
    """
    if len(periods) == 0:
        return points
    periods = _reduce_basis(periods)
    points = points - np.rint(points @ np.linalg.pinv(periods)) @ periods
    images = points[:, None] + np.array(list(product((0, -1, 1), repeat=len(periods)))) @ periods
    lengths = np.linalg.norm(images, axis=2)
    is_nearest = lengths <= lengths.min(axis=1, keepdims=True) * (1 + LENGTH_TOLERANCE)
    return images[np.arange(len(points)), np.where(is_nearest, images @ [1, 1e-3], -np.inf).argmax(axis=1)]


def _reduce_basis(periods: FloatArray) -> FloatArray:
    """Return the shortest basis of the lattice that `periods` spans (Lagrange reduction)."""
    if len(periods) == 1:
        return periods
    short, long = sorted(periods, key=lambda period: period @ period)
    while True:
        long = long - np.rint(long @ short / (short @ short)) * short
        if long @ long >= short @ short:
            return np.array([short, long])
        short, long = long, short


def _compute_signed_area(first: FloatArray, second: FloatArray) -> float:
    return float(first[0] * second[1] - first[1] * second[0])


def _canonicalize_pattern(pattern: SitePattern) -> SitePattern:
    """Return the lexicographically greatest cyclic rotation of `pattern`, translated to start in cell (0, 0)."""
    rotations = [pattern[start:] + pattern[:start] for start in range(len(pattern))]
    return max(
        tuple(Site(site.x - sites[0].x, site.y - sites[0].y, site.basis) for site in sites) for sites in rotations
    )


class Crystal:
    """A lattice in the plane. A one-dimensional lattice gets a perpendicular second vector, which no bond uses."""

    def __init__(self, cell: UnitCell) -> None:
        self.dimension = len(cell.vectors)
        self.basis: FloatArray = np.array(cell.basis, float)
        self.basis_site_count = len(self.basis)
        vectors = np.array(cell.vectors, float)
        lengths = np.linalg.norm(vectors, axis=1)
        if not 1e-3 <= lengths.min() <= lengths.max() <= 1e3:
            raise InputError(f"lattice.vectors: each needs a length between 0.001 and 1000, not {lengths.tolist()}")
        if self.dimension == 1:
            vectors = np.array([vectors[0], [-vectors[0, 1], vectors[0, 0]]])
        elif abs(_compute_signed_area(*vectors)) < 0.02 * lengths.max() ** 2:
            raise InputError(
                "lattice.vectors: they are parallel or nearly so, or differ too much in length; use a compact cell"
            )
        self.vectors: FloatArray = vectors
        self._inverse = np.linalg.inv(vectors)
        self._basis_extent = np.ptp(self.basis @ self._inverse, axis=0)[: self.dimension].max()
        if np.abs(self.basis @ self._inverse).max() > 16:
            raise InputError("lattice.basis: the sites must lie within 16 cells of the origin")
        self._distances = np.zeros(0)
        self._shells: list[list[list[Site]]] = []
        self._require_distinct_sites()
        self._find_shells(3)

    def get_position(self, site: Site) -> FloatArray:
        return np.array([site.x, site.y]) @ self.vectors + self.basis[site.basis]

    def identify_sites(self, points: FloatArray) -> tuple[IntArray, IntArray]:
        """Return the cells (M, 2) and basis sites (M,) at `points`. The basis site is -1 off the lattice."""
        coordinates = (points[:, None] - self.basis) @ self._inverse
        cells = np.rint(coordinates)
        cells[..., self.dimension :] = 0
        matches = np.abs(coordinates - cells).max(axis=2) < 1e-3
        basis = matches.argmax(axis=1)
        return cells[np.arange(len(points)), basis].astype(np.int64), np.where(matches.any(axis=1), basis, -1)

    def get_shell_distance(self, shell: int) -> float:
        """The distance of a neighbour shell, counted from 1."""
        self._find_shells(shell)
        return float(self._distances[shell - 1])

    def get_shell_bonds(self, shell: int) -> list[SitePattern]:
        """Return one representative of each translation class of bonds in a neighbor shell."""
        self._find_shells(shell)
        neighbors_by_basis = enumerate(self._shells[shell - 1])
        return sorted(
            {
                _canonicalize_pattern((Site(0, 0, basis), other))
                for basis, others in neighbors_by_basis
                for other in others
            }
        )

    @cached_property
    def triangles(self) -> list[SitePattern]:
        """The non-collinear site triples of minimum perimeter, counter-clockwise."""
        found: dict[SitePattern, float] = {}
        for basis in range(self.basis_site_count):
            corner = Site(0, 0, basis)
            nearby = [site for shell in self._shells[:3] for site in shell[basis]]
            for second, third in combinations(nearby, 2):
                sides = [self.get_position(site) - self.get_position(corner) for site in (second, third)]
                perimeter = float(np.linalg.norm([*sides, sides[0] - sides[1]], axis=1).sum())
                if abs(area := _compute_signed_area(*sides)) > LENGTH_TOLERANCE * perimeter**2:
                    found[_canonicalize_pattern((corner, second, third) if area > 0 else (corner, third, second))] = (
                        perimeter
                    )
        max_perimeter = min(found.values(), default=0) * (1 + LENGTH_TOLERANCE)
        return sorted(triangle for triangle, perimeter in found.items() if perimeter <= max_perimeter)

    @cached_property
    def plaquettes(self) -> list[SitePattern]:
        """The faces that nearest-neighbour bonds enclose, counter-clockwise."""
        found = set()
        for basis, neighbors in enumerate(self._shells[0]):
            for neighbor in neighbors:
                walk = [Site(0, 0, basis), neighbor]
                while walk[-1] not in walk[:-1] and len(walk) <= _MAX_PLAQUETTE_SITES:
                    walk.append(self._find_leftmost_neighbor(*walk[-2:]))
                corners = [self.get_position(site) for site in walk]
                double_area = sum(map(_compute_signed_area, corners, corners[1:]))
                if walk[-1] == walk[0] and double_area > LENGTH_TOLERANCE * self._distances[0] ** 2:
                    found.add(_canonicalize_pattern(tuple(walk[:-1])))
        return sorted(found)

    @cached_property
    def point_operations(self) -> list[FloatArray]:
        """The orthogonal symmetries r -> r @ R of the Bravais lattice: rotations by angle, then mirrors."""
        short = _reduce_basis(self.vectors)
        steps = np.array(list(product((-1, 0, 1), repeat=2))) @ short
        candidates = [np.linalg.solve(short, np.array(images)) for images in product(steps, repeat=2)]
        tolerance = 10 * LENGTH_TOLERANCE
        orthogonal = [matrix for matrix in candidates if np.abs(matrix @ matrix.T - np.eye(2)).max() < tolerance]
        return sorted(orthogonal, key=lambda matrix: (np.linalg.det(matrix) < 0, compute_rotation_angle(matrix)))

    def _find_leftmost_neighbor(self, previous: Site, current: Site) -> Site:
        def compute_angle(site: Site) -> float:
            dx, dy = self.get_position(site) - self.get_position(current)
            return float(np.arctan2(dy, dx))

        neighbors = [Site(current.x + x, current.y + y, basis) for x, y, basis in self._shells[0][current.basis]]
        return min(neighbors, key=lambda site: (compute_angle(previous) - compute_angle(site) - 1e-6) % (2 * np.pi))

    def _require_distinct_sites(self) -> None:
        _, identified = self.identify_sites(self.basis)
        for basis in np.flatnonzero(identified != np.arange(self.basis_site_count)):
            raise InputError(f"lattice.basis: sites {identified[basis]} and {basis} are the same site of the lattice")

    def _find_shells(self, count: int) -> None:
        """Double the search radius until it contains the first `count` shells; cache them in `_shells`."""
        cell_radius = 2
        while len(self._shells) < count:
            half_width = cell_radius + int(np.ceil(self._basis_extent))
            span = range(-half_width, half_width + 1)
            cells = np.array(list(product(span, span if self.dimension == 2 else [0])))
            offsets = self.basis[None, None] + (cells @ self.vectors)[None, :, None] - self.basis[:, None, None]
            lengths = np.linalg.norm(offsets, axis=3)
            radius = cell_radius / np.linalg.norm(self._inverse[:, : self.dimension], axis=0).max()
            origin, cell, target = np.nonzero((lengths > 0) & (lengths <= radius * 1.001))
            cell_radius *= 2
            if len(origin) == 0:
                continue
            distances, group_indices = group_lengths(lengths[origin, cell, target])
            self._distances = distances[distances <= radius]
            self._shells = [[[] for _ in self.basis] for _ in self._distances]
            for entry in np.flatnonzero(group_indices < len(self._distances)):
                x, y = cells[cell[entry]].tolist()
                self._shells[group_indices[entry]][origin[entry]].append(Site(x, y, int(target[entry])))
        nearby = self._distances[:3]
        for shell in np.flatnonzero(np.diff(nearby) < _MIN_SHELL_SEPARATION * nearby[1:]):
            raise InputError(
                f"lattice: neighbours at distances {nearby[shell]:.7g} and {nearby[shell + 1]:.7g} would be different "
                'shells; give vectors and basis exactly, as in "sqrt3/2", or to 7 digits'
            )


def compute_rotation_angle(operation: FloatArray) -> int:
    """The angle in degrees to which a point operation takes the x axis."""
    return round(np.degrees(np.arctan2(operation[0, 1], operation[0, 0]))) % 360
