"""Signals and time limits, mostly in subprocesses."""

import json
import random
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.command import (
    count_saved_steps,
    invoke_cli,
    invoke_expecting_error,
    invoke_json,
    read_checkpoint_arrays,
    run_process,
    start_process,
    wait_for_process,
    wait_until,
)

RUN_DIRECTORY = Path("runs/tiny")
FREQUENT_SAVES = "--set=job.checkpoint_every=0.05s"
MANY_STEPS = "--set=optimize.steps=1000000"

# The fourth step never returns and never checks the stop flag, like a compilation or a large solve.
BLOCKING_PROGRAM = """
import pathlib, time
from ngvmc_cli.cli.main import main
from ngvmc_cli.cli import signals
from ngvmc_cli.optimization.optimizer import Optimizer
step, signals._GRACE_PERIOD_SECONDS = Optimizer.run_step, 0.2
def stuck(self):
    if self.step_count == 3:
        pathlib.Path("stuck").touch()
        __import__("hashlib").pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
    time.sleep(0.3 * (self.step_count == 2))
    return step(self)
Optimizer.run_step = stuck
main()
"""


def get_run_state():
    return json.loads(invoke_cli("status", RUN_DIRECTORY, "--json").stdout)["runs"][0]["state"]


@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, *(pytest.param(number, marks=pytest.mark.slow) for number in (signal.SIGUSR1, signal.SIGINT))],
    ids=lambda number: number.name,
)
def test_signal_saves_and_exits_with_75(input_path, reference_run_directory, number):
    with start_process("optimize", input_path, MANY_STEPS, "--threads=1", "--json") as process:
        while "step 1 " not in (line := process.stderr.readline()):
            assert line
        process.send_signal(number)
        output, errors = wait_for_process(process, 75)
    assert output == "" and f"Stopped: {number.name}" in errors
    assert count_saved_steps(RUN_DIRECTORY) > 0 and get_run_state() == "stopped"


@pytest.mark.slow
def test_signal_interrupts_a_long_step(input_path, reference_run_directory):
    with start_process("optimize", input_path, "--set=sampling.samples=1000000000", "--threads=2") as process:
        wait_until(lambda: (RUN_DIRECTORY / "checkpoint.h5").exists() or process.poll())
        time.sleep(0.3)
        process.terminate()
        wait_for_process(process, 75)
    assert count_saved_steps(RUN_DIRECTORY) == 0


def test_uninterruptible_step_is_terminated_and_repeated(input_path, reference_run_directory):
    with start_process(
        "optimize", input_path, "--threads=1", program=[sys.executable, "-c", BLOCKING_PROGRAM]
    ) as process:
        wait_until(lambda: Path("stuck").exists() or process.poll())
        process.terminate()
        wait_for_process(process, 75)
    assert count_saved_steps(RUN_DIRECTORY) == 3
    invoke_json("optimize", input_path)
    assert read_checkpoint_arrays(RUN_DIRECTORY) == read_checkpoint_arrays(reference_run_directory)


def test_time_limit_stops_run_and_creates_stop_file(input_path, reference_run_directory, monkeypatch):
    monkeypatch.setenv("NGVMC_STOP_FILE", "stopped")
    assert (
        "time limit"
        in invoke_cli("optimize", input_path, MANY_STEPS, "--threads=1", "--time-limit=1.5s", status=75).stderr
    )
    assert count_saved_steps(RUN_DIRECTORY) > 0 and Path("stopped").exists()


def test_time_limit_before_first_step_is_an_error_without_requeue(input_path, reference_run_directory, monkeypatch):
    monkeypatch.setenv("NGVMC_STOP_FILE", "stopped")
    message = invoke_expecting_error(
        "optimize", input_path, "--set=sampling.samples=1000000000", "--time-limit=0.2s", status=1
    )
    assert "too short for one step" in message and not Path("stopped").exists()


@pytest.mark.slow
def test_running_job_can_be_measured_and_killed_job_releases_lock(input_path, reference_run_directory):
    with start_process("optimize", input_path, MANY_STEPS, FREQUENT_SAVES, "--threads=1") as process:
        wait_until(lambda: count_saved_steps(RUN_DIRECTORY) or process.poll())
        assert get_run_state() == "running"
        assert "has not finished" in invoke_json("measure", RUN_DIRECTORY, "--samples=1000")["warnings"][0]
        process.kill()
        wait_for_process(process, -signal.SIGKILL)
    assert get_run_state() == "stopped"
    steps = count_saved_steps(RUN_DIRECTORY) + 2
    assert invoke_json("optimize", input_path, f"--set=optimize.steps={steps}")["steps"] == steps


@pytest.mark.slow
def test_run_is_bit_identical_after_thirty_random_kills(input_path):
    """The run saves after every step, so that many of the kills land inside a write."""
    command = ["optimize", input_path, "--set=optimize.steps=2000"]
    expected = invoke_json(*command, "--out=whole")
    generator, step_counts = random.Random(4), [0]
    for _ in range(30):
        with start_process(*command, "--set=job.checkpoint_every=0.000001s", "--threads=1") as process:
            if generator.random() < 0.8:  # the others are killed during start-up
                wait_until(lambda: count_saved_steps(RUN_DIRECTORY) > step_counts[-1] or process.poll())
            time.sleep(generator.uniform(0, 0.3))
            process.kill()
            wait_for_process(process, -signal.SIGKILL)
        step_counts.append(count_saved_steps(RUN_DIRECTORY))
    assert step_counts == sorted(step_counts) and len(set(step_counts)) > 15
    output, _ = run_process(*command, "--threads=1", "--json")
    assert (
        read_checkpoint_arrays(RUN_DIRECTORY) == read_checkpoint_arrays(Path("whole"))
        and json.loads(output)["energy"] == expected["energy"]
    )
    assert not list(RUN_DIRECTORY.glob(".*.tmp"))
