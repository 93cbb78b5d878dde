"""Full state vectors of small clusters: their basis, H without a matrix, and every observable."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from ngvmc_cli.backends.cpu.kernels.basis import HamiltonianTerms, LinTables, apply_terms, swap_spins
from ngvmc_cli.errors import InputError
from ngvmc_cli.exact.expectations import complete_expectations
from ngvmc_cli.measurement.model_observables import ModelObservables
from ngvmc_cli.measurement.observables import create_exact_estimator
from ngvmc_cli.measurement.statistics import Estimate
from ngvmc_cli.system.lattice import Lattice
from ngvmc_cli.system.operators import RAISE, SZ, OperatorTable
from ngvmc_cli.system.system import System

MAX_SITES = 32
MAX_STATES = 2**26

_MAX_LOW_BITS = 13  # a row of the vector stays in the first-level cache
_TASK_SIZE = 2**18  # configurations for one thread at a time
_BLOCK_SIZE = 2**11  # configurations in one matrix product

Result = TypeVar("Result")


def get_basis_size(system: System) -> int:
    site_count, up_count = system.lattice.site_count, system.hamiltonian.up_count
    return 2**site_count // system.up_counts.step if up_count is None else math.comb(site_count, up_count)


def is_basis_within_limits(system: System) -> bool:
    return system.lattice.site_count <= MAX_SITES and get_basis_size(system) <= MAX_STATES


class SpinBasis:
    """The configurations of the model's sector as sorted bit patterns; bit i set is spin i up."""

    def __init__(self, system: System) -> None:
        self.site_count = site_count = system.lattice.site_count
        if not is_basis_within_limits(system):
            raise InputError(
                f"lattice: {site_count} sites have about 10^{math.log10(get_basis_size(system)):.1f} configurations; "
                f"a full state vector is limited to {MAX_SITES} sites and {MAX_STATES:,} configurations "
                "(28 sites at Sz = 0, 26 without conserved Sz). Use a smaller cluster, or sample."
            )
        self.size = get_basis_size(system)
        up_count = system.hamiltonian.up_count
        low_bits = min((site_count + 1) // 2, _MAX_LOW_BITS)
        low, high = np.arange(2**low_bits), np.arange(2 ** (site_count - low_bits))
        if up_count is None:
            first_count, step = system.up_counts.start, system.up_counts.step
            self.low_sector = np.bitwise_count(low).astype(int) % step
            row_sector = (first_count - np.bitwise_count(high).astype(int)) % step
        else:
            self.low_sector = np.bitwise_count(low).astype(int)
            row_sector = up_count - np.bitwise_count(high).astype(int)
            row_sector[(row_sector < 0) | (row_sector > low_bits)] = low_bits + 1  # an empty sector
        self.sectors = [low[self.low_sector == sector].astype(np.uint32) for sector in range(low_bits + 2)]
        rank = np.empty(len(low), np.uint16)
        for patterns in self.sectors:
            rank[patterns] = np.arange(len(patterns))
        lengths = np.array([len(patterns) for patterns in self.sectors])[row_sector]
        self.tables = LinTables(low_bits, np.concatenate([[0], lengths.cumsum()]), row_sector, rank)

    @cached_property
    def states(self) -> np.ndarray:
        low_bits, row_start, row_sector, _ = self.tables
        states = np.empty(self.size, np.uint32)
        for high in np.flatnonzero(np.diff(row_start)).tolist():
            states[row_start[high] : row_start[high + 1]] = self.sectors[row_sector[high]] | (high << low_bits)
        return states

    def get_spins(self, start: int, stop: int) -> np.ndarray:
        """(stop - start, N) int8 values of sigma = +-1."""
        octets = self.states[start:stop].astype("<u4").view(np.uint8).reshape(-1, 4)
        return 2 * np.unpackbits(octets, axis=1, count=self.site_count, bitorder="little").view(np.int8) - 1


class HamiltonianOperator:
    """H on the vectors of a basis, with its tables built once."""

    def __init__(self, system: System, basis: SpinBasis, threads: int = 1) -> None:
        self._tables, self._threads = basis.tables, threads
        self._terms = _build_terms(system, basis)
        self.dtype = self._terms.off_diagonal.dtype
        row_start = basis.tables.row_start
        boundaries = [*np.searchsorted(row_start, range(0, basis.size, _TASK_SIZE)).tolist(), len(row_start) - 1]
        self._tasks = list(pairwise(boundaries))

    def multiply_vector(self, vector: np.ndarray) -> np.ndarray:
        """H vector, which is complex if either is."""
        vector = np.ascontiguousarray(vector, np.result_type(vector, self.dtype))
        return self.apply(vector, np.empty_like(vector))

    def apply(self, vector: np.ndarray, out: np.ndarray, out_scale: float = 0.0) -> np.ndarray:
        """Overwrite `out` with H vector + out_scale out, and return it."""
        if not vector.shape == out.shape == (size := self._tables.row_start[-1],):
            raise ValueError(f"vector {vector.shape} and out {out.shape} must have the basis size {size}")
        if not np.can_cast(self.dtype, out.dtype):
            raise TypeError(f"out has dtype {out.dtype}, and the Hamiltonian has {self.dtype}")
        if out_scale == 0:
            out.fill(0)  # it may be uninitialised, and 0 x NaN is NaN
        apply_rows = partial(apply_terms, self._tables, self._terms, vector, out_scale, out)
        map_in_threads(lambda rows: apply_rows(*rows), self._tasks, self._threads)
        return out


def apply_hamiltonian(system: System, basis: SpinBasis, vector: np.ndarray, threads: int = 1) -> np.ndarray:
    """H vector, real or complex."""
    return HamiltonianOperator(system, basis, threads).multiply_vector(vector)


def build_vector_report(
    system: System, basis: SpinBasis, vector: np.ndarray, correlations: bool, threads: int = 1
) -> dict[str, Any]:
    """Energy and variance per site, and if asked all other observables, of a vector of any norm."""
    vector = _to_double(vector)
    with threadpool_limits(1, "blas"):
        norm = np.vdot(vector, vector).real
        residual = apply_hamiltonian(system, basis, vector, threads)
        energy = np.vdot(vector, residual).real / norm
        for start in range(0, basis.size, _TASK_SIZE):
            residual[start : start + _TASK_SIZE] -= energy * vector[start : start + _TASK_SIZE]
        variance = np.vdot(residual, residual).real / norm
        del residual
        report: dict[str, Any] = {
            "energy": Estimate(energy / basis.site_count).to_dict(),
            "variance": Estimate(variance / basis.site_count).to_dict(),
        }
        if correlations:
            observables = ModelObservables(system)
            swap_values = _compute_expectation_values(system, basis, vector, norm, threads)
            packed = observables.pack_expectations(
                complete_expectations(system, basis, vector, observables, swap_values)
            )
            report |= observables.build_report(create_exact_estimator(packed))
    return report


def _to_double(vector: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(vector, np.result_type(vector, float))


def map_in_threads(function: Callable[[Any], Result], tasks: Iterable[Any], threads: int) -> list[Result]:
    tasks = list(tasks)
    if min(threads, len(tasks)) == 1:
        return [function(task) for task in tasks]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, tasks))


def _expand_strings(operator: OperatorTable) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Masks, masked values, flipped bits and matrix elements: one for each string and each pattern of its Sz sites."""
    factors, bits = operator.factors, np.where(operator.sites < 0, 0, 1 << np.maximum(operator.sites, 0))
    is_up = np.arange(2 ** bits.shape[1])[:, None] >> np.arange(bits.shape[1]) & 1
    strings, patterns = np.nonzero(((factors[:, None] == SZ) | (is_up == (factors[:, None] == RAISE))).all(axis=2))
    factors, bits, is_up = factors[strings], bits[strings], is_up[patterns]
    coefficients = operator.coefficients.real if operator.is_real else operator.coefficients
    elements = coefficients[strings] * np.where(factors == SZ, is_up - 0.5, 1).prod(axis=1)
    return bits.sum(axis=1), (bits * is_up).sum(axis=1), (bits * (factors < SZ)).sum(axis=1), elements


def _build_terms(system: System, basis: SpinBasis) -> HamiltonianTerms:
    """A bond is Jz/4, plus Jxy/2 (swap) - Jz/2 where its spins differ; the field is -h/2 (flip)."""
    model = system.hamiltonian
    rows = [
        (1 << i | 1 << j, 1 << up, exchange / 2, -zz / 2)
        for (i, j), exchange, zz in zip(model.pairs.tolist(), model.exchange, model.zz, strict=True)
        for up in (i, j)
    ]
    if model.transverse_field:
        rows += [(1 << i, up << i, -model.transverse_field / 2, 0) for i in range(basis.site_count) for up in (0, 1)]
    masks, values, flip, diagonal = np.array(rows, float).reshape(-1, 4).T.copy()
    low_count, high_count = len(basis.low_sector), len(basis.tables.row_sector)
    masks, values = masks.astype(int), values.astype(int)
    # The diagonal of a bond within one half of the bits goes into that half's table.
    high_diagonal = np.full(high_count, model.zz.sum() / 4 + system.energy_offset)
    low_diagonal = np.zeros((len(basis.sectors), low_count))
    all_high, all_low = np.arange(high_count) * low_count, np.arange(low_count)
    for k, (mask, value) in enumerate(zip(masks, values, strict=True)):
        if mask < low_count:
            low_diagonal[basis.low_sector, basis.tables.rank] += diagonal[k] * (all_low & mask == value)
        elif mask % low_count == 0:
            high_diagonal += diagonal[k] * (all_high & mask == value)
    diagonal[(masks < low_count) | (masks % low_count == 0)] = 0
    is_nonzero = (flip != 0) | (diagonal != 0)
    columns = [column[is_nonzero] for column in (masks, values, masks, flip, diagonal)]
    if system.remainder is not None:
        strings = _expand_strings(system.remainder)
        columns = list(map(np.append, columns, (*strings, np.zeros(len(strings[0])))))
    masks, values, flipped_bits, flip, diagonal = columns
    high_flip, low_flip = np.divmod(flipped_bits, low_count)
    high_mask, low_mask = np.divmod(masks, low_count)
    high_value, low_value = np.divmod(values, low_count)
    patterns = np.concatenate(basis.sectors)
    term, pattern_index = np.nonzero((patterns & low_mask[:, None] == low_value[:, None]) & (low_mask[:, None] != 0))
    low, sectors = patterns[pattern_index], len(basis.sectors)
    edges = sectors * np.arange(len(masks))[:, None] + np.arange(sectors + 1)
    bounds = np.searchsorted(sectors * term + basis.low_sector[low], edges)
    ranks = basis.tables.rank[np.stack([low, low ^ low_flip[term]], axis=1)]
    return HamiltonianTerms(
        high_diagonal, low_diagonal, high_mask, high_value, high_flip, low_mask == 0, flip, diagonal, bounds, ranks
    )


def _compute_expectation_values(
    system: System, basis: SpinBasis, vector: np.ndarray, norm: float, threads: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The arguments of Observables.pack_expectations, from swaps P_ij = 2 Si.Sj + 1/2.

    Products of two bonds are overlaps of swapped vectors, and Si.(Sj x Sk) = i [P_ij, P_jk] / 4.
    """
    lattice, site_count = system.lattice, basis.site_count
    triangles = lattice.triangles if np.iscomplexobj(vector) else lattice.triangles[:0]  # real states have no chirality
    edges = np.concatenate([lattice.neighbor_pairs, triangles[:, :2], triangles[:, 1:]])
    is_edge = np.zeros((site_count, site_count), bool)
    is_edge[edges.min(axis=1), edges.max(axis=1)] = True
    pairs = np.concatenate([np.argwhere(is_edge), np.argwhere(np.triu(~is_edge, 1))])
    edge_count, states = int(is_edge.sum()), basis.states

    def compute_partial_sums(task_start: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        swaps, zz = np.zeros(len(pairs)), np.zeros((site_count, site_count))
        overlaps = np.zeros((edge_count, edge_count), vector.dtype)
        for start in range(task_start, min(task_start + _TASK_SIZE, basis.size), _BLOCK_SIZE):
            block = vector[start : start + _BLOCK_SIZE]
            swapped = np.empty((len(pairs), len(block)), vector.dtype)
            swap_spins(basis.tables, states[start : start + _BLOCK_SIZE], pairs, vector, swapped)
            swaps += swapped.view(float) @ block.view(float)
            overlaps += swapped[:edge_count].conj() @ swapped[:edge_count].T
            weighted = basis.get_spins(start, start + _BLOCK_SIZE) * np.abs(block)[:, None]
            zz += weighted.T @ weighted
        return swaps, zz, overlaps

    parts = map_in_threads(compute_partial_sums, range(0, basis.size, _TASK_SIZE), threads)
    swaps, zz, overlaps = (np.sum(part, axis=0) / norm for part in zip(*parts, strict=True))
    pair_index = np.zeros((site_count, site_count), int)
    pair_index[*pairs.T] = pair_index[*pairs.T[::-1]] = np.arange(len(pairs))
    out_of_plane = zz / 4
    in_plane = (swaps[pair_index] / 2 - 1 / 4 - out_of_plane) / 2
    np.fill_diagonal(in_plane, 1 / 4)
    dimer_products, chirality = compute_swap_products(lattice, triangles, pair_index, swaps, overlaps)
    return in_plane, out_of_plane, dimer_products, chirality


def compute_swap_products(
    lattice: Lattice, triangles: np.ndarray, pair_index: np.ndarray, swaps: np.ndarray, overlaps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Dimer products and chiralities from swaps[p] = <P_p> and overlaps[p, q] = <P_p P_q>, with p = pair_index[i, j].

    `triangles` is a prefix of the lattice's triangles; the others get a chirality of zero.
    """
    bonds = pair_index[*lattice.neighbor_pairs.T]
    dimer_products = overlaps[np.ix_(bonds, bonds)].real / 4 - np.add.outer(swaps[bonds], swaps[bonds]) / 8 + 1 / 16
    chirality = np.zeros(len(lattice.triangles))
    i, j, k = triangles.T
    chirality[: len(triangles)] = -overlaps[pair_index[i, j], pair_index[j, k]].imag / 2
    return dimer_products, chirality
