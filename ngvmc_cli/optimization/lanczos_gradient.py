"""The energy, the force and S of the state after one Lanczos step, phi = (c_0 + c_1 (H - E0)) psi.

They follow from the overlaps among the vectors d psi, (H - E0) d psi and (H - E0)^k psi, which do not depend on c.
So c is refitted at each step. The energy is stationary in c, and its change adds nothing to the force.
"""

import numpy as np

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.backends.projected_state import apply_flips
from ngvmc_cli.measurement.lanczos import compute_energy_moments, solve_lanczos_coefficients
from ngvmc_cli.optimization.gradient import ChainSummary, GradientEstimate, create_gradient_estimate
from ngvmc_cli.optimization.solvers import ParameterSpaceSolver
from ngvmc_cli.sampling.chain import MarkovChain, SampleBatch
from ngvmc_cli.sampling.task import SamplingTask
from ngvmc_cli.system.flip_table import compute_matrix_elements

_POWER_COUNT = 3  # psi, (H - E0) psi and (H - E0)^2 psi, the last rows of the overlaps


def estimate_lanczos_gradient(task: SamplingTask) -> GradientEstimate:
    """`task.sampler` must have depth 2."""
    sampler, state, workers, ansatz = task.sampler, task.state, task.workers, task.state.ansatz
    shift = task.energy_shift
    size = 2 * ansatz.row_count + _POWER_COUNT
    max_batch_size = sampler.choose_batch_size(2 * sampler.estimate_seconds_per_sample())

    def reduce_chain(chain: MarkovChain) -> tuple[ChainSummary, np.ndarray]:
        overlaps, accepted_count = np.zeros((size, size), complex), 0
        for batch in task.iter_batches(chain, max_batch_size):
            vectors = np.hstack([_compute_mixture_vectors(state, shift, batch, k) for k in range(len(batch.spins))])
            overlaps += vectors.conj() @ vectors.T
            accepted_count += batch.accepted_count
        return ChainSummary(chain.spins, accepted_count, overlaps[-_POWER_COUNT:, -_POWER_COUNT:].real.copy()), overlaps

    local_summaries, total = [], np.zeros((size, size), complex)
    for summary, overlaps in task.map_chains(reduce_chain):
        local_summaries.append(summary)
        total += overlaps
    chains, total = workers.gather(local_summaries), workers.sum(total)
    moments = np.array([chain.moments for chain in chains])
    coefficients = solve_lanczos_coefficients(moments.sum(axis=0), 1, ansatz)
    norms, first_moments, second_moments = compute_energy_moments(moments, coefficients)
    covariance, force = _compute_covariance_and_force(total / norms.sum(), coefficients)
    linear_system = ParameterSpaceSolver(ansatz, covariance.real + covariance.imag, force, workers)
    return create_gradient_estimate(task, chains, norms, first_moments, second_moments, linear_system)


def _compute_mixture_vectors(state: Wavefunction, shift: float, batch: SampleBatch, sample: int) -> np.ndarray:
    """The vectors, as (2 rows + 3, points), at the mixture points of one sample, times sqrt(weight)."""
    mixture = batch.mixture
    point_indices = np.flatnonzero(mixture.weights[sample])
    spins, table = mixture.spins[sample, point_indices, :-1], state.ansatz.system.flip_table
    elements = compute_matrix_elements(table, spins)
    diagonal, elements = elements[:, 0] - shift, elements[:, 1:]
    point_index, group_index = np.nonzero(elements)
    flipped = apply_flips(spins[point_index], table.flipped_sites[1:][group_index])

    # Two combinations of the configurations for each point: the identity, and its row of H - E0.
    identity = np.eye(len(spins) + len(flipped), len(spins))
    hamiltonian_rows = np.zeros((len(flipped), len(spins)), elements.dtype)
    hamiltonian_rows[np.arange(len(flipped)), point_index] = elements[point_index, group_index]
    hamiltonian_rows = np.vstack([np.diag(diagonal), hamiltonian_rows])
    tangents = state.compute_connected_tangents(batch.spins[sample], np.vstack([spins, flipped]))
    vectors = np.vstack([tangents @ identity, tangents @ hamiltonian_rows, mixture.powers[sample, point_indices].T])
    return vectors * np.sqrt(mixture.weights[sample, point_indices])


def _compute_covariance_and_force(overlaps: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """<d phi|d phi> without its part along phi, and -2 <d phi|H - E|phi>. The overlaps must give phi the norm 1."""
    n = (len(overlaps) - _POWER_COUNT) // 2
    by_row = c[0] * overlaps[:n] + c[1] * overlaps[n : 2 * n]
    phi_overlaps, hamiltonian_overlaps = by_row[:, -_POWER_COUNT:-1] @ c, by_row[:, 1 - _POWER_COUNT :] @ c
    covariance = c[0] * by_row[:, :n] + c[1] * by_row[:, n : 2 * n] - np.outer(phi_overlaps, phi_overlaps.conj())
    # <phi|H|phi> has an imaginary part from noise alone, which must not carry the mean of d log phi into the force.
    mean = c @ overlaps[-_POWER_COUNT:-1, 1 - _POWER_COUNT :] @ c
    return covariance, -2 * (hamiltonian_overlaps - mean * phi_overlaps)
