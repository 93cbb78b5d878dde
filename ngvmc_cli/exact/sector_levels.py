"""The Hamiltonian on a symmetry sector, and its lowest levels with their total spins."""

from functools import cached_property
from itertools import combinations, pairwise

import numpy as np

from ngvmc_cli.errors import InputError
from ngvmc_cli.exact.eigensolver import DEGENERACY_TOLERANCE, Eigensolver
from ngvmc_cli.exact.sector_basis import SectorBasis, SectorOperator, estimate_basis_size
from ngvmc_cli.exact.state_vector import HamiltonianOperator, SpinBasis, is_basis_within_limits
from ngvmc_cli.parallel.resources import get_memory_limit
from ngvmc_cli.system.operators import IDENTITY, OperatorTable, embed_operator
from ngvmc_cli.system.sectors import SymmetrySector
from ngvmc_cli.system.system import System

_BASIS_BYTES_PER_STATE = 40  # of a SectorBasis, while it is built
_MAX_EXTRA_LEVELS = 64  # to complete the last degenerate level
_SPIN_CHECK_ROWS = 32
_SPIN_TOLERANCE = 1e-3


class SectorHamiltonian:
    """H on the vectors of `basis`. With a symmetry its matrix is stored; without one it is applied directly."""

    def __init__(self, system: System, sector: SymmetrySector | None, threads: int = 1) -> None:
        self.system, self.sector, self.threads = system, sector, threads
        self.energy_scale = system.operator.total.energy_scale
        self.dtype = get_vector_dtype(system, sector)
        self._operator: HamiltonianOperator | SectorOperator
        if _is_matrix_free(system, sector):
            basis = SpinBasis(system)
            self.size, self._operator = basis.size, HamiltonianOperator(system, basis, threads)
        else:
            self.size, self._operator = self.basis.size, SectorOperator(self.basis, system.operator.total, threads)
            self._operator.store_matrix()

    @cached_property
    def basis(self) -> SectorBasis:
        return SectorBasis(self.system.lattice.site_count, self.system.up_counts, self.sector)

    def apply(self, vector: np.ndarray, out: np.ndarray, out_scale: float = 0.0) -> np.ndarray:
        """Overwrite `out` with H vector + out_scale out, and return it."""
        return self._operator.apply(vector, out, out_scale)


def get_vector_dtype(system: System, sector: SymmetrySector | None) -> np.dtype:
    return np.dtype(float if system.operator.total.is_real and (sector is None or sector.is_real) else complex)


def _is_matrix_free(system: System, sector: SymmetrySector | None) -> bool:
    return sector is None and is_basis_within_limits(system)


def estimate_memory(system: System, sector: SymmetrySector | None, vector_count: int, has_basis: bool) -> float:
    """Bytes for `vector_count` vectors, the stored matrix, and the basis, which is optional without that matrix."""
    site_count, up_counts, table = system.lattice.site_count, system.up_counts, system.flip_table
    size = estimate_basis_size(site_count, up_counts, sector)
    vector_bytes = get_vector_dtype(system, sector).itemsize
    if _is_matrix_free(system, sector):
        return size * (vector_bytes * vector_count + 4 + _BASIS_BYTES_PER_STATE * has_basis)
    values = table.entry_values[table.entry_bounds[1] :]
    up_fraction, set_bits = np.mean(up_counts) / site_count, np.bitwise_count(np.arange(16))
    row_length = (values != 0).sum(axis=0) @ (up_fraction**set_bits * (1 - up_fraction) ** (4 - set_bits))
    character_count = len(np.unique(sector.characters.round(8))) if sector else 1
    element_bytes = 4 + np.min_scalar_type(len(np.unique(values)) * character_count).itemsize
    row_bytes = row_length * (1 + 1 / site_count) * element_bytes + 16
    return float(size * (row_bytes + vector_bytes * (vector_count + 1) + _BASIS_BYTES_PER_STATE))


def require_memory(required_bytes: float, site_count: int, subject: str) -> None:
    if required_bytes > (available_bytes := get_memory_limit()):
        raise InputError(
            f"lattice: {subject} of {site_count} sites needs {required_bytes / 1e9:.1f} GB of memory, and "
            f"{available_bytes / 1e9:.1f} GB are available; use fewer sites, or more symmetries in [projection]"
        )


def find_total_spins(hamiltonian: SectorHamiltonian, solver: Eigensolver) -> list[float | None]:
    """S of each eigenpair of `solver`, ascending within a degenerate level, or None where it is not conserved.

    If the last level mixes total spins, its remaining eigenpairs are appended to `solver`.
    """
    site_count, count = hamiltonian.system.lattice.site_count, len(solver.energies)
    if not _conserves_total_spin(hamiltonian.system.operator.total, site_count):
        return [None] * count
    pairs = np.array(list(combinations(range(site_count), 2)))
    pair_sum = SectorOperator(hamiltonian.basis, embed_operator({"xx": 2, "yy": 2, "zz": 2}, pairs, 1.0, "total spin"))
    tolerance = DEGENERACY_TOLERANCE * hamiltonian.energy_scale
    spins: list[float | None] = []
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(solver.energies) > tolerance) + 1).tolist(), count]):
        level_spins = _diagonalize_total_spin(pair_sum, site_count, solver.vectors[start:stop])
        while level_spins is None and stop == count and len(solver.vectors) < count + _MAX_EXTRA_LEVELS:
            if len(solver.vectors) == hamiltonian.size:
                break
            solver.append_eigenpair()
            if solver.energies[-1] - solver.energies[start] > tolerance:
                break
            level_spins = _diagonalize_total_spin(pair_sum, site_count, solver.vectors[start:])
        spins += [None] * (stop - start) if level_spins is None else level_spins[: stop - start]
    return spins


def _conserves_total_spin(hamiltonian: OperatorTable, site_count: int) -> bool:
    """Whether H is isotropic apart from a uniform field."""
    is_field = hamiltonian.factors[:, 1] == IDENTITY
    field, others = (OperatorTable(hamiltonian.keys[m], hamiltonian.coefficients[m]) for m in (is_field, ~is_field))
    return others.is_isotropic and field.has_symmetry(np.roll(np.arange(site_count), 1))


def _diagonalize_total_spin(pair_sum: SectorOperator, site_count: int, vectors: list[np.ndarray]) -> list[float] | None:
    """The sorted total spins in the span V of `vectors`, or None if S^2 = pair_sum + 3 N / 4 does not preserve V.

    S^2 V = V M holds in each row, so that a few well-conditioned rows give M and check it.
    """
    from scipy.linalg import qr

    matrix = np.column_stack(vectors)
    largest = np.argsort(np.linalg.norm(matrix, axis=1))[-_SPIN_CHECK_ROWS:]
    rows = np.union1d(largest, qr(matrix.T, mode="r", pivoting=True)[1][: len(vectors)])
    products = np.column_stack([pair_sum.multiply_rows(vector, rows) for vector in vectors])
    reduced = np.linalg.lstsq(matrix[rows], products)[0]
    squares = np.sort(np.linalg.eigvals(reduced).real) + 0.75 * site_count
    half_integer = site_count % 2 / 2
    spins = np.rint(np.sqrt(np.maximum(squares, 0) + 0.25) - 0.5 - half_integer) + half_integer
    residual = np.abs(products - matrix[rows] @ reduced).max() / np.abs(matrix[rows]).max()
    is_invariant = max(residual, np.abs(spins * (spins + 1) - squares).max()) < _SPIN_TOLERANCE
    return (spins + 0.0).tolist() if is_invariant else None
