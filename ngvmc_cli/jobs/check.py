"""The report of `ngvmc check`, computed without sampling."""

from typing import Any

import numpy as np

from ngvmc_cli.jobs.memory import estimate_optimization_memory, estimate_step_seconds
from ngvmc_cli.states.ansatz import Ansatz
from ngvmc_cli.states.diagnostics import BROKEN, classify_state_symmetries, compute_plaquette_fluxes
from ngvmc_cli.states.mean_field import MeanField
from ngvmc_cli.states.signs import find_site_signs
from ngvmc_cli.system.bonds import expand_bond
from ngvmc_cli.system.hamiltonian import iter_named_bonds
from ngvmc_cli.system.operators import ConservedQuantity
from ngvmc_cli.system.system import System

Report = dict[str, Any]


def build_check_report(ansatz: Ansatz, threads: int) -> Report:
    """Raises InputError for any input error that would prevent a run from starting."""
    spec, system = ansatz.spec, ansatz.system
    ansatz.require_nonzero_state(ansatz.create_small_parameters())
    ansatz.validate_frozen_names()
    report: Report = {
        "lattice": spec.lattice.kind,
        "sites": system.lattice.site_count,
        "model": spec.model.kind,
        "total_sz": system.total_sz,
        "sz_parity": spec.model.sz_parity,
        "conserved": _describe_conserved_quantity(system),
        "magnetic_field": spec.model.magnetic_field,
        "terms": [
            {"name": name, "value": term.value, "groups_per_cell": len(term.sites)}
            for name, term in spec.model.expand_terms(spec.lattice.kind).items()
        ],
        "bonds": [
            {"name": bonds.name, "value": bonds.value, "count": len(bonds.pairs)}
            for bonds in iter_named_bonds(system.lattice, spec.model)
        ],
        "coupled_pairs": len(system.hamiltonian.pairs),
        "sign_rule": ansatz.sign_rule_description,
        "parameters": ansatz.parameter_count,
        "memory_bytes": estimate_optimization_memory(ansatz, threads),
        "threads": threads,
        "warnings": [],
    }
    report["step_samples"], report["step_seconds"] = estimate_step_seconds(ansatz, threads)
    if ansatz.sector:
        report["projection"] = ansatz.sector.spec.model_dump(exclude_none=True) | {
            "description": ansatz.sector.description,
            "distinct_terms": len(ansatz.terms.images),
        }
    if pairs := ansatz.pair_product:
        report["pair_product"] = {"amplitudes": pairs.count, "complex": pairs.is_complex, "pfaffian": pairs.is_pfaffian}
    if spec.correlator.jastrow is not None:
        report["jastrow_distances"] = system.lattice.distances.tolist()
    if (rbm := spec.correlator.rbm) and ansatz.network:
        report["rbm"] = {"hidden": rbm.hidden, "symmetry": rbm.symmetry, "group_size": len(ansatz.network.group)}
    if ansatz.mean_field is not None:
        report["mean_field"] = _build_mean_field_report(ansatz.mean_field, system)
        broken_names = [name for name, status in report["mean_field"]["symmetries"].items() if status == BROKEN]
        if broken_names and not ansatz.sector:
            report["warnings"].append(
                f"the projected mean-field state breaks these symmetries of the model: {'; '.join(broken_names)}. "
                "If this is unintended, check the signs and patterns"
            )
    elif find_site_signs(system) is None:
        report["warnings"].append(
            "the model is frustrated, so no sign rule gives the signs of its ground state; "
            "a [mean_field] table supplies better starting signs"
        )
    return report


def _describe_conserved_quantity(system: System) -> str:
    if system.is_xxz:
        return (ConservedQuantity.NONE if system.hamiltonian.transverse_field else ConservedQuantity.SZ).value
    return system.operator.total.conserved_quantity.value


def _build_mean_field_report(mean_field: MeanField, system: System) -> Report:
    table, lattice = mean_field.spec, system.lattice
    orbitals = mean_field.compute_orbitals(mean_field.values, derivatives=False)
    symmetries = classify_state_symmetries(mean_field, system)
    bond_counts: dict[str, int] = {}
    for key, _, name, bond in table.iter_bonds():
        bond_counts[name] = bond_counts.get(name, 0) + len(expand_bond(lattice, bond, key).start)
    return {
        "form": orbitals.form,
        "complex": np.iscomplexobj(orbitals.coefficients),
        "boundary": list(table.boundary or ()),
        "relative_gap": orbitals.gap,
        "gap": orbitals.gap * mean_field.compute_ground_state(mean_field.values).bandwidth,
        "couplings": [
            {"name": name, "value": parameter.value, "fixed": parameter.fixed, "bonds": bond_counts.get(name)}
            for name, parameter in table.parameters.items()
        ],
        "fluxes": [
            {"corners": flux.corners, "flux_over_pi": flux.flux_over_pi}
            for flux in compute_plaquette_fluxes(mean_field, lattice)
        ],
        "symmetries": symmetries,
        "broken_symmetries": [name for name, status in symmetries.items() if status.startswith(BROKEN)],
    }
