"""Starting states for an excited sector: a ground state whose pair amplitudes are modulated with the sector's symmetry.

f_ij -> f_ij exp(strength g_ij) is independent of the fermions' boundary signs. With g_ij = w_i - w_j it applies
exp(2 strength sum_i w_i Sz_i), whose projection starts at Sz_q |0>. A g on short bonds gives dimer and plaquette waves.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from ngvmc_cli.states.ansatz import Ansatz, Parameters
from ngvmc_cli.system.sectors import SymmetrySector

_NOISE_STREAM = 5
_FIELD_STRENGTHS = 0.4, 0.8, 1.6  # times N^(-1/2), which keeps the weight of the excitation independent of N
_BOND_STRENGTHS = 0.5, 1.0, 2.0
_BOND_SHELLS = {0: "first-neighbour", 1: "second-neighbour"}
_MIN_NORM = 1e-9


def iterate_perturbations(
    ansatz: Ansatz, parameters: Parameters, ground_sector: SymmetrySector | None
) -> Iterator[tuple[str, Parameters]]:
    """Perturbed copies of `parameters`, each with a description. There are none without free pair amplitudes."""
    pairs, site_count = ansatz.pair_product, ansatz.site_count
    if pairs is None:
        return
    for name, modulation, strengths in _iterate_modulations(ansatz, ground_sector):
        if pairs.is_pfaffian:  # the blocks are up-up, up-down, down-up and down-down, and for odd N an extra mode
            zero = np.zeros_like(modulation)
            modulation = np.pad(np.block([[zero, modulation], [modulation.T, zero]]), (0, site_count % 2))
        for strength, sign in product(strengths, (1, -1)):
            matrix = parameters["pair_product"] * np.exp(sign * strength / np.sqrt(site_count) * modulation)
            description = f"{name} of strength {sign * strength:g}"
            yield description, parameters | {"pair_product": pairs.expand_values(pairs.extract_values(matrix))}


def _iterate_modulations(
    ansatz: Ansatz, ground_sector: SymmetrySector | None
) -> Iterator[tuple[str, np.ndarray, tuple[float, ...]]]:
    """Each g (up site, down site) that has the symmetry of the excitation, with its name and strengths."""
    if ansatz.sector is None or ground_sector is None:
        return
    lattice, rng = ansatz.system.lattice, np.random.default_rng([ansatz.spec.sampling.seed, _NOISE_STREAM])
    field, bonds = rng.normal(size=lattice.site_count), rng.normal(size=(lattice.site_count, lattice.site_count))
    seeds = [("a field along z", np.subtract.outer(field, field), _FIELD_STRENGTHS)]
    seeds += [
        (f"a modulation of the {name} bonds", (bonds + bonds.T) * (lattice.distance_shell == shell), _BOND_STRENGTHS)
        for shell, name in _BOND_SHELLS.items()
    ]
    elements = _list_relative_characters(ansatz.sector, ground_sector)
    for name, seed, strengths in seeds:
        modulation = np.zeros_like(seed)
        for permutation, spin_flip, character in elements:
            modulation += character.real * (seed if spin_flip > 0 else seed.T)[np.ix_(permutation, permutation)]
        if (norm := np.abs(modulation).max()) > _MIN_NORM:
            yield name, modulation / norm, strengths


def _list_relative_characters(
    sector: SymmetrySector, ground_sector: SymmetrySector
) -> list[tuple[np.ndarray, int, complex]]:
    """The elements of both groups, each with the character of an operator that maps `ground_sector` to `sector`."""
    ground_elements = zip(ground_sector.permutations, ground_sector.spin_flips, ground_sector.characters, strict=True)
    ground = {(permutation.tobytes(), flip): character for permutation, flip, character in ground_elements}
    return [
        (permutation, flip, character / ground[permutation.tobytes(), flip])
        for permutation, flip, character in zip(sector.permutations, sector.spin_flips, sector.characters, strict=True)
        if (permutation.tobytes(), flip) in ground
    ]
