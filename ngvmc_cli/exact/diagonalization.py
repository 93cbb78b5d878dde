"""The report on a sector's exact ground state, and the accuracy of a variational energy."""

import math
from typing import Any

import numpy as np

from ngvmc_cli.exact.eigensolver import DEGENERACY_TOLERANCE, Eigensolver, limit_blas_threads
from ngvmc_cli.exact.sector_basis import MAX_SITES
from ngvmc_cli.exact.sector_levels import SectorHamiltonian, estimate_memory, find_total_spins, require_memory
from ngvmc_cli.exact.sector_observables import compute_sector_expectations
from ngvmc_cli.exact.sector_spectrum import GroundState, compute_exact_poles, estimate_spectrum_memory
from ngvmc_cli.exact.state_vector import SpinBasis, build_vector_report, get_basis_size, is_basis_within_limits
from ngvmc_cli.measurement.expectations import count_string_sites
from ngvmc_cli.measurement.model_observables import ModelObservables
from ngvmc_cli.measurement.observables import create_exact_estimator
from ngvmc_cli.measurement.spectrum_report import build_spectrum_report, select_momenta
from ngvmc_cli.measurement.statistics import Estimate, compute_relative_error
from ngvmc_cli.spec.projection import ProjectionSpec
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.states.ansatz import Ansatz
from ngvmc_cli.system.sectors import SymmetrySector, build_sector
from ngvmc_cli.system.system import System

_MAX_AUTOMATIC_WORK = 4e6  # states times flips
_MAX_EXPANDED_SIZE = 2**20  # configurations; the observables of a larger sector are summed over its representatives
_KEYS_BEYOND_SWAPS = "magnetization", "term_energies", "bonds"
_DEGENERACY_WARNING = (
    "The ground state is degenerate, or nearly so. Its energy is exact, but the other observables may "
    "belong to an arbitrary combination of the lowest states."
)


def resolve_sector(system: System, spec: InputSpec) -> SymmetrySector | None:
    """The sector of [projection]. "auto" depends on the starting state, as it does in a run."""
    if spec.projection is None:
        return None
    return build_sector(system, spec.projection) if spec.projection.is_explicit else Ansatz(spec).sector


def build_exact_report(
    system: System,
    threads: int = 1,
    sector: SymmetrySector | None = None,
    level_count: int | None = None,
    has_spectrum: bool = False,
    path: str | None = None,
) -> dict[str, Any]:
    """All observables of the lowest state of `sector` at the model's Sz, and the gap to the next level there."""
    site_count = system.lattice.site_count
    subject = "the ground state" if level_count is None else f"--levels {level_count} in this sector"
    require_memory(estimate_memory(system, sector, (level_count or 1) + 2, bool(level_count)), site_count, subject)
    if has_spectrum:
        momenta = select_momenta(system.lattice, path)
        require_memory(estimate_spectrum_memory(system, sector, momenta), site_count, "the spectrum")
    with limit_blas_threads():
        hamiltonian = SectorHamiltonian(system, sector, threads)
        solver = Eigensolver(hamiltonian)
        for _ in range(min(level_count or 1, hamiltonian.size)):
            solver.append_eigenpair()
        energies, vector = sorted(solver.energies), solver.vectors[0]
        gap = None
        if hamiltonian.size > 1:
            gap = max((energies[1] if len(energies) > 1 else solver.compute_next_energy()) - energies[0], 0.0)
        is_degenerate = gap is not None and gap <= DEGENERACY_TOLERANCE * hamiltonian.energy_scale
        spins = find_total_spins(hamiltonian, solver) if level_count or sector else [None]
        report = _build_state_report(hamiltonian, vector, is_singlet=spins[0] == 0 and not is_degenerate)
        report |= {"configurations": hamiltonian.size, "gap": gap}
        if sector:
            report["projection"] = sector.spec.model_dump(exclude_none=True)
        if level_count:
            report["levels"] = [{"energy": e, "total_spin": s} for e, s in zip(energies, spins, strict=True)]
        if has_spectrum:
            ground = GroundState(system, sector, hamiltonian.basis, energies[0], vector)
            del hamiltonian, solver  # frees the stored matrix
            poles = [compute_exact_poles(ground, momentum, threads) for momentum in momenta]
            report |= build_spectrum_report(system.lattice, path, poles)
    return report | {"warnings": [_DEGENERACY_WARNING] * is_degenerate + report.get("warnings", [])}


def _build_state_report(hamiltonian: SectorHamiltonian, vector: np.ndarray, is_singlet: bool) -> dict[str, Any]:
    """From the full vector if it is small or needed, and otherwise from swaps on the sector's representatives."""
    system, threads, site_count = hamiltonian.system, hamiltonian.threads, hamiltonian.system.lattice.site_count
    observables = ModelObservables(system)
    has_pair_terms_only = all((count_string_sites(term) <= 2).all() for term in system.operator.terms.values())
    needs_currents = np.iscomplexobj(vector) and observables.uses_currents
    do_swaps_suffice = system.total_sz is not None and has_pair_terms_only and not needs_currents
    prefers_swaps = hamiltonian.sector and do_swaps_suffice and get_basis_size(system) > _MAX_EXPANDED_SIZE
    if is_basis_within_limits(system) and not prefers_swaps:
        basis = SpinBasis(system)
        if hamiltonian.sector:
            vector = hamiltonian.basis.compute_amplitudes(vector, basis.states)
        return build_vector_report(system, basis, vector, correlations=True, threads=threads)
    residual = hamiltonian.apply(vector, np.empty_like(vector))
    energy = np.vdot(vector, residual).real
    residual -= energy * vector
    values = compute_sector_expectations(system.lattice, hamiltonian.basis, vector, is_singlet, threads)
    report = observables.build_report(create_exact_estimator(observables.pack_expectations(values)))
    if not do_swaps_suffice:
        for key in _KEYS_BEYOND_SWAPS:
            report.pop(key, None)
        for entry in report["correlations"]:
            entry.pop("components", None)
        report["warnings"] = [
            f"The report omits {', '.join(_KEYS_BEYOND_SWAPS)} and the components of correlations: in this model and "
            "sector they need the full state vector, which exceeds its size limit."
        ]
    return {
        "energy": Estimate(energy / site_count).to_dict(),
        "variance": Estimate(np.vdot(residual, residual).real / site_count).to_dict(),
    } | report


def compute_exact_energy_if_small(system: System, projection: ProjectionSpec | None = None) -> float | None:
    """The lowest energy per site in the sector of an explicit `projection`, where it takes a fraction of a second."""
    if system.lattice.site_count > MAX_SITES:
        return None
    sector = build_sector(system, projection) if projection else None
    state_count = get_basis_size(system) / (len(sector.characters) if sector else 1)
    if state_count * max(len(system.flip_table.flip_counts) - 1, 16) > _MAX_AUTOMATIC_WORK:
        return None
    with limit_blas_threads():
        return Eigensolver(SectorHamiltonian(system, sector)).compute_next_energy() / system.lattice.site_count


def compute_accuracy_metrics(report: dict[str, Any], system: System, spec: InputSpec) -> dict[str, Any]:
    """Keys to add to a report: the V-score N Var(H) / <H>^2, and (E - E0) / |E0| where E0 is computed or given.

    E0 is the lowest level in the sector of `spec`, whose projection must be explicit.
    """
    energy, variance = report["energy"], report.get("variance")
    metrics: dict[str, Any] = {}
    if variance and energy["mean"]:
        score = variance["mean"] / energy["mean"] ** 2
        error = math.hypot(variance["error"] / energy["mean"] ** 2, 2 * score * energy["error"] / energy["mean"])
        metrics["v_score"] = {"mean": score, "error": error}
    computed = compute_exact_energy_if_small(system, spec.projection)
    exact = spec.model.exact_energy if computed is None else computed
    if exact is not None:
        metrics |= {"exact_energy": exact, "exact_energy_source": "input" if computed is None else "diagonalisation"}
    if exact:
        metrics["relative_error"] = compute_relative_error(energy, exact)
    return metrics
