"""Every shipped example optimises."""

import numpy as np
import pytest

from ngvmc_cli.optimization.optimizer import Optimizer
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.spec.reader import read_input
from ngvmc_cli.states.ansatz import Ansatz
from tests.command import invoke_json
from tests.inputs import EXAMPLES_DIRECTORY

PATHS = sorted(EXAMPLES_DIRECTORY.glob("*.toml"))
each_example = pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)


@each_example
def test_an_example_takes_optimization_steps(path):
    ansatz = Ansatz(read_input(path, ["sampling.samples=128", "sampling.chains=2"]))
    optimizer = Optimizer(ansatz, Workers(1))
    initial_vector = ansatz.to_vector(optimizer.parameters)
    records = [optimizer.run_step() for _ in range(2)]
    final_vector = ansatz.to_vector(optimizer.parameters)
    assert all(np.isfinite(record.energy) and record.acceptance > 0 and not record.is_rolled_back for record in records)
    assert np.isfinite(final_vector).all() and not np.array_equal(final_vector, initial_vector)


@pytest.mark.slow
@each_example
@pytest.mark.parametrize("seed", [1, 2, 5, 7, 10])
def test_an_example_completes_without_raising_the_energy(path, seed, tmp_path):
    seed_option = f"--set=sampling.seed={seed}"
    initial = invoke_json("energy", path, seed_option, "--samples=20000")["energy"]
    final = invoke_json("optimize", path, seed_option, "--out", tmp_path / "run")["energy"]
    assert final["mean"] < initial["mean"] + 3 * np.hypot(final["error"], initial["error"])
