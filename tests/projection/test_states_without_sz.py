"""Sampled states of models that do not conserve Sz, against full sums."""

import numpy as np
import pytest

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.exact.state_vector import SpinBasis
from ngvmc_cli.optimization.full_sum_gradient import FullSumGradient
from ngvmc_cli.optimization.gradient import estimate_gradient
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.sampler import Sampler
from ngvmc_cli.sampling.task import SamplingTask
from tests.measurements import (
    assert_within_errors,
    build_ansatz,
    compute_full_sum_report,
    compute_initial_state_vector,
    compute_sampled_report,
)
from tests.states.test_mean_field import assert_parallel

KITAEV = """
[lattice]
kind = "honeycomb"
size = [2, 2]
[model]
j1 = 0.1
kitaev = 1
[mean_field]
ansatz = "kitaev"
hopping.tz.value = 1.1  # at 1, psi vanishes on some neighbours of each sample, where O is undefined
"""
KITAEV_IN_FIELD = KITAEV.replace("j1 = 0.1", "j1 = 0.1\nmagnetic_field = [0.3, 0.2, 0.4]") + (
    "field = { h_xy.value = -0.7, h_z.value = -0.5 }\n"
)
ODD_RING = """
[lattice]
kind = "chain"
size = [7]
[model]
dm = 0.3
magnetic_field = [0.3, 0.2, 0.4]
[mean_field]
ansatz = "fermi_sea"
field = { h_order = { q = ["6pi/7"] } }
hopping.soc = { value = 0.4, spin = "y", bonds = [{ vector = [1], factor = "1j", pattern = [1, 0, 2, 1, -1, 1, 0] }] }
"""
CORRELATORS = "[correlator.jastrow]\nvalues = [-0.1]\n[correlator.rbm]\nhidden = 2\ncomplex = true\nstart_scale = 0.1\n"
STATES = {
    "Pfaffian": KITAEV_IN_FIELD + CORRELATORS,
    "Pfaffian of one parity": KITAEV + CORRELATORS,
    "determinant": ODD_RING + CORRELATORS,
    "projected determinant": ODD_RING + "[projection]\n" + CORRELATORS,
    "projected Pfaffian of one parity": KITAEV + "[projection]\n" + CORRELATORS,
    "pair amplitudes": KITAEV_IN_FIELD + "[projection]\n[pair_product]\n" + CORRELATORS,
}


def test_a_field_excludes_the_spin_flip_from_an_automatic_projection():
    ansatz = build_ansatz(STATES["pair amplitudes"])
    assert ansatz.spec.projection.spin_parity is None and (ansatz.sector.spin_flips == 1).all()
    assert ansatz.create_initial_parameters()["pair_product"].shape == (16, 16)


@pytest.mark.parametrize("text", [KITAEV, KITAEV_IN_FIELD, ODD_RING], ids=["parity", "field", "odd ring"])
def test_pair_amplitudes_reproduce_the_mean_field(text):
    ansatz = build_ansatz(text + "[pair_product]\n")
    tables = ansatz.terms.create_tables({"pair_product": ansatz.pair_product.start}, ansatz.terms.identity)
    logs = tables.compute_log_terms(SpinBasis(ansatz.system).get_spins(0, 2**ansatz.site_count))
    assert_parallel(np.exp(logs), compute_initial_state_vector(text)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", STATES)
def test_sampled_energy_and_variance_match_the_full_sum(name):
    summed = compute_full_sum_report(STATES[name])
    sampled = compute_sampled_report(STATES[name], samples=20_000, correlations=False)
    for key in ("energy", "variance"):
        assert_within_errors(sampled[key], summed[key])
    assert sampled["energy"]["error"] < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", STATES)
def test_the_sampled_force_matches_the_full_sum(name):
    ansatz = build_ansatz(STATES[name])
    parameters = ansatz.create_initial_parameters()
    summed = FullSumGradient(ansatz, Workers(1)).compute_gradient(parameters).linear_system
    task = SamplingTask(Sampler(ansatz), Wavefunction(ansatz, parameters, True), [None] * 4, 40_000, 0, 0.0, Workers(1))
    sampled = estimate_gradient(task).linear_system
    for actual, expected in ((sampled.force, summed.force), (sampled.metric_diagonal, summed.metric_diagonal)):
        assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)
