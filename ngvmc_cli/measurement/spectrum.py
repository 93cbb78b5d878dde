"""The overlap and Hamiltonian matrices of the particle-hole states at every momentum, and the spectrum that they give.

The method is that of Li and Yang (2010), and Ferrari, Parola, Sorella and Becca (2018).
"""

from typing import Any

import numpy as np

from ngvmc_cli.backends.cpu.particle_hole import LocalAmplitudes, ParticleHoleEvaluator
from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.errors import InputError, RunError
from ngvmc_cli.measurement.spectrum_poles import Levels, estimate_poles, solve_levels
from ngvmc_cli.measurement.spectrum_report import build_spectrum_report, select_momenta
from ngvmc_cli.measurement.statistics import EstimateArray, estimate_from_bins
from ngvmc_cli.measurement.translation_orbits import find_translation_orbits
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.sampler import compute_energy_scale
from ngvmc_cli.states.ansatz import Ansatz, Parameters

MAX_SITES = 1024

_EVALUATION_ELEMENTS = 2**16  # samples x N^2 of one evaluation, which then stays in the cache
_BATCH_SIZE_RANGE, _BATCH_ELEMENTS = (32, 128), 2**21  # samples, and samples x amplitudes, of one matrix product


def require_supported_state(ansatz: Ansatz) -> None:
    """Raise InputError unless the particle-hole basis is defined for this state and model."""
    if ansatz.is_projected:
        table = "pair_product" if ansatz.spec.pair_product else "projection"
        raise InputError(
            f"{table}: spectrum excites the fermions of one mean-field state, which this table replaces by free "
            "pair amplitudes or a sum over images. Optimise the state without [projection] and [pair_product]"
        )
    if ansatz.up_count is None:
        raise InputError("model: spectrum requires a model that conserves total Sz, and this one does not")
    if ansatz.initial_orbitals is None or ansatz.initial_orbitals.form == "product":
        raise InputError(
            "mean_field: spectrum excites particle-hole pairs of fermions, so it requires a mean field with hopping "
            "or pairing"
        )
    if ansatz.up_count in (0, ansatz.site_count):
        raise InputError("model.total_sz: a fully polarised state is an eigenstate of Sz_q, so it has no spectrum")
    if ansatz.site_count > MAX_SITES:
        raise InputError(f"lattice: spectrum is limited to {MAX_SITES} sites, and this cluster has {ansatz.site_count}")


class ParticleHoleBasis:
    """The states |k, a> = T^(-1/2) sum_t exp(i k . t) T_t |a> of each momentum sector k, after the ground state.

    A *sector* is a class of momenta with equal phases on the invariant translations t. Sums over samples are stored
    as one array S + i H of shape `matrix_shape`, from which the two Hermitian matrices can be recovered.
    """

    def __init__(self, ansatz: Ansatz, parameters: Parameters, path: str | None) -> None:
        require_supported_state(ansatz)
        self._lattice, self._path, self._energy_scale = ansatz.system.lattice, path, compute_energy_scale(ansatz)
        self._momenta = select_momenta(self._lattice, path)
        state = Wavefunction(ansatz, parameters, precision=np.float64)
        self.evaluator = ParticleHoleEvaluator(state)
        self._orbits = orbits = find_translation_orbits(state, self.evaluator)
        count = len(orbits.vectors)
        translation_count = len(self._lattice.translations)
        turns = np.rint(self._momenta @ orbits.vectors.T * (translation_count / (2 * np.pi))) % translation_count
        turns, self._sector_of_momentum = np.unique(turns, axis=0, return_inverse=True)
        self._has_ground_state_momentum = ~turns.any(axis=1)
        self._fourier_matrix = np.exp(2j * np.pi * turns / translation_count) / np.sqrt(count)
        self.size = orbits.pairs.shape[1] + 1
        self.matrix_shape = len(turns), self.size, self.size
        self.batch_size = int(np.clip(_BATCH_ELEMENTS // (len(turns) * self.size), *_BATCH_SIZE_RANGE))

    def evaluate_batch(self, spins: np.ndarray) -> LocalAmplitudes:
        """As `ParticleHoleEvaluator.evaluate`, but with the amplitudes of this basis, (B, sectors, size)."""
        step = max(_EVALUATION_ELEMENTS // self._lattice.site_count**2, 1)
        parts = []
        for start in range(0, len(spins), step):
            local = self.evaluator.evaluate(spins[start : start + step])
            overlaps = self._transform_amplitudes(local.overlaps, np.ones(len(local.overlaps)))
            hamiltonians = self._transform_amplitudes(local.hamiltonians, local.local_energies)
            parts.append(local._replace(overlaps=overlaps, hamiltonians=hamiltonians))
        return LocalAmplitudes._make(map(np.concatenate, zip(*parts, strict=True)))

    def _transform_amplitudes(self, amplitudes: np.ndarray, ground_state: np.ndarray) -> np.ndarray:
        translated = amplitudes.reshape(len(amplitudes), -1).take(self._orbits.pairs, axis=1) * self._orbits.phases
        transformed = np.empty((len(amplitudes), *self.matrix_shape[:2]), complex)
        transformed[..., 0], transformed[..., 1:] = ground_state[:, None], self._fourier_matrix @ translated
        return transformed

    def accumulate_matrices(self, sums: np.ndarray, local: LocalAmplitudes, weights: np.ndarray) -> None:
        """Add sum_x weights(x) <a|x><x|b> + i <a|x><x|H|b> to `sums`, with the Hermitian part of the second term."""
        weights = np.where(local.is_valid, weights, 0)
        for sector, matrix in enumerate(sums):
            overlaps = local.overlaps[:, sector]
            bra = overlaps.T.conj() * weights
            hamiltonian = bra @ local.hamiltonians[:, sector]
            matrix += bra @ overlaps
            matrix += 0.5j * (hamiltonian + hamiltonian.T.conj())

    def build_report(self, blocks: np.ndarray, workers: Workers) -> dict[str, Any]:
        """`blocks` is (blocks, *matrix_shape): independent sums of equal length, or one exact sum. Collective."""
        if not np.isfinite(blocks).all():
            raise RunError("a particle-hole amplitude is not finite: the parameters are out of range")
        sectors = workers.get_local_range(blocks.shape[1])
        levels = workers.gather(list(workers.map(lambda sector: self._solve_sector(blocks, sector), sectors)))
        levels = [levels[sector] for sector in self._sector_of_momentum]
        positions = self._lattice.positions[self._orbits.sites]
        coefficients = np.exp(1j * self._momenta @ positions.T) / np.sqrt(len(positions))
        poles = [estimate_poles(*pair, self._energy_scale) for pair in zip(levels, coefficients, strict=True)]
        report = build_spectrum_report(self._lattice, self._path, poles)

        sites = slice(1, 1 + len(positions))
        for entry, sector, vector, solution in zip(
            report["spectrum"], self._sector_of_momentum, coefficients, levels, strict=True
        ):
            moments = (vector.conj() @ blocks[:, sector, sites, sites] @ vector).real
            entry["structure_factor"] = _estimate_ratio(moments, blocks[:, sector, 0, 0].real)
            entry["basis_size"], entry["dropped"] = solution.energies.shape[1] - 1, solution.dropped_count
        ground_state = blocks[:, 0, 0, 0]
        return report | {
            "energy": _estimate_ratio(ground_state.imag / self._lattice.site_count, ground_state.real),
            "translations": len(self._orbits.vectors),
        }

    def _solve_sector(self, blocks: np.ndarray, sector: int) -> Levels:
        packed = blocks[:, sector].copy()
        if not self._has_ground_state_momentum[sector]:
            packed[:, 0, 1:] = packed[:, 1:, 0] = 0
        adjoint = packed.mT.conj()
        return solve_levels(
            (packed + adjoint) / 2, (packed - adjoint) / 2j, len(self._orbits.sites), self._energy_scale
        )


def _estimate_ratio(numerators: np.ndarray, denominators: np.ndarray) -> dict[str, float]:
    """The ratio of the sums over blocks, in report format."""
    if len(numerators) == 1:
        estimates = EstimateArray.from_exact_values(numerators / denominators)
    else:
        bins = np.stack([numerators, denominators], axis=1)[:, None]
        estimates = estimate_from_bins(bins, lambda means: means[..., :1] / means[..., 1:])
    return {"mean": estimates[0].mean, "error": estimates[0].error}
