"""Projected states: full sums against independent values, and samples and derivatives against full sums."""

import json

import numpy as np
import pytest

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.errors import InputError
from ngvmc_cli.exact.full_sum import compute_state_vector
from ngvmc_cli.exact.state_vector import SpinBasis
from ngvmc_cli.optimization.full_sum_gradient import FullSumGradient
from ngvmc_cli.optimization.gradient import estimate_gradient
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.sampler import Sampler
from ngvmc_cli.sampling.task import SamplingTask
from ngvmc_cli.spec.reader import dump_input
from tests.inputs import CASES_DIRECTORY
from tests.measurements import assert_within_errors, build_ansatz, compute_full_sum_report, compute_sampled_report
from tests.oracle import Oracle
from tests.projection.states import DIMERIZED, NAMES, PAIRS, RING, TEXTS

OBSERVABLES = "energy", "variance", "correlations", "bonds", "dimer_correlations", "chirality"
REFERENCE_CASES = ["square_dimer_b1", pytest.param("square_triplet", marks=pytest.mark.slow)]


def compute_vector(ansatz, parameters):
    return compute_state_vector(ansatz, parameters, SpinBasis(ansatz.system), Workers(1))


@pytest.mark.parametrize("name", REFERENCE_CASES)
def test_reference_cases_match_by_full_sum_and_by_sampling(name):
    text, expected = (
        (CASES_DIRECTORY / "projection" / f"{name}.toml").read_text(),
        json.loads((CASES_DIRECTORY / "projection" / f"{name}.json").read_text()),
    )
    summed, sampled = compute_full_sum_report(text), compute_sampled_report(text, samples=6000, correlations=False)
    for key in ("energy", "variance"):
        assert summed[key]["mean"] == pytest.approx(expected[key], abs=1e-9)
        assert_within_errors(sampled[key], summed[key])


def test_the_projected_vector_is_the_oracle_state_summed_over_translations():
    ansatz = build_ansatz(DIMERIZED + '[projection]\nmomentum = ["pi/2"]\n')
    oracle = Oracle(dump_input(ansatz.spec))
    vector, indices = oracle.compute_mean_field_state()[0], np.arange(256)
    shifted = [vector[(indices << step | indices >> 8 - step) & 255] for step in range(8)]  # phi(T_step s)
    expected = (np.exp(-0.5j * np.pi * np.arange(8)) @ shifted)[oracle.sector]
    overlap = np.vdot(expected, compute_vector(ansatz, ansatz.create_initial_parameters()))
    assert abs(overlap) == pytest.approx(np.linalg.norm(expected), rel=1e-10)


@pytest.mark.parametrize("name", NAMES)
def test_every_sampled_observable_matches_the_full_sum(name):
    summed, sampled = compute_full_sum_report(TEXTS[name]), compute_sampled_report(TEXTS[name], samples=6000)
    for key in filter(summed.get, OBSERVABLES):
        assert_within_errors(sampled[key], summed[key], sigmas=4.5)
    assert sampled["energy"]["error"] < 0.01


@pytest.mark.slow
def test_the_sampled_chirality_of_a_projected_state_matches_the_full_sum():
    text = (
        CASES_DIRECTORY / "triangular_120.toml"
    ).read_text() + '[projection]\nmomentum = "auto"\n[correlator.rbm]\nhidden = 2\nstart_scale = 0.4\n'
    summed, sampled = compute_full_sum_report(text), compute_sampled_report(text, samples=60_000)
    assert_within_errors(sampled["chirality"], summed["chirality"])
    assert any(abs(row["value"]["mean"]) > 8 * row["value"]["error"] for row in sampled["chirality"])


def test_lanczos_steps_and_their_correlations_match_the_full_sum():
    summed, sampled = compute_full_sum_report(PAIRS, lanczos=2), compute_sampled_report(PAIRS, samples=1200, lanczos=2)
    for key in ("lanczos", "correlations"):
        assert_within_errors(sampled[key], summed[key], rounding=1e-5)


@pytest.mark.slow
def test_errors_cover_the_full_sum_as_often_as_they_should():
    expected = compute_full_sum_report(PAIRS)["energy"]["mean"]
    energies = [
        compute_sampled_report(PAIRS, samples=384, seed=seed, correlations=False)["energy"] for seed in range(16)
    ]
    assert 0.6 < np.sqrt(np.mean([((energy["mean"] - expected) / energy["error"]) ** 2 for energy in energies])) < 1.5


@pytest.mark.parametrize("name", [name for name in NAMES if name != "exact dimers"])
def test_force_and_metric_match_finite_differences_by_full_sum_and_by_sampling(name):
    ansatz, rng = build_ansatz(TEXTS[name]), np.random.default_rng(2)
    oracle, vector = Oracle(dump_input(ansatz.spec)), ansatz.to_vector(ansatz.create_initial_parameters())
    vector += 0.05 * rng.normal(size=len(vector))
    parameters, direction = ansatz.from_vector(vector), rng.normal(size=len(vector))
    psi, above, below = (
        oracle.embed_vector(compute_vector(ansatz, ansatz.from_vector(vector + step * direction)))
        for step in (0, 1e-5, -1e-5)
    )
    above, below = (side / np.sign(np.vdot(psi, side)) for side in (above, below))
    slope = (
        ansatz.site_count
        * (oracle.compute_energy_and_variance(above)[0] - oracle.compute_energy_and_variance(below)[0])
        / 2e-5
    )
    summed = FullSumGradient(ansatz, Workers(1)).compute_gradient(parameters).linear_system
    assert -summed.force @ direction == pytest.approx(slope, rel=1e-4, abs=1e-6)
    assert direction @ summed.matrix @ direction == pytest.approx(
        np.linalg.norm((above - below) / 2e-5) ** 2, rel=1e-4, abs=1e-6
    )

    task = SamplingTask(Sampler(ansatz), Wavefunction(ansatz, parameters, True), [None] * 4, 20_000, 0, 0.0, Workers(1))
    sampled = estimate_gradient(task).linear_system
    for found, expected in ((sampled.force, summed.force), (sampled.metric_diagonal, summed.metric_diagonal)):
        assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected) + 1e-7


@pytest.mark.parametrize("solver", ["sample_space", "conjugate_gradient"])
def test_all_solvers_give_the_same_direction(solver):
    def solve_with(name):
        ansatz = build_ansatz(PAIRS, f"optimize.solver={name}", 'projection.momentum=["pi/2"]')
        state = Wavefunction(ansatz, ansatz.create_initial_parameters(), True)
        system = estimate_gradient(
            SamplingTask(Sampler(ansatz), state, [None] * 2, 60, 0, 0.0, Workers(1))
        ).linear_system
        return system.solve(np.full(ansatz.parameter_count, 0.05), 0.1 * np.cos(np.arange(ansatz.parameter_count)))

    expected = solve_with("parameter_space")
    np.testing.assert_allclose(solve_with(solver), expected, atol=5e-3 * np.abs(expected).max())  # CG stops early


@pytest.mark.parametrize("case", sorted(path.stem for path in CASES_DIRECTORY.glob("*.toml")))
def test_pair_amplitudes_reproduce_every_mean_field(case):
    text = (CASES_DIRECTORY / f"{case}.toml").read_text()
    plain, paired = build_ansatz(text), build_ansatz(text + "\n[pair_product]\n")
    noisy = paired.create_initial_parameters()
    expected = compute_vector(plain, plain.create_initial_parameters())
    assert abs(
        np.vdot(expected, compute_vector(paired, noisy | {"pair_product": paired.pair_product.start}))
    ) == pytest.approx(1, abs=1e-9)
    assert 0.98 < abs(np.vdot(expected, compute_vector(paired, noisy))) < 1 - 1e-6


@pytest.mark.parametrize(
    ("text", "expected", "term_count"),
    [
        (RING + '[mean_field]\nansatz = "fermi_sea"\n', ((0.0,), "even"), 4),
        (RING.replace("[8]", "[10]") + '[mean_field]\nansatz = "fermi_sea"\n', (("pi",), "even"), 4),
        (
            RING.replace("[8]", "[10]")
            + '[mean_field]\nansatz = "fermi_sea"\nfield.h = { value = 9, q = ["pi"], axis = "z" }\n',
            (("pi",), "even"),
            8,
        ),
    ],
)
def test_the_automatic_sector_is_that_of_the_ground_state(text, expected, term_count):
    """A Heisenberg ring of 4n sites has momentum 0, and one of 4n + 2 sites has pi (Marshall's sign rule)."""
    ansatz = build_ansatz(text + "[projection]\n")
    assert (ansatz.spec.projection.momentum, ansatz.spec.projection.spin_parity) == expected
    assert len(ansatz.terms.images) == term_count


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            RING + '[mean_field]\nansatz = "fermi_sea"\n[projection]\nmomentum = ["pi"]\n',
            r"annihilates.*weight in: momentum \[0\]",
        ),
        (DIMERIZED + '[projection]\nmomentum = ["pi/4"]\n[pair_product]\ncell = [4]\n', "annihilates"),
        (DIMERIZED + "[projection]\nmomentum = [1]\n", "has no momentum"),
        (DIMERIZED + "[pair_product]\ncell = [2]\n", r"pair_product.cell: .* do not repeat with \[2\]"),
        (DIMERIZED + "[pair_product]\ncell = [3]\n", r"pair_product.cell: \[3\] does not tile"),
        (RING + "[pair_product]\n", r"pair_product: needs a \[mean_field\]"),
        (
            (CASES_DIRECTORY / "chain_general.toml").read_text() + "[pair_product]\ncomplex = false\n",
            "pair_product.complex",
        ),
    ],
)
def test_impossible_requests_are_refused_by_key(text, message):
    with pytest.raises(InputError, match=message):
        build_ansatz(text).create_initial_parameters()


def test_a_field_fixed_at_zero_leaves_a_real_determinant():
    with_field = build_ansatz(PAIRS, 'mean_field.field.h={value=0,fixed=true,q=["pi/2"]}')
    assert not with_field.pair_product.is_pfaffian and not with_field.pair_product.is_complex
    np.testing.assert_array_equal(with_field.pair_product.start, build_ansatz(PAIRS).pair_product.start)
