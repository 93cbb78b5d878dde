"""Local values of (H - E0)^k psi up to k = 3, from the tree of exchanges about a configuration.

H - E0 = D + K, with D diagonal and K the exchanges. Exchanges on disjoint bonds commute, so each set of them is
traversed once, in lexicographic order, and weighted by its number of orderings.
"""

from typing import NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.kernels.compiler import inline, routine, to_signed_index
from ngvmc_cli.backends.cpu.kernels.minors import compute_squared_modulus
from ngvmc_cli.backends.cpu.kernels.walker import (
    Walker,
    apply_exchange,
    compute_connected_amplitude,
    orient_exchange,
    restore_walker_state,
    save_walker_state,
)

NO_BOND = -1


class BondTable(NamedTuple):
    sites: np.ndarray  # (B, 2)
    exchange: np.ndarray  # the element of K
    diagonal: np.ndarray  # the factor of s_i s_j in D
    is_flippable: np.ndarray  # 1 if the tree follows the bond, else 0
    energy_shift: float  # E0
    antiparallel: np.ndarray  # scratch: the flippable bonds with antiparallel spins
    first_diagonals: np.ndarray  # scratch: D after each single exchange


@inline
def find_antiparallel_bonds(spin: np.ndarray, bonds: BondTable) -> tuple[int, float]:
    """Fill `bonds.antiparallel`. Return their number, and D."""
    count, diagonal = 0, -bonds.energy_shift
    for b in range(len(bonds.sites)):
        first, second = spin[bonds.sites[b, 0]], spin[bonds.sites[b, 1]]
        diagonal += bonds.diagonal[b] * (first * second)
        bonds.antiparallel[np.uintp(count)] = b
        count += (first != second) & bonds.is_flippable[b]
    return count, diagonal


@inline
def _are_disjoint(sites: np.ndarray, a: int, b: int) -> bool:
    i, j = sites[a, 0], sites[a, 1]
    return (i != sites[b, 0]) & (i != sites[b, 1]) & (j != sites[b, 0]) & (j != sites[b, 1])


@inline
def _count_orderings(sites: np.ndarray, a: int, b: int, c: int) -> int:
    """The orderings equivalent to (a, b, c), or 0 if it is not the first of them. `a` may be NO_BOND."""
    last_two = _are_disjoint(sites, b, c)
    if last_two and c < b:
        return 0
    if a == NO_BOND:
        return 1 + last_two
    first_two, outer = _are_disjoint(sites, a, b), _are_disjoint(sites, a, c)
    if last_two and outer and c < a:
        return 0
    return (1, 1 + (first_two or last_two), 3, 6)[first_two + last_two + outer]


@routine
def sum_connected_amplitudes(walker: Walker, bonds: BondTable, a: int, b: int) -> tuple[float, complex, float]:
    """At the configuration reached by the exchanges a and b: D, and the sums of K psi and |psi|^2 over the next."""
    count, diagonal = find_antiparallel_bonds(walker.spin, bonds)
    total, density = 0j, 0.0
    for k in range(count):
        c = bonds.antiparallel[k]
        multiplicity = 1 if b == NO_BOND else _count_orderings(bonds.sites, a, b, to_signed_index(c))
        if multiplicity:
            i, j = orient_exchange(walker.spin, bonds.sites[c, 0], bonds.sites[c, 1])
            amplitude = compute_connected_amplitude(walker, i, j)
            total += multiplicity * bonds.exchange[c] * amplitude
            density += multiplicity * compute_squared_modulus(amplitude)
    return diagonal, total, density


@inline
def _can_exchange(spin: np.ndarray, bonds: BondTable, b: int) -> bool:
    return bonds.is_flippable[b] and spin[bonds.sites[b, 0]] != spin[bonds.sites[b, 1]]


@inline
def apply_random_exchange(
    walker: Walker, bonds: BondTable, uniform: float, psi: complex
) -> tuple[int, complex, int, int, int]:
    """Exchange the antiparallel bond that `uniform` selects, if there is one. `psi` is the amplitude before.

    Returns the number of choices, the amplitude after, the lowered and the raised site, and the pivots that it needs.
    """
    count, _ = find_antiparallel_bonds(walker.spin, bonds)
    if not count:
        return count, psi, np.uint32(0), np.uint32(0), 1  # type: ignore[return-value]
    bond = bonds.antiparallel[int(uniform * count)]
    i, j = orient_exchange(walker.spin, bonds.sites[bond, 0], bonds.sites[bond, 1])
    return count, apply_exchange(walker, i, j), i, j, 1


@routine
def compute_bond_powers(
    walker: Walker, bonds: BondTable, psi: complex, mixture_weights: np.ndarray, out: np.ndarray
) -> float:
    """out[k] = ((H - E0)^k psi)(y) for the walker's configuration y, where psi(y) = `psi`. Uses saved levels 1 and 2.

    Returns q(y) = sum_k mixture_weights[k] (the sum of |psi|^2 over the ends of all paths of k exchanges from y).
    """
    depth, stack, sites, no_bond = len(out) - 1, walker.stack, bonds.sites, to_signed_index(NO_BOND)
    d0, total, density = sum_connected_amplitudes(walker, bonds, no_bond, no_bond)
    out[0], out[1] = psi, d0 * psi + total
    density = compute_squared_modulus(psi) + mixture_weights[1] * density
    if depth == 1:
        return density
    for k in range(2, depth + 1):
        out[k] = d0 * out[k - 1]  # the terms that start with D; those that start with K follow
    after_first = 0j  # K (D + K) psi
    save_walker_state(stack, 1)
    for a in range(len(sites) - 1, -1, -1):  # downwards, so that first_diagonals is known for every later bond
        if not _can_exchange(walker.spin, bonds, a):
            continue
        psi_a = apply_exchange(walker, sites[a, 0], sites[a, 1])
        d_a, total, squares = sum_connected_amplitudes(walker, bonds, no_bond, a)
        bonds.first_diagonals[a] = d_a
        after_first += bonds.exchange[a] * (d_a * psi_a + total)
        density += mixture_weights[2] * squares
        if depth == 3:
            out[3] += bonds.exchange[a] * d_a * d_a * psi_a
            save_walker_state(stack, 2)
            for b in range(len(sites)):
                multiplicity = _count_orderings(sites, no_bond, a, b) if _can_exchange(walker.spin, bonds, b) else 0
                if multiplicity:
                    psi_ab = apply_exchange(walker, sites[b, 0], sites[b, 1])
                    d_ab, total, squares = sum_connected_amplitudes(walker, bonds, a, b)
                    diagonals = multiplicity * d_ab + d_a + (bonds.first_diagonals[b] if multiplicity == 2 else 0.0)
                    out[3] += bonds.exchange[a] * bonds.exchange[b] * (diagonals * psi_ab + total)
                    density += mixture_weights[3] * squares
                    restore_walker_state(stack, 2)
        restore_walker_state(stack, 1)
    out[2] += after_first
    if depth == 3:
        out[3] += d0 * after_first
    return density
