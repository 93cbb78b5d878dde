"""Spin, dimer and chiral expectation values of a sector's vector, from sums over its representatives."""

import numpy as np

from ngvmc_cli.backends.cpu.kernels.orbits import CHARACTER_BITS, locate_swaps
from ngvmc_cli.exact.sector_basis import SectorBasis
from ngvmc_cli.exact.state_vector import compute_swap_products, map_in_threads
from ngvmc_cli.measurement.expectations import Expectations
from ngvmc_cli.system.lattice import Lattice

_TASK_SIZE, _BLOCK_SIZE = 2**16, 2**9


def compute_sector_expectations(
    lattice: Lattice, basis: SectorBasis, vector: np.ndarray, is_singlet: bool, threads: int
) -> Expectations:
    """The values of a normalised vector that swaps P_ij = 2 Si.Sj + 1/2 give. `exchange` has its real part only.

    A singlet is isotropic, so that it needs the swaps of the edges only.
    """
    site_count, permutations = lattice.site_count, basis.permutations
    triangles = lattice.triangles if np.iscomplexobj(vector) else lattice.triangles[:0]  # real states have no chirality
    edges = np.concatenate([lattice.neighbor_pairs, triangles[:, :2], triangles[:, 1:]])
    is_edge = np.zeros((site_count, site_count), bool)
    is_edge[*np.sort(permutations[:, edges].reshape(-1, 2)).T] = True
    edges, others = np.argwhere(is_edge), np.argwhere(np.triu(~is_edge, 1))
    pairs = edges if is_singlet else np.concatenate([edges, others])
    pair_index = np.zeros((site_count, site_count), int)
    pair_index[*pairs.T] = pair_index[*pairs.T[::-1]] = np.arange(len(pairs))

    swaps, z, zz, overlaps = _sum_over_representatives(basis, vector, pairs, len(edges), threads)
    pair_images = pair_index[permutations[:, pairs[:, 0]], permutations[:, pairs[:, 1]]]
    swaps = swaps[pair_images].mean(axis=0)
    overlaps = np.mean([overlaps[np.ix_(image, image)] for image in pair_images[:, : len(edges)]], axis=0)
    out_of_plane = np.mean([zz[np.ix_(image, image)] for image in permutations], axis=0) / 4

    in_plane = out_of_plane.copy() if is_singlet else (swaps[pair_index] / 2 - 1 / 4 - out_of_plane) / 2
    np.fill_diagonal(in_plane, 1 / 4)
    dimer_products, chirality = compute_swap_products(lattice, triangles, pair_index, swaps, overlaps)
    bonds = pair_index[*lattice.neighbor_pairs.T]
    sz = (basis.spin_flips[:, None] * z[permutations]).mean(axis=0) / 2
    total_spin_squared = float((2 * in_plane + out_of_plane).sum())
    four_spin = {"dimers": swaps[bonds] / 2 - 1 / 4, "dimer_products": dimer_products, "chirality": chirality}
    return Expectations(1.0, sz, out_of_plane, 2 * in_plane + 0j, total_spin_squared, **four_spin)


def _sum_over_representatives(
    basis: SectorBasis, vector: np.ndarray, pairs: np.ndarray, edge_count: int, threads: int
) -> list[np.ndarray]:
    """<P_p>, <sigma_i>, <sigma_i sigma_j>, and <P_p P_q> on the first `edge_count` pairs, before the group average."""
    amplitudes, characters = np.append(vector / basis.norms, 0), basis.characters.conj()  # orbit -1 has amplitude 0
    patterns, norms = basis.list_all_orbits()
    pairs = np.vstack([pairs, [0, 0]])  # the last swap is the identity
    pair_images = np.bitwise_xor.reduce(basis.group.of_site[pairs], axis=1)

    def compute_partial_sums(task_start: int) -> tuple[np.ndarray, ...]:
        swaps, z, zz = np.zeros(len(pairs) - 1), np.zeros(basis.site_count), np.zeros((basis.site_count,) * 2)
        overlaps, images = np.zeros((edge_count, edge_count), vector.dtype), np.empty_like(basis.group.of_zero)
        for start in range(task_start, min(task_start + _TASK_SIZE, len(patterns)), _BLOCK_SIZE):
            rows = slice(start, start + _BLOCK_SIZE)
            located = np.empty((len(patterns[rows]), len(pairs)), np.int64)
            locate_swaps(basis.group, basis.index, pairs, pair_images, patterns[rows], images, located)
            swapped = amplitudes[located >> CHARACTER_BITS] * norms[rows, None]
            if len(characters) > 1:
                swapped *= characters[located & 2**CHARACTER_BITS - 1]
            swaps += (swapped[:, -1].conj() @ swapped).real[:-1]
            overlaps += swapped[:, :edge_count].conj().T @ swapped[:, :edge_count]
            spins = 2 * (patterns[rows, None] >> np.arange(basis.site_count) & 1) - 1
            weighted = spins * np.abs(swapped[:, -1:])
            z += np.abs(swapped[:, -1]) @ weighted
            zz += weighted.T @ weighted
        return swaps, z, zz, overlaps

    parts = map_in_threads(compute_partial_sums, range(0, len(patterns), _TASK_SIZE), threads)
    return [np.sum(part, axis=0) for part in zip(*parts, strict=True)]
