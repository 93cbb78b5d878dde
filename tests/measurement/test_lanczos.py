"""Lanczos steps: full sums against a dense Krylov space, and sampling against full sums."""

import numpy as np
import pytest

from tests.families import FAMILIES
from tests.inputs import CASES_DIRECTORY
from tests.measurements import (
    assert_within_errors,
    build_ansatz,
    compute_full_sum_report,
    compute_initial_state_vector,
    compute_sampled_report,
    mark_slow_except,
)
from tests.oracle import Oracle
from tests.reports import collect_estimates

DIMERS = (CASES_DIRECTORY / "chain_dimers.toml").read_text().replace("[12]", "[8]").replace("j2 = 0.5", "")
BARE_NODES = (CASES_DIRECTORY / "chain_second_hopping.toml").read_text()
NODES = BARE_NODES + "[correlator.jastrow]\nvalues = [-0.1, 0.1]\n"
STATES = FAMILIES | {"dimers": DIMERS, "nodes": NODES, "bare nodes": BARE_NODES}


def krylov_state(oracle, psi, steps):
    vectors = [psi]
    for _ in range(steps):
        vectors.append(oracle.hamiltonian @ vectors[-1])
    basis = np.linalg.qr(np.array(vectors).T)[0]
    return basis @ np.linalg.eigh(basis.conj().T @ (oracle.hamiltonian @ basis))[1][:, 0]


@pytest.mark.parametrize("name", STATES)
def test_the_full_sum_equals_a_dense_krylov_calculation(name):
    oracle, report = Oracle(STATES[name]), compute_full_sum_report(STATES[name], lanczos=2)
    psi = oracle.embed_vector(compute_initial_state_vector(STATES[name])[0])
    for row in report["lanczos"]:
        expected = oracle.compute_energy_and_variance(krylov_state(oracle, psi, row["steps"]))
        assert (row["energy"]["mean"], row["variance"]["mean"]) == pytest.approx(expected, abs=1e-9)
        phi = psi + sum(a * (oracle.hamiltonian ** (k + 1) @ psi) for k, a in enumerate(row["coefficients"]))
        assert oracle.compute_energy_and_variance(phi)[0] == pytest.approx(expected[0], abs=1e-9)
    for row in report["correlations"]:
        expected = oracle.compute_correlation(krylov_state(oracle, psi, 1), row["vector"])
        assert (row["in_plane"]["mean"], row["out_of_plane"]["mean"]) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", mark_slow_except(STATES, "dimers", "Ising, dense RBM with visible bias"))
def test_sampled_steps_and_their_correlations_agree_with_the_full_sum(name):
    exact, report = (
        compute_full_sum_report(STATES[name], lanczos=2),
        compute_sampled_report(STATES[name], samples=12_000, lanczos=2),
    )
    assert_within_errors(report["lanczos"], exact["lanczos"])
    assert report["lanczos"][1]["energy"]["error"] < 0.1 * (
        exact["energy"]["mean"] - exact["lanczos"][1]["energy"]["mean"]
    )
    sampled_keys = report["correlations"][0].keys()  # sampled steps omit the components that need single flips
    assert {"in_plane", "out_of_plane"} <= sampled_keys
    expected = [{key: row[key] for key in sampled_keys} for row in exact["correlations"]]
    assert_within_errors(report["correlations"], expected, sigmas=5, are_independent=False)  # one coefficient moves all


def assert_errors_cover(text, samples, seed_count):
    exact = collect_estimates(compute_full_sum_report(text, lanczos=2)["lanczos"])[:, 0]
    reports = (
        compute_sampled_report(text, samples=samples, seed=seed, lanczos=2, correlations=False)
        for seed in range(seed_count)
    )
    means, errors = np.array([collect_estimates(report["lanczos"]) for report in reports]).T
    coverage = (np.abs(means - exact[:, None]) < errors).mean(axis=1)
    assert np.all((coverage > 0.5) & (coverage < 0.87)) and 0.6 < coverage.mean() < 0.78, coverage


@pytest.mark.parametrize("name", ["dimers", "nodes"])
@pytest.mark.slow
def test_error_bars_of_each_order_cover_the_full_sum(name):
    assert_errors_cover(STATES[name], samples=768, seed_count=80)


def test_the_variance_counts_configurations_of_zero_amplitude():
    """The dimer product on a ring of 8 has the variance 0.75, of which the configurations with psi != 0 hold 0.25."""
    assert 8 * compute_full_sum_report(DIMERS)["variance"]["mean"] == pytest.approx(0.75)
    variance = compute_sampled_report(DIMERS, samples=300_000, correlations=False)["variance"]
    assert abs(8 * variance["mean"] - 0.75) < 4 * 8 * variance["error"] < 0.05


def test_lanczos_steps_leave_an_eigenstate_unchanged():
    text = (CASES_DIRECTORY / "chain_dimers.toml").read_text()
    assert build_ansatz(text).parameter_count == 0
    for row in compute_sampled_report(text, samples=600, lanczos=2, correlations=False)["lanczos"]:
        assert (row["energy"]["mean"], row["variance"]["mean"]) == pytest.approx((-0.375, 0), abs=1e-9)
