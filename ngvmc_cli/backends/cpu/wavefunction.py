"""The product of all factors at fixed parameters."""

import copy
from functools import cached_property, partial
from typing import Any

import numpy as np

from ngvmc_cli.backends.cpu.factor import Factor, PackedSamples
from ngvmc_cli.backends.cpu.fermions import FermionFactor, create_fermion_factor
from ngvmc_cli.backends.cpu.jastrow import JastrowFactor
from ngvmc_cli.backends.cpu.kernels.chain import GradientRecord
from ngvmc_cli.backends.cpu.kernels.connected import evaluate_connected_configurations
from ngvmc_cli.backends.cpu.kernels.couplings import ResponseTables
from ngvmc_cli.backends.cpu.kernels.walker import MANTISSA, PIVOTS, Walker, WalkerStateStack
from ngvmc_cli.backends.cpu.packing import allocate_aligned, allocate_block, get_lane_count, make_plain_layout, round_up
from ngvmc_cli.backends.cpu.rbm import VisibleBiasFactor, create_rbm_factor
from ngvmc_cli.backends.cpu.sign_rule import SignRuleFactor
from ngvmc_cli.backends.devices import select_evaluator
from ngvmc_cli.backends.projected_state import ProjectedState
from ngvmc_cli.errors import StateError
from ngvmc_cli.states.ansatz import Ansatz, Parameters, stack_filters
from ngvmc_cli.states.image_tables import download_array
from ngvmc_cli.states.occupation import draw_initial_spins, draw_random_spins

_MAX_MINOR_SIZE = 48  # three moves and three powers of H flip up to 24 sites, with two indices each
_MAX_PARITY_DRAWS = 64  # a draw has either parity, unless the state has only one
WRONG_PARITY_MESSAGE = "model.sz_parity: the mean-field state vanishes at this parity; use the other, or remove the key"
_FLOAT32_MIN_SITES = 64
_MIN_RESOLVED_RATIO = {np.dtype(np.float32): 1e-4, np.dtype(np.float64): 1e-9}  # that W resolves from zero
_NO_RESPONSE = ResponseTables(np.zeros((0, 0, 0), np.complex64), np.zeros(0, np.uint32))


class Wavefunction:
    def __init__(
        self,
        ansatz: Ansatz,
        parameters: Parameters,
        derivatives: bool = False,
        precision: type | None = None,
        device: str = "cpu",
    ) -> None:
        """`precision` is the lowest that a factor may use; by default, the input's."""
        self.ansatz = ansatz
        self._create_projected = partial(
            ProjectedState, ansatz, parameters, select_evaluator(ansatz, device), precision
        )
        self.precision = precision or (np.float32 if ansatz.spec.sampling.precision == "mixed" else np.float64)
        self.factors: list[Factor] = []
        if orbitals := ansatz.compute_orbitals(parameters, derivatives and not ansatz.is_projected):
            self.factors.append(create_fermion_factor(orbitals, ansatz.site_count, ansatz.up_count, self.precision))
        self.gap = orbitals.gap if orbitals else np.inf
        if site_signs := ansatz.spec.correlator.sign_rule:
            self.factors.append(SignRuleFactor(site_signs))
        if "jastrow" in parameters:
            self.factors.append(JastrowFactor(parameters["jastrow"], ansatz.system.lattice))
        network = ansatz.network
        self.rbm = create_rbm_factor(network, stack_filters(parameters), self.precision) if network else None
        if self.rbm:
            self.factors.append(self.rbm)
            if "rbm/visible_bias" in parameters:
                self.factors.append(VisibleBiasFactor(parameters["rbm/visible_bias"], self.rbm.network.orbit))
        self.fermions = next((factor for factor in self.factors if isinstance(factor, FermionFactor)), None)
        self._site_factors = np.ones((2, ansatz.site_count + 1), complex)
        for factor in self.factors:
            self._site_factors[:, :-1] *= factor.get_site_factors()

    @cached_property
    def projected(self) -> ProjectedState:
        """The sum over images, of which this product is one term."""
        return self._create_projected()

    @cached_property
    def single_precision_variant(self) -> "Wavefunction":
        """The same state, with W in single precision if that is allowed and gains time."""
        if not self.fermions or self.precision is not np.float32 or self.ansatz.site_count < _FLOAT32_MIN_SITES:
            return self
        variant = copy.copy(self)
        variant.fermions = self.fermions.to_single_precision()
        variant.factors = [variant.fermions, *self.factors[1:]]
        return variant

    @cached_property
    def _correlator_product(self) -> "Wavefunction":
        variant = copy.copy(self)
        variant.fermions, variant.factors = None, [factor for factor in self.factors if factor is not self.fermions]
        return variant

    def draw_initial_spins(self, rng: np.random.Generator) -> np.ndarray:
        for _ in range(_MAX_PARITY_DRAWS):
            if self.fermions:
                spins = draw_initial_spins(self.fermions.orbitals, self.ansatz.up_count, rng)
            else:
                spins = draw_random_spins(self.ansatz.site_count, self.ansatz.up_count, rng)
            if self.ansatz.system.is_in_sector(spins):
                return spins
        raise StateError(WRONG_PARITY_MESSAGE)

    def create_walker(self, spins: np.ndarray, depth: int) -> Walker:
        """A walker at these spins, with buffers for `depth` exchanges, followed by H^depth."""
        factors = self.factors[::-1]  # the fermions come last, so that a saved state omits their unused rows
        layouts = [factor.get_layouts() for factor in factors]
        base = [make_plain_layout(len(spins) + 1, np.int8), make_plain_layout(3, complex)]
        state, (spin, amplitude, *arrays) = allocate_block(base + [layout for group in layouts for layout in group])
        if self.fermions:
            pivot_count = max(2 * depth - 2, depth) * (1 if self.ansatz.system.is_xxz else 2)
            state = state[: len(state) - self.fermions.count_unused_bytes(pivot_count) // state[0].nbytes]
        spin[:-1], amplitude[[MANTISSA, PIVOTS]] = spins, 1
        fields: dict[str, Any] = dict.fromkeys(Walker._fields) | {"spin": spin, "site_factors": self._site_factors}
        for factor, group in zip(factors, layouts, strict=True):
            fields |= factor.create_walker_fields(arrays[: len(group)])
            arrays = arrays[len(group) :]
        minor_dtype = self.fermions.orbitals.coefficients.dtype if self.fermions else float
        fields["stack"] = WalkerStateStack(
            amplitude,
            state,
            saved_states=allocate_aligned((((depth + 1) * len(state), state.shape[1]), state.dtype)),
            minor_indices=np.empty((2, _MAX_MINOR_SIZE), np.int64),
            minor_entries=np.empty((_MAX_MINOR_SIZE, _MAX_MINOR_SIZE), minor_dtype),
        )
        walker = Walker(**fields)
        self.refresh_walker(walker, force=True)
        return walker

    def refresh_walker(self, walker: Walker, force: bool = False) -> None:
        """Remove the rounding errors that the walker has accumulated."""
        for factor in self.factors:
            factor.refresh_walker(walker, force)

    def create_gradient_record(self, walker: Walker, samples: int) -> GradientRecord:
        """Allocate the buffers that the sampler fills for `compute_log_derivatives`."""
        response = self.fermions.response if self.fermions else _NO_RESPONSE
        prototype = walker.rbm.activation if walker.rbm else np.zeros((0, 1))
        activations = np.empty((samples * len(prototype), *prototype.shape[1:]), prototype.dtype)
        couplings, fermions = np.empty((samples, len(response.tables)), complex), walker.fermions
        backup = np.empty_like(fermions.frozen_memory if fermions and samples else walker.stack.state[:0])
        min_ratio = _MIN_RESOLVED_RATIO[fermions.matrix.dtype] if fermions else 0.0
        return GradientRecord(samples > 0, response, couplings, activations, backup, min_ratio)

    def compute_log_correlator(self, spins: np.ndarray) -> np.ndarray:
        """log of every factor but the fermion matrix, for each row of spins."""
        logs = (factor.compute_log_amplitudes(spins) for factor in self.factors if factor is not self.fermions)
        return sum(logs, np.zeros(len(spins)))

    def compute_log_weights(self, spins: np.ndarray) -> np.ndarray:
        """log |psi|^2 for each row of spins, up to one constant."""
        fermions = [self.fermions.compute_log_modulus(row) for row in spins] if self.fermions else 0.0
        return 2 * (self.compute_log_correlator(spins).real + fermions)

    def pack_samples(self, spins: np.ndarray, record: GradientRecord | None) -> PackedSamples:
        width = get_lane_count(self.precision)
        packed = allocate_aligned(((spins.shape[1] + 1, round_up(len(spins), width)), np.dtype(self.precision)))
        packed[:-1, : len(spins)], packed[-1, : len(spins)] = spins.T, 1
        return PackedSamples(spins, packed.reshape(-1, width), record)

    def compute_log_derivatives(
        self, samples: PackedSamples, skip: Factor | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The real and imaginary parts of d log psi, as (rows, samples), without the rows of one factor.

        The imaginary array ends after the last complex factor.
        """
        factors = [factor for factor in self.factors if factor is not skip and factor.row_count]
        ends = np.cumsum([0, *(factor.row_count for factor in factors)])
        complex_row_count = max((ends[k + 1] for k, factor in enumerate(factors) if factor.is_complex), default=0)
        padded = samples.packed_spins.size // (self.ansatz.site_count + 1)
        _, (real, imaginary) = allocate_block(
            [((int(n), padded), np.dtype(self.precision)) for n in (ends[-1], complex_row_count)]
        )
        for factor, start, end in zip(factors, ends, ends[1:], strict=False):
            factor.write_log_derivatives(samples, real[start:end], imaginary[start:end] if factor.is_complex else None)
        return real[:, : len(samples.spins)], imaginary[:, : len(samples.spins)]

    def compute_tangents(
        self, samples: PackedSamples, correlator: np.ndarray, reference: np.ndarray | None = None
    ) -> np.ndarray:
        """d psi as (rows, samples), which holds at zeros of psi too. `correlator` is psi without the fermions."""
        matrix = self.fermions
        derivatives = matrix.compute_amplitude_derivatives(samples.spins, reference) if matrix else np.ones((1, 1))
        *couplings, psi = correlator * derivatives
        real, imaginary = self.compute_log_derivatives(samples, skip=matrix)
        logs = real + 1j * np.pad(imaginary, ((0, len(real) - len(imaginary)), (0, 0))) if len(imaginary) else real
        return np.vstack([*couplings, logs * psi])

    def compute_connected_tangents(self, center: np.ndarray, spins: np.ndarray) -> np.ndarray:
        """d psi(spins) / psi(center), a few flips from `center`. A projected state divides by sqrt(q(center))."""
        if self.ansatz.is_projected:
            values = self.projected.evaluate(np.vstack([center, spins]), with_derivatives=True)
            return download_array(values.derivatives)[:, 1:] * np.exp(values.log_units[1:] - values.log_units[0])
        correlators = self._correlator_product
        walker = correlators.create_walker(center, depth=0)
        record, correlator = correlators.create_gradient_record(walker, len(spins)), np.empty(len(spins), complex)
        evaluate_connected_configurations(walker, spins, correlator, record.activations)
        return self.compute_tangents(self.pack_samples(spins, record), correlator, center)
