"""Symmetry sectors of the spin state: momentum, point-group representation and spin parity.

The image of a configuration s under element k is image[permutations[k]] = spin_flips[k] * s.
A state of the sector has psi(image_k(s)) = characters[k] psi(s), and the projector is

    psi(s) = sum_k conj(characters[k]) phi(image_k(s)).
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.numbers import evaluate_expression
from ngvmc_cli.spec.projection import AUTO, ProjectionSpec, format_momentum_component
from ngvmc_cli.system.bonds import ComplexArray
from ngvmc_cli.system.crystal import FloatArray, IntArray, find_minimum_images
from ngvmc_cli.system.lattice import IndexArray
from ngvmc_cli.system.point_groups import (
    Representation,
    compute_roots_of_unity,
    format_group_name,
    list_representations,
)
from ngvmc_cli.system.space_group import PointGroup, SpaceGroup, is_sector_symmetry
from ngvmc_cli.system.system import System

_MOMENTUM_TOLERANCE = 1e-4
_MAX_LISTED_MOMENTA = 36


@dataclass(frozen=True, eq=False)
class SymmetrySector:
    """K distinct elements: the pure translations are first, and the identity is the first of them."""

    spec: ProjectionSpec  # explicit, in canonical spelling
    permutations: IndexArray  # (K, N)
    spin_flips: NDArray[np.int8]  # (K,) +-1
    characters: ComplexArray  # (K,) exactly real where they are +-1
    translation_vectors: IntArray  # (K, 2) in cells: the translation that follows the element's point operation
    is_translation: NDArray[np.bool_]  # (K,) without point operation and spin flip
    description: str

    @property
    def is_real(self) -> bool:
        return not self.characters.imag.any()


@dataclass(frozen=True, eq=False)
class SectorTable:
    """Several sectors on the union of their elements. (P_n phi)(s) = sum_k projectors[n, k] phi(image_k(s)).

    P_n is normalized, so that sector n has the weight projectors[n] @ <phi(image_k(s)) / phi(s)> of phi.
    """

    specs: list[ProjectionSpec]
    permutations: IndexArray  # (K, N)
    spin_flips: NDArray[np.int8]  # (K,)
    projectors: ComplexArray  # (sectors, K): conj(character) / element count, and 0 outside the sector's group


def build_sector(system: System, spec: ProjectionSpec, key: str = "projection") -> SymmetrySector:
    """The sector of a spec that matches exactly one. `key` is the table's name in error messages."""
    sectors = list(_SectorBuilder(system, key).iterate_sectors(spec))
    if len(sectors) > 1:
        raise InputError(f'{key}: matches {len(sectors)} sectors; replace "auto" or the empty table by values')
    return sectors[0]


def list_sectors(system: System, spec: ProjectionSpec, key: str = "projection") -> list[ProjectionSpec]:
    """The explicit specs that match `spec`. Their sectors are orthogonal, and span all that `spec` allows."""
    return [sector.spec for sector in _SectorBuilder(system, key).iterate_sectors(spec)]


def build_sector_table(system: System, spec: ProjectionSpec, key: str = "projection") -> SectorTable:
    """The projectors of `list_sectors`, in the same order."""
    column_of_element: dict[tuple[int, bytes], int] = {}
    columns_of_group: dict[int, list[int]] = {}
    builder, specs, rows = _SectorBuilder(system, key), [], []
    for sector in builder.iterate_sectors(spec):
        group_id = id(sector.permutations)  # the builder keeps one array for each group
        if group_id not in columns_of_group:
            elements = zip(sector.spin_flips.tolist(), map(np.ndarray.tobytes, sector.permutations), strict=True)
            columns_of_group[group_id] = [column_of_element.setdefault(e, len(column_of_element)) for e in elements]
        specs.append(sector.spec)
        rows.append((columns_of_group[group_id], sector.characters.conj() / len(sector.characters)))
    projectors = np.zeros((len(specs), len(column_of_element)), complex)
    for projector, (columns, coefficients) in zip(projectors, rows, strict=True):
        projector[columns] = coefficients
    permutations = np.array([np.frombuffer(permutation, np.int32) for _, permutation in column_of_element])
    return SectorTable(specs, permutations, np.array([flip for flip, _ in column_of_element], np.int8), projectors)


class _Products(NamedTuple):
    """The products spin flip x point operation x translation, the last running fastest.

    On a small cluster several are the same element: `first_indices` gives the first equal product for each.
    """

    first_indices: IntArray
    distinct_indices: IntArray
    permutations: IndexArray  # of the distinct products
    spin_flips: NDArray[np.int8]


class _SectorBuilder:
    def __init__(self, system: System, key: str) -> None:
        self._system, self._key = system, key
        self._space_group = SpaceGroup(system)
        self._identity = self._space_group.translations[:1]
        self._products: dict[tuple[bool, bytes, bool], _Products] = {}

    def iterate_sectors(self, spec: ProjectionSpec) -> Iterator[SymmetrySector]:
        if spec.is_empty:
            spec = ProjectionSpec(
                momentum=AUTO if len(self._space_group.translations) > 1 else None,
                point_group=AUTO if self._has_point_symmetry() else None,
                spin_parity=AUTO if is_sector_symmetry(self._system, self._identity[0], -1) else None,
            )
        momenta, parities = self._select_momenta(spec), self._select_parities(spec)
        if spec.point_group is not None and not self._has_point_symmetry():
            raise InputError(f"{self._key}.point_group: the system has no rotation or mirror symmetry; remove the key")
        choices = [(q, choice) for q in momenta for choice in self._select_representations(spec.point_group, q)]
        if not choices:
            raise self._create_representation_error(spec.point_group, momenta)
        for (momentum, representation), parity in product(choices, parities):
            yield self._build_sector(momentum, representation, parity)

    def _has_point_symmetry(self) -> bool:
        return bool((self._space_group.find_point_group(np.zeros(2)).permutations != self._identity).any())

    def _select_momenta(self, spec: ProjectionSpec) -> list[FloatArray | None]:
        if spec.momentum is None:
            return [None]
        group, key = self._space_group, f"{self._key}.momentum"
        if len(group.translations) == 1:
            raise InputError(f"{key}: the system has no translation symmetry; remove the key")
        momenta = group.cluster_momenta
        distinct = momenta[np.unique(group.folded_indices)]
        if spec.momentum == AUTO:
            return list(distinct)
        requested_text = _format_list(spec.momentum)
        if len(spec.momentum) < group.lattice.dimension:
            raise InputError(f"{key}: needs two Cartesian components on this lattice, not {requested_text}")
        requested = np.array([*(evaluate_expression(component).real for component in spec.momentum), 0.0][:2])
        offsets = np.linalg.norm(find_minimum_images(momenta - requested, group.reciprocal_vectors), axis=1)
        index = int(offsets.argmin())
        if not offsets[index] < _MOMENTUM_TOLERANCE or np.abs(requested).max() > 1e6:
            nearest = momenta[group.folded_indices[np.argsort(offsets.round(8), kind="stable")]]
            names = list(dict.fromkeys(_format_list(self._format_momentum(momentum)) for momentum in nearest))
            remainder = f" and {len(names) - _MAX_LISTED_MOMENTA} more" if len(names) > _MAX_LISTED_MOMENTA else ""
            raise InputError(
                f"{key}: the cluster has no momentum {requested_text}; the valid ones, nearest first, are "
                f"{', '.join(names[:_MAX_LISTED_MOMENTA])}{remainder}"
            )
        folded = momenta[group.folded_indices[index]]
        if np.linalg.norm(momenta[index]) > np.linalg.norm(folded) + _MOMENTUM_TOLERANCE:
            raise InputError(
                f"{key}: the model is invariant under {len(group.translations)} of the cluster's "
                f"{group.phase_order} translations, so {requested_text} is not conserved; it folds onto "
                f"{_format_list(self._format_momentum(folded))}, which is a valid choice"
            )
        return [folded]

    def _select_parities(self, spec: ProjectionSpec) -> list[str | None]:
        if spec.spin_parity is None:
            return [None]
        if not is_sector_symmetry(self._system, self._identity[0], -1):
            raise InputError(
                f"{self._key}.spin_parity: flipping every spin must preserve the model and its sector, which needs "
                "total_sz = 0 where Sz is conserved, and no term that changes sign; remove the key"
            )
        return ["even", "odd"] if spec.spin_parity == AUTO else [spec.spin_parity]

    def _select_representations(self, name: str | None, momentum: FloatArray | None) -> list[Representation | None]:
        if name is None:
            return [None]
        valid = self._list_valid_representations(momentum)
        if name != AUTO:
            matching = [representation for representation in valid if representation.name == name]
            return [*(matching or valid[: name == "A1"])]  # A1 also names the trivial representation of Cn
        irreducible = [representation for representation in valid if not representation.is_reducible]
        return [*irreducible] if len(irreducible) > 1 else [None]

    def _list_valid_representations(self, momentum: FloatArray | None) -> list[Representation]:
        """Those whose characters agree on operations that are the same permutation of this cluster."""
        matrices = self._space_group.find_point_group(momentum).matrices
        valid = []
        for representation in list_representations(matrices, self._space_group.lattice.crystal.vectors[0]):
            products, characters = self._compute_characters(momentum, representation, None)
            if np.allclose(characters, characters[products.first_indices]):
                valid.append(representation)
        return valid

    def _create_representation_error(self, name: str | None, momenta: list[FloatArray | None]) -> InputError:
        names = dict.fromkeys(choice.name for q in momenta for choice in self._list_valid_representations(q))
        if len(momenta) > 1:
            cause = f"no momentum has a representation {name}"
        else:
            group_name = format_group_name(self._space_group.find_point_group(momenta[0]).matrices)
            invariants = "the model" if momenta[0] is None else "model and momentum"
            cause = f"the point group of {invariants} is {group_name}, with no representation {name} on this cluster"
        return InputError(f"{self._key}.point_group: {cause}; the valid choices are {', '.join(names)}")

    def _get_flip_character(self, parity: str) -> int:
        """(-1)^(N/2 + S) at Sz = 0. Where Sz is not conserved S is undefined, and "even" means +1."""
        return (-1) ** ((self._system.hamiltonian.up_count or 0) + (parity == "odd"))

    def _compute_characters(
        self, momentum: FloatArray | None, representation: Representation | None, parity: str | None
    ) -> tuple[_Products, ComplexArray]:
        group, operations, characters = self._space_group, self._identity, np.ones(1, complex)
        if momentum is not None:
            characters = compute_roots_of_unity(group.compute_phases(momentum), group.phase_order)
        if representation is not None:
            operations = group.find_point_group(momentum).permutations[list(representation.operation_indices)]
            characters = np.outer(representation.characters, characters).ravel()
        if parity is not None:
            characters = np.outer([1, self._get_flip_character(parity)], characters).ravel()
        cache_key = (momentum is None, operations.tobytes(), parity is None)
        if cache_key not in self._products:
            translations = self._identity if momentum is None else group.translations
            self._products[cache_key] = _multiply_elements(translations, operations, parity is not None)
        return self._products[cache_key], characters

    def _build_sector(
        self, momentum: FloatArray | None, representation: Representation | None, parity: str | None
    ) -> SymmetrySector:
        products, characters = self._compute_characters(momentum, representation, parity)
        indices = products.distinct_indices
        vectors = self._space_group.translation_vectors[: 1 if momentum is None else None]
        values: dict[str, object] = {"spin_parity": parity}
        parts = []
        if momentum is not None:
            values["momentum"] = components = self._format_momentum(momentum)
            parts.append(f"momentum {_format_list(components)}")
        if representation is not None:
            values["point_group"] = representation.name
            parts.append(_describe_representation(representation, self._space_group.find_point_group(momentum)))
        if parity is not None:
            parts.append(f"{parity} spin parity (flip {self._get_flip_character(parity):+d})")
        description = f"{', '.join(parts)}; {len(indices)} terms" if parts else "no symmetry"
        return SymmetrySector(
            ProjectionSpec.model_validate(values),
            products.permutations,
            products.spin_flips,
            characters[indices],
            vectors[indices % len(vectors)],
            indices < len(vectors),
            description,
        )

    def _format_momentum(self, momentum: FloatArray) -> tuple[float | str, ...]:
        x, y = map(format_momentum_component, momentum)
        return (x,) if self._space_group.lattice.dimension == 1 and y == 0 else (x, y)


def _multiply_elements(translations: IndexArray, operations: IndexArray, has_spin_flip: bool) -> _Products:
    permutations = translations[:, operations].transpose(1, 0, 2).reshape(-1, operations.shape[1])
    first: dict[bytes, int] = {}
    first_indices = np.array([first.setdefault(row.tobytes(), index) for index, row in enumerate(permutations)])
    distinct = permutations[np.unique(first_indices)]
    flips = np.array([1, -1] if has_spin_flip else [1], np.int8)
    first_indices = np.add.outer(np.arange(len(flips)) * len(permutations), first_indices).ravel()
    return _Products(
        first_indices, np.unique(first_indices), np.tile(distinct, (len(flips), 1)), flips.repeat(len(distinct))
    )


def _describe_representation(representation: Representation, group: PointGroup) -> str:
    name = format_group_name(group.matrices[list(representation.operation_indices)])
    if group.center is None:
        return f"{representation.name} of {name} with glide reflections"
    x, y = group.center.round(4) + 0.0
    return f"{representation.name} of {name} about ({x:g}, {y:g})"


def _format_list(components: Iterable[float | str]) -> str:
    """The components as TOML."""
    entries = (f'"{entry}"' if isinstance(entry, str) else f"{entry:.12g}" for entry in components)
    return f"[{', '.join(entries)}]"
