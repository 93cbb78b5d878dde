"""Free pair amplitudes: which elements of the pair matrix are independent, and their starting values."""

import numpy as np

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.projection import PairProductSpec
from ngvmc_cli.states.mean_field import MeanField
from ngvmc_cli.states.pair_matrix import compute_pair_matrix, find_pair_gauge
from ngvmc_cli.states.parameter_ties import ParameterTies
from ngvmc_cli.system.lattice import Lattice

MAX_SITES = 1024
_NOISE_STREAM = 4
_RELATIVE_NOISE = 0.02  # of each orbital; it costs about 0.1% of the energy
_TOLERANCE = 1e-7


def translate_modes(
    lattice: Lattice, mean_field: MeanField, vector: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The image of each of `size` modes under a translation, and -1 where it crosses an antiperiodic boundary."""
    site_count = lattice.site_count
    sites, windings = lattice.locate_sites((lattice.cells + vector)[:, None], np.arange(lattice.basis_site_count))
    is_antiperiodic = [side == "antiperiodic" for side in (*(mean_field.spec.boundary or ()), "")[:2]]
    signs = np.repeat(1 - 2 * (windings[:, 0] @ is_antiperiodic % 2), lattice.basis_site_count)
    modes = np.concatenate([sites.ravel(), site_count + sites.ravel(), [2 * site_count]])
    return modes[:size], np.concatenate([signs, signs, [1]])[:size]


def is_translation_invariant(matrix: np.ndarray, modes: np.ndarray, signs: np.ndarray) -> bool:
    return bool(
        np.abs(matrix[np.ix_(modes, modes)] * np.outer(signs, signs) - matrix).max() < _TOLERANCE * np.abs(matrix).max()
    )


class PairProduct:
    """f[T a, T b] = sign_a sign_b f[a, b] for the translations T of the cell. A Pfaffian's f is antisymmetric."""

    def __init__(self, spec: PairProductSpec, mean_field: MeanField, lattice: Lattice) -> None:
        if lattice.site_count > MAX_SITES:
            raise InputError(f"pair_product: is limited to {MAX_SITES} sites, not {lattice.site_count}")
        self._mean_field, self._lattice, self._cell = mean_field, lattice, spec.cell
        self.translation_vectors = lattice.translation_vectors[:1]
        if spec.cell is not None:
            cell = np.array((*spec.cell, 1)[:2])
            if (lattice.supercell[lattice.is_periodic] % cell).any():
                raise InputError(
                    f"pair_product.cell: {list(spec.cell)} does not tile the cluster; its periodic lengths must be "
                    "multiples of the cell's"
                )
            self.translation_vectors = lattice.translation_vectors[~(lattice.translation_vectors % cell).any(axis=1)]
        matrix = self.convert_couplings(mean_field, mean_field.values)
        self.size, self.is_pfaffian = len(matrix), len(matrix) > lattice.site_count
        self.is_complex = np.iscomplexobj(matrix) if spec.complex is None else spec.complex
        if np.iscomplexobj(matrix) and not self.is_complex:
            raise InputError("pair_product.complex: is false, but the mean field is complex; remove the key")
        self.ties = self._create_ties()
        self.count = len(self.ties.members)
        self.start = self.require_ties(matrix, "the mean field")

    def convert_couplings(self, mean_field: MeanField, values: np.ndarray) -> np.ndarray:
        """The pair matrix of a mean field on this cluster, in a gauge that repeats with the cell."""
        lattice, orbitals = self._lattice, mean_field.compute_orbitals(values)
        cell_indices = lattice.cells % (*(self._cell or (2, 2)), 1)[:2] @ [1, lattice.cell_count]
        site_classes = np.add.outer(
            cell_indices * lattice.basis_site_count, np.arange(lattice.basis_site_count)
        ).ravel()
        return compute_pair_matrix(
            orbitals, find_pair_gauge(orbitals, mean_field.up_count, mean_field.conserves_sz, site_classes)
        )

    def _create_ties(self) -> ParameterTies:
        size, elements = self.size, np.arange(self.size**2)
        rows, columns = np.divmod(elements, size)
        least = elements.copy()
        translations = [
            translate_modes(self._lattice, self._mean_field, vector, size) for vector in self.translation_vectors
        ]

        def list_images(
            rows: np.ndarray, columns: np.ndarray, modes: np.ndarray, signs: np.ndarray
        ) -> list[tuple[np.ndarray, np.ndarray]]:
            sign = signs[rows] * signs[columns]
            images = [(modes[rows] * size + modes[columns], sign), (modes[columns] * size + modes[rows], -sign)]
            return images[: 1 + self.is_pfaffian]

        for translation in translations:
            for image, _ in list_images(rows, columns, *translation):
                np.minimum(least, image, out=least)
        first = np.flatnonzero(least == elements)
        images = [
            image for translation in translations for image in list_images(rows[first], columns[first], *translation)
        ]
        members, signs = (np.column_stack(part) for part in zip(*images, strict=True))
        repeats = members == first[:, None]
        is_free = ~(repeats & (signs < 0)).any(axis=1)  # an element that equals its own negative is zero
        members, signs = members[is_free], signs[is_free]
        # An element that a translation maps onto its transpose is listed twice; it counts once.
        order = np.argsort(members, axis=1, kind="stable")
        members, signs = (np.take_along_axis(part, order, axis=1) for part in (members, signs))
        signs[:, 1:][members[:, 1:] == members[:, :-1]] = 0
        return ParameterTies(members, None if (signs == 1).all() else signs)

    def extract_values(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.ravel()[self.ties.members[:, 0]]

    def expand_values(self, values: np.ndarray) -> np.ndarray:
        matrix, signs = np.zeros(self.size**2, values.dtype), self.ties.signs
        np.add.at(matrix, self.ties.members, values[:, None] * (1 if signs is None else signs))
        return matrix.reshape(self.size, self.size)

    def require_ties(self, matrix: np.ndarray, source: str) -> np.ndarray:
        """The matrix, with tied elements exactly equal. Raises InputError, which names `source`, if they differ."""
        tied = self.expand_values(self.extract_values(matrix).astype(complex if self.is_complex else float))
        if np.abs(tied - matrix).max() <= _TOLERANCE * np.abs(matrix).max():
            return tied
        if self._cell is None:
            raise InputError(f"pair_product: the pair matrix of {source} must be antisymmetric")
        raise InputError(
            f"pair_product.cell: the pair amplitudes of {source} do not repeat with {list(self._cell)}; use a cell "
            "that holds its patterns and its magnetic order, or remove the key"
        )

    def add_noise(self, matrix: np.ndarray, seed: int, strength: float = 1.0) -> np.ndarray:
        """f + X f + f Y for small random X and Y, which perturbs all orbitals alike and separates the images."""
        noise = np.random.default_rng([seed, _NOISE_STREAM]).normal(size=(2, self.size, self.size, 2))
        left, right = noise @ [1, 1j] if self.is_complex else noise[..., 0]
        change = self.expand_values(self.extract_values(left @ matrix + matrix @ right))
        return matrix + strength * _RELATIVE_NOISE * np.linalg.norm(matrix) / np.linalg.norm(change) * change
