"""The lattice symmetries of a cluster and its model, as permutations that map site i to g[i]."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.schema import RbmSpec
from ngvmc_cli.system.crystal import FloatArray, IntArray, compute_rotation_angle
from ngvmc_cli.system.lattice import IndexArray, Lattice
from ngvmc_cli.system.system import System


def build_symmetry_group(system: System, rbm: RbmSpec) -> IndexArray:
    """(G, N): the products translation x point operation. The point operation varies fastest, then a1, then a2."""
    lattice = system.lattice
    if rbm.symmetry == "none":
        return np.arange(lattice.site_count, dtype=np.int32)[None]
    cell = np.array((*(rbm.cell or (1,)), 1)[:2])
    translations = _build_translations(system, cell)
    if rbm.symmetry == "translations":
        if not lattice.is_periodic.any():
            raise InputError('correlator.rbm.symmetry: an open cluster has no translations; use "none" or "full"')
        return translations
    operations = _select_coset_representatives(translations, list(find_point_symmetries(system, cell).values()))
    if len(operations) == 1:
        raise InputError(
            "correlator.rbm.symmetry: this cluster and model have no rotation or mirror; "
            f'use "{"translations" if lattice.is_periodic.any() else "none"}"'
        )
    products = [first[second] for first, second in product(operations, repeat=2)]
    if len(_select_coset_representatives(translations, operations + products)) > len(operations):
        raise InputError(
            "correlator.rbm.symmetry: rotations and mirrors form no group with the translations of this cell; "
            'use "translations" or another cell'
        )
    return np.ascontiguousarray(translations[:, np.array(operations)].reshape(-1, lattice.site_count))


def is_model_symmetry(system: System, permutation: IntArray | IndexArray, spin_flip: int = 1) -> bool:
    """Whether s -> image, with image[permutation] = spin_flip * s, maps each term of H to an equal one."""
    if system.remainder is not None and not system.remainder.has_symmetry(permutation, spin_flip):
        return False
    hamiltonian = system.hamiltonian
    images = np.sort(permutation[hamiltonian.pairs], axis=1)
    order = np.lexsort(images.T[::-1])
    return np.array_equal(images[order], hamiltonian.pairs) and all(
        np.allclose(strength[order], strength, rtol=1e-10, atol=0)
        for strength in (hamiltonian.exchange, hamiltonian.zz)
    )


def find_point_symmetries(system: System, cell: IntArray | None = None) -> dict[str, IndexArray]:
    """Map the name of each point symmetry of the model, about any center, to one permutation; identity first.

    With `cell`, only operations that preserve the translations of that cell are included.
    """
    symmetries = {}
    for operation in system.lattice.crystal.point_operations:
        if cell is None or _is_lattice_symmetry(operation, np.diag(cell) @ system.lattice.crystal.vectors):
            permutations = iter_point_permutations(system.lattice, operation)
            candidates = (image for image in permutations if is_model_symmetry(system, image))
            if (permutation := next(candidates, None)) is not None:
                symmetries[format_operation(operation)] = permutation
    return symmetries


def iter_point_permutations(lattice: Lattice, operation: FloatArray) -> Iterator[IndexArray]:
    """The permutations by which a point operation maps the cluster onto itself, one for each image of site 0."""
    periods = lattice.periods
    if not _is_lattice_symmetry(operation, periods):
        return
    transformed = lattice.positions @ operation
    shifts = lattice.positions - transformed[0]
    # Along open axes, the center of the cluster must be a fixed point.
    center_shifts = transformed.mean(axis=0) + shifts - lattice.positions.mean(axis=0)
    center_shifts -= center_shifts @ np.linalg.pinv(periods) @ periods
    shifts = shifts[np.linalg.norm(center_shifts, axis=1) < 1e-3 * lattice.crystal.get_shell_distance(1)]
    for shift in shifts:
        if (lattice.crystal.identify_sites(transformed[: lattice.basis_site_count] + shift)[1] < 0).any():
            continue
        cells, basis = lattice.crystal.identify_sites(transformed + shift)
        sites, _ = lattice.locate_sites(cells, basis)
        if (basis >= 0).all() and np.array_equal(np.sort(sites), np.arange(lattice.site_count)):
            yield sites.astype(np.int32)


def format_operation(operation: FloatArray) -> str:
    angle = compute_rotation_angle(operation)
    if np.linalg.det(operation) < 0:
        return f"mirror in a line at {angle / 2:g} degrees"
    return f"rotation by {angle} degrees" if angle else "identity"


def _is_lattice_symmetry(operation: FloatArray, vectors: FloatArray) -> bool:
    transformed = vectors @ operation
    rounded = np.rint(transformed @ np.linalg.pinv(vectors)) @ vectors
    return np.allclose(rounded, transformed, atol=1e-4 * np.abs(vectors).sum())


def _build_translations(system: System, cell: IntArray) -> IndexArray:
    lattice = system.lattice
    if (lattice.supercell[lattice.is_periodic] % cell).any():
        raise InputError(
            f"correlator.rbm.cell: cells of {cell[: lattice.dimension].tolist()} do not tile the cluster; "
            "its periodic lengths must be multiples of them"
        )
    if not _is_model_periodic(system, cell):
        cell_sizes = sorted(product(range(1, 13), range(1, 13 if lattice.dimension == 2 else 2)), key=np.prod)
        commensurate = (size for size in cell_sizes if not (lattice.supercell[lattice.is_periodic] % size).any())
        valid_cell = next((size for size in commensurate if _is_model_periodic(system, np.array(size))), None)
        hint = f"cell = {list(valid_cell[: lattice.dimension])} or " if valid_cell else ""
        raise InputError(
            f"correlator.rbm.symmetry: the model's bonds do not repeat with a cell of "
            f'{cell[: lattice.dimension].tolist()}; use {hint}symmetry = "none"'
        )
    return _select_cell_translations(lattice, cell)


def _select_cell_translations(lattice: Lattice, cell: IntArray) -> IndexArray:
    return lattice.translations[~(lattice.translation_vectors % cell).any(axis=1)]


def _is_model_periodic(system: System, cell: IntArray) -> bool:
    if system.lattice.is_periodic.all():
        return all(is_model_symmetry(system, system.lattice.translate_sites(step)) for step in np.diag(cell))
    return all(is_model_symmetry(system, step) for step in _select_cell_translations(system.lattice, cell)[1:2])


def _select_coset_representatives(translations: IndexArray, operations: list[IndexArray]) -> list[IndexArray]:
    """Select the first of each set of `operations` that differ only by one of `translations`."""
    distinct: dict[bytes, IndexArray] = {}
    for operation in operations:
        canonical = translations[translations[:, operation[0]].argmin()][operation]
        distinct.setdefault(canonical.tobytes(), operation)
    return list(distinct.values())
