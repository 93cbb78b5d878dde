"""The expectation value of any Hermitian operator, by sampling."""

import numpy as np

from ngvmc_cli.backends.cpu.kernels.correlations import MEASURE_FLIPS
from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.measurement.binning import BinAccumulator
from ngvmc_cli.measurement.measurement import check_mixing, get_default_length
from ngvmc_cli.measurement.operator_estimator import OperatorEstimator
from ngvmc_cli.measurement.statistics import Estimate, estimate_from_bins
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.broadening import CORRELATION_CRITERIA
from ngvmc_cli.sampling.chain import MarkovChain, create_correlation_buffers
from ngvmc_cli.sampling.domains import check_unsampled_domains
from ngvmc_cli.sampling.sampler import Sampler, get_default_chain_count
from ngvmc_cli.states.ansatz import Ansatz, Parameters
from ngvmc_cli.system.flip_table import FlipTable

_STREAM_KEY = 3  # the first key of the random streams
_SECONDS_PER_ENTRY = 4e-8  # of the matrix elements of one table entry; it also limits the memory of a batch


def measure_operator(
    ansatz: Ansatz,
    parameters: Parameters,
    operator: FlipTable,
    workers: Workers,
    sample_count: int | None = None,
    seed: int | None = None,
) -> Estimate:
    """<O> of a Hermitian operator, with the autocorrelation time in bins. Parts that leave the model's sector give 0.

    Raises RunError if the chains are frozen or disagree.
    """
    state, system = Wavefunction(ansatz, parameters, device=workers.device), ansatz.system
    estimator, sampler = OperatorEstimator(system, [operator]), Sampler(ansatz, device=workers.device)
    seconds = sampler.estimate_seconds_per_sample(len(estimator.flips))
    seconds += _SECONDS_PER_ENTRY * len(operator.entry_values)
    seconds += sampler.cost.images * np.count_nonzero(operator.flip_counts > 2)

    def sample_sums(chain: MarkovChain, count: int) -> np.ndarray:
        buffers = create_correlation_buffers(MEASURE_FLIPS, 0, count, system.total_sz is not None, estimator.flips)
        batch = chain.sample_batch(count, buffers=buffers)
        mixture, is_evaluated = batch.mixture, batch.mixture.weights > 0
        weights = mixture.weights[is_evaluated] * np.abs(mixture.powers[is_evaluated, 0]) ** 2
        sums = estimator.compute_sums(mixture.spins[is_evaluated, :-1], weights, buffers.flip_terms[is_evaluated])
        return np.array([batch.accepted_count, weights.sum(), *sums])

    stream = ansatz.spec.sampling.seed if seed is None else seed, _STREAM_KEY
    accumulator = BinAccumulator(sampler, state, sample_sums, seconds, stream, workers, CORRELATION_CRITERIA)
    chain_count = ansatz.spec.sampling.chains or get_default_chain_count(workers.rank_count * workers.thread_count)
    length = -(-sample_count // chain_count) if sample_count else get_default_length(seconds, chain_count)
    while not accumulator.is_burnt_in:
        accumulator.advance_burn_in(chain_count, length)
    check_unsampled_domains(state, accumulator.snapshot["typical_spins"])
    length = accumulator.round_up_to_bins(length)
    while accumulator.samples_per_chain < length:
        accumulator.advance(length)
    accumulator.check_chain_acceptance()
    estimate = estimate_from_bins(accumulator.compute_bin_means(), lambda means: means[..., 2:] / means[..., 1:2])[0]
    scale = np.abs(operator.entry_values).max(initial=0) or 1.0
    check_mixing([estimate.to_dict() | {"error": estimate.error / scale}], length)
    return estimate
