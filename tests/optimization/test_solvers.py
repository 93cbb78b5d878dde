"""The force and S: summed against finite differences, sampled against summed, and solved in three ways."""

import numpy as np
import pytest

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.exact.full_sum import compute_state_vector
from ngvmc_cli.exact.state_vector import SpinBasis
from ngvmc_cli.optimization.covariance import DerivativeSums, merge_sums
from ngvmc_cli.optimization.full_sum_gradient import FullSumGradient
from ngvmc_cli.optimization.gradient import estimate_gradient
from ngvmc_cli.optimization.jacobian import Jacobian, WeightedPart
from ngvmc_cli.optimization.solvers import ConjugateGradientSolver, ParameterSpaceSolver, SampleSpaceSolver
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.sampler import Sampler
from ngvmc_cli.sampling.task import SamplingTask
from tests.families import FAMILIES, build_perturbed_ansatz
from tests.measurements import build_ansatz
from tests.oracle import Oracle
from tests.reports import make_model_toml

# (family, *overrides). The quick cases share their sampling kernels with the rest of the suite.
COMPLEX_STATE = ("angle, real RBM with full symmetry", "correlator.rbm.complex=true", "correlator.jastrow={}")
SAMPLED_STATES = [
    pytest.param(COMPLEX_STATE, id="angle, Jastrow, complex RBM"),
    pytest.param(("paired, complex RBM", "correlator.rbm.complex=false"), id="paired, real RBM"),
    *(
        pytest.param((name,), id=name, marks=() if name.startswith(("product", "Ising")) else pytest.mark.slow)
        for name in FAMILIES
    ),
]


def compute_exact_system(ansatz, vector):
    return FullSumGradient(ansatz, Workers(1)).compute_gradient(ansatz.from_vector(vector)).linear_system


def sample_gradient(family, samples, solver, *limit):
    ansatz, vector = build_perturbed_ansatz(*family, f"optimize.solver={solver}")
    state = Wavefunction(ansatz, ansatz.from_vector(vector), derivatives=True)
    return estimate_gradient(SamplingTask(Sampler(ansatz), state, [None] * 4, samples, 0, 0.0, Workers(1)), *limit)


def sample_system(family, samples, solver):
    return sample_gradient(family, samples, solver).linear_system


@pytest.mark.parametrize("family", FAMILIES)
def test_the_summed_force_and_metric_match_finite_differences(family):
    (ansatz, vector), oracle = build_perturbed_ansatz(family), Oracle(FAMILIES[family])

    def compute_state(point):
        return oracle.embed_vector(
            compute_state_vector(ansatz, ansatz.from_vector(point), SpinBasis(ansatz.system), Workers(1))
        )

    psi, force, tangents = compute_state(vector), [], []
    for step in 1e-5 * np.eye(len(vector)):
        above, below = (
            side / np.sign(np.vdot(psi, side)) for side in (compute_state(vector + step), compute_state(vector - step))
        )
        force.append(
            8 * (oracle.compute_energy_and_variance(below)[0] - oracle.compute_energy_and_variance(above)[0]) / 2e-5
        )
        tangents.append((above - below) / 2e-5)
    linear_system, tangents = compute_exact_system(ansatz, vector), np.array(tangents)
    np.testing.assert_allclose(linear_system.force, force, atol=1e-6)
    np.testing.assert_allclose(linear_system.matrix, (tangents.conj() @ tangents.T).real, atol=1e-6)
    assert np.abs(force).max() > 0.1


@pytest.mark.parametrize("family", SAMPLED_STATES)
def test_the_sampled_force_and_metric_approach_the_summed_ones(family):
    exact, sampled = (
        compute_exact_system(*build_perturbed_ansatz(*family)),
        sample_system(family, 200_000, "parameter_space"),
    )
    scale = np.sqrt(exact.metric_diagonal) + 1e-2
    assert np.abs((sampled.matrix - exact.matrix) / np.outer(scale, scale)).max() < 0.05
    assert np.abs((sampled.force - exact.force) / scale).max() < 0.04


@pytest.mark.parametrize("solver", ["sample_space", "conjugate_gradient"])
@pytest.mark.parametrize("family", SAMPLED_STATES)
def test_the_solvers_agree_on_the_same_samples(family, solver):
    direct, other = (sample_system(family, 200, name) for name in ("parameter_space", solver))
    prior = np.random.default_rng(0).normal(size=len(direct.force))
    damping = np.full(len(prior), 0.05)
    np.testing.assert_allclose(other.force, direct.force, atol=1e-4)
    np.testing.assert_allclose(other.metric_diagonal, direct.metric_diagonal, atol=1e-4)
    np.testing.assert_allclose(other.apply_metric(prior), direct.apply_metric(prior), atol=1e-3)
    expected = np.linalg.solve(direct.matrix + np.diag(damping), direct.force + damping * prior)
    for linear_system in (direct, other):
        np.testing.assert_allclose(linear_system.solve(damping, prior), expected, atol=1e-2 * np.abs(expected).max())


def create_linear_system(solver, ansatz, parts):
    """`parts` are (O, local energies, weights), and O is overwritten."""
    if solver is not ParameterSpaceSolver:
        return solver(ansatz, [WeightedPart(Jacobian.from_matrix(o), e, w) for o, e, w in parts], Workers(1))
    groups = [DerivativeSums() for _ in parts]
    terms = [sums.add_samples(o.real, o.imag, e, w, True) for sums, (o, e, w) in zip(groups, parts, strict=True)]
    return ParameterSpaceSolver(ansatz, *merge_sums(groups, np.sum(terms, axis=0, dtype=float)), Workers(1))


@pytest.mark.parametrize("solver", [ParameterSpaceSolver, SampleSpaceSolver, ConjugateGradientSolver])
@pytest.mark.parametrize("seed", range(3))
def test_solvers_match_the_dense_formula_for_weights_over_twenty_decades(solver, seed):
    """A dense complex Jacobian in single precision. As near a node, O and E grow as 1 / sqrt(weight)."""
    ansatz, rng = build_ansatz(FAMILIES["paired, complex RBM"]), np.random.default_rng(seed)
    weights = 10.0 ** rng.uniform(-20, 0, 90)
    values = rng.normal(size=(ansatz.row_count + 1, 90, 2)) @ [1, 1j] / np.sqrt(weights) + 30
    derivatives, energies = values[:-1].astype(np.complex64), values[-1]
    rows = np.vstack([derivatives, 1j * derivatives[ansatz.first_complex_row :]]).astype(complex)
    probabilities = weights / weights.sum()
    rows -= (rows @ probabilities)[:, None]
    metric = (rows.conj() * probabilities @ rows.T).real
    force = -2 * (rows.conj() @ (probabilities * energies)).real
    damping, prior = ansatz.expand_rows_to_parameters(rng.uniform(1, 5, ansatz.row_count)), rng.normal(size=len(force))
    expected = np.linalg.solve(metric + np.diag(damping), force + damping * prior)

    parts = [(derivatives[:, k].copy(), energies[k], 7 * weights[k]) for k in np.split(np.arange(90), [20, 65])]
    linear_system = create_linear_system(solver, ansatz, parts)
    np.testing.assert_allclose(linear_system.force, force, atol=1e-4 * np.abs(force).max())
    np.testing.assert_allclose(linear_system.metric_diagonal, metric.diagonal(), rtol=1e-4)
    np.testing.assert_allclose(
        linear_system.apply_metric(prior), metric @ prior, atol=1e-4 * np.abs(metric @ prior).max()
    )
    np.testing.assert_allclose(linear_system.solve(damping, prior), expected, atol=2e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("solver", "samples"), [("parameter_space", 60_000), ("conjugate_gradient", 60_000), ("sample_space", 6000)]
)
@pytest.mark.parametrize("hopping", [0.05, 1e-3])
def test_force_and_metric_near_a_dimer_state_match_the_full_sum(hopping, solver, samples):
    """|psi|^2 puts a weight of order hopping^2 on configurations that carry most of the force on that hopping."""
    text = make_model_toml("chain", [8], "j2 = 0.3") + (
        "[mean_field.hopping]\na = { value = 1, fixed = true, bonds = [{ vector = [1], pattern = [1, 0] }] }\n"
        f"b = {{ value = {hopping}, bonds = [{{ vector = [1], pattern = [0, 1] }}] }}\n"
        "c = { value = 0.01, bonds = [{ vector = [3], pattern = [0, 1] }] }\n"
    )
    ansatz = build_ansatz(text, f"optimize.solver={solver}")
    parameters = ansatz.create_initial_parameters()
    exact, state = (
        FullSumGradient(ansatz, Workers(1)).compute_gradient(parameters),
        Wavefunction(ansatz, parameters, derivatives=True),
    )
    estimate = estimate_gradient(
        SamplingTask(Sampler(ansatz), state, [None] * 12, samples, 0, exact.energy, Workers(1))
    )
    tolerance = 15 / np.sqrt(samples)
    assert abs(estimate.energy - exact.energy) < 4 * estimate.error
    assert estimate.variance == pytest.approx(exact.variance, rel=tolerance)
    np.testing.assert_allclose(
        estimate.linear_system.force,
        exact.linear_system.force,
        atol=tolerance * np.abs(exact.linear_system.force).max(),
    )
    np.testing.assert_allclose(
        estimate.linear_system.metric_diagonal, exact.linear_system.metric_diagonal, rtol=tolerance
    )


def test_clipping_bounds_the_force_and_preserves_the_energy():
    """By Cauchy and Schwarz, |f| <= 2 limit sqrt(S) for each parameter."""
    family, limit = COMPLEX_STATE, 0.05
    plain = sample_gradient(family, 2000, "parameter_space")
    clipped, other = (
        sample_gradient(family, 2000, solver, limit) for solver in ("parameter_space", "conjugate_gradient")
    )
    assert (clipped.energy, clipped.error, clipped.variance) == (plain.energy, plain.error, plain.variance)
    bound = 2 * limit * np.sqrt(plain.linear_system.metric_diagonal) + 1e-9
    assert np.all(np.abs(clipped.linear_system.force) < bound) and np.any(np.abs(plain.linear_system.force) > bound)
    np.testing.assert_allclose(other.linear_system.force, clipped.linear_system.force, atol=1e-6)
