"""Data shared by the chains of a job: moves, bonds of H, mixture probabilities and the cost model."""

from typing import NamedTuple

import numpy as np

from ngvmc_cli.backends.cpu.kernels.hamiltonian import HamiltonianTable
from ngvmc_cli.backends.cpu.kernels.powers import BondTable
from ngvmc_cli.backends.cpu.kernels.term_powers import TREE_LEVELS, TermTable
from ngvmc_cli.backends.devices import SPEEDUPS
from ngvmc_cli.sampling.symmetry_moves import SymmetryMoves
from ngvmc_cli.sampling.term_table import build_term_table, estimate_active_group_count
from ngvmc_cli.states.ansatz import Ansatz

DEFAULT_CHAINS = 12  # divisible among 1, 2, 3, 4, 6 or 12 cores, with identical samples
MAX_BATCH_SIZE = 512  # the walker's rounding drift is removed between batches

# For each highest power of H: the probability of also evaluating a configuration k exchanges from a sample.
_MIXTURE_PROBABILITIES = {1: (1, 1 / 24), 2: (1, 1 / 4, 1 / 12), 3: (1, 1 / 4, 1 / 4, 1 / 4)}
_MIN_BROADENED_PROBABILITY = 1 / 2  # for k = 1, under a broadened density
_SWEEPS_PER_SAMPLE = {1: 1, 2: 4, 3: 16}  # by depth: expensive samples are decorrelated further
_NONLOCAL_MOVE_FRACTION = 1 / 32
_HEISENBERG_NORM_BOUND = 1.5  # `OperatorTable.energy_scale` per site, on the square lattice with J = 1
_LARGE_FLIP_ACTIVE_FRACTION = 1 / 4
_BATCH_SECONDS, _PROJECTED_BATCH_SECONDS = 0.25, 1.0  # a projected batch permutes the tables of every image
_SIMD_OPERATION_SECONDS = 2.5e-10
_MAX_PROJECTED_SWEEPS = 4  # limited to a tenth of the time per sample


class CostEstimate(NamedTuple):
    """Approximate seconds on one core. They depend on the input alone, so batch sizes and defaults are reproducible."""

    sweep: float
    ratio: float
    pivot: float
    images: float  # the matrices and derivatives of all terms of a projected state at one configuration
    image_ratio: float  # one amplitude ratio in all those terms


class Density(NamedTuple):
    """The sampled density: |psi|^(2 exponent) down to a floor (see `kernels.metropolis`)."""

    exponent: float = 1.0
    reference: float = 0.0  # a typical log |psi|^2 under |psi|^2, common to all chains
    is_ordered: bool | None = None  # whether to make frequent symmetry moves; None decides by the first configuration


def get_default_chain_count(core_count: int) -> int:
    return (
        DEFAULT_CHAINS
        if core_count <= 4 or DEFAULT_CHAINS % core_count == 0
        else core_count * -(-DEFAULT_CHAINS // core_count)
    )


def create_chain_rng(seed: int, *key: int) -> np.random.Generator:
    """An independent stream for each purpose, chain and step, so checkpoints store no generator state."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def compute_energy_scale(ansatz: Ansatz) -> float:
    """The size of the couplings at one site; 1 for the square-lattice Heisenberg model with J = 1."""
    model, remainder = ansatz.system.hamiltonian, ansatz.system.remainder
    bonds = np.maximum(np.abs(model.exchange), np.abs(model.zz)).sum() / ansatz.site_count
    other_terms = remainder.energy_scale / (_HEISENBERG_NORM_BOUND * ansatz.site_count) if remainder else 0.0
    return float(bonds + abs(model.transverse_field)) / 2 + other_terms or 1.0


def estimate_cost(ansatz: Ansatz) -> CostEstimate:
    orbitals = ansatz.initial_orbitals
    has_matrix = orbitals is not None and orbitals.form != "product"
    pivot = 2e-11 * orbitals.coefficients.nbytes / 2 if orbitals and has_matrix else 0.0
    ratio = 1e-8 + 5e-11 * (1 + ansatz.has_complex_network) * (ansatz.network.unit_count if ansatz.network else 0)
    sweep = ansatz.site_count * (2 * ratio + pivot / 8 + 5e-8 * has_matrix)
    return CostEstimate(sweep, ratio, pivot, *(_estimate_image_cost(ansatz) if ansatz.is_projected else (0.0, 0.0)))


def _estimate_image_cost(ansatz: Ansatz) -> tuple[float, float]:
    """`CostEstimate.images` and `CostEstimate.image_ratio`, from counts of SIMD operations."""
    is_single = ansatz.pair_product is not None and ansatz.spec.sampling.precision == "mixed"
    orbitals, size = ansatz.initial_orbitals, ansatz.terms.matrix_size
    has_complex_orbitals = orbitals is not None and np.iscomplexobj(orbitals.coefficients)
    is_complex = ansatz.pair_product.is_complex if ansatz.pair_product else has_complex_orbitals
    multiplications, unit_count = 4 if is_complex else 1, ansatz.network.unit_count if ansatz.network else 0
    seconds = _SIMD_OPERATION_SECONDS * np.ceil(len(ansatz.terms.images) / (8 if is_single else 4))
    per_configuration = multiplications * (2 * size**3 + 40 * size**2) + ansatz.site_count * (30 + 10 * unit_count)
    return float(seconds * per_configuration), float(seconds * (4 * multiplications * size + 8 * unit_count + 50))


class Sampler:
    def __init__(
        self, ansatz: Ansatz, depth: int = 1, all_neighbors: bool = False, lanczos: bool = False, device: str = "cpu"
    ) -> None:
        """`depth` is the highest power of H. With `all_neighbors`, the mixture also exchanges uncoupled neighbors."""
        self.ansatz, self.depth, self.energy_scale = ansatz, depth, compute_energy_scale(ansatz)
        # Lanczos steps and tempered replicas pivot on small ratios, which requires double precision.
        self.is_single_precision_allowed = not lanczos and depth == 1 and ansatz.spec.sampling.replicas == 1
        self.is_single_precision_allowed &= not ansatz.is_projected  # its chain takes little of the time
        cost, speedup = estimate_cost(ansatz), SPEEDUPS[device]
        self.cost = cost._replace(images=cost.images / speedup, image_ratio=cost.image_ratio / speedup)
        projected_sweeps = min(int(0.1 * cost.images / cost.sweep), _MAX_PROJECTED_SWEEPS)
        sweep_count = max(ansatz.spec.sampling.sweeps, _SWEEPS_PER_SAMPLE[depth], projected_sweeps)
        self.proposals_per_sample = ansatz.site_count * sweep_count
        self._moves = _list_local_moves(ansatz)
        self._bonds: HamiltonianTable
        if (system := ansatz.system).is_xxz:
            self._bonds, self.flips_parallel_pairs = _build_bond_table(ansatz, all_neighbors), None
            typical_count = int(self._bonds.is_flippable.sum()) * (1.0 if ansatz.up_count is None else 0.6)
        else:
            self._bonds = build_term_table(system, system.lattice.neighbor_pairs[: None if all_neighbors else 0])
            self.flips_parallel_pairs = ansatz.up_count is None
            typical_count = estimate_active_group_count(system, self._bonds)
        self.typical_antiparallel_count = max(typical_count, 1.0)  # the moves of H from one configuration
        self.mixture_probabilities = np.array(_MIXTURE_PROBABILITIES[depth], float)
        self.symmetry_moves = SymmetryMoves(ansatz.system)

    def compute_mixture_probabilities(self, density: Density) -> tuple[np.ndarray, np.ndarray]:
        """`MixtureSamples.probabilities` and `MixtureSamples.mixture_weights`."""
        probabilities = self.mixture_probabilities.copy()
        if density.exponent < 1:
            probabilities[1] = max(probabilities[1], _MIN_BROADENED_PROBABILITY)
        return probabilities, probabilities / self.typical_antiparallel_count ** np.arange(self.depth + 1)

    def estimate_seconds_per_sample(self, extra_ratios: float = 0) -> float:
        orderings = np.arange(1, self.depth + 1) if self.ansatz.system.is_xxz else np.ones(self.depth)
        terms = np.cumprod([1, *(self.typical_antiparallel_count / orderings)])
        evaluation = (terms[-1] + extra_ratios) * self.cost.ratio + 2 * terms[1:-1].sum() * self.cost.pivot
        sweeps = self.proposals_per_sample / self.ansatz.site_count * self.ansatz.spec.sampling.replicas
        images = terms[:-1].sum() * (self.cost.images + self.typical_antiparallel_count * self.cost.image_ratio)
        if isinstance(self._bonds, TermTable):  # a projected state evaluates flips of more than two sites anew
            images *= 1 + _LARGE_FLIP_ACTIVE_FRACTION * np.count_nonzero(self._bonds.flip_counts > 2)
        seconds = sweeps * self.cost.sweep + self.mixture_probabilities.sum() * evaluation
        return float(seconds + images + extra_ratios * self.cost.image_ratio)

    def choose_batch_size(self, seconds_per_sample: float) -> int:
        """Samples per kernel call. Signals are handled only between calls."""
        seconds = _PROJECTED_BATCH_SECONDS if self.ansatz.is_projected else _BATCH_SECONDS
        return int(np.clip(seconds / seconds_per_sample, 1, MAX_BATCH_SIZE))

    def draw_moves(self, rng: np.random.Generator) -> np.ndarray:
        """(M, 2): the local moves and a few random pairs, so that every pair is eventually proposed.

        The last move is always the identity, which keeps the chain aperiodic even if every proposal is accepted.
        """
        n = self.ansatz.site_count
        nonlocal_moves = (rng.random((int(_NONLOCAL_MOVE_FRACTION * len(self._moves)) + 2, 2)) * n).astype(np.uint32)
        nonlocal_moves[-1] = n
        return np.concatenate([self._moves, nonlocal_moves])

    def create_bond_table(self, shift: float) -> HamiltonianTable:
        """The bonds of H - shift, with scratch space for one chain."""
        if isinstance(self._bonds, TermTable):
            shape = TREE_LEVELS, len(self._bonds.flip_counts)
            return self._bonds._replace(
                energy_shift=shift, active_groups=np.empty(shape, np.uint32), active_elements=np.empty(shape, complex)
            )
        count = len(self._bonds.sites)
        return self._bonds._replace(
            energy_shift=shift - self.ansatz.system.energy_offset,
            antiparallel=np.empty(count + 1, np.uint32),
            first_diagonals=np.empty(count),
        )


def _list_local_moves(ansatz: Ansatz) -> np.ndarray:
    """Neighbors, and pairs whose fermion overlap exceeds that of neighbors; single flips where the sector has them.

    Without conserved Sz the pairs that H flips are included: a state can vanish on all single flips, as Kitaev's does.
    """
    n, system = ansatz.site_count, ansatz.system
    single_flips = np.column_stack([np.arange(n), np.full(n, n)])
    if ansatz.up_count is None and system.is_xxz:
        return single_flips.astype(np.uint32)
    pairs = system.lattice.neighbor_pairs
    orbitals = ansatz.initial_orbitals
    if orbitals is not None and orbitals.form != "product":
        projector = np.abs(orbitals.coefficients[:n] @ orbitals.coefficients.conj().T) ** 2
        overlap = projector.reshape(n, -1, n).sum(axis=1) * (1 - np.eye(n))
        neighbor_overlap = np.zeros(n)
        np.maximum.at(neighbor_overlap, pairs.ravel(), np.repeat(overlap[pairs[:, 0], pairs[:, 1]], 2))
        is_strong = overlap > np.maximum(1.5 * neighbor_overlap, 0.45 * overlap.max(axis=1))[:, None] + 1e-12
        pairs = np.concatenate([pairs, np.argwhere(np.triu(is_strong | is_strong.T))])
    if ansatz.up_count is None:
        table = system.flip_table
        pairs = np.unique(np.sort(np.concatenate([pairs, table.flipped_sites[table.flip_counts == 2, :2]])), axis=0)
        pairs = pairs if system.model.sz_parity else np.concatenate([pairs, single_flips])
    return pairs.astype(np.uint32)


def _build_bond_table(ansatz: Ansatz, all_neighbors: bool) -> BondTable:
    """J (SxSx + SySy) exchanges with J / 2; -h Sx exchanges a site with the ghost site N with -h / 2."""
    n, hamiltonian = ansatz.site_count, ansatz.system.hamiltonian
    terms = {
        (int(i), int(j)): [exchange / 2, zz / 4, exchange != 0]
        for (i, j), exchange, zz in zip(hamiltonian.pairs, hamiltonian.exchange, hamiltonian.zz, strict=True)
    }
    if hamiltonian.transverse_field:
        terms |= {(site, n): [-hamiltonian.transverse_field / 2, 0.0, True] for site in range(n)}
    for i, j in ansatz.system.lattice.neighbor_pairs if all_neighbors else ():
        terms.setdefault((int(i), int(j)), [0.0, 0.0, True])[2] = True
    exchange, diagonal, flippable = np.array(list(terms.values()), float).reshape(-1, 3).T.copy()
    sites = np.array(list(terms), np.uint32).reshape(-1, 2)
    return BondTable(sites, exchange, diagonal, flippable.astype(np.int8), 0.0, np.zeros(0, np.uint32), np.zeros(0))
