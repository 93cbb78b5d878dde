"""The Python interface gives the results of the commands, rejects bad arguments, and leaves the process unchanged."""

import json
import os
import re
import subprocess
import sys
import threading
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hatchling.builders.wheel import WheelBuilder
from threadpoolctl import threadpool_limits

import ngvmc
import ngvmc_cli
from ngvmc_cli import api
from ngvmc_cli.api.arguments import parse_input_table
from ngvmc_cli.exact.state_vector import SpinBasis
from ngvmc_cli.jobs import session
from ngvmc_cli.spec.reader import read_input
from ngvmc_cli.storage.files import format_json
from tests.command import MINIMAL_INPUT, count_saved_steps, invoke_json, read_checkpoint_arrays, run_process
from tests.jobs.test_session import get_process_state

ROOT = Path(__file__).parents[2]
TABLE = tomllib.loads(MINIMAL_INPUT)
NEEL = [1, -1] * 5
ODD_PARITY = {
    "model.j1": 1,
    "model.term.xx": {"value": 0.5, "operator": {"xx": 1}, "sites": [[[0], [1]]]},
    "model.sz_parity": "odd",
    "mean_field": None,
    "correlator.rbm.complex": True,
}


@pytest.fixture(scope="module")
def state():
    return ngvmc.load_state(TABLE, threads=1)


def test_public_names_agree():
    assert ngvmc_cli.__all__ == api.__all__
    assert all(getattr(ngvmc, name) is getattr(api, name) for name in api.__all__)


@pytest.mark.slow
def test_run_from_a_dict_equals_that_of_the_command(input_path, reference_run_directory):
    run = ngvmc.optimize_state(TABLE, threads=1)
    expected = json.loads((reference_run_directory / "optimize.json").read_text())
    assert read_checkpoint_arrays(run.output_directory) == read_checkpoint_arrays(reference_run_directory)
    assert run.report["energy"] == run.energy.to_dict() == expected["energy"]
    assert len(pd.DataFrame(run.history)) == 10
    for source in (run, run.output_directory, str(run.output_directory / "checkpoint.h5")):
        assert ngvmc.load_state(source).compute_log_amplitudes(NEEL) == run.state.compute_log_amplitudes(NEEL)
    other = ngvmc.optimize_state(TABLE, {"optimize.steps": 1, "model.j2": 0.3}, warm_start=run, threads=1)
    assert other.output_directory != run.output_directory and other.report["steps"] == 1


@pytest.mark.parametrize("error_type", [ngvmc.StoppedError, KeyboardInterrupt])
def test_interrupted_run_resumes_bitwise(input_path, reference_run_directory, monkeypatch, error_type):
    monkeypatch.setattr(session, "_SNAPSHOT_INTERVAL_SECONDS", 0)

    def interrupt_at_step_4(update):
        if update.step == 4:
            raise error_type

    with pytest.raises(error_type):
        ngvmc.optimize_state(input_path, threads=1, on_progress=interrupt_at_step_4)
    assert count_saved_steps(Path("runs/tiny")) == 4
    assert read_checkpoint_arrays(ngvmc.optimize_state(input_path, threads=1).output_directory) == (
        read_checkpoint_arrays(reference_run_directory)
    )


def test_report_equals_that_of_the_command_and_converts_to_pandas(finished_run_directory):
    report = ngvmc.load_state(finished_run_directory, threads=1).measure_observables(1200, seed=2)
    expected = invoke_json("measure", finished_run_directory.absolute(), "--samples=1200", "--seed=2", "--out=other")
    assert json.loads(format_json(report)) == expected
    assert json.loads((finished_run_directory / "measure.json").read_text()) == expected
    frame = report.to_dataframe("correlations")
    assert frame["in_plane.mean"].tolist() == [row["in_plane"]["mean"] for row in expected["correlations"]]
    assert report.to_dataframe()["energy.error"].tolist() == [expected["energy"]["error"]]
    with pytest.raises(ngvmc.InputError, match=r"'energy' is not a list in this report, which has: .*correlations"):
        report.to_dataframe("energy")


def test_operator_matches_the_sum_over_amplitudes(state):
    """Sx_i Sx_j flips both spins with the matrix element 1 / 4."""
    basis, sites = SpinBasis(state._ansatz.system), [[0, 1], [1, 4]]
    vector = np.zeros(2**10, complex)
    vector[basis.states] = np.exp(state.compute_log_amplitudes(basis.get_spins(0, basis.size)))
    vector /= np.linalg.norm(vector)
    expected = sum(np.vdot(vector, vector[np.arange(2**10) ^ (1 << i | 1 << j)]).real / 4 for i, j in sites)
    estimate = state.measure_operator({"xx": np.float32(1)}, np.array(sites), samples=12_000)
    assert abs(estimate.mean - expected) < 4 * estimate.error < 0.1 * abs(expected)


def test_calls_in_threads_leave_no_output_files_threads_or_settings(input_path, capfd):
    def use_state(seed):
        state = ngvmc.load_state(input_path, threads=2)
        logs = state.compute_log_amplitudes(state.draw_samples(50, seed))
        return logs.tolist(), state.measure_observables(600, seed)["energy"]

    with threadpool_limits(3):
        expected_state, threads = (get_process_state(), np.geterr()), set(threading.enumerate())
        with ThreadPoolExecutor(2) as executor:
            first, second = executor.map(use_state, [1, 1])
        assert (get_process_state(), np.geterr()) == expected_state
    assert first == second and set(threading.enumerate()) <= threads
    assert capfd.readouterr() == ("", "") and list(Path().iterdir()) == [Path(input_path.name)]


def test_overrides_accept_numpy_values_tables_and_removals(input_path):
    bonds = [{"vector": (np.int64(2),), "factor": 0.5 - 1e-7j}]
    overrides = {
        "model.j2": np.float32(0.25),
        "lattice.size": np.array([14]),
        "mean_field.hopping.t2": {"value": 0.1, "fixed": np.True_, "bonds": bonds},
        "job.name": "1",
        "correlator.rbm": None,
    }
    assignments = ["model.j2=0.25", "lattice.size=[14]", 'job.name="1"']
    assignments.append('mean_field.hopping.t2={value=0.1,fixed=true,bonds=[{vector=[2],factor="0.5-1e-07j"}]}')
    assert parse_input_table(TABLE, overrides) == read_input(input_path, assignments, ["correlator.rbm"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.compute_log_amplitudes(np.ones((3, 9))), "spins: must have shape (..., 10), one value for each"),
        (lambda s: s.compute_log_amplitudes(1), "spins: must have shape (..., 10)"),
        (lambda s: s.compute_log_amplitudes([NEEL, [1]]), "rows differ in length"),
        (lambda s: s.compute_log_amplitudes(np.array([NEEL]) / 2), "spins[0, 0]: must be +1 or -1, which is 2 Sz, not"),
        (lambda s: s.compute_log_amplitudes(np.array(NEEL, np.int8).view(np.uint8)), "spins[1]: must be +1 or -1"),
        (lambda s: s.compute_log_amplitudes([np.nan, *NEEL[1:]]), "not nan"),
        (lambda s: s.compute_log_amplitudes([True] * 10), "not of dtype bool"),
        (lambda s: s.compute_log_amplitudes([NEEL, [1] * 10]), "spins[1]: has total Sz = 5, outside the state's"),
        (lambda s: s.compute_log_amplitudes([-1] * 10), "spins: has total Sz = -5"),
        (lambda s: ngvmc.load_state(TABLE, ODD_PARITY).compute_log_amplitudes([1] * 10), "has 0 down spins, outside"),
        (lambda s: s.measure_operator({"xx": 1}, [[0, 0]]), "sites: the group [0, 0] repeats a site"),
        (lambda s: s.measure_operator({"xx": 1}, [[0, 10]]), "sites: indices run from 0 to 9"),
        (lambda s: s.measure_operator({"xx": 1}, [0, 1]), "sites: needs groups of 2 site indices"),
        (lambda s: s.measure_operator({"xx": 1j}, [[0, 1]]), "operator: is not Hermitian"),
        (lambda s: s.measure_operator("xx", [[0, 1]]), "operator: must be one of"),
        (lambda s: s.measure_operator({"z": 1}, [[0]], samples=1), "samples: 1 is not between 2 and"),
        (lambda s: s.draw_samples(0), "count: 0 is not between 1 and"),
        (lambda s: s.draw_samples(2.5), "count: 2.5 is not a whole number"),
        (lambda s: s.draw_samples(True), "count: True is not a number"),
        (lambda s: s.draw_samples(10**12), "of memory"),
        (lambda s: s.draw_samples(10, seed=-1), "seed: -1 is not between 0 and"),
        (lambda s: s.draw_samples(10, on_progress=1), "on_progress: must be a function"),
        (lambda s: s.measure_observables(samples=float("nan")), "samples: nan is not between"),
        (lambda s: s.measure_observables(lanczos=3), "lanczos: 3 is not between 0 and 2"),
        (lambda s: ngvmc.load_state("absent.toml"), "absent.toml: cannot be read"),
        (lambda s: ngvmc.load_state(3), "source: must be a path, not 3"),
        (lambda s: ngvmc.load_state(TABLE, threads=0), "threads: 0 is not between 1 and"),
        (lambda s: ngvmc.load_state(TABLE, device="gpu"), "device: must be 'cpu' or 'cuda', not 'gpu'"),
        (lambda s: ngvmc.load_state(TABLE, ["model.j2=0.5"]), "overrides: must map dotted keys to values"),
        (lambda s: ngvmc.load_state(TABLE, {"model.jj": 0.5}), "model.jj"),
        (lambda s: ngvmc.load_state(TABLE | {"model": {"j2": None}}), "model.j2: must be a number, a string"),
        (lambda s: ngvmc.load_state({"lattice": 3}), "lattice"),
        (lambda s: ngvmc.load_state({}), "lattice"),
        (lambda s: ngvmc.optimize_state(TABLE, output_directory=""), "output_directory: must be a path"),
        (lambda s: ngvmc.optimize_state(TABLE, overwrite="no"), "overwrite: must be True or False, not 'no'"),
    ],
)
def test_bad_arguments_raise_input_errors(state, input_path, call, message):
    with pytest.raises(ngvmc.InputError, match=re.escape(message)):
        call(state)
    assert not Path("runs").exists()


def test_examples_of_the_manual_run(input_path):
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL):
        exec(code, namespace)
    assert namespace["run"].report["steps"] == 30


def test_command_line_does_not_import_the_interface():
    code = "import sys, ngvmc_cli.cli.main, ngvmc_cli.cli.optimize; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.slow
def test_two_ranks_return_the_samples_of_one(input_path, state):
    code = "import os, numpy, ngvmc_cli; state = ngvmc_cli.load_state('tiny.toml', threads=1)\n"
    code += "numpy.save(os.environ['PMI_RANK'], state.draw_samples(100))"
    run_process(ranks=2, program=[sys.executable, "-c", code])
    for rank in range(2):
        np.testing.assert_array_equal(np.load(f"{rank}.npy"), state.draw_samples(100))


@pytest.mark.slow
def test_wheel_provides_the_typed_module(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    site_directory = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site_directory)
    assert all((site_directory / package / "py.typed").exists() for package in ("ngvmc", "ngvmc_cli"))
    code = "import ngvmc; print(ngvmc.__file__, ngvmc.load_state.__code__.co_filename, sep='\\n')"
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    paths = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True).splitlines()
    assert paths == [str(site_directory / "ngvmc/__init__.py"), str(site_directory / "ngvmc_cli/api/state.py")]


def test_editable_install_provides_the_module(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["editable"])
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read("ngvmc/__init__.py") == Path(ngvmc.__file__).read_bytes()
        assert "ngvmc/py.typed" in archive.namelist()
