"""Exact diagonalisation in a sector against dense projectors, closed forms and reference energies."""

from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest

from ngvmc_cli.errors import InputError
from ngvmc_cli.exact import eigensolver, sector_basis, sector_levels
from ngvmc_cli.exact.diagonalization import build_exact_report, resolve_sector
from ngvmc_cli.exact.eigensolver import Eigensolver
from ngvmc_cli.exact.sector_levels import SectorHamiltonian, find_total_spins
from ngvmc_cli.spec.projection import ProjectionSpec
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.spec.validation import validate_table
from ngvmc_cli.system.operators import build_operator
from ngvmc_cli.system.sectors import list_sectors
from ngvmc_cli.system.system import build_system
from tests.inputs import make_heisenberg_spec
from tests.system.term_models import build_matrix, build_projector, list_spins


def build_problem(lattice_table, model_table, projection=None):
    document = {"lattice": lattice_table, "model": model_table} | ({"projection": projection} if projection else {})
    spec = validate_table(InputSpec, document)
    system = build_system(spec)
    return system, resolve_sector(system, spec)


def solve_model(lattice_table, model_table, projection=None, level_count=1, threads=1):
    hamiltonian = SectorHamiltonian(*build_problem(lattice_table, model_table, projection), threads)
    solver = Eigensolver(hamiltonian)
    for _ in range(min(level_count, hamiltonian.size)):
        solver.append_eigenpair()
    energies, spins = np.array(solver.energies), find_total_spins(hamiltonian, solver)
    levels = SimpleNamespace(basis=hamiltonian.basis, energies=energies, vectors=solver.vectors, total_spins=spins)
    return levels, hamiltonian.system.operator.total, hamiltonian.sector


@pytest.mark.slow
def test_sectors_together_have_the_full_spectrum():
    energies, lattice_table = [], {"kind": "square", "supercell": [[3, 1], [-1, 3]]}
    for spec in list_sectors(
        build_system(make_heisenberg_spec("square", lattice_table["supercell"])), ProjectionSpec()
    ):
        try:
            levels, operator, _ = solve_model(lattice_table, {"chirality": 0.3, "j2": 0.2}, dict(spec), level_count=300)
        except InputError as error:
            assert "no state in this sector" in str(error)
        else:
            energies += levels.energies.tolist()
    expected = np.linalg.eigvalsh(build_matrix(operator, list_spins(10, 0)).toarray())
    np.testing.assert_allclose(np.sort(energies), expected, atol=1e-11)


@pytest.mark.parametrize("threads", [1, 2])
def test_vector_is_an_eigenstate_of_its_sector(threads, monkeypatch):
    monkeypatch.setattr(sector_basis, "_BLOCK_ELEMENTS", 1000)
    model = {"dm": 0.4, "q": 0.3, "magnetic_field": [0.3, 0.1, 0.2]}
    levels, operator, sector = solve_model(
        {"kind": "chain", "size": [12]}, model, {"momentum": "pi/3"}, threads=threads
    )
    spins = list_spins(12)
    state = levels.basis.compute_amplitudes(levels.vectors[0], np.arange(len(spins)))
    assert np.linalg.norm(state) == pytest.approx(1)
    assert levels.total_spins == [None]
    np.testing.assert_allclose(build_projector(sector, spins) @ state, state, atol=1e-12)
    np.testing.assert_allclose(build_matrix(operator, spins) @ state, levels.energies[0] * state, atol=1e-10)
    observable = build_operator({"xyz": 1, "zzx": 0.5}, [[0, 1, 3]], 12)
    expected = np.vdot(state, build_matrix(observable, spins) @ state).real
    averaged = sector_basis.SectorOperator(levels.basis, levels.basis.symmetrize_operator(observable), threads)
    image = averaged.apply(levels.vectors[0], np.empty(levels.basis.size, complex))
    assert np.vdot(levels.vectors[0], image) == pytest.approx(expected, abs=1e-12)


def test_parity_sectors_together_have_the_full_spectrum():
    energies = []
    for parity in ("even", "odd"):
        model = {"j1": 0.2, "kitaev": -1, "sz_parity": parity}
        levels, operator, _ = solve_model({"kind": "honeycomb", "size": [2, 2]}, model, level_count=128)
        energies.append(levels.energies)
    expected = np.linalg.eigvalsh(build_matrix(operator, list_spins(8)).toarray())
    np.testing.assert_allclose(np.sort(np.concatenate(energies)), expected, atol=1e-12)


@pytest.mark.parametrize("max_dense_size", [0, 400])
def test_degenerate_levels_keep_multiplicity_and_total_spin(max_dense_size, monkeypatch):
    """The Majumdar-Ghosh ring has two dimer ground states, and levels in which total spins coincide."""
    monkeypatch.setattr(eigensolver, "_MAX_DENSE_SIZE", max_dense_size)
    spins = list_spins(8, 0)
    pair_sum = build_matrix(build_operator("heisenberg", list(combinations(range(8), 2)), 8), spins).toarray()
    for level_count in (3, 4, 14):
        levels, operator, _ = solve_model({"kind": "chain", "size": [8]}, {"j2": 0.5}, level_count=level_count)
        matrix = build_matrix(operator, spins).toarray()
        vectors = np.linalg.eigh(matrix + 1e-4 * pair_sum)[1][:, :level_count]
        energies, pair_values = (np.diag(vectors.T @ other @ vectors) for other in (matrix, pair_sum))
        np.testing.assert_allclose(levels.energies, energies, atol=1e-10)
        np.testing.assert_allclose([s * (s + 1) for s in levels.total_spins], 2 * pair_values + 6, atol=1e-8)
    assert levels.energies[:2] == pytest.approx([-3, -3])
    assert any(np.isclose(np.diff(energies), 0) & (np.diff(pair_values) > 0.1))


def test_total_spin_is_conserved_in_a_uniform_field():
    model = {"j1": -1, "total_sz": 0.5, "magnetic_field": [0, 0, 0.3]}
    levels, _, _ = solve_model({"kind": "chain", "size": [11]}, model, level_count=3)
    magnon = 1 - np.cos(2 * np.pi / 11)
    assert levels.energies == pytest.approx(-11 / 4 - 0.15 + np.array([0, magnon, magnon]))
    assert levels.total_spins == [5.5, 4.5, 4.5]


def test_diagonal_hamiltonian_has_degenerate_levels():
    levels, _, _ = solve_model({"kind": "chain", "size": [10]}, {"kind": "ising", "transverse_field": 0}, level_count=4)
    assert levels.energies == pytest.approx([-2.5, -2.5, -1.5, -1.5])


@pytest.mark.parametrize(
    ("size", "message"), [([8, 8], "limited to 50 sites"), ([6, 6], "about 4.5e.09 states"), ([6, 4], "GB of memory")]
)
def test_large_sector_is_rejected(size, message, monkeypatch):
    monkeypatch.setattr(sector_levels, "get_memory_limit", lambda: 10**8)
    with pytest.raises(InputError, match=message):
        system, sector = build_problem({"kind": "square", "size": size}, {}, {"spin_parity": "even"})
        build_exact_report(system, sector=sector)
