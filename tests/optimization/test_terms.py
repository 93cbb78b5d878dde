"""Forces of Hamiltonians beyond XXZ exchange, against finite differences of the oracle's energy."""

import numpy as np
import pytest

from ngvmc_cli.backends.cpu.wavefunction import Wavefunction
from ngvmc_cli.optimization.full_sum_gradient import FullSumGradient
from ngvmc_cli.optimization.gradient import estimate_gradient
from ngvmc_cli.optimization.lanczos_gradient import estimate_lanczos_gradient
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.sampler import Sampler
from ngvmc_cli.sampling.task import SamplingTask
from ngvmc_cli.spec.reader import parse_input
from ngvmc_cli.states.ansatz import Ansatz
from tests.backends.test_factors import compute_full_vector
from tests.families import perturb_parameters
from tests.inputs import EXAMPLES_DIRECTORY
from tests.measurement.test_lanczos import krylov_state
from tests.measurements import build_ansatz
from tests.oracle import Oracle, compute_expectation
from tests.sampling.test_terms import DIMERS, STATES, make_random_model_toml

pytestmark = pytest.mark.slow

REAL_STATE = DIMERS + "hopping.u = { value = 0.7, bonds = [{ vector = [1], pattern = [0, 1] }] }\n"
INPUTS = {
    "complex state": make_random_model_toml("none") + STATES["Pfaffian"],
    "real state": make_random_model_toml("sz") + REAL_STATE,
    "projected state": make_random_model_toml("parity", pattern=[1])
    + STATES["Pfaffian"]
    + "[projection]\nmomentum = [0]\n",
}


@pytest.mark.parametrize("lanczos", [0, 1])
@pytest.mark.parametrize("name", INPUTS)
def test_force_matches_finite_differences(name, lanczos):
    (ansatz, point), oracle = perturb_parameters(build_ansatz(INPUTS[name])), Oracle(INPUTS[name])

    def compute_energy(vector):
        psi = compute_full_vector(ansatz, oracle, ansatz.from_vector(vector))
        return compute_expectation(oracle.hamiltonian, krylov_state(oracle, psi, lanczos))

    steps, energy = 1e-5 * np.eye(len(point)), compute_energy(point)
    force = np.array([compute_energy(point - step) - compute_energy(point + step) for step in steps]) / 2e-5
    parameters = ansatz.from_vector(point)
    if not lanczos:
        exact = FullSumGradient(ansatz, Workers(1)).compute_gradient(parameters)
        np.testing.assert_allclose(exact.linear_system.force, force, atol=1e-6)
    state, sample_count = Wavefunction(ansatz, parameters, derivatives=True), 3000 if lanczos else 100_000
    task = SamplingTask(Sampler(ansatz, lanczos + 1), state, [None] * 12, sample_count, 0, energy, Workers(1))
    estimate = (estimate_lanczos_gradient if lanczos else estimate_gradient)(task)
    assert abs(estimate.energy - energy) < 4 * estimate.error
    assert np.linalg.norm(estimate.linear_system.force - force) < (0.25 if lanczos else 0.08) * np.linalg.norm(force)


def test_single_precision_pivots_at_zeros_of_a_large_state_stay_finite():
    """Heisenberg exchange reaches the zeros of Kitaev's state. There a ratio is rounding noise, as is its pivot."""
    text = (EXAMPLES_DIRECTORY / "kitaev_field.toml").read_text()
    spec = parse_input(text, ["lattice.size=[8,6]", "model.j1=1"], ["model.kitaev", "model.magnetic_field"])
    ansatz = Ansatz(spec)
    state = Wavefunction(ansatz, ansatz.create_initial_parameters(), derivatives=True)
    estimate = estimate_gradient(SamplingTask(Sampler(ansatz), state, [None] * 12, 12_000, 0, 0.0, Workers(1)))
    assert np.isfinite(estimate.linear_system.force).all()
    assert estimate.energy / 96 == pytest.approx(1.5 * 0.1312, abs=4 * estimate.error / 96 + 5e-4)  # Baskaran 2007
