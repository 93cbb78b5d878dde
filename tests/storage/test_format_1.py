"""Files that commit 87c2d05 wrote open, measure and continue."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from ngvmc_cli.optimization.optimizer import Optimizer
from ngvmc_cli.storage.checkpoint import read_checkpoint
from ngvmc_cli.storage.hdf5 import read_arrays, read_tree
from tests.command import invoke_cli, invoke_json, stop_at_call

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "format_1"))


def read_stored_report(name):
    return json.loads((FIXTURES / "finished" / f"{name}.json").read_text())


def find_sample_file(**request):
    for path in Path("finished/measurements").glob("samples-*.h5"):
        with h5py.File(path) as file:
            if request.items() <= read_tree(file["request"]).items():
                return path
    raise AssertionError(f"no sample file for {request}")


def assert_history_is_extended(name, step_count):
    stored, continued = read_checkpoint(FIXTURES / name), read_checkpoint(name)
    assert continued.step_count == step_count
    for key, values in stored.history.items():
        np.testing.assert_array_equal(continued.history[key][: stored.step_count], values)


def test_new_checkpoint_has_the_format_1_layout():
    def read_layout(directory):
        with h5py.File(directory / "checkpoint.h5") as file:
            arrays = {
                (group, name): values
                for group in ("parameters", "history")
                for name, values in read_arrays(file[group]).items()
                if not name.startswith("coupling_")
            }
            layout = {key: (values.shape, values.dtype) for key, values in arrays.items()}
            return dict(file.attrs), layout, set(read_tree(file["standing"]))

    invoke_json("optimize", "finished.toml", "--out=new")
    assert read_layout(Path("new")) == read_layout(FIXTURES / "finished")


def test_status_reads_every_run():
    runs = json.loads(invoke_cli("status", "finished", "staged", "rollback", "--json").stdout)["runs"]
    assert [(run["state"], run["steps"]) for run in runs] == [("finished", 10), ("stopped", 6), ("stopped", 201)]
    assert runs[0]["energy"] == read_stored_report("optimize")["energy"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("finished", -0.411700783220),
        ("staged", -0.394865085953),
        ("rollback", -0.415073321613),
    ],
)
def test_stored_parameters_give_the_same_state(name, expected):
    """The expected energies are full sums by 87c2d05."""
    assert invoke_json("energy", name, "--full-sum")["energy"]["mean"] == pytest.approx(expected, abs=1e-10)
    sampled = invoke_json("energy", name, "--samples=2000")["energy"]
    assert abs(sampled["mean"] - expected) < 4 * sampled["error"]


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("optimize", "optimize finished.toml --out finished"),
        ("measure", "measure finished --samples 2000"),
        ("lanczos", "energy finished --samples 2000 --lanczos 1"),
    ],
)
def test_finished_command_reports_its_stored_samples(name, command):
    result = invoke_cli(*command.split(), "--threads=1", "--json")
    repeated, stored = json.loads(result.stdout), read_stored_report(name)
    assert "Continuing from the samples" in result.stderr
    assert repeated["samples"] == stored["samples"]
    assert repeated["energy"]["mean"] == pytest.approx(stored["energy"]["mean"], abs=1e-12)


@pytest.mark.parametrize(("command", "lanczos"), [("measure", 0), ("energy", 1)])
def test_interrupted_measurement_keeps_its_samples(command, lanczos):
    path = find_sample_file(seed=7, lanczos=lanczos)
    with h5py.File(path, "r+") as file:
        file["samples/tally/bins"][0, 0, 0] += 0.5  # no restarted chain accepts half a move
        stored = read_tree(file["samples/tally"])
    full_bin_count = stored["length"] // stored["bin_length"]
    assert 0 < full_bin_count < 32

    sampled = invoke_json(command, "finished", "--samples=12000", "--seed=7", f"--lanczos={lanczos}")
    with h5py.File(path) as file:
        continued = read_tree(file["samples/tally"])
    assert continued["length"] * len(continued["spins"]) == sampled["samples"] >= 12000
    np.testing.assert_array_equal(continued["bins"][:, :full_bin_count], stored["bins"][:, :full_bin_count])

    full_sum = invoke_json(command, "finished", "--full-sum", f"--lanczos={lanczos}")
    key, index, part = ("lanczos", 0, "energy") if lanczos else ("correlations", 1, "in_plane")
    estimate, exact = sampled[key][index][part], full_sum[key][index][part]
    assert abs(estimate["mean"] - exact["mean"]) < 4 * estimate["error"]


def test_finished_run_is_extended():
    invoke_json("optimize", "finished.toml", "--out=finished", "--set=optimize.steps=12")
    assert_history_is_extended("finished", 12)


def test_staged_run_continues_in_its_second_stage():
    invoke_json("optimize", "staged.toml", "--out=staged")
    assert_history_is_extended("staged", 10)
    assert read_checkpoint("staged").history["samples"][6:].tolist() == [516] * 4  # 43 for each of 12 chains


def test_open_ended_run_continues_after_its_rollback(monkeypatch):
    assert read_checkpoint("rollback").history["undone"][-1]
    stop_at_call(monkeypatch, Optimizer, "run_step", 6)
    invoke_cli("optimize", "rollback.toml", "--out=rollback", "--threads=1", status=75)
    assert_history_is_extended("rollback", 206)
    variances = read_checkpoint("rollback").history["variance"]
    assert np.median(variances[201:]) < variances[0] / 100  # the optimised parameters, not the starting ones
