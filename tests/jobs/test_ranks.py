"""Threads and real MPI ranks."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from ngvmc_cli.optimization.optimizer import Optimizer
from ngvmc_cli.storage.checkpoint import read_checkpoint
from tests.command import (
    count_saved_steps,
    invoke_cli,
    invoke_json,
    run_process,
    start_process,
    stop_at_call,
    wait_for_process,
    wait_until,
)

RUN_DIRECTORY = Path("runs/tiny")

FAILING_PROGRAM = """
import os
from ngvmc_cli.cli.main import main
from ngvmc_cli.errors import RunError
from ngvmc_cli.optimization.optimizer import Optimizer
def fail(self):
    raise {error}("only here")
if os.environ["PMI_RANK"] == "1":
    Optimizer.run_step = fail
main()
"""


def assert_same_run(directory, reference, tolerance=1e-7):
    actual, expected = read_checkpoint(directory), read_checkpoint(reference)
    np.testing.assert_array_equal(actual.history["acceptance"], expected.history["acceptance"])
    np.testing.assert_allclose(actual.history["energy"], expected.history["energy"], rtol=0, atol=tolerance)
    for name, values in expected.parameters.items():
        np.testing.assert_allclose(actual.parameters[name], values, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("ranks", "threads"), [(2, 1), (3, 1)])
@pytest.mark.slow
def test_samples_are_independent_of_rank_and_thread_counts(input_path, reference_run_directory, ranks, threads):
    output, errors = run_process("optimize", input_path, f"--threads={threads}", "--json", ranks=ranks)
    assert_same_run(RUN_DIRECTORY, reference_run_directory)
    expected = json.loads((reference_run_directory / "optimize.json").read_text())
    assert json.loads(output)["energy"]["mean"] == pytest.approx(expected["energy"]["mean"], abs=1e-7)
    assert errors.count("Finished") == 1


def test_two_threads_match_one(input_path, reference_run_directory):
    invoke_cli("optimize", input_path, "--threads=2")
    assert_same_run(RUN_DIRECTORY, reference_run_directory)


def test_run_continues_on_another_number_of_ranks(input_path, reference_run_directory, monkeypatch):
    stop_at_call(monkeypatch, Optimizer, "run_step", 5)
    invoke_cli("optimize", input_path, "--threads=1", status=75)
    run_process("optimize", input_path, ranks=2)
    assert_same_run(RUN_DIRECTORY, reference_run_directory)


@pytest.mark.slow
def test_lanczos_optimization_resumes_on_two_ranks(input_path, monkeypatch):
    overrides = "--set=optimize.lanczos=1", "--set=optimize.steps=4", "--set=sampling.samples=48"
    assert invoke_json("optimize", input_path, *overrides, "--out=alone")["lanczos"][0]["steps"] == 1
    stop_at_call(monkeypatch, Optimizer, "run_step", 2)
    invoke_cli("optimize", input_path, *overrides, "--threads=1", status=75)
    run_process("optimize", input_path, *overrides, "--json", ranks=2)
    assert_same_run(RUN_DIRECTORY, Path("alone"))


@pytest.mark.slow
def test_parallel_measurement_matches_serial(finished_run_directory):
    serial_report = invoke_json("measure", finished_run_directory, "--samples=4000", "--out=alone")
    parallel_report = json.loads(run_process("measure", finished_run_directory, "--samples=4000", "--json", ranks=2)[0])
    for key in ("energy", "order_parameter"):
        assert parallel_report[key]["mean"] == pytest.approx(serial_report[key]["mean"], abs=1e-9)


@pytest.mark.slow
def test_signal_to_one_rank_stops_all(input_path, reference_run_directory):
    with start_process(
        "optimize", input_path, "--set=optimize.steps=1000000", "--set=job.checkpoint_every=0.05s", ranks=2
    ) as process:
        wait_until(lambda: count_saved_steps(RUN_DIRECTORY) or process.poll())
        children = psutil.Process(process.pid).children(recursive=True)
        next(child for child in children if child.environ().get("PMI_RANK") == "1").send_signal(signal.SIGUSR1)
        assert wait_for_process(process, 75)[1].count("Stopped") == 1


@pytest.mark.parametrize("error", ["RunError", pytest.param("ZeroDivisionError", marks=pytest.mark.slow)])
def test_error_on_one_rank_aborts_all(input_path, reference_run_directory, error):
    _, errors = run_process(
        "optimize", input_path, ranks=2, program=[sys.executable, "-c", FAILING_PROGRAM.format(error=error)], status=1
    )
    assert "Rank 1: Error: " in errors and "only here" in errors


@pytest.mark.slow
def test_error_on_all_ranks_is_printed_once(input_path):
    _, errors = run_process("optimize", input_path, "--set=lattice.sise=4", ranks=2, status=2)
    assert len(errors.splitlines()) == 1 and "lattice.sise" in errors


@pytest.mark.parametrize(
    "variable", ["OMPI_COMM_WORLD_SIZE", pytest.param("SLURM_STEP_NUM_TASKS", marks=pytest.mark.slow)]
)
def test_mismatched_launcher_is_rejected(input_path, variable):
    _, errors = run_process("optimize", input_path, env=os.environ | {variable: "4"}, status=2)
    assert f"started 4 tasks ({variable}), but MPI sees 1" in errors and not RUN_DIRECTORY.exists()
