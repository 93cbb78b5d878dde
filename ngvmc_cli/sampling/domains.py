"""Detection of RBM weight on large ferromagnetic domains, which the chains of an antiferromagnet do not sample.

Samples barely constrain the long-wavelength modes of a filter. Noise can increase them until such configurations
dominate |psi|^2, beyond a barrier that local moves do not cross. Striped test configurations detect this.
"""

import numpy as np

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.errors import RunError
from ngvmc_cli.sampling.sampler import create_chain_rng

_DOMAIN_STREAM_KEY = 3  # the first key of the random streams
_WAVE_VECTORS = np.array([(1, 0), (0, 1), (1, 1), (1, -1), (2, 0), (0, 2), (2, 1), (1, 2)])
_PHASES_PER_WAVE = 4  # drawn at random
_WALL_NOISE_SCALE = 0.15  # a straight domain wall can have zero fermion amplitude
_MAX_REFERENCE_CHAINS = 12
# Thresholds (a, b): log |psi|^2 exceeds that of a typical sample by a + b N. The samples' entropy is about N / 2.
_DAMPING_THRESHOLD, _FAILURE_THRESHOLD = (2, 0.05), (5, 0.25)


def has_growing_domains(state: Wavefunction, spins: np.ndarray, step: int) -> bool:
    """`spins` is (chains, replicas, N)."""
    rng = create_chain_rng(state.ansatz.spec.sampling.seed, _DOMAIN_STREAM_KEY, step)
    return _exceeds_threshold(state, spins, rng, _DAMPING_THRESHOLD)


def check_unsampled_domains(state: Wavefunction, spins: np.ndarray) -> None:
    if _exceeds_threshold(state, spins, create_chain_rng(0, _DOMAIN_STREAM_KEY), _FAILURE_THRESHOLD):
        raise RunError(
            "the RBM puts most of its weight on ferromagnetic domains that the chains do not reach, so the estimate "
            'is biased. Optimise it further with optimize.method = "sr"'
        )


def _exceeds_threshold(
    state: Wavefunction, spins: np.ndarray, rng: np.random.Generator, limit: tuple[float, float]
) -> bool:
    """Whether a stripe exceeds `limit`. Stripes of below-typical SzSz energy, as in a ferromagnet, are excluded."""
    ansatz, typical = state.ansatz, spins[:_MAX_REFERENCE_CHAINS, 0]
    if ansatz.network is None or ansatz.up_count is None:
        return False
    lattice, hamiltonian = ansatz.system.lattice, ansatz.system.hamiltonian
    coordinates = np.repeat(lattice.cells @ np.linalg.inv(lattice.supercell), lattice.basis_site_count, axis=0)
    wave_vectors = np.tile(_WAVE_VECTORS, (_PHASES_PER_WAVE, 1))
    phases = wave_vectors @ coordinates.T + rng.random((len(wave_vectors), 1))
    waves = np.cos(2 * np.pi * phases) + _WALL_NOISE_SCALE * rng.normal(size=phases.shape)
    stripes = np.where(waves.argsort(axis=1).argsort(axis=1) < ansatz.up_count, 1, -1).astype(np.int8)
    stripe_zz, typical_zz = (rows[:, hamiltonian.pairs].prod(axis=2) @ hamiltonian.zz for rows in (stripes, typical))
    stripes = stripes[stripe_zz >= np.median(typical_zz)]
    max_log_weight = state.compute_log_weights(stripes).max(initial=-np.inf)
    return bool(
        max_log_weight > np.median(state.compute_log_weights(typical)) + limit[0] + limit[1] * ansatz.site_count
    )
