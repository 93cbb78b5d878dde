"""The part of an ansatz that sums over symmetry images: its tables, its distinct terms and its derivative maps."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ngvmc_cli.states.image_tables import Images, ImageTables, compute_permutation_signs, create_identity_image
from ngvmc_cli.states.pair_matrix import PairGauge, compute_pair_matrix, find_pair_gauge
from ngvmc_cli.states.pair_product import is_translation_invariant, translate_modes
from ngvmc_cli.states.parameter_ties import ParameterTies

if TYPE_CHECKING:
    from ngvmc_cli.states.ansatz import Ansatz, Parameters

_DIFFERENCE_STEP = 1e-5
_MIN_SITE_AMPLITUDE = 1e-6
_TOLERANCE = 1e-7


class Stabilizer(NamedTuple):
    """Translations T with phi(T s) = eigenvalue phi(s) for every s. They form a group, and the identity is first."""

    permutations: np.ndarray  # (T, N)
    eigenvalues: np.ndarray  # (T,)

    def select_cosets(self, permutations: np.ndarray) -> np.ndarray:
        """For each element g, the T whose product T g takes site 0 to the least site: one element of each coset."""
        return self.permutations[:, permutations[:, 0]].argmin(axis=0)


class TermFactory:
    """Converts an ansatz's parameters into the `ImageTables` of its unprojected state phi, less any Jastrow factor."""

    def __init__(self, ansatz: Ansatz) -> None:
        self._ansatz = ansatz
        self.identity = create_identity_image(ansatz.site_count)

    @cached_property
    def _gauge(self) -> PairGauge | None:
        """None for a product state whose spinors have two non-zero components, which needs no matrix."""
        ansatz, orbitals = self._ansatz, self._ansatz.initial_orbitals
        assert ansatz.mean_field is not None and orbitals is not None
        if orbitals.form == "product" and np.abs(orbitals.coefficients).max() ** 2 < 1 - _MIN_SITE_AMPLITUDE**2:
            return None
        return find_pair_gauge(orbitals, ansatz.up_count, ansatz.mean_field.conserves_sz, np.arange(ansatz.site_count))

    @property
    def matrix_size(self) -> int:
        """The rows of the matrix that each term inverts, or 0."""
        ansatz = self._ansatz
        form = ansatz.pair_product or (self._gauge if ansatz.mean_field else None)
        return 0 if form is None else ansatz.site_count if form.is_pfaffian else ansatz.site_count // 2

    def _convert_couplings(self, values: np.ndarray) -> np.ndarray:
        """The pair matrix or, for a product state, each site's ratio of its up to its down amplitude."""
        assert self._ansatz.mean_field is not None
        orbitals = self._ansatz.mean_field.compute_orbitals(values)
        if self._gauge is not None:
            return compute_pair_matrix(orbitals, self._gauge)
        up, down = np.split(orbitals.coefficients, 2)
        return up.diagonal() / down.diagonal()

    def create_tables(self, parameters: Parameters, images: Images, with_network: bool = True) -> ImageTables:
        ansatz, site_count = self._ansatz, self._ansatz.site_count
        field = np.log(np.array(ansatz.spec.correlator.sign_rule or (1,) * site_count, complex)) / 2
        matrix = parameters.get("pair_product")
        if matrix is not None:
            matrix = matrix / np.sqrt(np.mean(np.abs(matrix) ** 2))
        elif ansatz.mean_field is not None:
            matrix = self._convert_couplings(ansatz.get_coupling_values(parameters))
            if matrix.ndim == 1:
                field, matrix = field + np.log(np.asarray(matrix, complex)) / 2, None
        weights, biases = np.zeros((0, site_count)), np.zeros(0)
        if ansatz.network and with_network:
            weights = parameters["rbm/weights"][:, ansatz.network.inverse_group].swapaxes(0, 1).reshape(-1, site_count)
            biases = np.tile(parameters["rbm/bias"], len(ansatz.network.group))
            if "rbm/visible_bias" in parameters:
                field = field + parameters["rbm/visible_bias"][ansatz.network.orbit]
        return ImageTables(images, matrix, weights, biases, field)

    def compute_coupling_slopes(self, parameters: Parameters) -> np.ndarray:
        """(free couplings, elements): the derivatives of the pair matrix, or of the field of a product state.

        They are central differences, good to ten digits.
        """
        ansatz, slopes = self._ansatz, []
        assert ansatz.mean_field is not None
        values = ansatz.get_coupling_values(parameters)
        steps = _DIFFERENCE_STEP * np.where(ansatz.is_amplitude, np.abs(values[ansatz.is_amplitude]).max(), 1)
        for index in np.flatnonzero(ansatz.mean_field.is_free):
            after, before = (
                self._convert_couplings(values + sign * steps * (np.arange(len(values)) == index)) for sign in (1, -1)
            )
            slopes.append(
                (after - before if after.ndim == 2 else np.log(after / before) / 2).ravel() / (2 * steps[index])
            )
        return np.array(slopes)

    @cached_property
    def filter_ties(self) -> ParameterTies:
        """Where each RBM weight and bias appears in `ImageValues.unit_derivatives`."""
        network = self._ansatz.network
        assert network is not None
        sites = np.pad(network.group, ((0, 0), (0, 1)), constant_values=network.site_count).T
        units = np.arange(network.unit_count).reshape(-1, network.hidden_count).T
        return ParameterTies((sites * (network.unit_count + 1) + units[:, None]).reshape(-1, len(network.group)))

    def find_stabilizer(self, tables: ImageTables) -> Stabilizer:
        """The translations that keep phi without any change of gauge other than boundary signs."""
        ansatz, lattice = self._ansatz, self._ansatz.system.lattice
        spins = np.where(np.arange(ansatz.site_count) < (ansatz.up_count or 0), 1, -1)
        network_group = {row.tobytes() for row in ansatz.network.group.astype(np.int32)} if ansatz.network else set()
        permutations, eigenvalues = [], []
        for vector, permutation in zip(lattice.translation_vectors, lattice.translations, strict=True):
            change = tables.field[permutation] - tables.field
            expected = (
                1 if ansatz.up_count is None else np.exp(2 * change[0])
            )  # a uniform field is constant at fixed Sz
            if np.abs(np.exp(2 * change) - expected).max() > _TOLERANCE:
                continue
            if len(tables.biases) and permutation.tobytes() not in network_group:
                continue
            eigenvalue = np.exp(change @ spins)
            if tables.pair_matrix is not None:
                assert ansatz.mean_field is not None
                modes, signs = translate_modes(lattice, ansatz.mean_field, vector, len(tables.pair_matrix))
                if not is_translation_invariant(tables.pair_matrix, modes, signs):
                    continue
                eigenvalue *= compute_permutation_signs(permutation[None])[0] * signs[: ansatz.site_count].prod()
            permutations.append(permutation)
            eigenvalues.append(eigenvalue)
        return Stabilizer(np.array(permutations), np.array(eigenvalues))

    @cached_property
    def images(self) -> Images:
        """The sector's elements, with one for each coset of the translations that every state of the ansatz keeps."""
        ansatz, sector = self._ansatz, self._ansatz.sector
        if sector is None:
            return self.identity
        images = Images(sector.permutations, sector.spin_flips, sector.characters)
        vector = ansatz.to_vector(ansatz.create_small_parameters())
        generic = vector + 1e-3 * (np.abs(vector).max(initial=0) or 1) * np.random.default_rng(0).normal(
            size=len(vector)
        )
        stabilizer = self.find_stabilizer(self.create_tables(ansatz.from_vector(generic), self.identity))
        translations = images.select(sector.is_translation)
        characters = dict(zip(map(np.ndarray.tobytes, translations.permutations), translations.characters, strict=True))
        expected = np.array([characters.get(permutation.tobytes(), 0) for permutation in stabilizer.permutations])
        is_redundant = np.abs(stabilizer.eigenvalues - expected) < 1e-4
        return images.select(
            Stabilizer(*(part[is_redundant] for part in stabilizer)).select_cosets(images.permutations) == 0
        )
