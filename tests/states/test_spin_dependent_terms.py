"""Spin-dependent hopping, triplet pairing, and fermion states of models without conserved Sz."""

import json

import numpy as np
import pytest

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.errors import InputError
from ngvmc_cli.exact.full_sum import compute_state_vector
from ngvmc_cli.exact.state_vector import SpinBasis
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.spec.reader import dump_input, parse_input
from ngvmc_cli.states.ansatz import Ansatz
from ngvmc_cli.states.diagnostics import classify_state_symmetries, compute_plaquette_fluxes
from ngvmc_cli.states.occupation import draw_initial_spins
from tests.inputs import CASES_DIRECTORY, build_mean_field_and_system, make_heisenberg_spec
from tests.measurements import compute_full_sum_report
from tests.oracle import Oracle
from tests.states.test_mean_field import assert_parallel

TILTED_FIELD = "model.magnetic_field=[0.3,0.2,0.1]"
FORMS = {  # the spins of the hopping and the pairing tables, and the form at fixed Sz and without it
    "hopping z": ("z", "", "hopping", "hopping"),
    "hopping xyz": ("xyz", "", "hopping", "hopping"),
    "pairing z": ("z", "z", "paired", "pfaffian"),
    "pairing xyz": ("xyz", "xyz", "pfaffian", "pfaffian"),
}


def make_random_spec(name, has_fixed_sz, *overrides, site_count=4):
    """Random complex couplings on a ring, with the first seed whose ground state survives the projection."""
    hopping_spins, pairing_spins = FORMS[name][:2]
    for seed in range(20):
        rng, tables = np.random.default_rng(seed), ["boundary=antiperiodic", "angle.theta.value=0.3"]
        for kind, spins in (("hopping", ["", *hopping_spins]), ("pairing", ["", *pairing_spins] * bool(pairing_spins))):
            for spin in spins:
                patterns = [[f"{a:.3f}{b:+.3f}j" for a, b in rng.normal(size=(site_count, 2))] for _ in range(2)]
                bonds = f"{{vector=1, pattern={patterns[0]}}}, {{vector=2, pattern={patterns[1]}, phase.theta=1}}"
                bonds += ", {vector=0, factor=0.4}" * (kind == "hopping" or not spin)
                tables.append(f"{kind}.{kind}{spin}={{value=0.7, bonds=[{bonds}]{f', spin={spin!r}' * bool(spin)}}}")
        assignments = [f"mean_field.{table}" for table in tables] + [TILTED_FIELD] * (not has_fixed_sz)
        spec = make_heisenberg_spec("chain", [site_count], *assignments, *overrides)
        mean_field = build_mean_field_and_system(spec)[0]
        if any(other is mean_field for other in mean_field.iter_boundary_variants(mean_field.values)):
            return spec
    raise AssertionError("no seed gives a state")


def compute_vector(ansatz, parameters):
    return compute_state_vector(ansatz, parameters, SpinBasis(ansatz.system), Workers(1))


@pytest.mark.parametrize(("has_fixed_sz", "site_count"), [(True, 4), (False, 4), (False, 5)])
@pytest.mark.parametrize("name", FORMS)
def test_the_state_matches_the_fock_space_ground_state(name, has_fixed_sz, site_count):
    ansatz = Ansatz(make_random_spec(name, has_fixed_sz, site_count=site_count))
    assert ansatz.initial_orbitals.form == FORMS[name][2 if has_fixed_sz else 3]
    oracle, parameters = Oracle(dump_input(ansatz.spec)), ansatz.create_initial_parameters()
    assert oracle.sector.all() != has_fixed_sz
    expected = oracle.compute_mean_field_state()[0][oracle.sector]
    assert_parallel(compute_vector(ansatz, parameters), expected)
    logs = ansatz.terms.create_tables(parameters, ansatz.terms.identity).compute_log_terms(oracle.sigma[oracle.sector])
    assert_parallel(np.exp(logs), expected)  # the pair amplitudes


@pytest.mark.parametrize("has_fixed_sz", [True, False])
@pytest.mark.parametrize("name", FORMS)
def test_amplitude_derivatives_match_finite_differences(name, has_fixed_sz):
    ansatz = Ansatz(make_random_spec(name, has_fixed_sz))
    parameters, basis = ansatz.create_initial_parameters(), SpinBasis(ansatz.system)
    fermions = Wavefunction(ansatz, parameters, derivatives=True).fermions
    *actual, psi = fermions.compute_amplitude_derivatives(np.ascontiguousarray(basis.get_spins(0, basis.size)))
    vector, reference = ansatz.to_vector(parameters), np.abs(psi).argmax()
    for row, step in zip(actual, 1e-6 * np.eye(len(vector)), strict=True):
        above, below = (compute_vector(ansatz, ansatz.from_vector(vector + shift)) for shift in (step, -step))
        expected = (above / above[reference] - below / below[reference]) / 2e-6
        np.testing.assert_allclose((row - psi * row[reference] / psi[reference]) / psi[reference], expected, atol=1e-6)


@pytest.mark.parametrize("case", ["honeycomb_kitaev_gamma", "square_dm_field"])
def test_reference_cases_with_spin_dependent_couplings(case):
    report = compute_full_sum_report((CASES_DIRECTORY / "terms" / f"{case}.toml").read_text())
    expected = json.loads((CASES_DIRECTORY / "terms" / f"{case}.json").read_text())
    for key in ("energy", "variance"):
        assert report[key]["mean"] == pytest.approx(expected[key], abs=1e-9)


def test_on_site_triplet_pairing_is_refused():
    spec = make_heisenberg_spec("chain", [4], "mean_field.pairing.d={value=1, spin='x', bonds=[{vector=0}]}")
    with pytest.raises(InputError, match=r"pairing\.d\.bonds\.0: .*vanishes on one site"):
        Ansatz(spec)


def test_fluxes_omit_spin_dependent_hopping():
    hopping = "mean_field.hopping.soc={value=0.5, spin='z', bonds=[{vector=[1,0], factor='1j'}]}"
    specs = (
        make_heisenberg_spec("square", [6, 6], "mean_field.ansatz=staggered_flux", *overrides)
        for overrides in ([], [hopping])
    )
    plain, with_spin = (
        compute_plaquette_fluxes(Ansatz(spec).mean_field, Ansatz(spec).system.lattice) for spec in specs
    )
    assert plain == with_spin


@pytest.mark.parametrize(("q", "label"), [(0, "kept"), ("'pi'", "broken")])
def test_symmetry_labels_include_single_flips(q, label):
    """A translation multiplies in-plane Neel order by a sign for each down spin, which no exchange detects."""
    fields = f"mean_field.field={{h={{value=1, q={q}}}, hz={{value=0.3, axis='z'}}}}"
    mean_field, system = build_mean_field_and_system(make_heisenberg_spec("chain", [6], TILTED_FIELD, fields))
    assert classify_state_symmetries(mean_field, system)["translation by [1]"] == label


@pytest.mark.parametrize(
    ("kind", "size", "preset", "total_sz"),
    [
        ("square", [4, 4], "z2", 1),
        ("square", [4, 4], "z2", -7),
        ("square", [6, 6], "z2_extended", 9),
        ("kagome", [4, 4], "dirac", 1),
    ],
)
def test_a_singlet_preset_gains_fields_at_nonzero_sz(kind, size, preset, total_sz):
    ansatz = Ansatz(make_heisenberg_spec(kind, size, f"mean_field.ansatz={preset}", f"model.total_sz={total_sz}"))
    assert list(ansatz.spec.mean_field.field) == ["h_order", "h_z"]
    assert draw_initial_spins(ansatz.initial_orbitals, ansatz.up_count, np.random.default_rng(0)).sum() == 2 * total_sz
    assert Ansatz(parse_input(dump_input(ansatz.spec))).spec.mean_field == ansatz.spec.mean_field


@pytest.mark.parametrize(
    ("kind", "size", "overrides", "fields"),
    [
        ("chain", [12], ["mean_field.ansatz=fermi_sea", "model.total_sz=2"], []),
        (
            "square",
            [4, 4],
            ["mean_field.ansatz=z2", "model.total_sz=1", "mean_field.field.b={value=0.3, q=['pi','pi']}"],
            ["b"],
        ),
        ("square", [4, 4], ["mean_field.ansatz=z2", TILTED_FIELD], ["h_order", "h_z", "h_xy"]),
    ],
)
def test_the_fields_of_a_preset(kind, size, overrides, fields):
    assert list(Ansatz(make_heisenberg_spec(kind, size, *overrides)).spec.mean_field.field) == fields


def test_the_uniform_fields_of_a_preset_polarize_along_the_model_field():
    overrides = "model.j1=0", TILTED_FIELD, "mean_field.ansatz=classical", "mean_field.field.h.value=0"
    report = compute_full_sum_report(dump_input(make_heisenberg_spec("chain", [4], *overrides)))
    assert report["energy"]["mean"] == pytest.approx(-np.linalg.norm([0.3, 0.2, 0.1]) / 2)
