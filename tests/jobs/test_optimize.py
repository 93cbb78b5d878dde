"""Resuming, extending, rejecting, replacing and warm-starting runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ngvmc_cli.errors import RunError
from ngvmc_cli.measurement.measurement import Measurement
from ngvmc_cli.optimization.optimizer import Optimizer
from ngvmc_cli.storage.checkpoint import read_checkpoint
from ngvmc_cli.storage.files import lock_directory
from tests.command import (
    MINIMAL_INPUT,
    count_saved_steps,
    invoke_cli,
    invoke_expecting_error,
    invoke_json,
    read_checkpoint_arrays,
    stop_at_call,
    write_minimal_input,
)

STAGES = MINIMAL_INPUT.replace("steps = 10", '[[optimize.stage]]\nsteps = 3\nsamples = 128\nfrozen = ["rbm"]')


def read_final_energy(directory):
    return json.loads((directory / "optimize.json").read_text())["energy"]


def test_final_energy_matches_saved_state(finished_run_directory, input_path):
    final_report = invoke_json("optimize", input_path)
    full_sum = invoke_json("energy", finished_run_directory, "--full-sum")["energy"]
    assert final_report["energy"] == read_final_energy(finished_run_directory)
    assert abs(final_report["energy"]["mean"] - full_sum["mean"]) < 4 * final_report["energy"]["error"]
    assert final_report["steps"] == 10 and final_report["stop_reason"]
    assert final_report["exact_energy"] < full_sum["mean"] and "v_score" in final_report


@pytest.mark.parametrize(
    ("owner", "method", "call"), [(Optimizer, "run_step", 1), (Optimizer, "run_step", 9), (Measurement, "advance", 1)]
)
def test_resumed_run_is_bit_identical(input_path, reference_run_directory, monkeypatch, owner, method, call):
    stop_at_call(monkeypatch, owner, method, call)
    assert invoke_cli("optimize", input_path, "--threads=1", "--json", status=75).stdout == ""
    (status,) = json.loads(invoke_cli("status", "runs/tiny", "--json").stdout)["runs"]
    assert (status["state"], status["steps"]) == (("stopped", call - 1) if owner is Optimizer else ("finished", 10))
    invoke_json("optimize", input_path)
    assert read_checkpoint_arrays(Path("runs/tiny")) == read_checkpoint_arrays(reference_run_directory)
    assert read_final_energy(Path("runs/tiny")) == read_final_energy(reference_run_directory)


def test_more_steps_extend_a_run(finished_run_directory, input_path, reference_run_directory):
    assert invoke_json("optimize", input_path, "--set", "optimize.steps=15")["steps"] == 15
    np.testing.assert_array_equal(
        read_checkpoint(finished_run_directory).history["energy"][:10],
        read_checkpoint(reference_run_directory).history["energy"],
    )
    assert read_final_energy(finished_run_directory) != read_final_energy(reference_run_directory)
    assert "optimize.steps: 15 -> 10" in invoke_expecting_error("optimize", input_path)


def test_keys_without_effect_and_spelling_may_differ(finished_run_directory, input_path, reference_run_directory):
    input_path.write_bytes(b"\xef\xbb\xbf" + MINIMAL_INPUT.replace("[10]", "[10.0]").replace("\n", "\r\n").encode())
    invoke_json(
        "optimize", input_path, "--set", "job.time=2h", "--set", "model.exact_energy=-0.4", "--set", "model.j1=1"
    )
    assert read_checkpoint_arrays(finished_run_directory) == read_checkpoint_arrays(reference_run_directory)


def test_stages_have_their_own_settings_and_can_be_appended(input_path):
    directory = Path("runs/tiny")
    invoke_json("optimize", write_minimal_input(input_path.parent), "--set", "optimize.steps=0", "--out", "start")
    invoke_json("optimize", write_minimal_input(input_path.parent, STAGES))
    start, first = read_checkpoint("start").parameters, read_checkpoint(directory).parameters
    np.testing.assert_allclose(first["rbm/weights"], start["rbm/weights"], rtol=1e-14)
    assert first["mean_field/dimer"] != start["mean_field/dimer"]

    invoke_json(
        "optimize", write_minimal_input(input_path.parent, STAGES + "[[optimize.stage]]\nsteps = 2\nsamples = 512\n")
    )
    second = read_checkpoint(directory)
    assert second.history["samples"].tolist() == [132, 132, 132, 516, 516]  # whole samples for each of 12 chains
    assert not np.allclose(second.parameters["rbm/weights"], start["rbm/weights"])
    assert "optimize.stage" in invoke_expecting_error("optimize", input_path, "--set", "optimize.stage.0.samples=64")


def test_different_input_requires_overwrite(finished_run_directory, input_path, reference_run_directory):
    other = ["optimize", input_path, "--set", "model.j2=0.3", "--set", "sampling.seed=2"]
    message = invoke_expecting_error(*other)
    assert "model.j2: 0.2 -> 0.3" in message and "sampling.seed: 1 -> 2" in message and "--overwrite" in message
    invoke_expecting_error(*other, "--overwrite", "--set", "lattice.size=[9]")
    assert read_checkpoint_arrays(finished_run_directory) == read_checkpoint_arrays(reference_run_directory)

    invoke_json("energy", finished_run_directory, "--samples=512")
    (finished_run_directory / "notes.txt").write_text("mine")
    invoke_json(*other, "--overwrite")
    assert read_checkpoint(finished_run_directory).spec.sampling.seed == 2
    assert (finished_run_directory / "notes.txt").exists() and not (finished_run_directory / "energy.json").exists()


def test_two_processes_cannot_write_one_run(finished_run_directory, input_path):
    with lock_directory(finished_run_directory):
        assert "another process" in invoke_expecting_error("optimize", input_path, "--overwrite")


def test_warm_start_with_more_hidden_units_preserves_energy(finished_run_directory, input_path):
    command = ["optimize", input_path, "--set=correlator.rbm.hidden=3", "--set=optimize.steps=0"]
    invoke_json(*command, "--from", finished_run_directory, "--out", "warm")
    invoke_json(*command, "--out", "cold")
    old, warm, cold = (
        invoke_json("energy", run, "--full-sum")["energy"]["mean"] for run in (finished_run_directory, "warm", "cold")
    )
    assert abs(warm - old) < abs(cold - old) / 5
    np.testing.assert_array_equal(
        read_checkpoint("warm").parameters["rbm/weights"][:2],
        read_checkpoint(finished_run_directory).parameters["rbm/weights"],
    )


def test_warm_start_adds_a_network_to_a_bare_state_in_another_model(input_path):
    from ngvmc_cli.spec.reader import parse_input
    from ngvmc_cli.storage.checkpoint import Checkpoint, write_checkpoint

    couplings = {"mean_field/t": np.array(1.0), "mean_field/dimer": np.array(0.03)}
    bare = Checkpoint(
        parse_input(MINIMAL_INPUT, removed_keys=["correlator"]), couplings, {"energy": [], "variance": []}
    )
    write_checkpoint(Path("bare.h5"), bare)
    final_report = invoke_json("optimize", input_path, "--from=bare.h5", "--set=model.j2=0.4", "--set=optimize.steps=0")
    assert final_report["couplings"] == {"t": 1.0, "dimer": 0.03}


def test_warm_started_run_continues_without_its_source(finished_run_directory, input_path):
    command = ["optimize", input_path, "--from", finished_run_directory, "--out", "warm"]
    assert "did not start from" in invoke_expecting_error("optimize", input_path, "--from", finished_run_directory)
    invoke_json(*command)
    shutil.rmtree(finished_run_directory)
    assert invoke_json(*command, "--set=optimize.steps=12")["steps"] == 12


def test_failure_keeps_the_checkpoint_and_shows_in_status(input_path, reference_run_directory, monkeypatch):
    step = Optimizer.run_step

    def run_failing_step(self):
        if self.step_count == 4:
            raise RunError("the chains froze")
        return step(self)

    with monkeypatch.context() as patch:
        patch.setattr(Optimizer, "run_step", run_failing_step)
        assert invoke_expecting_error("optimize", input_path, status=1) == "Error: the chains froze"
    (status,) = json.loads(invoke_cli("status", "runs/tiny", "--json").stdout)["runs"]
    assert (status["state"], status["reason"]) == ("failed", "the chains froze")
    assert count_saved_steps(Path("runs/tiny")) > 0
    invoke_json("optimize", input_path)
    assert read_checkpoint_arrays(Path("runs/tiny")) == read_checkpoint_arrays(reference_run_directory)


def test_full_sum_optimization_has_zero_error(input_path):
    final_report = invoke_json("optimize", input_path, "--full-sum")
    history = read_checkpoint("runs/tiny").history
    assert final_report["energy"]["error"] == 0 and not history["error"].any()
    assert final_report["exact_energy"] < final_report["energy"]["mean"] < history["energy"][0]


@pytest.mark.parametrize("other", ["--full-sum", "--set=optimize.solver=sample_space"])
def test_lanczos_objective_rejects_unsupported_options(input_path, other):
    assert "lanczos = 1" in invoke_cli("optimize", input_path, "--set=optimize.lanczos=1", other, status=2).stderr


def test_memory_limit_is_checked_before_any_output(input_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "10")
    for command in (["optimize"], ["energy"], ["scan", "--vary=sampling.seed=1,2"]):
        message = invoke_expecting_error(*command, input_path)
        assert "iB of memory, but 10 MiB is allotted" in message
    assert not Path("runs").exists()
