"""S(q, omega) against reference values, and against the many-body oracle without any use of symmetry."""

import json
from pathlib import Path

import numpy as np
import pytest

from ngvmc_cli.jobs.session import Session
from ngvmc_cli.jobs.spectrum import compute_spectrum
from ngvmc_cli.jobs.state import LoadedState
from ngvmc_cli.measurement.measurement import MeasurementRequest
from ngvmc_cli.measurement.spectrum import ParticleHoleBasis
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.spec.reader import dump_input, parse_input
from ngvmc_cli.states.ansatz import Ansatz
from tests.inputs import CASES_DIRECTORY
from tests.oracle import Oracle, build_annihilators

RING = (CASES_DIRECTORY / "spectrum/chain_two_spinons.toml").read_text()
RING_POLES = json.loads((CASES_DIRECTORY / "spectrum/chain_two_spinons.json").read_text())

HOPPING = "mean_field.hopping.t={value=1.0, bonds=[{vector=[1]}]}"
SECOND_HOPPING = "mean_field.hopping.t2={value=0.3, bonds=[{vector=[2], factor='1j'}]}"
PAIRING = "mean_field.pairing.d={value=0.6, bonds=[{vector=[2]}, {vector=[0], factor=0.7}]}"
NEEL_FIELD = "mean_field.field.h={value=0.4, q=['pi']}"
HONEYCOMB_HOPPING = (
    "mean_field.hopping.t={value=1.0, bonds=[{vector=[0, 0], sites=[0, 1]}, {vector=[1, 0], sites=[1, 0]}, "
    "{vector=[0, 1], sites=[1, 0], factor=0.6}]}"
)
TERMS = (
    "model.j1=1.0",
    "model.term.ring={value=0.15, operator='ring_exchange', sites=[[[0], [1], [2], [3]]]}",
    "model.term.chi={value=0.4, operator='chirality', sites=[[[0], [1], [2]]]}",
)
JASTROW = "correlator.jastrow.values=[-0.1, 0.05]"


def make_state(kind, size, *overrides):
    return load_text(f'[lattice]\nkind = "{kind}"\nsize = {size}\n[model]\nkind = "heisenberg"\n', *overrides)


def load_text(text, *overrides):
    ansatz = Ansatz(parse_input(text, overrides))
    return LoadedState(ansatz, ansatz.create_initial_parameters(), Path("input.toml"))


def run_spectrum(state, samples=None, seed=1, path=None, threads=1):
    with Workers(threads) as workers:
        return compute_spectrum(Session(workers), state, MeasurementRequest(samples, seed=seed), path, samples is None)


def get_columns(entry, key="mean"):
    return np.array([[pole["energy"][key], pole["weight"][key]] for pole in entry["poles"]]).reshape(-1, 2).T


def broaden_poles(energies, weights):
    return np.exp(-8 * (np.linspace(-1, 6, 50)[:, None] - energies) ** 2) @ weights


def compute_oracle_poles(state, momenta):
    """Diagonalize H in the span of all N^2 states P O_ij |Phi_0>, made orthogonal to the ground state."""
    oracle, parameters = Oracle(dump_input(state.ansatz.spec)), state.parameters
    fock, modes = oracle.compute_fock_state()[0], build_annihilators(2 * oracle.site_count)
    correlator = oracle.compute_jastrow_factor(parameters.get("jastrow", []))
    if "rbm/weights" in parameters:
        group = oracle.list_translations()
        correlator = correlator * oracle.compute_rbm_factor(parameters["rbm/bias"], parameters["rbm/weights"], group)
    ground = correlator * oracle.project_fock_state(fock)
    ground /= np.linalg.norm(ground)
    pairs = [(2 * i, 2 * j) for i, j in np.ndindex(oracle.site_count, oracle.site_count)]
    excited = [modes[i].T @ (modes[j] @ fock) - modes[i + 1].T @ (modes[j + 1] @ fock) for i, j in pairs]
    basis = np.array([correlator * oracle.project_fock_state(vector) for vector in excited]).T
    basis, singular_values, _ = np.linalg.svd(basis - np.outer(ground, ground.conj() @ basis), full_matrices=False)
    basis = basis[:, singular_values > 1e-7 * singular_values[0]]
    hamiltonian = oracle.hamiltonian.toarray()
    levels, vectors = np.linalg.eigh(basis.conj().T @ hamiltonian @ basis)
    energies = np.append(0, levels - np.vdot(ground, hamiltonian @ ground).real)
    eigenstates = np.column_stack([ground, basis @ vectors])
    for q in momenta:
        sz_q = oracle.sigma @ np.exp(1j * oracle.positions[:, : len(q)] @ q) / (2 * np.sqrt(oracle.site_count))
        yield energies, np.abs(eigenstates.conj().T @ (sz_q * ground)) ** 2


def mark_slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "size", "overrides", "translations"),
    [
        pytest.param("chain", [6], [HOPPING, SECOND_HOPPING, "model.j2=0.3"], 6, id="complex_hopping"),
        pytest.param(
            "chain", [6], [HOPPING, PAIRING, "mean_field.boundary=['antiperiodic']"], 6, id="antiperiodic_bcs"
        ),
        pytest.param("chain", [6], [HOPPING, PAIRING, NEEL_FIELD, *TERMS], 6, id="pfaffian_four_spin_terms"),
        mark_slow("chain", [6], [HOPPING, PAIRING, *TERMS], 6, id="bcs_four_spin_terms"),
        mark_slow("chain", [6], [HOPPING, NEEL_FIELD, *TERMS], 6, id="hopping_four_spin_terms"),
        mark_slow(
            "chain", [6], [HOPPING, "mean_field.hopping.s={value=0.3, spin='x', bonds=[{vector=[2]}]}"], 6, id="spinful"
        ),
        mark_slow("square", [4, 2], ["mean_field.ansatz='z2'", "model.j2=0.5"], 8, id="nodes"),
        pytest.param("chain", [6], [HOPPING, SECOND_HOPPING, "model.total_sz=1"], 6, id="magnetized"),
        pytest.param("chain", [6], [HOPPING, NEEL_FIELD, "mean_field.field.h.axis='z'"], 3, id="broken_translation"),
        pytest.param(
            "honeycomb", [3, 1], [HONEYCOMB_HOPPING, "mean_field.field.h={value=0.5, factors=[1, -1]}"], 3, id="basis"
        ),
        mark_slow("kagome", [2, 1], ["mean_field.ansatz='dirac'"], 1, id="no_translation"),
        mark_slow("chain", [6], [HOPPING, PAIRING, "correlator.rbm={hidden=2, start_scale=0.2}"], 6, id="rbm"),
        mark_slow(
            "chain",
            [6],
            [HOPPING, PAIRING, NEEL_FIELD, JASTROW, "correlator.rbm={hidden=2, complex=true, start_scale=0.2}"],
            6,
            id="pfaffian_jastrow_complex_rbm",
        ),
        mark_slow("square", [4, 2], ["mean_field.ansatz='staggered_flux'", JASTROW], 8, id="staggered_flux"),
        mark_slow(
            "triangular",
            [4, 2],
            ["mean_field.ansatz='dirac'", "mean_field.field.h.q=['pi', 'pi/sqrt3']"],
            8,
            id="pi_flux",
        ),
    ],
)
def test_full_sum_matches_the_many_body_oracle(kind, size, overrides, translations):
    state = make_state(kind, size, *overrides)
    report = run_spectrum(state)
    assert report["translations"] == translations
    momenta = [np.array(entry["q"]) for entry in report["spectrum"]]
    for entry, expected in zip(report["spectrum"], compute_oracle_poles(state, momenta), strict=True):
        assert np.allclose(broaden_poles(*get_columns(entry)), broaden_poles(*expected), atol=2e-4)
        assert np.isclose(get_columns(entry)[1].sum(), expected[1].sum(), atol=1e-5)


def pair_with_reference(report):
    """(entry, expected energies and weights) for q > 0, in the order of the reference."""
    for entry, reference in zip(report["spectrum"][1:], RING_POLES, strict=True):
        assert np.allclose(entry["q"], reference["q"])
        yield entry, np.array([[pole["energy"], pole["weight"]] for pole in reference["poles"]]).T


def test_full_sum_matches_the_reference_case():
    report = run_spectrum(load_text(RING), path="G,X")
    assert report["spectrum"][0]["poles"] == []
    for entry, expected in pair_with_reference(report):
        assert np.allclose(get_columns(entry), expected, atol=1e-9)


def test_samples_match_the_reference_case_and_the_sum_rule():
    for entry, expected in pair_with_reference(run_spectrum(load_text(RING), 9000, path="G,X")):
        errors = get_columns(entry, "error")
        assert (np.abs(get_columns(entry) - expected) < 4 * errors).all() and errors.max() < 0.02
        assert np.isclose(get_columns(entry)[1].sum(), entry["structure_factor"]["mean"], rtol=2e-3)


@pytest.mark.parametrize(
    ("kind", "size", "ansatz"),
    [("square", [4, 4], "staggered_flux"), ("triangular", [6, 6], "dirac"), ("kagome", [2, 2], "dirac")],
)
def test_gauge_transformations_restore_every_translation(kind, size, ansatz):
    state = make_state(kind, size, f"mean_field.ansatz='{ansatz}'")
    sector_count, basis_size, _ = ParticleHoleBasis(state.ansatz, state.parameters, None).matrix_shape
    assert sector_count == np.prod(size) and basis_size < 1.2 * state.ansatz.site_count**2 / sector_count + 1


@pytest.mark.slow
def test_errors_cover_the_full_sum_of_a_state_with_nodes():
    """On 4 x 4, this real state vanishes on a finite fraction of the configurations."""
    state = make_state("square", [4, 4], "mean_field.ansatz='z2'", "model.j2=0.5")
    exact, scores = run_spectrum(state, path="G,X,M,G")["spectrum"][1:-1], []
    for seed in range(12):
        sampled = run_spectrum(state, 6000, seed, "G,X,M,G")["spectrum"][1:-1]
        for entry, reference in zip(sampled, exact, strict=True):
            (means, errors), expected = [get_columns(entry, key) for key in ("mean", "error")], get_columns(reference)
            main = means[1].argmax()
            is_merged = np.abs(expected[0][:, None] - means[0]).argmin(axis=1) == main  # unresolved exact poles
            energies, weights = expected[:, is_merged]
            scores.append((means[:, main] - [np.average(energies, weights=weights), weights.sum()]) / errors[:, main])
    assert 0.55 < np.mean(np.abs(scores) < 1) < 0.8
    assert np.abs(np.mean(scores, axis=0)).max() < 0.4


@pytest.mark.slow
def test_samples_match_the_full_sum_with_four_spin_terms():
    state = make_state("chain", [10], HOPPING, "mean_field.boundary=['periodic']", *TERMS)
    reports = run_spectrum(state, path="G,X"), run_spectrum(state, 24_000, path="G,X")
    for reference, entry in zip(*(report["spectrum"][1:] for report in reports), strict=True):
        main = get_columns(entry)[1].argmax()
        expected = get_columns(reference)[:, get_columns(reference)[1].argmax()]
        assert (np.abs(get_columns(entry)[:, main] - expected) < 4 * get_columns(entry, "error")[:, main]).all()
