"""Gap runs against exact diagonalisation: their inputs, starting states, resuming and submission."""

import json
from pathlib import Path

import numpy as np
import pytest

from ngvmc_cli.jobs.gap import GapRun
from ngvmc_cli.optimization.optimizer import Optimizer
from ngvmc_cli.states.excitation import iterate_perturbations
from ngvmc_cli.storage.checkpoint import read_checkpoint
from tests.command import invoke_cli, invoke_expecting_error, invoke_json, read_checkpoint_arrays, stop_at_call
from tests.reports import make_model_toml
from tests.system.term_models import build_projector, list_spins

# Near j2 = 0.2411 the lowest triplet and singlet of a ring cross. On 8 sites both have momentum pi.
RING = (
    make_model_toml("chain", [8], "j2 = 0.2")
    + """
[mean_field]
ansatz = "fermi_sea"

[sector.triplet]
momentum = ["pi"]
point_group = "auto"
spin_parity = "odd"

[sector.singlet]
momentum = ["pi"]
spin_parity = "even"
"""
)
SHORT = "--set=sampling.samples=192", "--set=optimize.steps=4", "--samples=1024"


@pytest.fixture
def ring_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ring.toml").write_text(RING)
    return Path("ring.toml")


def test_omitted_tables_are_supplied_unless_they_are_unset(ring_path):
    ground, triplet, singlet = (run.ansatz for run in GapRun.from_input(ring_path, (), (), (), Path("run")).runs)
    assert all(ansatz.pair_product and ansatz.has_complex_network for ansatz in (ground, triplet, singlet))
    assert dict(ground.spec.projection) == {"momentum": (0.0,), "point_group": "A1", "spin_parity": "even"}
    assert dict(triplet.spec.projection) == {"momentum": ("pi",), "point_group": "A1", "spin_parity": "odd"}
    assert singlet.spec.projection.point_group is None
    runs = GapRun.from_input(ring_path, ["correlator.rbm.hidden=3"], ["pair_product"], ["SINGLET"], Path("run")).runs
    assert [(run.ansatz.pair_product, run.ansatz.network.hidden_count) for run in runs] == [(None, 3)] * 2


@pytest.mark.parametrize(("name", "description"), [("triplet", "a field along z"), ("singlet", "first-neighbour")])
def test_perturbations_give_a_symmetric_state_weight_in_the_sector(ring_path, name, description):
    ground, excited = (run.ansatz for run in GapRun.from_input(ring_path, (), (), [name], Path("run")).runs)
    spins, parameters = (
        list_spins(8, 0),
        excited.create_small_parameters() | {"pair_product": ground.pair_product.start},
    )
    projector = build_projector(excited.sector, spins)

    def compute_share(parameters):
        tables = excited.terms.create_tables(parameters, excited.terms.identity, with_network=False)
        vector = np.exp(tables.compute_log_terms(spins))
        return np.linalg.norm(projector @ vector) ** 2 / np.linalg.norm(vector) ** 2

    assert compute_share(parameters) < 1e-20
    perturbations = list(iterate_perturbations(excited, parameters, ground.sector))
    shares = [compute_share(perturbed) for text, perturbed in perturbations if description in text]
    assert max(shares) > 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sector=quintet"], "--sector quintet: the input has no such table; choose from triplet, singlet"),
        (["--unset=sector"], "the input has no [sector.NAME] table"),
        (["--set=sector.singlet.momentum=[1]"], "sector.singlet.momentum: the cluster has no momentum [1]"),
        (["--set=sector.singlet.momentum=[0]"], "sector.singlet: contains the ground state"),
        (["--set=sector.ground.spin_parity=odd"], "sector.ground: the name is reserved"),
        (["--set=sector.triplet.total_sz=1"], "sector.triplet.spin_parity: flipping every spin"),
        (["--unset=pair_product", "--unset=correlator.rbm"], "sector.triplet: projection: the state has no weight"),
    ],
)
def test_invalid_sector_is_rejected_before_any_run(ring_path, arguments, message):
    assert message in invoke_expecting_error("gap", ring_path, *arguments)
    assert not Path("runs").exists()


def test_submit_passes_on_the_sectors_and_the_device(ring_path):
    arguments = "submit", ring_path, "--dry-run", "--sector", "triplet", "singlet", "--device=cuda", "--ranks=2"
    lines = [line.strip(" \\") for line in invoke_cli(*arguments).stdout.splitlines()]
    assert {"--sector=triplet", "--sector=singlet", "--device=cuda", "#SBATCH --gres=gpu:2"} <= set(lines)
    assert any(line.endswith('ngvmc_cli gap "$source"') for line in lines)
    assert not any("--array" in line for line in lines)
    assert ":ngpus=2" in invoke_cli(*arguments, "--scheduler=pbs").stdout
    assert "--gres" not in invoke_cli(*arguments, '--set=job.directives=["--gpus=a100:2"]').stdout
    assert "covers [pair_product] determinants" in invoke_expecting_error(*arguments, "--unset=pair_product")


@pytest.mark.slow
def test_gaps_match_exact_levels(ring_path):
    levels = invoke_json("exact", ring_path, "--levels=3")["levels"]
    expected = {level["total_spin"]: level["energy"] - levels[0]["energy"] for level in levels[1:]}
    report = invoke_json("gap", ring_path, "--set=sampling.samples=256", "--set=optimize.steps=60", "--samples=4096")
    assert report == json.loads(Path("runs/ring/gap.json").read_text())
    assert [entry["sector"] for entry in report["gaps"]] == ["triplet", "singlet"]
    for entry, spin in zip(report["gaps"], (1, 0), strict=True):
        assert entry["exact_gap"] == pytest.approx(expected[spin], abs=1e-9)
        assert entry["gap"]["mean"] == pytest.approx(expected[spin], abs=1e-3)
    assert [state["total_spin_squared"]["mean"] for state in report["states"]] == pytest.approx([0, 2, 0], abs=0.01)


@pytest.mark.slow
def test_interrupted_gap_run_resumes_with_the_same_bits_and_can_be_replaced(ring_path, monkeypatch):
    arguments = "gap", ring_path, "--sector=triplet", *SHORT
    expected = invoke_json(*arguments, "--out=whole")
    with monkeypatch.context() as patch:
        stop_at_call(patch, Optimizer, "run_step", 7)
        invoke_cli(*arguments, "--out=parts", "--threads=1", status=75)
    assert invoke_json(*arguments, "--out=parts")["gaps"] == expected["gaps"]
    assert read_checkpoint_arrays(Path("parts/sector.triplet")) == read_checkpoint_arrays(Path("whole/sector.triplet"))
    changed = *arguments, "--out=parts", "--set=model.j2=0.3"
    assert "model.j2: 0.2 -> 0.3" in invoke_expecting_error(*changed)
    assert invoke_json(*changed, "--overwrite")["gaps"][0]["exact_gap"] != expected["gaps"][0]["exact_gap"]
    assert "S(S+1)" in invoke_cli(*changed).stdout


@pytest.mark.slow
def test_scan_tabulates_and_plots_the_gaps_of_each_point(ring_path, monkeypatch):
    command = "scan", ring_path, "--vary=model.j2=0.1,0.4", "--sweep=up", "--sector", "triplet", *SHORT
    rows = invoke_json(*command)["points"]
    for row in rows:
        report = json.loads(Path("runs/ring", row["run"], "gap.json").read_text())
        assert {"mean": row["gap_triplet"], "error": row["gap_triplet_error"]} == report["gaps"][0]["gap"]
        assert row["energy"] == report["states"][0]["energy"]["mean"]
    assert read_checkpoint(Path("runs/ring", rows[1]["run"], "ground")).status.warm_start_path
    assert "levels.svg" in invoke_cli("plot", "runs/ring", "--format=svg").stdout
    assert "bonds.svg" in invoke_cli("plot", Path("runs/ring", rows[0]["run"], "ground"), "--format=svg").stdout
    monkeypatch.delattr(Optimizer, "run_step")
    assert invoke_json(*command)["points"] == rows
