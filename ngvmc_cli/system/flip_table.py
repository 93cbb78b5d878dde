"""An operator as flat arrays for kernels: its matrix elements, grouped by the sites that they flip."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ngvmc_cli.spec.terms import MAX_OPERATOR_SITES
from ngvmc_cli.system.crystal import IntArray
from ngvmc_cli.system.lattice import IndexArray
from ngvmc_cli.system.operators import SZ, OperatorTable

_BIT_PATTERNS = np.arange(2**MAX_OPERATOR_SITES)
_ROW_ELEMENTS = np.array([[0, 1], [1, 0], [-0.5, 0.5], [1, 1]])  # <s|factor|s'> by factor and by s = down, up


class FlipTable(NamedTuple):
    """(O psi)(s) = sum_g <s|O|s_g> psi(s_g), where s_g is s with the sites of group g flipped.

    <s|O|s_g> = sum of entry_values[e, bits] over entry_bounds[g] <= e < entry_bounds[g + 1],
    with bits = sum_b (s[entry_sites[e, b]] > 0) << b. It is exactly zero where the flip would change a conserved Sz.
    Groups are sorted by flip count. Group 0 is the diagonal, even if it has no entry.
    """

    flip_counts: IndexArray  # (G,)
    flipped_sites: IndexArray  # (G, 4) in ascending order, padded with -1
    entry_bounds: IndexArray  # (G + 1,)
    entry_sites: IndexArray  # (E, 4) padded with site 0, on whose bit the values then do not depend
    entry_values: np.ndarray  # (E, 16) float64 for a real operator, else complex128


def build_flip_table(operator: OperatorTable) -> FlipTable:
    sites, factors = operator.sites, operator.factors
    supports_of_group: dict[tuple[int, ...], dict[frozenset[int], list[int]]] = {(): {}}
    for string, (row, is_flipped) in enumerate(zip(sites.tolist(), (factors < SZ).tolist(), strict=True)):
        flipped = tuple(site for site, flag in zip(row, is_flipped, strict=True) if flag)
        supports_of_group.setdefault(flipped, {}).setdefault(frozenset(row) - {-1}, []).append(string)
    groups = sorted(supports_of_group, key=lambda flipped: (len(flipped), flipped))
    entries: list[set[int]] = []
    bounds, entry_of_string = [0], np.zeros(len(sites), np.int64)
    for flipped in groups:
        _pack_supports(supports_of_group[flipped], entries, entry_of_string)
        bounds.append(len(entries))
    entry_sites = _pad_rows([tuple(sorted(entry)) for entry in entries])
    elements = np.ones((len(sites), len(_BIT_PATTERNS)))
    for column in range(MAX_OPERATOR_SITES):
        bit = (entry_sites[entry_of_string] == sites[:, column, None]).argmax(axis=1)
        elements *= _ROW_ELEMENTS[factors[:, column, None], _BIT_PATTERNS >> bit[:, None] & 1]
    coefficients = operator.coefficients.real if operator.is_real else operator.coefficients
    values = np.zeros((len(entries), len(_BIT_PATTERNS)), coefficients.dtype)
    np.add.at(values, entry_of_string, coefficients[:, None] * elements)
    flip_counts = np.array([len(flipped) for flipped in groups], np.int32)
    return FlipTable(flip_counts, _pad_rows(groups), np.array(bounds, np.int32), np.maximum(entry_sites, 0), values)


def compute_matrix_elements(table: FlipTable, spins: np.ndarray) -> np.ndarray:
    """(configurations, G): <s|O|s_g> for spins of shape (configurations, N). The reference for kernels."""
    is_up = np.ascontiguousarray(spins.T > 0).view(np.uint8)
    bits = sum(is_up[sites] * np.uint8(1 << bit) for bit, sites in enumerate(table.entry_sites.T))
    entries = table.entry_values.ravel()[bits + len(_BIT_PATTERNS) * np.arange(len(table.entry_values))[:, None]]
    starts, counts = table.entry_bounds[:-1], np.diff(table.entry_bounds)
    elements = np.zeros((len(counts), len(spins)), entries.dtype)
    elements[0] = entries[: counts[0]].sum(axis=0)
    for k in range(counts[1:].max(initial=0)):
        groups = 1 + np.flatnonzero(counts[1:] > k)
        elements[groups] += entries[starts[groups] + k]
    return elements.T


def compute_element_bounds(table: FlipTable) -> tuple[np.ndarray, np.ndarray]:
    """A lower and an upper bound, each (G,), on the matrix elements of each group of a real operator."""
    group_of_entry = np.arange(len(table.flip_counts)).repeat(np.diff(table.entry_bounds))
    flipped = table.flipped_sites[group_of_entry]
    bits = (table.entry_sites[:, None, :] == flipped[:, :, None]).argmax(axis=2)
    is_up = (_BIT_PATTERNS[:, None] >> bits[:, None, :] & 1) * (flipped[:, None, :] >= 0)
    flipped_patterns = is_up @ (1 << np.arange(MAX_OPERATOR_SITES))  # the entries of a group share these spins
    bounds = []
    for sign in (-1, 1):
        by_entry = np.full(table.entry_values.shape, -np.inf)
        np.maximum.at(by_entry, (np.arange(len(by_entry))[:, None], flipped_patterns), sign * table.entry_values)
        by_group = np.zeros((len(table.flip_counts), len(_BIT_PATTERNS)))
        np.add.at(by_group, group_of_entry, by_entry)
        bounds.append(sign * by_group.max(axis=1))
    return bounds[0], bounds[1]


def _pack_supports(
    strings_of_support: dict[frozenset[int], list[int]], entries: list[set[int]], entry_of_string: IntArray
) -> None:
    """Append the entries of one group and fill `entry_of_string`. Overlapping supports share an entry if they fit."""
    entries_of_site: dict[int, list[int]] = defaultdict(list)
    for support in sorted(strings_of_support, key=len, reverse=True):
        overlapping = (index for site in sorted(support) for index in entries_of_site[site])
        index = min(overlapping, key=lambda index: len(entries[index] | support), default=None)
        if index is None or len(entries[index] | support) > MAX_OPERATOR_SITES:
            index = len(entries)
            entries.append(set())
        for site in support - entries[index]:
            entries_of_site[site].append(index)
        entries[index] |= support
        entry_of_string[strings_of_support[support]] = index


def _pad_rows(rows: list[tuple[int, ...]]) -> IndexArray:
    padded = [row + (-1,) * (MAX_OPERATOR_SITES - len(row)) for row in rows]
    return np.array(padded, np.int32).reshape(-1, MAX_OPERATOR_SITES)
