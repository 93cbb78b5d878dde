"""The `kitaev` preset against the free-fermion solution of the Kitaev model."""

from itertools import product

import numpy as np
import pytest

from ngvmc_cli.spec.reader import dump_input
from ngvmc_cli.states.ansatz import Ansatz
from ngvmc_cli.states.occupation import compute_ratio_matrix, draw_initial_spins, partition_modes
from tests.inputs import make_heisenberg_spec
from tests.measurements import compute_full_sum_report, compute_sampled_report

ANISOTROPIC_TERMS = [
    "model.term.x={value=1.0, operator={xx=1}, sites=[[[0,0,0],[0,0,1]]]}",
    "model.term.y={value=0.7, operator={yy=1}, sites=[[[0,0,1],[1,0,0]]]}",
    "model.term.z={value=0.5, operator={zz=1}, sites=[[[0,0,1],[0,1,0]]]}",
]


def build_kitaev_ansatz(size, *overrides):
    return Ansatz(make_heisenberg_spec("honeycomb", size, "model.j1=0", "mean_field.ansatz=kitaev", *overrides))


def compute_free_fermion_energy(size, boundary, couplings=(1, 1, 1)):
    """-sum_k |Kx + Ky exp(i k1) + Kz exp(i k2)| / (4 N), without fluxes."""
    first, second = (
        np.exp(2j * np.pi * (np.arange(length) + (side == "antiperiodic") / 2) / length)
        for length, side in zip(size, boundary, strict=True)
    )
    return -np.abs(couplings[0] + couplings[1] * first[:, None] + couplings[2] * second).mean() / 8


def compute_lowest_energy(size):
    return min(compute_free_fermion_energy(size, sides) for sides in product(["periodic", "antiperiodic"], repeat=2))


@pytest.mark.parametrize(
    ("overrides", "couplings"),
    [(["model.kitaev=1"], (1, 1, 1)), (["model.kitaev=-2"], (2, 2, 2)), (ANISOTROPIC_TERMS, (1, 0.7, 0.5))],
)
def test_the_projected_state_is_an_eigenstate(overrides, couplings):
    spec = build_kitaev_ansatz([3, 2], *overrides).spec
    report = compute_full_sum_report(dump_input(spec))
    expected = compute_free_fermion_energy([3, 2], spec.mean_field.boundary, couplings)
    assert report["energy"]["mean"] == pytest.approx(expected, abs=1e-12)
    assert abs(report["variance"]["mean"]) < 1e-12


@pytest.mark.parametrize("coupling", [1, -1])
def test_72_sites_have_the_lowest_boundary_and_an_initial_configuration(coupling):
    """Each of the six zigzag chains has a fixed parity, so 63 of 64 random configurations are nodes."""
    ansatz = build_kitaev_ansatz([6, 6], f"model.kitaev={coupling}")
    energy = compute_free_fermion_energy([6, 6], ansatz.spec.mean_field.boundary)
    assert energy == pytest.approx(compute_lowest_energy([6, 6]))
    orbitals = ansatz.initial_orbitals
    spins = draw_initial_spins(orbitals, None, np.random.default_rng(0))
    assert compute_ratio_matrix(orbitals.coefficients, *partition_modes("pfaffian", spins), 1e3) is not None


@pytest.mark.slow
@pytest.mark.parametrize("coupling", [1, -1])
def test_the_sampled_energy_on_72_sites(coupling):
    text = dump_input(build_kitaev_ansatz([6, 6], f"model.kitaev={coupling}").spec)
    report = compute_sampled_report(text, samples=1000, correlations=False)
    assert report["energy"]["mean"] == pytest.approx(compute_lowest_energy([6, 6]), rel=1e-7)
