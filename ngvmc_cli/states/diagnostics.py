"""Gauge-invariant diagnostics of a mean-field state, which detect sign errors: fluxes and symmetries."""

import math
from collections.abc import Iterator
from itertools import product, tee
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngvmc_cli.spec.couplings import FermionBond
from ngvmc_cli.states.mean_field import MeanField
from ngvmc_cli.states.occupation import compute_ratio_matrix, draw_initial_spins, partition_modes
from ngvmc_cli.states.orbitals import Orbitals
from ngvmc_cli.states.quadratic import Matrix, get_phase_coefficients
from ngvmc_cli.system.bonds import ComplexArray, compute_bond_weights, get_cell_offset
from ngvmc_cli.system.crystal import IntArray, Site
from ngvmc_cli.system.lattice import IndexArray, Lattice
from ngvmc_cli.system.symmetry import find_point_symmetries, is_model_symmetry
from ngvmc_cli.system.system import System

Spins = NDArray[np.int8]

_AMPLITUDE_TOLERANCE = 1e-6  # relative
_PRESERVED_LABELS = {  # keyed by (spins flipped, amplitudes conjugated)
    (False, False): "kept",
    (True, False): "kept with a spin flip",
    (False, True): "kept with complex conjugation",
    (True, True): "kept with time reversal",
}
BROKEN = "broken"
BROKEN_BY_BOUNDARY = "broken by the fermion boundary alone"


class PlaquetteFlux(NamedTuple):
    """The fluxes through the translates of one plaquette."""

    corners: tuple[Site, ...]  # counter-clockwise, in cell (0, 0)
    flux_over_pi: list[list[float | None]]  # indexed like a pattern; None where an edge has no hopping


def compute_plaquette_fluxes(mean_field: MeanField, lattice: Lattice) -> list[PlaquetteFlux]:
    """arg(a_12 a_23 ... a_n1) / pi around each plaquette, where a_ij is the spin-independent hopping."""
    patterns = [bond.pattern for _, bond in _iter_scalar_hoppings(mean_field) if bond.pattern]
    period = [math.lcm(*(len(rows) for rows in patterns)), math.lcm(*(len(rows[0]) for rows in patterns))]
    period = np.minimum(period, np.abs(lattice.supercell).sum(axis=0)).tolist()
    cells = np.indices(period).reshape(2, -1).T
    fluxes = []
    for corners in lattice.crystal.plaquettes:
        edges = zip(corners, (*corners[1:], corners[0]), strict=True)
        hoppings = np.array(
            [_sum_hoppings(mean_field, cells, i, j) + _sum_hoppings(mean_field, cells, j, i).conj() for i, j in edges]
        )
        is_closed = (np.abs(hoppings) > 1e-12 * np.abs(hoppings).max()).all(axis=0)
        flux = np.round(1 - (1 - np.round(np.angle(hoppings).sum(axis=0) / np.pi, 9)) % 2, 9) + 0.0  # in (-1, 1]
        if is_closed.any():
            table = np.where(is_closed, flux.astype(object), np.array(None)).reshape(period)
            fluxes.append(PlaquetteFlux(corners, _reduce_to_period(_reduce_to_period(table).T).T.tolist()))
    return fluxes


def _iter_scalar_hoppings(mean_field: MeanField) -> Iterator[tuple[str, FermionBond]]:
    for name, coupling in sorted(mean_field.spec.hopping.items()):
        yield from ((name, bond) for bond in coupling.bonds if coupling.spin is None)


def _sum_hoppings(mean_field: MeanField, cells: IntArray, start: Site, end: Site) -> ComplexArray:
    """The sum of the bond entries from `start` to `end` on the infinite lattice, translated to each of `cells`."""
    total = np.zeros(len(cells), complex)
    step = (end.x - start.x, end.y - start.y)
    for name, bond in _iter_scalar_hoppings(mean_field):
        if bond.sites == (start.basis, end.basis) and tuple(get_cell_offset(bond)) == step:
            phase = np.exp(1j * get_phase_coefficients(bond, mean_field.names) @ mean_field.values)
            weights = compute_bond_weights(bond, cells + np.array(start[:2]))
            total += mean_field.spec.hopping[name].value * phase * weights
    return total


def _reduce_to_period(rows: Matrix) -> Matrix:
    return next(rows[:step] for step in range(1, len(rows) + 1) if (rows == np.roll(rows, step, axis=0)).all())


def classify_state_symmetries(mean_field: MeanField, system: System) -> dict[str, str]:
    """Label each lattice symmetry of the model "kept ..." or "broken ...", for the projected state.

    A symmetry changes psi by one overall phase. So a random configuration and its image have the same modulus, and the
    same ratio for every flip of one or two spins. A match under another fermion boundary gives BROKEN_BY_BOUNDARY.
    """
    orbitals = mean_field.compute_orbitals(mean_field.values)
    spins = draw_initial_spins(orbitals, mean_field.up_count, np.random.default_rng(0))
    has_fixed_sz = mean_field.up_count is not None
    weight, ratios = _compute_log_weight(orbitals, spins), _compute_flip_ratios(orbitals, spins, has_fixed_sz)
    tolerance = _AMPLITUDE_TOLERANCE * max(np.abs(ratios).max(), 1)

    def classify_permutation(other: Orbitals, permutation: IndexArray | IntArray) -> str | None:
        image = np.empty_like(spins)
        image[permutation] = spins
        for flipped in (False, True) if spins.sum() == 0 or not has_fixed_sz else (False,):
            candidate = -image if flipped else image
            if abs(_compute_log_weight(other, candidate) - weight) < _AMPLITUDE_TOLERANCE:
                permuted = _compute_flip_ratios(other, candidate, has_fixed_sz)[permutation[:, None], permutation]
                for conjugated in (False, True):
                    if np.abs((permuted.conj() if conjugated else permuted) - ratios).max() <= tolerance:
                        return _PRESERVED_LABELS[flipped, conjugated]
        return None

    others = mean_field.iter_boundary_variants(mean_field.values)
    variants: Iterator[Orbitals] = (other.compute_orbitals(other.values) for other in others if other is not mean_field)
    labels, visited = {}, {tuple(range(len(spins)))}
    preserved: list[IndexArray | IntArray] = []
    for name, permutation in (dict(_iter_shortest_translations(system)) | find_point_symmetries(system)).items():
        if tuple(permutation) in visited:
            continue
        visited.add(tuple(permutation))
        # A product of two symmetries is one too, which saves the O(N^3) test.
        if any(np.array_equal(first[second], permutation) for first, second in product(preserved, repeat=2)):
            labels[name] = _PRESERVED_LABELS[False, False]
        elif label := classify_permutation(orbitals, permutation):
            labels[name] = label
        else:
            variants, candidates = tee(variants)  # each boundary is diagonalized on first use
            is_boundary_effect = any(classify_permutation(other, permutation) for other in candidates)
            labels[name] = BROKEN_BY_BOUNDARY if is_boundary_effect else BROKEN
        if labels[name] == _PRESERVED_LABELS[False, False]:
            preserved.append(permutation)
    return labels


def _iter_shortest_translations(system: System) -> Iterator[tuple[str, IntArray]]:
    """Along each periodic axis, the shortest translation that is a symmetry of the model."""
    lattice = system.lattice
    for step in np.eye(2, dtype=np.int64) if lattice.is_periodic.all() else lattice.translation_vectors[1:2]:
        for multiple in range(1, lattice.cell_count + 1):
            if is_model_symmetry(system, image := lattice.translate_sites(multiple * step)):
                yield f"translation by {(multiple * step)[: lattice.dimension].tolist()}", image
                break


def _compute_log_weight(orbitals: Orbitals, spins: Spins) -> float:
    """log |psi| up to a constant (twice that for a Pfaffian)."""
    return float(np.linalg.slogdet(orbitals.coefficients[partition_modes(orbitals.form, spins)[1]])[1])


def _compute_flip_ratios(orbitals: Orbitals, spins: Spins, has_fixed_sz: bool) -> Matrix:
    """(N, N): psi(spins i and j flipped) / psi(spins), with single flips on the diagonal, and 0 outside the sector."""
    w = compute_ratio_matrix(orbitals.coefficients, *partition_modes(orbitals.form, spins), np.inf)
    assert w is not None
    if orbitals.form in ("product", "hopping"):
        single, block = np.diag(w), w * w.T
    else:
        w00, w01, w10, w11 = (w[row::2, column::2] for row, column in product((0, 1), repeat=2))
        single, block = np.diag(w01), w00 * w11 - w01 * w10
    if orbitals.form == "paired":
        ratios = np.zeros((len(spins), len(spins)), w.dtype)
        ratios[np.ix_(spins < 0, spins > 0)] = block
        return ratios + ratios.T
    ratios = np.outer(single, single) - block
    np.fill_diagonal(ratios, single)
    return ratios * (spins[:, None] != spins) if has_fixed_sz else ratios
