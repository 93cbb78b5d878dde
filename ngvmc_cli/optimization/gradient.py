"""The weighted samples of one optimization step, reduced to the energy, the force and S.

Each chain is reduced by itself, and the chains are then added in double precision. Sums of single-precision
terms are nearly exact there, so the result does not depend on how chains are spread over threads and ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ngvmc_cli.optimization.covariance import DerivativeSums, merge_sums
from ngvmc_cli.optimization.jacobian import Jacobian, WeightedPart
from ngvmc_cli.optimization.parameter_blocks import estimate_total_cost
from ngvmc_cli.optimization.solvers import (
    ConjugateGradientSolver,
    ParameterSpaceSolver,
    SampleSpaceSolver,
    SrLinearSystem,
    StoredParameterSpaceSolver,
    choose_solver,
    is_jacobian_factored,
)
from ngvmc_cli.sampling.chain import MarkovChain
from ngvmc_cli.sampling.task import SamplingTask

_BATCH_BYTES = 2**25
_STORED_SOLVERS = {
    "parameter_space": StoredParameterSpaceSolver,
    "sample_space": SampleSpaceSolver,
    "conjugate_gradient": ConjugateGradientSolver,
}


class GradientEstimate(NamedTuple):
    """Energies are those of the whole cluster."""

    energy: float
    error: float
    variance: float
    sample_count: int
    acceptance: np.ndarray  # of each chain
    spins: np.ndarray | None  # (chains, replicas, N) at the end
    linear_system: SrLinearSystem
    chain_energies: np.ndarray  # their distances from `energy` are scaled by each chain's relative weight
    effective_fraction: float = 1.0  # (sum w)^2 / (samples sum w^2)
    has_growing_domains: bool = False  # whether a domain configuration exceeds the weight threshold
    max_omitted_energy: float = 0.0  # see `SampleBatch`


@dataclass
class ChainSummary:
    """The per-chain results that are gathered on every rank."""

    spins: np.ndarray | None = None
    accepted_count: int = 0
    moments: np.ndarray = field(default_factory=lambda: np.zeros((2, 2)))
    sums: DerivativeSums = field(default_factory=DerivativeSums)
    squared_weights: float = 0.0
    max_omitted_energy: float = 0.0


def estimate_gradient(task: SamplingTask, clip_threshold: float = np.inf) -> GradientEstimate:
    """Sample and reduce. In the force only, sqrt(weight) |local energy - shift| is clipped to `clip_threshold`."""
    sampler, state, workers, ansatz = task.sampler, task.state, task.workers, task.state.ansatz
    solver = choose_solver(ansatz, task.sample_count)
    is_streaming, is_factored = solver == "parameter_space" and not ansatz.is_projected, is_jacobian_factored(ansatz)
    value_count = ansatz.row_count + estimate_total_cost(ansatz).recorded_values
    seconds = sampler.estimate_seconds_per_sample() + 2e-11 * ansatz.row_count**2 * is_streaming
    max_batch_size = min(sampler.choose_batch_size(seconds), max(_BATCH_BYTES // (8 * value_count + 1), 64))

    def reduce_chain(chain: MarkovChain) -> tuple[ChainSummary, list[WeightedPart], np.ndarray | None]:
        summary, chain_parts, covariance = ChainSummary(), [], None
        for batch in task.iter_batches(chain, max_batch_size, gradients=True):
            summary.accepted_count += batch.accepted_count
            summary.moments += batch.compute_moments()
            spins, record, weights, energies = batch.weighted_samples
            summary.max_omitted_energy = max(summary.max_omitted_energy, batch.max_omitted_energy)
            summary.squared_weights += weights @ weights
            residuals = np.sqrt(weights * len(batch.spins) / weights.sum()) * np.abs(energies)
            energies = energies / np.maximum(residuals / clip_threshold, 1)
            samples = state.pack_samples(spins, record)
            if is_streaming:
                real, imaginary = state.compute_log_derivatives(samples)
                term = summary.sums.add_samples(
                    real, imaginary, energies, weights, ansatz.parameter_count > ansatz.row_count
                )
                covariance = term if covariance is None else np.add(covariance, term, dtype=float)
            else:
                chain_parts.append(WeightedPart(Jacobian.from_samples(state, samples, is_factored), energies, weights))
        summary.spins = chain.spins
        return summary, chain_parts, covariance

    local_summaries, parts, covariance_sum = (
        [],
        [],
        np.zeros((ansatz.row_count, ansatz.row_count) if is_streaming else 0),
    )
    for summary, chain_parts, covariance in task.map_chains(reduce_chain):
        local_summaries.append(summary)
        parts += chain_parts
        if covariance is not None:
            covariance_sum += covariance

    chains = workers.gather(local_summaries)
    linear_system: SrLinearSystem
    if is_streaming:
        linear_system = ParameterSpaceSolver(
            ansatz, *merge_sums([chain.sums for chain in chains], workers.sum(covariance_sum)), workers
        )
    else:
        linear_system = _STORED_SOLVERS[solver](ansatz, parts, workers)
    moments = np.array([chain.moments for chain in chains])
    norms, first_moments, second_moments = moments[:, 0, 0], moments[:, 0, 1], moments[:, 1, 1]
    estimate = create_gradient_estimate(task, chains, norms, first_moments, second_moments, linear_system)
    effective_count = moments[:, 0, 0].sum() ** 2 / sum(chain.squared_weights for chain in chains)
    return estimate._replace(
        effective_fraction=float(effective_count / estimate.sample_count),
        max_omitted_energy=max(chain.max_omitted_energy for chain in chains),
    )


def create_gradient_estimate(
    task: SamplingTask,
    chains: Sequence[ChainSummary],
    norms: np.ndarray,
    first_moments: np.ndarray,
    second_moments: np.ndarray,
    linear_system: SrLinearSystem,
) -> GradientEstimate:
    """`norms` and the moments, each (chains,), are the weighted sums of 1, H - E0 and (H - E0)^2."""
    energy = first_moments.sum() / norms.sum()
    deviations = (first_moments - energy * norms) / norms.mean()
    return GradientEstimate(
        energy=task.energy_shift + float(energy),
        error=float(deviations.std(ddof=1) / np.sqrt(len(chains))),
        variance=max(float(second_moments.sum() / norms.sum() - energy**2), 0.0),
        sample_count=task.samples_per_chain * len(chains),
        acceptance=task.compute_acceptance_rates([chain.accepted_count for chain in chains]),
        spins=np.array([chain.spins for chain in chains]),
        linear_system=linear_system,
        chain_energies=task.energy_shift + energy + deviations,
    )
