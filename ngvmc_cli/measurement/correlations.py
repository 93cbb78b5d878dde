"""Per-batch sums of the estimators of all observables, in the packed layout of `ModelObservables`."""

import numpy as np

from ngvmc_cli.backends.cpu.kernels.correlations import MEASURE_LANCZOS_STATE, MEASURE_STATE, CorrelationBuffers
from ngvmc_cli.measurement.expectations import Expectations
from ngvmc_cli.measurement.model_observables import ModelObservables
from ngvmc_cli.sampling.chain import MarkovChain, SampleBatch, create_correlation_buffers
from ngvmc_cli.sampling.sampler import Sampler
from ngvmc_cli.states.ansatz import Ansatz

_PAIR_TIME_RATIO = 0.6  # the time for uncoupled pairs, relative to that of a sample of the energy
_MIN_ROW_COUNT = 16  # fewer rows are never thinned: they take less time than the fixed work of a sample


class CorrelationSampler:
    """Measures psi or, given `coefficients` c, phi = c[0] psi + c[1] (H - E0) psi (exchanges and Sz only)."""

    def __init__(self, ansatz: Ansatz, coefficients: np.ndarray | None = None, is_format_1: bool = False) -> None:
        """With `is_format_1`, the sums have only the columns of `observables.base`."""
        self._pair_orbits = None if ansatz.sector is None else _label_pair_orbits(ansatz.sector.permutations)
        self._system, self._coefficients, self.is_format_1 = ansatz.system, coefficients, is_format_1
        self.observables = ModelObservables(ansatz.system, has_flips=coefficients is None)
        site_count = ansatz.site_count
        pair_count = site_count**2 / (2 if ansatz.up_count is None else 4)
        self._row_fraction = _choose_row_fraction(ansatz, pair_count) if coefficients is None else 1.0
        self.ratios_per_sample = self._row_fraction * pair_count + len(self.observables.flips)
        self._is_coupled = np.zeros((site_count, site_count), bool)
        i, j = np.vstack([self.observables.bond_pairs, ansatz.system.lattice.neighbor_pairs]).T
        self._is_coupled[i, j] = self._is_coupled[j, i] = True

    def _create_buffers(self, chain: MarkovChain, count: int) -> CorrelationBuffers:
        lattice, conserves_sz = self._system.lattice, self._system.total_sz is not None
        if self._coefficients is not None:
            buffers = create_correlation_buffers(MEASURE_LANCZOS_STATE, lattice.site_count)
            return buffers._replace(lanczos_coefficients=self._coefficients)
        buffers = create_correlation_buffers(
            MEASURE_STATE,
            lattice.site_count,
            count,
            conserves_sz,
            self.observables.flips,
            lattice.triangles,
            lattice.neighbor_pairs,
        )
        if self._row_fraction == 1:
            return buffers
        return buffers._replace(
            row_fraction=self._row_fraction, row_offset=chain.rng.random(1), is_coupled=self._is_coupled
        )

    def sample_sums(self, chain: MarkovChain, count: int) -> tuple[SampleBatch, np.ndarray]:
        """Draw `count` samples. Return the batch, and its total weight followed by its packed sums."""
        coefficients, buffers = self._coefficients, self._create_buffers(chain, count)
        batch = chain.sample_batch(count, buffers=buffers)
        mixture = batch.mixture
        is_evaluated = mixture.weights > 0
        spins, powers = mixture.spins[is_evaluated, :-1].astype(float), mixture.powers[is_evaluated]
        amplitudes = powers[:, 0] if coefficients is None else powers @ coefficients
        weights = mixture.weights[is_evaluated] * np.abs(amplitudes) ** 2
        norm = weights.sum()
        sz_sz = (spins.T * weights) @ spins / 4
        exchange = (buffers.exchanges + buffers.exchanges.T.conj() + norm * np.eye(len(sz_sz))) / 2
        if (orbits := self._pair_orbits) is not None:  # symmetric in the state, but not in a batch
            sizes = np.bincount(orbits.ravel())
            exchange.real, sz_sz = (
                (np.bincount(orbits.ravel(), part.ravel()) / sizes)[orbits] for part in (exchange.real, sz_sz)
            )
        # The local value of S^2 has no bounding factor, so that its variance is zero in an eigenstate of S^2.
        total_spin_squared = buffers.exchange_total[0] + norm * len(sz_sz) / 2 + weights @ spins.sum(axis=1) ** 2 / 4
        values = Expectations(norm, weights @ spins / 2, sz_sz, exchange, total_spin_squared)
        if coefficients is None:
            moments = self.observables.sum_flip_moments(spins, weights, buffers.flip_terms[is_evaluated])
            moments |= {"dimer_products": _compute_dimer_products(batch, buffers), "chirality": buffers.chirality}
            bras = mixture.weights[is_evaluated] * amplitudes.conj()
            moments["dimers"] = (bras @ buffers.bond_values[is_evaluated]).real
            if not buffers.conserves_sz:
                moments["double_raising"] = (buffers.pair_flips + buffers.pair_flips.T) / 2
            values = values._replace(**moments)  # type: ignore[arg-type]
        packed = self.observables.pack_expectations(values)
        return batch, np.concatenate([[norm], packed[: self.observables.base.size if self.is_format_1 else None]])


def _choose_row_fraction(ansatz: Ansatz, pair_count: float) -> float:
    """The terms of one configuration are strongly correlated, so a subset of them loses little precision."""
    if ansatz.is_projected or ansatz.site_count / 2 <= _MIN_ROW_COUNT:
        return 1.0
    sampler = Sampler(ansatz)
    return min(_PAIR_TIME_RATIO * sampler.estimate_seconds_per_sample() / (pair_count * sampler.cost.ratio), 1.0)


def _label_pair_orbits(permutations: np.ndarray) -> np.ndarray:
    """(N, N): the orbit of each pair of sites under a group."""
    site_count = permutations.shape[1]
    min_pair_index = np.arange(site_count**2).reshape(site_count, site_count)
    for permutation in permutations:
        np.minimum(min_pair_index, np.add.outer(site_count * permutation, permutation), out=min_pair_index)
    return np.unique(min_pair_index, return_inverse=True)[1]


def _compute_dimer_products(batch: SampleBatch, buffers: CorrelationBuffers) -> np.ndarray:
    """(M, M): Re <D_b psi | D_c psi>. The mixture covers every configuration where D_b psi is non-zero."""
    is_evaluated = batch.mixture.weights > 0
    values = buffers.bond_values[is_evaluated] * np.sqrt(batch.mixture.weights[is_evaluated])[:, None]
    parts = np.vstack([values.real, values.imag]) if values.imag.any() else np.ascontiguousarray(values.real)
    return parts.T @ parts
