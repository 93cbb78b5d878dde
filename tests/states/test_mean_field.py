import itertools

import numpy as np
import pytest

from ngvmc_cli.errors import InputError, StateError
from ngvmc_cli.spec.reader import dump_input, parse_input, read_input
from ngvmc_cli.states import orbitals as orbitals_module
from ngvmc_cli.states.ansatz import Ansatz
from ngvmc_cli.states.diagnostics import classify_state_symmetries
from ngvmc_cli.states.wick import compute_connected_energy
from tests.inputs import CASES_DIRECTORY, build_mean_field_and_system, make_heisenberg_spec
from tests.oracle import Oracle

PERIODIC = "mean_field.boundary=[periodic,periodic]"
FORMS = {
    "product": ["field", "z"],
    "hopping": ["hopping", "field", "z"],
    "hopping at fixed Sz": ["hopping", "z"],
    "paired": ["hopping", "pairing"],
    "pfaffian": ["hopping", "pairing", "field", "z"],
}


def make_random_spec(form, seed):
    """Random complex couplings, on-site terms and an angle, on the six sites of a small honeycomb cluster."""
    rng = np.random.default_rng(seed)

    def draw_number():
        return f"'{rng.normal():.3f}{rng.normal():+.3f}j'"

    def format_bond(vector, sites, extra=""):
        pattern = ", ".join(f"[{draw_number()}]" for _ in range(3))
        return f"{{vector={vector}, sites={sites}, pattern=[{pattern}]{extra}}}"

    bonds = [format_bond([0, 0], [0, 1], ", phase.angle=2"), format_bond([1, 0], [1, 0]), format_bond([-1, 1], [0, 0])]
    pairs = [format_bond([0, 0], [1, 1]), format_bond([1, 1], [0, 1], ", phase.angle=-1")]
    tables = {
        "hopping": f"hopping.t={{value=1, bonds=[{', '.join(bonds)}, {{vector=[0,0], factor=0.3}}]}}",
        "pairing": f"pairing.d={{value=0.7, bonds=[{', '.join(pairs)}]}}",
        "field": f"field.h={{value=0.4, q=['2pi/sqrt27', '-2pi/9'], factors=[{draw_number()}, {draw_number()}]}}",
        "z": f"field.z={{value=0.2, axis='z', factors=[{draw_number()}, {draw_number()}]}}",
    }
    overrides = [tables[name] for name in FORMS[form]] + [
        f"boundary={rng.choice(['periodic', 'antiperiodic'], 2).tolist()}"
    ]
    overrides += ["angle.angle.value=0.3"] * (form != "product")
    sz = seed % 2 if form != "paired" else 0
    return make_heisenberg_spec(
        "honeycomb", [3, 1], f"model.total_sz={sz}", *(f"mean_field.{text}" for text in overrides)
    )


def compute_amplitudes(orbitals, sigma):
    """det U[filled modes] for each row of spins: psi, or psi^2 for a Pfaffian."""
    n = sigma.shape[1]
    up, down = {"paired": ([0, 1], []), "pfaffian": ([0, 3], [2, 1])}.get(orbitals.form, ([0], [1]))
    modes = [[n * part + site for site in range(n) for part in (up if row[site] > 0 else down)] for row in sigma]
    return np.linalg.det(orbitals.coefficients[modes])


def compute_initial_orbitals(spec, derivatives=False):
    mean_field, _ = build_mean_field_and_system(spec)
    return mean_field.compute_orbitals(mean_field.values, derivatives)


def assert_parallel(first, second):
    assert abs(np.vdot(first, second)) == pytest.approx(np.linalg.norm(first) * np.linalg.norm(second), rel=1e-9)
    assert np.linalg.norm(first) > 0


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("form", FORMS)
def test_orbitals_give_the_projected_many_body_ground_state(form, seed):
    spec = make_random_spec(form, seed)
    oracle = Oracle(dump_input(spec))
    expected = oracle.compute_mean_field_state()[0][oracle.sector]
    if np.linalg.norm(expected) < 1e-9:
        with pytest.raises(StateError, match="projects to zero"):
            compute_initial_orbitals(spec)
        return
    orbitals = compute_initial_orbitals(spec)
    assert orbitals.form == form.split()[0]
    assert_parallel(
        compute_amplitudes(orbitals, oracle.sigma[oracle.sector]), expected ** (2 if form == "pfaffian" else 1)
    )


@pytest.mark.parametrize("form", FORMS)
def test_the_response_matches_finite_differences(form):
    mean_field, _ = build_mean_field_and_system(make_random_spec(form, 0))
    orbitals = mean_field.compute_orbitals(mean_field.values, derivatives=True)
    assert len(orbitals.response) == len(mean_field.names)
    for step, response in zip(1e-6 * np.eye(len(mean_field.names)), orbitals.response, strict=True):
        above, below = (mean_field.compute_orbitals(mean_field.values + sign * step).coefficients for sign in (1, -1))
        change = response @ orbitals.coefficients @ orbitals.coefficients.conj().T
        expected = (above @ above.conj().T - below @ below.conj().T) / 2e-6
        np.testing.assert_allclose(change + change.conj().T, expected, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("case", ["square_flux_neel", "square_bcs", "chain_general", "triangular_product"])
def test_the_scale_of_the_couplings_has_no_effect(case, scale):
    mean_field, _ = build_mean_field_and_system(read_input(CASES_DIRECTORY / f"{case}.toml"))
    unscaled, scaled = (
        mean_field.compute_orbitals(mean_field.values * factor, derivatives=True) for factor in (1, scale)
    )
    np.testing.assert_allclose(
        scaled.coefficients @ scaled.coefficients.conj().T,
        unscaled.coefficients @ unscaled.coefficients.conj().T,
        atol=1e-10,
    )
    np.testing.assert_allclose(scaled.response * scale, unscaled.response, atol=1e-9)
    assert scaled.gap == pytest.approx(unscaled.gap)


def test_two_gauges_of_one_flux_pattern_give_one_state():
    """An antiperiodic boundary, and its phase spread over all bonds; pi flux on the x bonds, and on the y bonds."""
    t = "mean_field.hopping.t={{value=1, bonds=[{}]}}".format
    pairs = [
        [
            make_heisenberg_spec("chain", [8], t("{vector=1}"), "mean_field.boundary=antiperiodic"),
            make_heisenberg_spec("chain", [8], t("{vector=1, factor='exp(i pi/8)'}"), "mean_field.boundary=periodic"),
        ],
        [
            make_heisenberg_spec("square", [4, 2], t(bonds), "mean_field.boundary=[antiperiodic,periodic]")
            for bonds in [
                "{vector=[1,0]}, {vector=[0,1], pattern=[[1],[-1]]}",
                "{vector=[1,0], pattern=[[1,-1]]}, {vector=[0,1]}",
            ]
        ],
    ]
    sigma = np.array([row for row in itertools.product((1, -1), repeat=8) if sum(row) == 0])
    for specs in pairs:
        assert_parallel(*(compute_amplitudes(compute_initial_orbitals(spec), sigma) for spec in specs))


@pytest.mark.parametrize(
    ("kind", "ansatz", "overrides", "dtype"),
    [
        ("square", "z2", [], float),
        ("square", "classical", [], float),
        ("square", "staggered_flux", ["mean_field.hopping.chi.value=0"], complex),
        ("triangular", "dirac", [], complex),
        ("kagome", "dirac", [], float),
    ],
)
def test_arithmetic_is_real_when_h0_is_real_for_all_values(kind, ansatz, overrides, dtype):
    orbitals = compute_initial_orbitals(
        make_heisenberg_spec(kind, [6, 6], f"mean_field.ansatz={ansatz}", *overrides), derivatives=True
    )
    assert orbitals.coefficients.dtype == orbitals.response.dtype == dtype


@pytest.mark.parametrize(
    ("kind", "size", "overrides", "message"),
    [
        ("chain", [12], ["ansatz=fermi_sea", "boundary=periodic"], r'open shell.* = \["antiperiodic"\]$'),
        ("square", [4, 4], ["ansatz=z2", "boundary=[periodic,periodic]"], r'open shell.*"antiperiodic", "antip'),
        ("chain", [4], ["hopping.mu={value=1, bonds=[{vector=0}]}"], "open shell.*No choice"),
        ("chain", [4], ["ansatz=classical", "field.h.value=0"], "the fields vanish"),
        ("chain", [4], ["field.h={value=1, axis='z'}"], "has Sz = -2"),
        ("triangular", [4, 6], ["ansatz=dirac"], "does not fit.*multiples of 3"),
        ("triangular", [6, 4], ["ansatz=dirac"], "does not fit"),
        ("square", [4, 3], ["ansatz=classical", "field.h.q=[pi,pi]"], "does not fit.*even lengths"),
        ("square", [[3, 0], [0, 4]], ["ansatz=staggered_flux"], "pattern: .*does not fit"),
        ("kagome", [3, 4], ["ansatz=dirac"], "pattern: .*does not fit"),
        ("square", [2, 2], ["ansatz=z2"], "joins a site to itself"),
        ("chain", [4], ["hopping.mu={value=1, bonds=[{vector=0, factor='i'}]}"], "must be real"),
    ],
)
def test_a_mean_field_without_a_state_is_rejected(kind, size, overrides, message):
    with pytest.raises(InputError, match=message):
        compute_initial_orbitals(make_heisenberg_spec(kind, size, *(f"mean_field.{text}" for text in overrides)))


def test_an_explicit_singlet_has_no_magnetization():
    singlet = dump_input(make_heisenberg_spec("square", [6, 6], "mean_field.ansatz=z2"))
    with pytest.raises(StateError, match=r"singlet.*projects to zero at Sz = 1"):
        compute_initial_orbitals(parse_input(singlet, ["model.total_sz=1"]))


def test_gap_and_parity_are_validated_at_each_parameter_value():
    """A uniform field h empties the levels -2 cos k - h of one spin one by one, starting with the single k = 0."""
    overrides = [
        "ansatz=fermi_sea",
        "boundary=periodic",
        "field.h.value=0.1",
        "pairing.d={value=0.1, bonds=[{vector=1}]}",
    ]
    mean_field, _ = build_mean_field_and_system(
        make_heisenberg_spec(
            "chain",
            [6],
            *(f"mean_field.{text}" for text in overrides),
            "mean_field.hopping.mu={value=1.5, bonds=[{vector=0}]}",
        )
    )
    assert mean_field.names == ("mu", "t", "d", "h")
    zero_momentum_level = np.hypot(1.5 - 2, 0.2)
    assert mean_field.compute_orbitals([1.5, 1, 0.1, zero_momentum_level - 0.02]).gap > 0
    with pytest.raises(StateError, match="open shell"):
        mean_field.compute_orbitals([1.5, 1, 0.1, zero_momentum_level])
    with pytest.raises(StateError, match="odd fermion parity"):
        mean_field.compute_orbitals([1.5, 1, 0.1, zero_momentum_level + 0.02])


@pytest.mark.parametrize(
    ("kind", "size", "ansatz", "boundary"),
    [
        ("square", [4, 4], "z2", "aa"),
        ("square", [6, 6], "z2", "pp"),
        ("square", [8, 8], "z2", "aa"),
        ("square", [10, 10], "z2", "pp"),
        ("square", [10, 10], "z2_extended", "pp"),
    ],
)
def test_the_selected_boundary_has_the_lowest_reference_energy(kind, size, ansatz, boundary):
    for removed_keys in ([], ["mean_field.boundary"]):
        mean_field, _ = build_mean_field_and_system(
            make_heisenberg_spec(kind, size, f"mean_field.ansatz={ansatz}", removed_keys=removed_keys)
        )
        assert "".join(side[0] for side in mean_field.spec.boundary) == boundary


@pytest.mark.parametrize(
    ("size", "boundary"), [([4, 4], "aa"), ([8, 4], "pa"), ([6, 6], "pp"), ([8, 8], "pp"), ([10, 10], "pp")]
)
def test_the_flux_state_has_the_boundary_of_lowest_optimized_energy(size, boundary):
    mean_field, _ = build_mean_field_and_system(
        make_heisenberg_spec("square", size, "mean_field.ansatz=staggered_flux")
    )
    assert "".join(side[0] for side in mean_field.spec.boundary) == boundary


@pytest.mark.parametrize("length, gapless_boundary", [(6, "antiperiodic"), (12, "periodic")])
def test_the_triangular_state_has_momenta_on_its_dirac_points_only_where_that_is_better(length, gapless_boundary):
    mean_field, _ = build_mean_field_and_system(
        make_heisenberg_spec("triangular", [length, length], "mean_field.ansatz=dirac")
    )
    assert (mean_field.spec.boundary == (gapless_boundary, gapless_boundary)) == (length == 12)


@pytest.mark.parametrize(
    ("case", "ansatz"),
    [("square_flux_neel", "staggered_flux"), ("triangular_120", "dirac"), ("triangular_product", "classical")],
)
def test_presets_have_the_gauge_of_the_reference_cases(case, ansatz):
    explicit = read_input(CASES_DIRECTORY / f"{case}.toml")
    preset = read_input(CASES_DIRECTORY / f"{case}.toml", [f"mean_field.ansatz={ansatz}", PERIODIC], ["mean_field"])
    first, second = build_mean_field_and_system(explicit)[0], build_mean_field_and_system(preset)[0]
    np.testing.assert_array_equal(
        first.hamiltonian.build_matrix(first.values), second.hamiltonian.build_matrix(first.values)
    )


@pytest.mark.parametrize("pairing", [False, True])
@pytest.mark.parametrize("field", [False, True])
def test_wicks_theorem_gives_half_the_energy_of_singlet_dimers(pairing, field):
    """Before projection, a dimer of free fermions is a spin singlet half of the time, and empty or full otherwise."""
    overrides = [f"mean_field.{'pairing' if pairing else 'hopping'}.a={{value=1, bonds=[{{vector=1, pattern=[1,0]}}]}}"]
    mean_field, system = build_mean_field_and_system(
        make_heisenberg_spec("chain", [4], *overrides, *["mean_field.field.h.value=0"] * field)
    )
    orbitals = mean_field.compute_orbitals(mean_field.values)
    assert compute_connected_energy(orbitals.coefficients, orbitals.form, system.operator.total) == pytest.approx(
        2 * -0.75 / 2
    )


def test_freezing_a_block_leaves_a_coupling_of_the_same_name_free():
    coupling = "mean_field.hopping.jastrow={value=0.1, bonds=[{vector=2}]}"
    ansatz = Ansatz(
        make_heisenberg_spec("chain", [6], "mean_field.ansatz=fermi_sea", coupling, "correlator.jastrow={}")
    )
    assert ansatz.select_parameters(("jastrow",)).tolist() == [False, True, True, True]
    for name in ("mean_field", "mean_field.jastrow"):
        assert ansatz.select_parameters((name,)).tolist() == [True, False, False, False]


def test_each_boundary_is_diagonalized_once(monkeypatch):
    matrices, diagonalize = [], orbitals_module._diagonalize_matrix
    monkeypatch.setattr(
        orbitals_module, "_diagonalize_matrix", lambda matrix: matrices.append(matrix) or diagonalize(matrix)
    )
    ansatz = Ansatz(
        make_heisenberg_spec("square", [4, 4], "mean_field.ansatz=z2", removed_keys=["mean_field.boundary"])
    )
    classify_state_symmetries(ansatz.mean_field, ansatz.system)
    assert len(matrices) == 4


def test_both_eigensolvers_give_the_same_projector_and_response(monkeypatch):
    spec = make_heisenberg_spec("triangular", [6, 6], "mean_field.ansatz=dirac")
    expected = compute_initial_orbitals(spec, derivatives=True)
    monkeypatch.setattr(orbitals_module, "_MIN_MRRR_SIZE", 0)
    actual = compute_initial_orbitals(spec, derivatives=True)
    np.testing.assert_allclose(
        *(entry.coefficients @ entry.coefficients.conj().T for entry in (actual, expected)), atol=1e-11
    )
    np.testing.assert_allclose(actual.response, expected.response, atol=1e-11)
