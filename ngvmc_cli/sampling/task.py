"""The chains of one optimisation step."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.errors import StateError
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.chain import MarkovChain, SampleBatch, iter_batch_sizes
from ngvmc_cli.sampling.projected_chain import create_chain
from ngvmc_cli.sampling.sampler import Density, Sampler, create_chain_rng

_OPTIMIZATION_STREAM_KEY = 0  # the first key of the random streams
_BURN_IN_SWEEPS = 40  # of a chain that starts from a random configuration
_DISCARDED_SAMPLES = 2  # after each parameter update

ChainResult = TypeVar("ChainResult")


class SamplingTask(NamedTuple):
    sampler: Sampler
    state: Wavefunction
    spins: list[np.ndarray | None]  # the initial configurations of each chain, or None for random ones
    sample_count: int
    step: int
    energy_shift: float  # E0, which should be near the energy
    workers: Workers
    density: Density = Density()

    @property
    def samples_per_chain(self) -> int:
        return -(-self.sample_count // len(self.spins))

    def compute_acceptance_rates(self, accepted_counts: list[int]) -> np.ndarray:
        proposal_count = (self.samples_per_chain + _DISCARDED_SAMPLES) * self.sampler.proposals_per_sample
        return np.array(accepted_counts) / proposal_count

    def iter_batches(self, chain: MarkovChain, max_batch_size: int, gradients: bool = False) -> Iterator[SampleBatch]:
        for index, count in enumerate(iter_batch_sizes(self.samples_per_chain, max_batch_size, self.workers)):
            yield chain.sample_batch(count, gradients, discarded_count=0 if index else _DISCARDED_SAMPLES)

    def map_chains(self, reduce: Callable[[MarkovChain], ChainResult]) -> Iterator[ChainResult]:
        """reduce(chain) for each of this rank's chains, in order. If one fails or is stopped, every rank raises."""
        workers = self.workers
        failures: list[StateError] = []

        def run_chain(index: int) -> ChainResult | None:
            try:
                rng = create_chain_rng(self.state.ansatz.spec.sampling.seed, _OPTIMIZATION_STREAM_KEY, index, self.step)
                chain = create_chain(self.sampler, self.state, self.spins[index], rng, self.energy_shift, self.density)
                if self.spins[index] is None:
                    chain.run_burn_in(_BURN_IN_SWEEPS, workers)
                return reduce(chain)
            except StateError as error:
                failures.append(error)
                return None

        yield from filter(None, workers.map(run_chain, workers.get_local_range(len(self.spins))))
        workers.raise_if_stopped()
        if failures := workers.gather(failures):
            raise failures[0]
