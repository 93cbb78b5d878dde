"""The share of a starting state in each symmetry sector: it resolves "auto", and shows a projection that vanishes.

With phi_k = phi(image_k(s)), sector n holds the mean of |sum_k P[n, k] phi_k|^2 / mean_k |phi_k|^2 over s ~ |phi|^2.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from ngvmc_cli.errors import StateError
from ngvmc_cli.spec.projection import AUTO, ProjectionSpec
from ngvmc_cli.states.image_tables import Images, ImageTables
from ngvmc_cli.states.occupation import draw_initial_spins, draw_random_spins, run_heat_bath_sweep
from ngvmc_cli.system.sectors import SectorTable, build_sector, build_sector_table

if TYPE_CHECKING:
    from ngvmc_cli.states.ansatz import Ansatz, Parameters

_SAMPLE_COUNTS = 4, 64  # the first suffices if one sector holds everything
_BURN_IN_SWEEPS = 3
_MIN_SHARE = 1e-14
_MAX_LISTED_SECTORS = 6


def _iterate_shares(ansatz: Ansatz, tables: ImageTables, table: SectorTable) -> Iterator[np.ndarray]:
    """Each sector's share at one configuration after another, drawn from the mean-field state."""
    rng, orbitals, stabilizer = np.random.default_rng(0), ansatz.initial_orbitals, ansatz.terms.find_stabilizer(tables)
    shifts = stabilizer.select_cosets(table.permutations)
    elements = np.column_stack(
        [table.spin_flips, np.take_along_axis(stabilizer.permutations[shifts], table.permutations, axis=1)]
    )
    distinct, cosets = np.unique(elements, axis=0, return_inverse=True)
    images = Images(distinct[:, 1:], distinct[:, 0], np.ones(len(distinct)))
    spins = None
    while True:
        if orbitals is None:
            spins = draw_random_spins(ansatz.site_count, ansatz.up_count, rng)
        else:
            sweep_count = _BURN_IN_SWEEPS if spins is None else 1
            spins = draw_initial_spins(orbitals, ansatz.up_count, rng) if spins is None else spins
            for _ in range(sweep_count):
                run_heat_bath_sweep(
                    orbitals.form, orbitals.coefficients, spins, rng, has_fixed_sz=ansatz.up_count is not None
                )
        logs = tables.compute_log_terms(images.apply(np.arange(len(images)), spins))
        terms = np.exp(logs - logs.real.max())[cosets] / stabilizer.eigenvalues[shifts]
        yield np.abs(table.projectors @ terms) ** 2 / np.mean(np.abs(terms) ** 2)


def _estimate_shares(ansatz: Ansatz, tables: ImageTables, table: SectorTable) -> np.ndarray:
    """(samples, sectors)"""
    iterator = _iterate_shares(ansatz, tables, table)
    shares = list(islice(iterator, _SAMPLE_COUNTS[0]))
    if np.sum(np.max(shares, axis=0) > 1e-8) > 1:
        shares += islice(iterator, _SAMPLE_COUNTS[1] - _SAMPLE_COUNTS[0])
    return np.array(shares)


def _create_mean_field_tables(ansatz: Ansatz) -> ImageTables:
    """The starting state without its random parts, so that the choice of sector does not depend on the seed."""
    pairs = {"pair_product": ansatz.pair_product.start} if ansatz.pair_product else {}
    return ansatz.terms.create_tables(ansatz.get_input_couplings() | pairs, ansatz.terms.identity, with_network=False)


def choose_sector(ansatz: Ansatz, spec: ProjectionSpec) -> ProjectionSpec:
    """The sector with the largest share. Within the noise, even spin parity goes first, then the order of the list."""
    table = build_sector_table(ansatz.system, spec)
    shares = _estimate_shares(ansatz, _create_mean_field_tables(ansatz), table)
    deficits = shares[:, [shares.mean(axis=0).argmax()]] - shares
    ties = np.flatnonzero(deficits.mean(axis=0) <= 3 * deficits.std(axis=0) / np.sqrt(len(shares)) + 1e-6)
    return min((table.specs[index] for index in ties), key=lambda choice: choice.spin_parity == "odd")


def require_nonzero_projection(ansatz: Ansatz, parameters: Parameters) -> None:
    """Refuses a sector in which the state has no weight, and names those in which it has."""
    spec = ansatz.spec.projection
    assert spec is not None
    table, tables = (
        build_sector_table(ansatz.system, spec),
        ansatz.terms.create_tables(parameters, ansatz.terms.identity),
    )
    if any(shares[0] > _MIN_SHARE for shares in islice(_iterate_shares(ansatz, tables, table), _SAMPLE_COUNTS[1])):
        return
    table = build_sector_table(
        ansatz.system, ProjectionSpec.model_validate(dict.fromkeys(spec.model_dump(exclude_none=True), AUTO))
    )
    shares = _estimate_shares(ansatz, tables, table).mean(axis=0)
    valid = [table.specs[index] for index in np.argsort(-shares.round(9), kind="stable") if shares[index] > _MIN_SHARE]
    names = [build_sector(ansatz.system, choice).description.split(";")[0] for choice in valid[:_MAX_LISTED_SECTORS]]
    advice = f"It has weight in: {'; '.join(names)}" if names else "Project on fewer keys"
    assert ansatz.sector is not None
    raise StateError(
        f"projection: the state has no weight in the sector with {ansatz.sector.description.split(';')[0]}, so the "
        f"projection annihilates it. {advice}. A state with less symmetry also reaches more sectors"
    )
