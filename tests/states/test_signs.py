"""The sign rule and the classical order, against brute force and exact ground states."""

from itertools import product

import numpy as np
import pytest

from ngvmc_cli.errors import InputError
from ngvmc_cli.exact.full_sum import compute_state_vector
from ngvmc_cli.exact.state_vector import SpinBasis, apply_hamiltonian
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.spec.reader import dump_input, parse_input
from ngvmc_cli.states.ansatz import Ansatz
from ngvmc_cli.states.quadratic import compute_field_profile
from ngvmc_cli.states.signs import find_site_signs
from tests.measurements import assert_within_errors, compute_full_sum_report, compute_sampled_report
from tests.reports import build_system_from_toml, make_model_toml

CLASSICAL = '[mean_field]\nansatz = "classical"\n'
NEGATIVE_FIELD = make_model_toml("chain", [8], 'kind = "ising"\nj1 = -4\ntransverse_field = -2')
PATTERNED_RING = make_model_toml(
    "chain", [8], "j1 = 0\ncoupling.a = {value = 1, bonds = [{vector = 1, pattern = [1, -1]}]}"
)


def build_ansatz(text, *overrides):
    return Ansatz(parse_input(text, overrides, selects_sign_rule=True))


def test_site_signs_are_found_whenever_brute_force_finds_some():
    rng, outcomes = np.random.default_rng(0), set()
    candidates = np.array(list(product((1, -1), repeat=6)))
    for _ in range(40):
        bonds = [f"{{vector = {d}, pattern = {rng.choice([-1, 0, 0, 0, 0.5], 6).tolist()}}}" for d in (1, 2, 3)]
        system = build_system_from_toml(
            make_model_toml("chain", [6], f"j1 = 0\ncoupling.a = {{value = 1, bonds = [{','.join(bonds)}]}}")
        )
        valid = candidates[
            (candidates[:, system.hamiltonian.pairs].prod(axis=2) * system.hamiltonian.exchange <= 0).all(1)
        ]
        signs = find_site_signs(system)
        assert list(signs) in valid.tolist() if len(valid) else signs is None
        outcomes.add(signs is None)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "text",
    [
        NEGATIVE_FIELD,
        PATTERNED_RING,
        PATTERNED_RING + CLASSICAL,
        make_model_toml("chain", [8], "j2 = -0.7\ntotal_sz = 1"),
        make_model_toml("honeycomb", [2, 2], 'kind = "xxz"\nanisotropy = -0.5'),
        make_model_toml("square", [4, 2], "j1 = -1") + CLASSICAL,
    ],
)
def test_the_default_state_has_the_signs_of_the_exact_ground_state(text):
    ansatz = build_ansatz(text)
    basis = SpinBasis(ansatz.system)
    matrix = np.array([apply_hamiltonian(ansatz.system, basis, row) for row in np.eye(basis.size)])
    ratios = (
        compute_state_vector(ansatz, ansatz.create_initial_parameters(), basis, Workers(1))
        / np.linalg.eigh(matrix)[1][:, 0]
    )
    np.testing.assert_allclose(np.angle(ratios / ratios[0]), 0, atol=1e-8)


@pytest.mark.parametrize("text", [NEGATIVE_FIELD, PATTERNED_RING], ids=["negative_field", "patterned_ring"])
def test_sampling_agrees_with_the_full_sum_under_a_sign_rule(text):
    stored = dump_input(build_ansatz(text + "[correlator.rbm]\nhidden = 1\ncell = 2\nstart_scale = 0.15\n").spec)
    exact, sampled = compute_full_sum_report(stored), compute_sampled_report(stored, samples=4000)
    assert exact["energy"]["mean"] < 0
    for key in ("energy", "correlations"):
        assert_within_errors(sampled[key], exact[key])


def test_a_stored_input_keeps_its_state_under_another_model():
    text = make_model_toml("square", [4, 4])
    assert Ansatz(parse_input(text)).sign_rule_description is None
    ansatz = build_ansatz(text)
    assert "8 of 16 sites" in ansatz.sign_rule_description
    for override in ("model.j1=-1", "model.j2=0.5"):
        assert Ansatz(parse_input(dump_input(ansatz.spec), [override])).spec.correlator == ansatz.spec.correlator


@pytest.mark.parametrize(
    "text", [make_model_toml("triangular", [3, 4]), make_model_toml("chain", [7], "total_sz = 0.5")]
)
def test_a_positive_state_of_a_frustrated_model_is_rejected(text):
    with pytest.raises(InputError, match=r"mean_field\.ansatz to .*classical.*correlator\.rbm\.complex"):
        build_ansatz(text + "[correlator.rbm]\n").create_initial_parameters()
    for override in ("correlator.rbm.complex=true", "mean_field.ansatz=classical", "correlator.sign_rule=[]"):
        assert build_ansatz(text + "[correlator.rbm]\n", override).create_initial_parameters()


@pytest.mark.parametrize(("signs", "message"), [([1, -1], "2 entries for 4 sites"), ([1, 0, 1, 1], "1 or -1, not 0")])
def test_an_invalid_sign_rule_is_rejected(signs, message):
    with pytest.raises(InputError, match=message):
        build_ansatz(make_model_toml("chain", [4]), f"correlator.sign_rule={signs}")


def compute_classical_energy(ansatz):
    spec = parse_input(dump_input(ansatz.spec))
    profile = compute_field_profile(spec.mean_field.field["h"], ansatz.system.lattice, "h")
    start, end = ansatz.system.hamiltonian.pairs.T
    return (profile[start].conj() * profile[end]).real @ ansatz.system.hamiltonian.exchange


@pytest.mark.parametrize(
    ("kind", "cluster"),
    [
        ("chain", "size = [12]"),
        ("square", "size = [6, 5]"),
        ("square", "supercell = [[4, 2], [-2, 4]]"),
        ("triangular", "size = [6, 4]"),
        ("honeycomb", "size = [3, 4]"),
    ],
)
def test_the_classical_order_reaches_the_luttinger_tisza_bound(kind, cluster):
    """The bound is N / 2 times the lowest eigenvalue of the matrix of couplings."""
    for j1, j2, j3 in np.random.default_rng(1).normal(size=(6, 3)):
        model = f"[model]\nj1 = {j1}\nj2 = {j2}\nj3 = {j3}\n"
        ansatz = build_ansatz(f'[lattice]\nkind = "{kind}"\n{cluster}\n{model}{CLASSICAL}')
        matrix = np.zeros((ansatz.site_count, ansatz.site_count))
        matrix[*ansatz.system.hamiltonian.pairs.T] = ansatz.system.hamiltonian.exchange
        bound = ansatz.site_count / 2 * np.linalg.eigvalsh(matrix + matrix.T)[0]
        assert compute_classical_energy(ansatz) == pytest.approx(bound, rel=1e-9)


def test_the_classical_order_on_a_cylinder_of_odd_length_has_stripes():
    ansatz = build_ansatz(
        make_model_toml("square", [5, 3], "j1 = 0.1\nj2 = 1\ntotal_sz = 0.5") + CLASSICAL,
        "lattice.boundary=[open,periodic]",
    )
    assert [str(entry).lstrip("-") for entry in ansatz.spec.mean_field.field["h"].q] == ["pi", "0.0"]


def test_an_explicit_or_degenerate_classical_order_is_preserved():
    text = make_model_toml("square", [4, 4], "j2 = 0.5") + CLASSICAL
    assert build_ansatz(text).spec.mean_field.field["h"].q == ("pi", "pi")
    assert build_ansatz(text, "model.j1=-2", "mean_field.field.h.q=[pi,pi]").spec.mean_field.field["h"].q == (
        "pi",
        "pi",
    )
