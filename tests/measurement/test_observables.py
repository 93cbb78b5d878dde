import numpy as np
import pytest

from ngvmc_cli.exact.state_vector import SpinBasis, build_vector_report
from ngvmc_cli.measurement.observables import Observables, create_exact_estimator
from tests.oracle import Oracle, compute_expectation
from tests.reports import build_system_from_toml, make_model_toml


@pytest.fixture(scope="module", params=[("triangular", [4, 2]), ("honeycomb", [2, 2])], ids=lambda param: param[0])
def random_state(request):
    text = make_model_toml(*request.param, 'kind = "xxz"\nanisotropy = 0.4\nj1 = 1.3')
    system, oracle = build_system_from_toml(text), Oracle(text)
    basis = SpinBasis(system)
    vector = np.random.default_rng(3).normal(size=(basis.size, 2)) @ [1, 1j]
    return build_vector_report(system, basis, vector, True), oracle, oracle.embed_vector(vector)


def test_structure_factor_is_the_norm_of_a_spin_wave(random_state):
    report, oracle, vector = random_state
    vector = vector / np.linalg.norm(vector)
    for row in report["structure_factor"]:
        wave = np.exp(1j * oracle.positions @ row["q"]) / np.sqrt(oracle.site_count)
        operators = [sum(a * spin[axis] for a, spin in zip(wave, oracle.spin, strict=True)) for axis in range(3)]
        x, y, z = (np.linalg.norm(operator @ vector) ** 2 for operator in operators)
        actual = [row[key]["mean"] for key in ("in_plane", "out_of_plane", "total")]
        assert actual == pytest.approx([(x + y) / 2, z, x + y + z], abs=1e-11)


def test_bonds_add_up_to_the_energy(random_state):
    report, oracle, vector = random_state
    for row in report["bonds"]:
        multiplicity = oracle.list_shell_pairs(1).count(tuple(row["sites"]))
        expected = (
            1.3 * multiplicity * compute_expectation(oracle.build_bond_operator(*row["sites"], (1, 1, 0.4)), vector)
        )
        assert row["energy"]["mean"] == pytest.approx(expected, abs=1e-12)
    assert sum(row["energy"]["mean"] for row in report["bonds"]) == pytest.approx(8 * report["energy"]["mean"])


def test_dimer_correlations_are_connected_and_translation_averaged(random_state):
    report, oracle, vector = random_state
    vector = vector / np.linalg.norm(vector)
    applied = {pair: oracle.build_bond_operator(*pair) @ vector for pair in oracle.list_shell_pairs(1)}
    assert len({tuple(row["reference"]) for row in report["dimer_correlations"]}) == 3
    for row in report["dimer_correlations"]:
        first, second = (
            np.array([applied[tuple(shift[row[key]])] for shift in oracle.list_translations()])
            for key in ("reference", "sites")
        )
        product = np.mean(np.sum(first.conj() * second, axis=1))
        expected = product - np.mean(first @ vector.conj()) * np.mean(second @ vector.conj())
        assert row["connected"]["mean"] == pytest.approx(expected.real, abs=1e-12)


def build_classical_report(system, angles):
    """Spins of length 1/2 in the plane, with the quantum value on the diagonal."""
    in_plane = np.cos(angles[:, None] - angles) / 8 + np.eye(len(angles)) / 8
    observables = Observables(system, has_four_spin=False)
    return observables.build_report(
        create_exact_estimator(observables.pack_expectations(in_plane, np.eye(len(angles)) / 4))
    )


@pytest.mark.parametrize(
    ("lattice", "q", "basis_angles", "weight"),
    [
        ("square", [np.pi, np.pi], [0], 1 / 4),
        ("square", [np.pi, 0], [0], 1 / 4),
        ("triangular", [4 * np.pi / 3, 0], [0], 1 / 8),
        ("honeycomb", [0, 0], [0, np.pi], 1 / 4),
        ("kagome", [0, 0], [0, 2 * np.pi / 3, 4 * np.pi / 3], 1 / 8),
    ],
)
def test_classical_order_is_detected(lattice, q, basis_angles, weight):
    system = build_system_from_toml(make_model_toml(lattice, [6, 6]))
    site_count = system.lattice.site_count
    report = build_classical_report(system, system.lattice.positions @ q + np.resize(basis_angles, site_count))
    assert report["order_parameter"]["mean"] == pytest.approx(weight + 0.5 / site_count)
    assert np.hypot(*report["order_parameter"]["q"]) == pytest.approx(np.hypot(*q))
    assert "dimer_correlations" not in report
    if len(basis_angles) == 1:
        assert report["correlation_ratio"]["mean"] == pytest.approx(1 - 0.5 / (site_count * weight + 0.5))


def test_a_dimer_product_has_long_range_dimer_order():
    system = build_system_from_toml(make_model_toml("chain", [8]))
    basis = SpinBasis(system)
    spins = basis.get_spins(0, basis.size)
    report = build_vector_report(system, basis, np.prod(spins[:, ::2] - spins[:, 1::2], axis=1), True)
    connected = {tuple(row["sites"]): row["connected"]["mean"] for row in report["dimer_correlations"]}
    assert (connected[4, 5], connected[3, 4]) == pytest.approx((9 / 64, -9 / 64))


def test_open_edges_take_central_reference_bonds():
    system = build_system_from_toml(make_model_toml("chain", [8]), 'lattice.boundary=["open"]')
    basis = SpinBasis(system)
    report = build_vector_report(system, basis, np.ones(basis.size), True)  # a ferromagnet in the plane
    assert {tuple(row["reference"]) for row in report["dimer_correlations"]} == {(3, 4)}
    assert report["order_parameter"]["mean"] == pytest.approx(4 * 5 / 8**2)
