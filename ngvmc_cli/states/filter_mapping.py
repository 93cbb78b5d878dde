"""Maps RBM filters, (hidden, N + 1) with the bias last, to another symmetry group, cluster or dtype."""

import numpy as np

from ngvmc_cli.states.ansatz import Ansatz
from ngvmc_cli.states.occupation import draw_random_spins
from ngvmc_cli.states.rbm_network import RbmNetwork, sum_log_cosh
from ngvmc_cli.system.crystal import LENGTH_TOLERANCE
from ngvmc_cli.system.lattice import Lattice

# Limits on the root mean square change that noise makes in the ratios psi(s') / psi(s), relative to the ratios. The
# relative change in energy is of first order in it for added units, and of second order for imaginary parts.
_MAX_ADDED_UNIT_CHANGE, _MAX_IMAGINARY_CHANGE = 1e-3, 1e-2
_SHRINK_FACTOR = 0.7
_PROBE_COUNT = 32
_FIT_STEP_COUNT, _FIT_RATE = 40, 0.3


def change_group(filters: np.ndarray, source_group: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, bool]:
    """Filters for `group`, and whether they give exactly the same amplitudes.

    Each coset of the common subgroup in `source_group` gets its own copy of the filters, which is exact. If `group`
    is k times larger than that subgroup, the filters are divided by sqrt(k): this averages log psi over the group,
    to second order in theta.
    """
    elements = {element.tobytes() for element in group.astype(np.int32)}
    source_group = source_group.astype(np.int32)
    subgroup = source_group[[element.tobytes() in elements for element in source_group]]
    copies, covered = [], set[bytes]()
    for element in source_group:
        if element.tobytes() not in covered:
            covered.update(member.tobytes() for member in subgroup[:, element])
            copies.append(filters[:, np.append(np.argsort(element), -1)])
    return np.concatenate(copies) * np.sqrt(len(subgroup) / len(group)), len(subgroup) == len(group)


def embed_filters(filters: np.ndarray, source: Ansatz, target: Ansatz, group: np.ndarray) -> np.ndarray:
    """Filters on the target's cluster with the same weight at each displacement from the filter's centre.

    `group` is the source's symmetry on the target's cluster. The centre is the site of the largest weight. On a
    torus the weights are then corrected by `_fit_gram_matrix`, which leaves short-ranged filters unchanged.
    """
    assert source.network is not None
    source_lattice, lattice = source.system.lattice, target.system.lattice
    embedded = np.zeros((len(filters), target.site_count + 1), filters.dtype)
    source_weights = filters[:, :-1].copy()
    embedded[:, -1] = filters[:, -1]
    for row, weights in zip(embedded, source_weights, strict=True):
        if source.network.magnetization is not None:  # a constant weight acts as a bias, and would not be local
            offset = np.median(weights.real) + (1j * np.median(weights.imag) if np.iscomplexobj(weights) else 0)
            weights -= offset
            row[-1] += source.network.magnetization * offset
        center = np.abs(weights).argmax()
        displacements = source_lattice.displacements
        positions = source_lattice.positions[center] + displacements.cartesian[displacements.index[center]]
        sites, _ = lattice.locate_sites(*lattice.crystal.identify_sites(positions))
        np.add.at(row, sites[sites >= 0], weights[sites >= 0])
    # A cluster with fewer rotations and mirrors has fewer copies of each filter for each translation.
    embedded *= np.sqrt(_count_point_operations(source.network.group, source) / _count_point_operations(group, target))
    if len(group) > 1 and all(entry.is_periodic[: lattice.dimension].all() for entry in (lattice, source_lattice)):
        gram = _embed_pair_matrix(_compute_gram_matrix(source.network, source_weights), source_lattice, lattice)
        embedded[:, :-1] = _fit_gram_matrix(RbmNetwork(group, len(filters), None), embedded[:, :-1], gram)
    return embedded


def _compute_gram_matrix(network: RbmNetwork, weights: np.ndarray) -> np.ndarray:
    """W^T W of all units, without complex conjugation: the quadratic part of log psi is s W^T W s / 2."""
    if not np.iscomplexobj(weights):
        return network.compute_gram_matrix(weights)
    real, imaginary, total = map(network.compute_gram_matrix, (weights.real, weights.imag, weights.real + weights.imag))
    return real - imaginary + 1j * (total - real - imaginary)


def _embed_pair_matrix(matrix: np.ndarray, source_lattice: Lattice, lattice: Lattice) -> np.ndarray:
    """The entry of each source pair, shared equally among the target pairs that are its shortest images."""
    displacements, source_displacements = lattice.displacements, source_lattice.displacements
    starts = source_lattice.locate_sites(*lattice.crystal.identify_sites(lattice.positions))[0]
    embedded = np.zeros((lattice.site_count, lattice.site_count), matrix.dtype)
    for row, start, position, classes in zip(embedded, starts, lattice.positions, displacements.index, strict=True):
        end_positions = position + displacements.cartesian[classes]
        ends = source_lattice.locate_sites(*lattice.crystal.identify_sites(end_positions))[0]
        source_distances = source_displacements.distance[source_displacements.index[start, ends]]
        is_shortest = displacements.distance[classes] < source_distances + LENGTH_TOLERANCE
        ends = ends[is_shortest]
        row[is_shortest] = matrix[start, ends] / np.bincount(ends)[ends]
    return embedded


def _fit_gram_matrix(network: RbmNetwork, weights: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """Gradient descent on |W^T W - gram|^2.

    The quadratic parts of wide filters cancel only at the source's momenta; the fit cancels them at the new ones.
    """
    hermitian_gram = network.compute_gram_matrix(weights.real) + network.compute_gram_matrix(weights.imag)
    scale = max(np.linalg.eigvalsh(hermitian_gram)[-1], np.linalg.norm(gram, 2), np.finfo(float).tiny)
    for _ in range(_FIT_STEP_COUNT):
        weights = weights - _FIT_RATE * weights.conj() @ ((_compute_gram_matrix(network, weights) - gram) / scale)
    return weights


def _count_point_operations(group: np.ndarray, ansatz: Ansatz) -> int:
    translations = {element.tobytes() for element in ansatz.system.lattice.translations}
    return len(group) // sum(element.tobytes() in translations for element in group.astype(np.int32))


def add_noise(filters: np.ndarray, noise: np.ndarray, ansatz: Ansatz, limit_added_units: bool) -> np.ndarray:
    """`filters`, extended to the shape and type of `noise` by a small multiple of it.

    Zero units and zero imaginary parts are saddle points, which the optimiser would not leave.
    """
    result, added_units = np.zeros_like(noise), noise.copy()
    result[: len(filters)], added_units[: len(filters)] = filters, 0
    if np.iscomplexobj(noise) and not np.iscomplexobj(filters):
        result = _add_limited_change(result, 1j * (noise - added_units).imag, ansatz, _MAX_IMAGINARY_CHANGE)
    return _add_limited_change(result, added_units, ansatz, _MAX_ADDED_UNIT_CHANGE if limit_added_units else np.inf)


def _add_limited_change(filters: np.ndarray, change: np.ndarray, ansatz: Ansatz, limit: float) -> np.ndarray:
    """Shrinks `change` until it alters the ratios of random moves by at most `limit`."""
    network, rng = ansatz.network, np.random.default_rng(0)
    assert network is not None
    if not change.any():
        return filters
    spins = np.array([draw_random_spins(ansatz.site_count, ansatz.up_count, rng) for _ in range(_PROBE_COUNT)])
    proposals = spins.copy()
    for row in proposals:
        candidates = [np.arange(len(row))] if ansatz.up_count is None else [np.flatnonzero(row == s) for s in (1, -1)]
        row[[rng.choice(sites) for sites in candidates if len(sites)]] *= -1

    def compute_log_ratios(values: np.ndarray) -> np.ndarray:
        after, before = (np.array([network.compute_angles(values, row) for row in rows]) for rows in (proposals, spins))
        return sum_log_cosh(after) - sum_log_cosh(before)

    reference = compute_log_ratios(filters)
    while np.sqrt(np.mean(np.abs(np.expm1(compute_log_ratios(filters + change) - reference)) ** 2)) > limit:
        change = _SHRINK_FACTOR * change
    return filters + change
