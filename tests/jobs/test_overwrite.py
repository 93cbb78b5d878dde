"""--overwrite deletes nothing before its replacement has finished, and the same command continues."""

import os
import shutil
from pathlib import Path

import pytest

from ngvmc_cli.errors import RunError
from ngvmc_cli.measurement.measurement import Measurement
from ngvmc_cli.optimization.optimizer import Optimizer
from ngvmc_cli.storage.checkpoint import read_checkpoint
from tests.command import (
    count_saved_steps,
    invoke_cli,
    invoke_expecting_error,
    invoke_json,
    read_checkpoint_arrays,
    stop_at_call,
)

SCAN = ["scan", "tiny.toml", "--vary=sampling.seed=1,2", "--samples=500", "--set=optimize.steps=4", "--out=scan"]
OPTIMIZE = ["optimize", "tiny.toml"]


def read_files(directory):
    """Every file but locks, markers and job scripts, by its relative path."""
    paths = (path for path in Path(directory).rglob("*") if path.suffix in (".h5", ".json", ".csv"))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def run_interrupted(monkeypatch, command, owner, method_name, call_index):
    with monkeypatch.context() as patch:
        stop_at_call(patch, owner, method_name, call_index)
        return invoke_cli(*command, "--threads=1", status=75)


def count_steps(monkeypatch, command):
    step, calls = Optimizer.run_step, []
    with monkeypatch.context() as patch:
        patch.setattr(Optimizer, "run_step", lambda self: calls.append(None) or step(self))
        invoke_json(*command)
    return len(calls)


def fail_at_step(monkeypatch, step_index):
    step = Optimizer.run_step

    def failing_step(self):
        if self.step_count == step_index:
            raise RunError("the chains froze")
        return step(self)

    monkeypatch.setattr(Optimizer, "run_step", failing_step)


@pytest.mark.parametrize("last_options", [["--overwrite"], []])
def test_retry_loop_of_optimize_finishes(finished_run_directory, reference_run_directory, monkeypatch, last_options):
    old_files, command = read_files(finished_run_directory), [*OPTIMIZE, "--overwrite"]
    for expected_steps in (3, 6):
        run_interrupted(monkeypatch, command, Optimizer, "run_step", 4)
        assert (
            count_saved_steps(finished_run_directory) == expected_steps
            and read_files(finished_run_directory / ".replaced/1") == old_files
        )
    run_interrupted(monkeypatch, command, Measurement, "advance", 1)
    assert count_steps(monkeypatch, [*OPTIMIZE, *last_options]) == 0
    assert (
        read_checkpoint_arrays(finished_run_directory) == read_checkpoint_arrays(reference_run_directory)
        and not (finished_run_directory / ".replaced").exists()
    )
    assert count_steps(monkeypatch, command) == 10


def test_overwrite_replaces_an_unfinished_run_that_it_did_not_start(input_path, monkeypatch):
    run_interrupted(monkeypatch, OPTIMIZE, Optimizer, "run_step", 4)
    run_interrupted(monkeypatch, [*OPTIMIZE, "--overwrite"], Optimizer, "run_step", 3)
    assert count_saved_steps(Path("runs/tiny")) == 2
    assert count_steps(monkeypatch, [*OPTIMIZE, "--overwrite", "--set=model.j2=0.3"]) == 10


def test_retry_loop_of_scan_finishes(input_path, monkeypatch):
    invoke_json(*SCAN, "--set=model.j2=0.3")
    command = [*SCAN, "--overwrite"]
    for _ in range(2):
        run_interrupted(monkeypatch, command, Optimizer, "run_step", 4)
    assert read_checkpoint("scan/sampling.seed=2/.replaced/1").spec.model.shells[2] == 0.3
    assert count_steps(monkeypatch, command) == 2
    assert not list(Path("scan").glob("*/.replaced"))
    assert count_steps(monkeypatch, command) == 8


@pytest.mark.parametrize("command", [OPTIMIZE, SCAN], ids=["optimize", "scan"])
def test_replacement_without_a_step_restores_the_old_run(input_path, monkeypatch, command):
    invoke_json(*command)
    old_files = read_files(".")
    stopped = run_interrupted(monkeypatch, [*command, "--overwrite"], Optimizer, "run_step", 1)
    assert "nothing new is saved" in stopped.stderr and read_files(".") == old_files
    fail_at_step(monkeypatch, 0)
    invoke_cli(*command, "--overwrite", status=1)
    assert read_files(".") == old_files


def test_failed_replacement_keeps_the_backup(finished_run_directory, monkeypatch):
    old_files = read_files(finished_run_directory)
    fail_at_step(monkeypatch, 3)
    for _ in range(2):
        assert "Continuing" not in invoke_cli(*OPTIMIZE, "--overwrite", status=1).stderr
        assert read_files(finished_run_directory / ".replaced/1") == old_files


@pytest.mark.parametrize("option", ["--full-sum", "--set=optimize.full_sum=true"])
def test_scan_rejects_a_full_sum_before_it_moves_a_run(input_path, option):
    invoke_json(*SCAN)
    old_files = read_files("scan")
    assert "38 sites" in invoke_expecting_error(*SCAN, "--overwrite", "--set=lattice.size=[38]", option)
    assert read_files("scan") == old_files


def test_results_of_other_states_in_the_directory_survive(finished_run_directory):
    shutil.copytree(finished_run_directory, "source")
    foreign = ["energy", "source", "--samples=500", "--out=target"]
    invoke_json(*foreign)
    old_files = read_files("target")
    for _ in range(2):
        invoke_json(*OPTIMIZE, "--set=optimize.steps=0", "--out=target", "--overwrite")
        invoke_json("energy", "target", "--samples=500")
    assert set(old_files.values()) <= set(read_files("target").values())


def test_rejected_submission_restores_the_run(finished_run_directory, input_path, monkeypatch):
    sbatch, old_files = input_path.with_name("sbatch"), read_files(finished_run_directory)
    monkeypatch.setenv("PATH", str(input_path.parent), prepend=os.pathsep)
    sbatch.write_text("#!/bin/sh\necho 'invalid partition' >&2; exit 1\n")
    sbatch.chmod(0o755)
    command = ["submit", input_path, "--scheduler=slurm", "--overwrite"]
    assert "invalid partition" in invoke_expecting_error(*command, status=1)
    assert read_files(finished_run_directory) == old_files

    sbatch.write_text("#!/bin/sh\necho 42\n")
    invoke_cli(*command)
    assert read_files(finished_run_directory / ".replaced/1") == old_files
    assert count_steps(monkeypatch, OPTIMIZE) == 10 and not (finished_run_directory / ".replaced").exists()
