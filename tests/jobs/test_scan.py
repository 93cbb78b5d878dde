import csv
import json
from pathlib import Path

import pytest

from ngvmc_cli.errors import InputError, RunError
from ngvmc_cli.jobs.grid import build_grid, build_sweeps
from ngvmc_cli.optimization.optimizer import Optimizer
from ngvmc_cli.storage.checkpoint import read_checkpoint
from ngvmc_cli.storage.files import format_csv
from tests.command import invoke_cli, invoke_expecting_error, invoke_json, read_checkpoint_arrays, stop_at_call

SEEDS = ["--vary=sampling.seed=1,2", "--samples=1000"]


def read_table(directory="runs/tiny"):
    with (Path(directory) / "scan.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("values", "expected", "names"),
    [
        ("1,2.0, 0.5,", [1, 2.0, 0.5], ["k=1", "k=2", "k=0.5"]),
        ("-1..1,7", [-1, 0, 1, 7], ["k=-1", "k=0", "k=1", "k=7"]),
        ("0.4:0.57:0.05", [0.4, 0.45, 0.5, 0.55], ["k=0.4", "k=0.45", "k=0.5", "k=0.55"]),
        (".1:-1e-1:-.1,4:6:2", [0.1, 0, -0.1, 4, 6], ["k=0.1", "k=0", "k=-0.1", "k=4", "k=6"]),
        ("[6,6],[8, 8]", [[6, 6], [8, 8]], ["k=6x6", "k=8x8"]),
        ("none,Full,true", ["none", "Full", True], ["k=none", "k=full", "k=true"]),
        ('"../a, b",[open,periodic]', ["../a, b", ["open", "periodic"]], ["k=..%2Fa,%20b", "k=openxperiodic"]),
    ],
)
def test_values_and_directory_names(values, expected, names):
    points = build_grid([f"k={values}"], zipped=False)
    assert [point.values["k"] for point in points] == expected
    assert [point.name for point in points] == names


def test_keys_combine_or_zip():
    vary = ["a=1,2", "b=3,4"]
    assert [point.name for point in build_grid(vary, False)] == ["a=1,b=3", "a=1,b=4", "a=2,b=3", "a=2,b=4"]
    assert [point.name for point in build_grid(vary, True)] == ["a=1,b=3", "a=2,b=4"]


@pytest.mark.parametrize(
    ("vary", "zipped", "cause"),
    [
        ([], False, "at least one"),
        (["a"], False, "KEY=VALUES"),
        (["a=1,,2"], False, "missing"),
        (["a=3..1"], False, "empty"),
        (["a=0.1..0.5"], False, "whole numbers"),
        (["a=0:1"], False, "needs a step"),
        (["a=0:1:0"], False, "does not lead"),
        (["a=1:0:0.5"], False, "does not lead"),
        (["a=0:1:1e-40"], False, "more than"),
        (["a=1", "a=2"], False, "twice"),
        (["a=1,2", "b=1"], True, "a has 2, b has 1"),
        (["a=1..99999999999999"], False, "more than"),
        (["a=1..200", "b=1..200"], False, "40000 points"),
    ],
)
def test_bad_grids_are_rejected(vary, zipped, cause):
    with pytest.raises(InputError, match=cause):
        build_grid(vary, zipped)


def test_text_in_the_table_is_never_a_formula():
    cells = ["=1+1", "-pi", "@a", " +b", "pi", -0.5, None]
    text = format_csv(list("abcdefg"), [dict(zip("abcdefg", cells, strict=True))])
    assert text == "a,b,c,d,e,f,g\n'=1+1,'-pi,'@a,' +b,pi,-0.5,\n"


def test_table_lists_each_measurement_and_marks_lowest_energy(input_path, reference_run_directory):
    printed = invoke_json("scan", input_path, "--vary=model.j2=0,0.2", *SEEDS)
    rows = read_table()
    assert [(row["model.j2"], row["sampling.seed"]) for row in rows] == [(j2, s) for j2 in ("0", "0.2") for s in "12"]
    for row, printed_row in zip(rows, printed["points"], strict=True):
        measured = json.loads((Path("runs/tiny") / row["run"] / "measure.json").read_text())
        assert float(row["energy"]) == measured["energy"]["mean"] == printed_row["energy"]
        assert float(row["order_parameter_error"]) == measured["order_parameter"]["error"]
    for seeds in (rows[:2], rows[2:]):
        assert [row["best"] for row in sorted(seeds, key=lambda row: float(row["energy"]))] == ["true", "false"]
        assert [(row["seed_rank"] == "1", row["seed_count"]) for row in seeds] == [
            (row["best"] == "true", "2") for row in seeds
        ]
    assert read_checkpoint_arrays(Path("runs/tiny/model.j2=0.2,sampling.seed=1")) == read_checkpoint_arrays(
        reference_run_directory
    )
    assert [run["state"] for run in json.loads(invoke_cli("status", "runs/tiny", "--json").stdout)["runs"]] == [
        "finished"
    ] * 4


def test_stopped_scan_and_one_run_point_by_point_give_the_same_table(input_path, monkeypatch):
    invoke_cli("scan", input_path, *SEEDS, "--out=whole")
    for point in (2, 1):
        invoke_cli("scan", input_path, *SEEDS, "--out=array", "--point", point)
    stop_at_call(monkeypatch, Optimizer, "run_step", 15)
    invoke_cli("scan", input_path, *SEEDS, status=75)
    assert len(read_table()) == 1
    invoke_cli("scan", input_path, *SEEDS)
    assert read_table() == read_table("whole") == read_table("array")

    invoke_cli("scan", input_path, *SEEDS, "--set=optimize.steps=12", "--point=1")
    assert [(row["sampling.seed"], row["optimize.steps"]) for row in read_table()] == [("2", "10"), ("1", "12")]
    invoke_cli("scan", input_path, *SEEDS, "--set=optimize.steps=12", "--point=2")
    assert [row["sampling.seed"] for row in read_table()] == ["1", "2"] and "optimize.steps" not in read_table()[0]


def test_later_scans_keep_earlier_rows_and_reuse_their_runs(input_path, monkeypatch):
    command = ["scan", input_path, "--set=optimize.steps=2", "--samples=500"]
    invoke_json(*command, "--vary=model.j2=0.1", "--vary=lattice.size=[10]")
    (first,) = read_table()
    invoke_json(*command, "--vary=model.j2=0.3", "--vary=sampling.seed=2")
    rows = read_table()
    assert first.items() <= rows[0].items()
    assert [(row["model.j2"], row["lattice.size"], row["sampling.seed"]) for row in rows] == [
        ("0.1", "[10]", "1"),
        ("0.3", "[10]", "2"),
    ]
    monkeypatch.delattr(Optimizer, "run_step")
    printed = invoke_json(*command, "--vary=lattice.size=[10]", "--vary=model.j2=0.1")
    assert [point["run"] for point in printed["points"]] == [first["run"]]
    assert sorted(read_table(), key=lambda row: row["model.j2"]) == rows
    invoke_json(*command, "--vary=lattice.size=[10]", "--vary=model.j2=0.1", "--samples=24")
    assert read_table()[-1]["energy"] == first["energy"]


def test_bad_points_are_rejected_before_any_is_run(input_path):
    assert "lattice.size=[9]" in invoke_expecting_error("scan", input_path, "--vary=lattice.size=[10],[9]")
    assert "repeats" in invoke_expecting_error("scan", input_path, "--vary=model.j2=1,1.0")
    assert "2 points" in invoke_expecting_error("scan", input_path, *SEEDS, "--point=3")
    assert not Path("runs").exists()


def test_remaining_points_run_after_a_failure(input_path, monkeypatch):
    step, calls = Optimizer.run_step, iter(range(100))

    def fail_first_step(self):
        if next(calls) == 0:
            raise RunError("the chains froze")
        return step(self)

    monkeypatch.setattr(Optimizer, "run_step", fail_first_step)
    assert "not in the table: sampling.seed=1" in invoke_cli("scan", input_path, *SEEDS, status=1).stderr
    assert [row["sampling.seed"] for row in read_table()] == ["2"]


def test_sweeps_chain_each_combination_of_the_other_keys():
    grid = build_grid(["model.j2=0.5,0.4", "lattice.size=4,6"], False)
    points = build_sweeps(grid, "both", None, False)
    assert [(point.values["model.j2"], point.values["sweep"]) for point in points[:4]] == [
        (0.4, "up"),
        (0.5, "up"),
        (0.5, "down"),
        (0.4, "down"),
    ]
    assert [point.predecessor for point in points[:5]] == [None, points[0], None, points[2], None]
    assert points[0].overrides == ["model.j2=0.4", "lattice.size=4"]
    assert build_sweeps(grid, "down", "lattice.size", False)[1].predecessor.overrides[1] == "lattice.size=6"
    with pytest.raises(InputError, match="--along"):
        build_sweeps(build_grid(["model.j2=0,1", "model.j3=0,1"], False), "up", None, False)


def test_sweep_starts_each_point_from_its_predecessor_and_resumes(input_path, monkeypatch):
    command = ["scan", input_path, "--set=optimize.steps=3", "--samples=200", "--sweep=both", "--threads=1"]
    values = "--vary=model.j2=0.1:0.2:0.1"
    assert "has not finished" in invoke_cli(*command, values, "--point=2", status=1).stderr
    stop_at_call(monkeypatch, Optimizer, "run_step", 5)
    invoke_cli(*command, values, status=75)
    assert "rank" not in invoke_cli(*command, values).stdout
    rows = read_table()
    assert [row["run"] for row in rows[1:3]] == ["model.j2=0.2,sweep=up", "model.j2=0.2,sweep=down"]
    first_values = [read_checkpoint(Path("runs/tiny", row["run"])).history["coupling_dimer"][0] for row in rows]
    assert first_values == [0.1, float(rows[0]["coupling_dimer"]), 0.1, float(rows[2]["coupling_dimer"])]
    assert "predecessor" in invoke_expecting_error(*command, "--vary=model.j2=0:0.2:0.1")
    assert "did not start from" in invoke_expecting_error(
        *command, "--vary=model.j2=0.1,0.2", "--from=runs/tiny/model.j2=0.2,sweep=up"
    )


def test_table_has_sizes_and_keeps_following_a_momentum(input_path):
    command = ["scan", input_path, "--set=optimize.steps=1", "--samples=500", "--threads=1"]
    assert "not an allowed momentum" in invoke_expecting_error(*command, "--vary=lattice.size=6", "--momentum=pi/2")
    invoke_cli(*command, "--vary=lattice.size=6", "--momentum=x", '--set=scan.momenta=["G"]')
    invoke_cli(*command, "--vary=lattice.size=10")
    for row, length in zip(read_table(), (6, 10), strict=True):
        assert (int(row["n_sites"]), float(row["L"]), row["peak"]) == (length, length, "X")
        assert float(row["order_parameter_at_G"]) == pytest.approx(0, abs=0.02)
        for name in ("order_parameter", "correlation_ratio"):
            assert float(row[f"{name}_at_X"]) == pytest.approx(float(row[name]))
            assert float(row[f"{name}_at_X_error"]) == pytest.approx(float(row[f"{name}_error"]))


def test_scan_over_total_sz_gives_the_saturation_field(input_path):
    """The one-magnon state at q = pi is a projected Fermi sea, and lies 2 J below the polarized energy N J / 4."""
    options = ["--set=model.j2=0", "--unset=mean_field.hopping.dimer", "--unset=correlator", "--full-sum"]
    (step,) = invoke_json("scan", input_path, "--vary=model.total_sz=4,5", *options)["magnetization_steps"]
    assert (step["field"]["mean"], step["magnetization_after"]) == pytest.approx((2, 1))
    invoke_cli("plot", "runs/tiny", "--format=svg")
    assert "M / M_sat" in Path("runs/tiny/plots/magnetization_curve.svg").read_text()


def test_a_submitted_sweep_is_one_job(input_path):
    command = ["submit", input_path, "--vary=model.j2=0.1,0.2", "--scheduler=slurm", "--dry-run"]
    array, sweep = (invoke_cli(*command, *options).stdout for options in ([], ["--sweep=both", "--along=model.j2"]))
    assert "--array=1-2" in array and "--point" in array
    assert "--array" not in sweep and "--point" not in sweep
    assert "--sweep=both" in sweep and "--along=model.j2" in sweep
