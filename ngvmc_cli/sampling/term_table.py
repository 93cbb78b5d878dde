"""The sampling kernels' table of a Hamiltonian with terms beyond XXZ exchange."""

import numpy as np

from ngvmc_cli.backends.cpu.kernels.term_powers import TermTable
from ngvmc_cli.states.occupation import draw_random_spins
from ngvmc_cli.system.flip_table import compute_matrix_elements
from ngvmc_cli.system.system import System

_ROUNDING_TOLERANCE = 1e-14  # of the largest off-diagonal entry
_TYPICAL_CONFIGURATION_COUNT = 16


def build_term_table(system: System, probe_pairs: np.ndarray) -> TermTable:
    """The table without scratch space. The mixture also exchanges `probe_pairs`, of shape (P, 2)."""
    table = system.flip_table
    probes = {(*sorted(pair), -1, -1) for pair in probe_pairs.tolist()}
    groups = list(map(tuple, table.flipped_sites.tolist()))
    extra_groups = sorted(probes.difference(groups))
    flipped_sites = np.array(groups + extra_groups)
    values, value_rows = np.unique(table.entry_values, axis=0, return_inverse=True)
    max_entry = float(np.abs(table.entry_values[table.entry_bounds[1] :]).max(initial=0))
    return TermTable(
        flip_counts=np.count_nonzero(flipped_sites >= 0, axis=1),
        flipped_sites=np.maximum(flipped_sites, 0).astype(np.uint32),
        entry_bounds=np.pad(table.entry_bounds, (0, len(extra_groups)), "edge"),
        entry_sites=table.entry_sites.astype(np.uint32),
        entry_offsets=(value_rows * values.shape[1]).astype(np.int32),
        values=values.astype(complex).ravel(),
        is_probe=np.array([group in probes for group in groups + extra_groups], np.int8),
        min_squared_element=(_ROUNDING_TOLERANCE * max_entry) ** 2,
        energy_shift=0.0,
        active_groups=np.zeros((0, 0), np.uint32),
        active_elements=np.zeros((0, 0), complex),
    )


def estimate_active_group_count(system: System, table: TermTable) -> float:
    """The mean over fixed random configurations, so that it depends on the input alone."""
    rng, site_count, up_count = np.random.default_rng(0), system.lattice.site_count, system.hamiltonian.up_count
    spins = np.array([draw_random_spins(site_count, up_count, rng) for _ in range(_TYPICAL_CONFIGURATION_COUNT)])
    elements = compute_matrix_elements(system.flip_table, spins)
    is_active = (spins[:, table.flipped_sites[:, 0]] != spins[:, table.flipped_sites[:, 1]]) & (table.is_probe > 0)
    is_active[:, : elements.shape[1]] |= elements != 0
    return float(is_active[:, 1:].sum(axis=1).mean())
