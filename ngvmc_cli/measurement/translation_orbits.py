"""The translations that leave a state invariant, and their action on its particle-hole states |ij>.

A translation may need a gauge transformation of the fermions. It then takes |ij> to a phase times |i + t, j + t>,
or times |j + t, i + t> if the gauge transformation swaps particles and holes. The phases are fitted to amplitudes at
probe configurations. A fit without residual also shows that the correlators and H have the symmetry.
"""

from typing import NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.particle_hole import ParticleHoleEvaluator
from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.errors import InputError
from ngvmc_cli.system.crystal import FloatArray, IntArray

MAX_BASIS_SIZE = 2048

_PROBE_COUNT_RANGE = 32, 4096
_MIN_PROBES_PER_PAIR = 4  # |ij> has amplitudes where spins i and j are antiparallel
_PROBE_BATCH_SIZE = 16
_MAX_RESIDUAL = 2e-5  # relative; a field with q = 3.141593 passes


class TranslationOrbits(NamedTuple):
    """T_t |a> = phases[t, a] |pairs[t, a]> for each seed state a. A pair (i, j) has the index i N + j.

    The first seeds are |ii> = Sz_i |psi>, for i in `sites`.
    """

    vectors: FloatArray  # (T, 2): the Cartesian translations
    sites: IntArray  # one site of each orbit
    pairs: IntArray  # (T, seeds)
    phases: np.ndarray  # (T, seeds)


class _Generator(NamedTuple):
    """T |a> = phases[a] |images[a]> for every pair a."""

    images: IntArray
    phases: np.ndarray
    order: int  # the lowest power that the earlier generators span


def find_translation_orbits(state: Wavefunction, evaluator: ParticleHoleEvaluator) -> TranslationOrbits:
    """Raises InputError if the invariant translations are too few for a basis of at most MAX_BASIS_SIZE states."""
    lattice, probes = state.ansatz.system.lattice, _draw_probes(state)
    n, translations = lattice.site_count, lattice.translations
    amplitudes = _evaluate_probes(evaluator, probes)
    index_by_image = {int(permutation[0]): index for index, permutation in enumerate(translations)}
    members, generators = [0], []  # `members` indexes `translations` in the order of `_trace_orbits`
    for index, permutation in enumerate(translations):
        if index in members:
            continue
        translated = probes[:, np.argsort(permutation)]
        first_norm = np.linalg.norm(_evaluate_probes(evaluator, translated[:1]))  # rejects most translations cheaply
        if not np.isclose(first_norm, np.linalg.norm(amplitudes[0]), rtol=2 * _MAX_RESIDUAL, atol=0):
            continue
        if action := _fit_action(amplitudes, _evaluate_probes(evaluator, translated), permutation):
            cosets = [members]
            while (coset := [index_by_image[permutation[translations[k, 0]]] for k in cosets[-1]])[0] not in members:
                cosets.append(coset)
            members = [member for coset in cosets for member in coset]
            generators.append(_Generator(*action, len(cosets)))
    if n**2 // len(members) > MAX_BASIS_SIZE:
        raise InputError(
            f"spectrum: the state and the model share {len(members)} of the cluster's {len(translations)} "
            f"translations, so each momentum has {n**2 // len(members)} basis states; the limit is {MAX_BASIS_SIZE}. "
            "Use a periodic cluster, mean-field couplings that repeat with a small cell, and "
            'correlator.rbm.symmetry = "translations"'
        )
    seeds = _select_seeds(generators, n)
    vectors = lattice.translation_vectors[members] @ lattice.crystal.vectors
    return TranslationOrbits(vectors, seeds[seeds % (n + 1) == 0] // n, *_trace_orbits(generators, seeds))


def _draw_probes(state: Wavefunction) -> np.ndarray:
    """Random configurations of non-zero amplitude, in which every pair of spins is antiparallel a few times."""
    rng, n = np.random.default_rng(0), state.ansatz.site_count
    probes: list[np.ndarray] = []
    counts = _MIN_PROBES_PER_PAIR * np.eye(n, dtype=int)
    while len(probes) < _PROBE_COUNT_RANGE[1 if counts.min() < _MIN_PROBES_PER_PAIR else 0]:
        probes.append(spins := state.draw_initial_spins(rng))
        counts += spins != spins[:, None]
    return np.array(probes)


def _evaluate_probes(evaluator: ParticleHoleEvaluator, probes: np.ndarray) -> np.ndarray:
    """(probes, 2, N^2): <x|ij> and <x|H|ij> over psi(x)."""
    batches = map(evaluator.evaluate, np.split(probes, range(_PROBE_BATCH_SIZE, len(probes), _PROBE_BATCH_SIZE)))
    amplitudes = np.concatenate([np.stack([batch.overlaps, batch.hamiltonians], axis=1) for batch in batches])
    return amplitudes.reshape(len(probes), 2, -1)


def _fit_action(
    amplitudes: np.ndarray, translated: np.ndarray, permutation: np.ndarray
) -> tuple[IntArray, np.ndarray] | None:
    """Solve amplitudes[..., a] = phases[a] translated[..., images[a]] for (images, phases), or return None."""
    norms = np.linalg.norm(amplitudes, axis=2, keepdims=True)
    norms += np.median(norms, axis=0) + np.finfo(float).tiny  # every <x|H|ij> can vanish at a symmetric probe
    amplitudes, translated = amplitudes / norms, translated / norms
    direct = permutation[:, None].astype(np.int64) * len(permutation) + permutation
    for images in (direct.ravel(), direct.T.ravel()):
        moved = translated[..., images]
        phases = np.sign(np.einsum("pka,pka->a", moved.conj(), amplitudes))
        phases[phases == 0] = 1
        if np.linalg.norm(amplitudes - phases * moved, axis=2).max() < _MAX_RESIDUAL:
            return images, phases
    return None


def _trace_orbits(generators: list[_Generator], seeds: IntArray) -> tuple[IntArray, np.ndarray]:
    """`TranslationOrbits.pairs` and `TranslationOrbits.phases`. The power of the first generator varies fastest."""
    pairs, phases = seeds[None], np.ones((1, len(seeds)))
    for generator in generators:
        cosets = [(pairs, phases)]
        for _ in range(generator.order - 1):
            pairs, phases = generator.images[pairs], phases * generator.phases[pairs]
            cosets.append((pairs, phases))
        pairs, phases = map(np.concatenate, zip(*cosets, strict=True))
    return pairs, phases


def _select_seeds(generators: list[_Generator], site_count: int) -> IntArray:
    """One pair of each orbit, the diagonal ones first."""
    is_covered, seeds = np.zeros(site_count**2, bool), []
    for pair in (*range(0, site_count**2, site_count + 1), *range(site_count**2)):
        if not is_covered[pair]:
            seeds.append(pair)
            is_covered[_trace_orbits(generators, np.array([pair]))[0]] = True
    return np.array(seeds)
