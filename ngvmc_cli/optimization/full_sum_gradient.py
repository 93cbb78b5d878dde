"""The energy gradient and S as sums over every configuration of a small cluster."""

from functools import cached_property

import numpy as np

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.errors import InputError
from ngvmc_cli.exact.full_sum import compute_amplitude_factors, map_basis_blocks
from ngvmc_cli.exact.projection import evaluate_orbits, list_orbits
from ngvmc_cli.exact.state_vector import HamiltonianOperator, SpinBasis
from ngvmc_cli.optimization.gradient import GradientEstimate
from ngvmc_cli.optimization.solvers import ParameterSpaceSolver
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.states.ansatz import Ansatz, Parameters
from ngvmc_cli.states.image_tables import Images

_BLOCK_ELEMENTS = 2**19


class FullSumGradient:
    """The exact energy, force and S. They are sums of d psi, so that zeros of psi count."""

    def __init__(self, ansatz: Ansatz, workers: Workers) -> None:
        if ansatz.parameter_count > 10_000:
            raise InputError(f"optimize.full_sum: {ansatz.parameter_count} parameters are past the limit of 10000")
        self._ansatz, self._workers, self._basis = ansatz, workers, SpinBasis(ansatz.system)
        self._hamiltonian = HamiltonianOperator(ansatz.system, self._basis, workers.thread_count)

    @cached_property
    def _orbits(self) -> tuple[np.ndarray, np.ndarray]:
        sector = self._ansatz.sector
        group = (
            Images(sector.permutations, sector.spin_flips, sector.characters) if sector else self._ansatz.terms.identity
        )
        return list_orbits(self._basis, group)

    def _sum_projected(self, state: Wavefunction) -> tuple[float, np.ndarray]:
        """As `_sum_product`, over one configuration of each orbit."""
        (spins, orbit_sizes), overlaps, log_scale = self._orbits, np.zeros(()), -np.inf
        block_size = max(_BLOCK_ELEMENTS // self._ansatz.row_count, 64)
        blocks = [slice(start, start + block_size) for start in range(0, len(orbit_sizes), block_size)]
        for vectors, log_amplitudes in self._workers.map(
            lambda rows: evaluate_orbits(state.projected, spins[rows], orbit_sizes[rows]), blocks
        ):
            previous_log_scale, log_scale = log_scale, max(log_scale, log_amplitudes.max())
            vectors *= np.exp(log_amplitudes - log_scale)
            overlaps = overlaps * np.exp(2 * (previous_log_scale - log_scale)) + vectors.conj() @ vectors.T
        overlaps /= overlaps[-2, -2].real
        energy = overlaps[-2, -1].real
        overlaps[-1] -= energy * overlaps[-2]
        overlaps[:, -1] -= energy * overlaps[:, -2]
        return energy, overlaps

    def _sum_product(self, state: Wavefunction) -> tuple[float, np.ndarray]:
        """The energy, and the overlaps among d psi, psi and (H - E) psi for a normalized psi."""
        workers = self._workers
        fermions, correlator_amplitudes = compute_amplitude_factors(state, self._basis, workers)
        psi = fermions * correlator_amplitudes
        residual = self._hamiltonian.multiply_vector(psi)
        energy = np.vdot(psi, residual).real
        residual -= energy * psi

        def compute_block_overlaps(rows: slice, spins: np.ndarray) -> np.ndarray:
            tangents = state.compute_tangents(state.pack_samples(spins, None), correlator_amplitudes[rows])
            vectors = np.vstack([tangents, psi[rows], residual[rows]])
            return vectors.conj() @ vectors.T

        return energy, sum(map_basis_blocks(state, self._basis, compute_block_overlaps, workers), np.zeros(()))

    def compute_gradient(self, parameters: Parameters) -> GradientEstimate:
        ansatz, workers = self._ansatz, self._workers
        state = Wavefunction(ansatz, parameters, derivatives=True, precision=np.float64)
        energy, overlaps = (self._sum_projected if ansatz.is_projected else self._sum_product)(state)
        workers.raise_if_stopped()
        covariance = overlaps[:-2, :-2] - np.outer(overlaps[:-2, -2], overlaps[-2, :-2])
        solver = ParameterSpaceSolver(ansatz, covariance.real + covariance.imag, -2 * overlaps[:-2, -1], workers)
        variance = max(overlaps[-1, -1].real, 0.0)
        return GradientEstimate(energy, 0.0, variance, self._basis.size, np.ones(1), None, solver, np.array([energy]))
