"""A projected state as plain arrays, which every backend evaluates.

    psi(s) = sum_k conj(character_k) phi(image_k(s)),      image_k(s)[permutations[k]] = spin_flips[k] s,
    phi(s) = (det or Pf of the pair matrix) x prod_h cosh(biases[h] + weights[h] . s) x exp(field . s).

A mode is site + N (spin is down). An image maps modes to modes, and so permutes the tables of phi.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

Array = Any  # a NumPy array, or one on the backend's device


def download_array(array: Array) -> np.ndarray:
    """The array in host memory. np.asarray(array, like=other) moves one to the device of `other`."""
    return array.get() if hasattr(array, "get") else array


@dataclass(frozen=True, eq=False)
class Images:
    """The terms of the sum over a symmetry group."""

    permutations: np.ndarray  # (K, N)
    spin_flips: np.ndarray  # (K,) of +-1
    characters: np.ndarray  # (K,)

    def __len__(self) -> int:
        return len(self.characters)

    def apply(self, indices: np.ndarray, spins: np.ndarray) -> np.ndarray:
        """image_k(s) for each index k and its row s of `spins`."""
        images = np.empty((len(indices), spins.shape[-1]), np.int8)
        np.put_along_axis(images, self.permutations[indices], self.spin_flips[indices, None] * spins, axis=1)
        return images

    @cached_property
    def modes(self) -> np.ndarray:
        """(K, 2N + 2): the image of each mode, then of the ghost row and the start row of `ImageTables.unit_table`."""
        site_count, is_flipped = self.permutations.shape[1], (self.spin_flips < 0)[:, None]
        up, down = (self.permutations + site_count * (is_flipped ^ is_down) for is_down in (False, True))
        return np.hstack([up, down, np.full_like(is_flipped, 2 * site_count, int), 2 * site_count + 1 + is_flipped])

    @cached_property
    def permutation_signs(self) -> np.ndarray:
        return compute_permutation_signs(self.permutations)

    def select(self, indices: np.ndarray | slice) -> "Images":
        return Images(self.permutations[indices], self.spin_flips[indices], self.characters[indices])


def create_identity_image(site_count: int) -> Images:
    return Images(np.arange(site_count)[None], np.ones(1, np.int8), np.ones(1, complex))


def compute_permutation_signs(permutations: np.ndarray) -> np.ndarray:
    """(-1)^(N - cycles) for each row. Pointer doubling finds the least site of each cycle."""
    successors, sites = permutations, np.arange(permutations.shape[1])
    least = np.broadcast_to(sites, successors.shape)
    for _ in range(len(sites).bit_length()):
        least = np.minimum(least, np.take_along_axis(least, successors, axis=1))
        successors = np.take_along_axis(successors, successors, axis=1)
    return 1 - 2 * ((least != sites).sum(axis=1) % 2)


def _compute_log_pfaffians(matrices: np.ndarray) -> np.ndarray:
    """Complex logarithms for antisymmetric matrices (count, n, n), by elimination with pivoting. Overwrites them."""
    logs, batch = np.zeros(len(matrices), complex), np.arange(len(matrices))
    while matrices.shape[1]:
        best = 1 + np.abs(matrices[:, 0, 1:]).argmax(axis=1)
        for view in (matrices, matrices.mT):
            view[batch, 1], view[batch, best] = view[batch, best], view[batch, 1]
        pivots = matrices[:, 0, 1]
        logs += np.log(np.where(best == 1, pivots, -pivots) + 0j)
        update = (matrices[:, 0, 2:] / np.where(pivots == 0, 1, pivots)[:, None])[:, :, None] * matrices[:, None, 2:, 1]
        matrices = matrices[:, 2:, 2:] + update - update.mT
    return logs


@dataclass(frozen=True, eq=False)
class ImageTables:
    images: Images
    pair_matrix: np.ndarray | None  # (N, N) for a determinant; (2N, 2N) for a Pfaffian, or (2N + 1, 2N + 1) for odd N
    weights: np.ndarray  # (H, N)
    biases: np.ndarray  # (H,)
    field: np.ndarray  # (N,)

    @property
    def site_count(self) -> int:
        return len(self.field)

    @property
    def is_pfaffian(self) -> bool:
        return self.pair_matrix is not None and len(self.pair_matrix) > self.site_count

    def compute_log_terms(self, spins: np.ndarray) -> np.ndarray:
        """log phi, up to one constant, for each row of `spins`. A plain NumPy reference that needs no compilation."""
        site_count, matrix = self.site_count, self.pair_matrix
        angles = spins @ self.weights.T + self.biases + 0j
        angles *= np.where(angles.real < 0, -1, 1)
        with np.errstate(divide="ignore"):
            logs = (angles + np.log(1 + np.exp(-2 * angles))).sum(axis=1) + spins @ self.field
            for rows in (
                np.array_split(np.arange(len(spins)), len(spins) * site_count**2 // 2**17 + 1)
                if matrix is not None
                else ()
            ):
                assert matrix is not None
                if self.is_pfaffian:
                    modes = np.pad(
                        np.arange(site_count) + site_count * (spins[rows] < 0),
                        ((0, 0), (0, site_count % 2)),
                        constant_values=2 * site_count,
                    )
                    logs[rows] += _compute_log_pfaffians(matrix[modes[:, :, None], modes[:, None]])
                else:
                    order = np.argsort(-spins[rows], axis=1, kind="stable")
                    up, down = np.split(order, 2, axis=1)
                    phases, moduli = np.linalg.slogdet(matrix[up[:, :, None], down[:, None]])
                    logs[rows] += moduli + 1j * np.angle(phases * compute_permutation_signs(order))
        return logs

    @cached_property
    def coefficients(self) -> np.ndarray:
        """conj(character), times the sign from reordering the fermions of an image."""
        images, coefficients = self.images, self.images.characters.conj().astype(complex)
        if self.pair_matrix is None:
            return coefficients
        flip_signs = 1 if self.is_pfaffian else images.spin_flips ** (self.site_count // 2 % 2)
        return coefficients * images.permutation_signs * flip_signs

    @cached_property
    def unit_table(self) -> np.ndarray:
        """(2N + 3, H + 3) complex. With w = sum_h weights[h, i], the row of spin s on site i holds

            exp(-4 s weights[h, i]) for each unit,  exp(s (field - w)),  exp(-2 s (field + w)),  exp(-2 s (field - w)).

        The last three are the site's factor in the amplitude, and in a ratio as the first or second flipped site.
        Row 2N is all ones. The last two rows start with exp(2 theta) for all spins down, and for all spins up.
        """
        field, total = self.field, self.weights.sum(axis=0)
        up = np.vstack([-4 * self.weights, field - total, -2 * (field + total), -2 * (field - total)]).T
        starts = np.pad(2 * self.biases + np.outer([-2, 2], self.weights.sum(axis=1)), ((0, 0), (0, 3)))
        with np.errstate(over="ignore"):
            return np.exp(np.vstack([up, -up, np.zeros_like(up[:1]), starts]).astype(complex))


class SampleFlips(NamedTuple):
    """For each of S configurations, the flips that stay in the sector, by first site. The rest is padding."""

    counts: np.ndarray  # (S,)
    indices: np.ndarray  # (S, most): rows of the list of flips
    sites: np.ndarray  # (S, most, 2): where Sz is conserved, the up site and then the down site


def select_flips(spins: np.ndarray, flips: np.ndarray, conserves_sz: bool) -> SampleFlips:
    """`flips` is (F, 2). A second site of N means a single flip."""
    first, second = np.pad(spins, ((0, 0), (0, 1)))[:, flips.T].swapaxes(0, 1)
    is_valid = (first != second) | (not conserves_sz)
    counts = is_valid.sum(axis=1)
    is_reversed = (first < 0) & conserves_sz
    keys = np.where(is_valid, np.where(is_reversed, flips[:, 1], flips[:, 0]), spins.shape[1]).astype(np.int16)
    indices = np.ascontiguousarray(np.argsort(keys, axis=1, kind="stable")[:, : counts.max()])
    is_reversed = np.take_along_axis(is_reversed, indices, axis=1)
    return SampleFlips(
        counts, indices, np.vstack([flips, flips[:, ::-1]]).astype(int)[indices + len(flips) * is_reversed]
    )


class ImageValues(NamedTuple):
    """The sums over images at S configurations. Each row is divided by exp(log_scales), or by its square."""

    log_scales: np.ndarray  # (S,)
    amplitudes: np.ndarray  # (S, 1 + flips): psi, then psi after each flip; zero for a flip that leaves the sector
    densities: np.ndarray  # (S, 1 + flips): sum_k |phi(image_k)|^2 at the same configurations
    pair_derivatives: Array  # (S, size of the pair matrix); for a Pfaffian, to be antisymmetrised as D - D^T
    unit_derivatives: Array  # (S, N + 1, H + 1): by weights[h, i], with the biases as i = N and the field as h = H
