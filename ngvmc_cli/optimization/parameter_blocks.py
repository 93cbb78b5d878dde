"""The optimizer's interface to each kind of parameter. A new kind of factor adds one subclass here.

`values`, `change` and `diagonal` are a block's own rows of a parameter vector, without any imaginary parts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.factor import Factor, PackedSamples
from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.errors import StateError
from ngvmc_cli.optimization.second_order import compute_second_order_correction
from ngvmc_cli.sampling.sampler import create_chain_rng
from ngvmc_cli.states.ansatz import Ansatz
from ngvmc_cli.states.rbm_network import RbmNetwork

MIN_OPTIMIZATION_GAP, _MIN_ORBITAL_OVERLAP = 1e-6, 0.1
_RELATIVE_DISPLACEMENT, _DISPLACEMENT_STREAM_KEY = 0.01, 12
_PAIR_AMPLITUDE_SCALE = 5.0
_WEIGHT_RANGE_THRESHOLD, _MAX_WEIGHT_RANGE_DAMPING = 3.0, 300.0


class BlockCost(NamedTuple):
    recorded_values: int = 0  # that the sampler records at each sample
    factored_row_savings: int | None = None  # rows that a factored Jacobian omits; None if it cannot be factored
    table_bytes: int = 0  # for the derivatives, at any number of samples


@dataclass(frozen=True)
class ParameterBlock:
    """The defaults suit a few parameters on which log psi depends linearly."""

    ansatz: Ansatz
    rows: slice

    needs_long_schedule = False
    corrects_second_order = False
    allows_weight_decay = False

    @property
    def row_count(self) -> int:
        return self.rows.stop - self.rows.start

    def compute_natural_sizes(self) -> np.ndarray:
        """The characteristic scale of each parameter, which the trust region is relative to."""
        return np.ones(self.row_count)

    def compute_damping_scale(self, diagonal: np.ndarray) -> np.ndarray:
        """The vector that epsilon multiplies in the diagonal shift, given diag S."""
        return diagonal

    def compute_damping_factors(self, values: np.ndarray) -> np.ndarray:
        """Factors of at least 1 that keep the parameters in their efficient range."""
        return np.ones(self.row_count)

    def compute_second_order(self, values: np.ndarray, change: np.ndarray, spins: np.ndarray) -> np.ndarray:
        """A change whose first order in log psi is about the second order of `change`. `spins` is (chains, N)."""
        return np.zeros(self.row_count)

    def is_continuous(self, before: np.ndarray, after: np.ndarray) -> bool:
        """Whether this block's factor varies smoothly between two whole parameter vectors."""
        return True

    def draw_displacement(self, step: int) -> np.ndarray:
        """A small change that lifts the zeros of psi which exist only at special values. Samples omit their force."""
        return np.zeros(self.row_count)

    def estimate_cost(self) -> BlockCost:
        return BlockCost()


class CouplingBlock(ParameterBlock):
    """The free couplings of the mean field."""

    def compute_natural_sizes(self) -> np.ndarray:
        """Amplitudes share an arbitrary unit; angles do not."""
        mean_field, is_amplitude = self.ansatz.mean_field, self.ansatz.is_amplitude
        assert mean_field is not None
        unit = np.abs(mean_field.values[is_amplitude]).max(initial=0) or 1.0
        return np.where(is_amplitude[mean_field.is_free], unit, 1.0)

    def is_continuous(self, before: np.ndarray, after: np.ndarray) -> bool:
        """A level that crosses the Fermi energy leaves the new filled orbitals orthogonal to an old one."""
        try:
            old, new = (
                self.ansatz.compute_orbitals(self.ansatz.from_vector(vector), False) for vector in (before, after)
            )
        except StateError:
            return False
        assert old is not None and new is not None
        overlap = float(np.linalg.svdvals(old.coefficients.conj().T @ new.coefficients).min(initial=1))
        return new.gap >= MIN_OPTIMIZATION_GAP and overlap > _MIN_ORBITAL_OVERLAP

    def draw_displacement(self, step: int) -> np.ndarray:
        rng = create_chain_rng(self.ansatz.spec.sampling.seed, _DISPLACEMENT_STREAM_KEY, step)
        return _RELATIVE_DISPLACEMENT * rng.normal(size=self.row_count) * self.compute_natural_sizes()

    def estimate_cost(self) -> BlockCost:
        orbitals = self.ansatz.initial_orbitals
        assert orbitals is not None
        return BlockCost(table_bytes=4 * orbitals.coefficients.nbytes * self.row_count)


class PairBlock(ParameterBlock):
    """Free pair amplitudes, which start with a root mean square of 1."""

    needs_long_schedule = True

    def compute_natural_sizes(self) -> np.ndarray:
        return np.full(self.row_count, _PAIR_AMPLITUDE_SCALE)

    def compute_damping_scale(self, diagonal: np.ndarray) -> np.ndarray:
        return np.full(self.row_count, diagonal.mean())


@dataclass(frozen=True)
class FilterBlock(ParameterBlock):
    """The weights and biases of an RBM: (hidden, N + 1), flattened."""

    network: RbmNetwork

    needs_long_schedule = True
    allows_weight_decay = True

    def compute_damping_scale(self, diagonal: np.ndarray) -> np.ndarray:
        """The mean over each hidden unit, and at least that of the network: noise would fill the small units."""
        by_unit = diagonal.reshape(self.network.hidden_count, -1)
        return np.repeat(np.maximum(by_unit.mean(axis=1), by_unit.mean()), by_unit.shape[1])

    def compute_damping_factors(self, values: np.ndarray) -> np.ndarray:
        """(weight range / threshold)^10, clipped: a wider range gains little and needs logarithmic arithmetic."""
        filters = values.reshape(self.network.hidden_count, -1)
        factors = (np.ptp(filters[:, :-1], axis=1) / _WEIGHT_RANGE_THRESHOLD) ** 10
        return np.repeat(np.clip(factors, 1, _MAX_WEIGHT_RANGE_DAMPING), filters.shape[1])

    def estimate_cost(self) -> BlockCost:
        network = self.network
        saved_rows = (network.hidden_count - 1) * network.site_count if len(network.group) == 1 else None
        return BlockCost(recorded_values=network.unit_count, factored_row_savings=saved_rows)


class WideFilterBlock(FilterBlock):
    """A wide real RBM. Narrower ones have saturated units, for which the second-order correction fails."""

    corrects_second_order = True

    def compute_second_order(self, values: np.ndarray, change: np.ndarray, spins: np.ndarray) -> np.ndarray:
        shape = self.network.hidden_count, -1
        return compute_second_order_correction(
            self.network, values.reshape(shape), change.reshape(shape), spins
        ).ravel()


def list_blocks(ansatz: Ansatz) -> list[ParameterBlock]:
    """The blocks cover the rows in order."""
    coupling_count = ansatz.free_coupling_count
    blocks: list[ParameterBlock] = [CouplingBlock(ansatz, slice(0, coupling_count))] if coupling_count else []
    for key, rows in ansatz.rows.items():
        if key == "rbm" and ansatz.network:
            blocks.append((WideFilterBlock if ansatz.has_wide_network else FilterBlock)(ansatz, rows, ansatz.network))
        elif key == "pair_product":
            blocks.append(PairBlock(ansatz, rows))
        elif rows.start >= coupling_count:
            blocks.append(ParameterBlock(ansatz, rows))
    return blocks


def map_blocks(ansatz: Ansatz, function: Callable[[ParameterBlock], np.ndarray | bool]) -> np.ndarray:
    """Join each block's value, or values by row, into one for each parameter; imaginary parts repeat their row's."""
    by_row = [np.broadcast_to(function(block), block.row_count) for block in list_blocks(ansatz)]
    return ansatz.expand_rows_to_parameters(np.concatenate(by_row))


def compute_second_order(
    ansatz: Ansatz, vector: np.ndarray, change: np.ndarray, spins: np.ndarray | None
) -> np.ndarray:
    """`ParameterBlock.compute_second_order` for a whole vector. `spins` is (chains, replicas, N), or None for zero."""
    result = np.zeros_like(vector)
    if spins is not None:
        for block in list_blocks(ansatz):
            result[block.rows] = block.compute_second_order(vector[block.rows], change[block.rows], spins[:, 0])
    return result


def compute_factored_derivatives(state: Wavefunction, samples: PackedSamples) -> tuple[Factor, slice, list[np.ndarray]]:
    """The factor with O[(a, i)] = slopes[a] spins[i], its rows, and the real and any imaginary part of the slopes."""
    assert state.rbm is not None
    return state.rbm, state.ansatz.rows["rbm"], state.rbm.compute_tanh(samples)


def estimate_total_cost(ansatz: Ansatz) -> BlockCost:
    costs = [block.estimate_cost() for block in list_blocks(ansatz)]
    savings = [cost.factored_row_savings for cost in costs if cost.factored_row_savings is not None]
    return BlockCost(
        recorded_values=sum(cost.recorded_values for cost in costs),
        factored_row_savings=sum(savings) if savings else None,
        table_bytes=sum(cost.table_bytes for cost in costs),
    )
