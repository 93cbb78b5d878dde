import numpy as np
import pytest

from ngvmc_cli.spec.reader import parse_input
from ngvmc_cli.storage.checkpoint import Checkpoint, write_checkpoint
from tests.command import MINIMAL_INPUT, invoke_expecting_error, invoke_json, write_minimal_input


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (["model.j1=1e80"], "model.j1"),
        (["model.j2=-1e13"], "model.j2"),
        (["model.j1=1e-80", "model.j2=0"], "model.j1"),
        (["model.kind=xxz", "model.anisotropy=1e80"], "model.anisotropy"),
        (["model.j1=1", "model.coupling.k={value=1e7, bonds=[{vector=[3], factor=1e7}]}"], "model.coupling.k"),
        (["mean_field.hopping.dimer.bonds.0.pattern=[1, 1e80]"], "mean_field.hopping.dimer"),
        (["mean_field.hopping.t.value=1e-80", "mean_field.hopping.dimer.value=0"], "mean_field.hopping.t"),
        (["mean_field.field.h={value=1e80}"], "mean_field.field.h"),
    ],
)
def test_out_of_range_scale_error_names_the_key(settings, key, tmp_path):
    options = [f"--set={setting}" for setting in settings]
    message = invoke_expecting_error("optimize", write_minimal_input(tmp_path), "--out", tmp_path / "run", *options)
    assert message.startswith(f"Error: {key}: ") and "between 1e-12 and 1e+12" in message


def test_only_the_largest_coupling_is_range_checked(tmp_path):
    assert invoke_json("check", write_minimal_input(tmp_path), "--set=model.j2=1e-80")["bonds"][1]["value"] == 1e-80


def test_results_scale_with_the_couplings_at_both_limits(tmp_path):
    """Powers of two leave every rounding error unchanged."""

    def optimize_scaled(model_scale, mean_field_scale):
        values = {"model.j1": model_scale, "model.j2": 0.2 * model_scale}
        values |= {"mean_field.hopping.t.value": mean_field_scale}
        values |= {"mean_field.hopping.dimer.value": 0.1 * mean_field_scale}
        options = [f"--set={key}={value!r}" for key, value in values.items()]
        output_directory = tmp_path / f"{model_scale}_{mean_field_scale}"
        energy = invoke_json("optimize", write_minimal_input(tmp_path), "--out", output_directory, *options)["energy"]
        return energy["mean"] / model_scale, energy["error"] / model_scale

    expected = pytest.approx(optimize_scaled(1.0, 1.0), rel=1e-6)
    assert optimize_scaled(2.0**39, 2.0**-39) == expected
    assert optimize_scaled(2.0**-39, 2.0**39) == expected


def test_a_stored_run_opens_at_any_scale(tmp_path):
    """Version 0.1.0 had no limit. The Majumdar-Ghosh dimer state has the energy -3 j1 / 8 per site."""
    spec = parse_input(MINIMAL_INPUT.replace("j2 = 0.2", "j1 = 2e-21\nj2 = 1e-21").split("[correlator")[0])
    couplings = {"mean_field/t": np.array(1.0), "mean_field/dimer": np.array(1.0)}
    write_checkpoint(tmp_path / "checkpoint.h5", Checkpoint(spec, couplings, {"energy": [], "variance": []}))
    energy = invoke_json("energy", tmp_path, "--samples=400", "--set=sampling.chains=4")["energy"]["mean"]
    assert energy / 2e-21 == pytest.approx(-3 / 8)
    assert "between 1e-12" in invoke_expecting_error("energy", tmp_path, "--set=model.j1=1e80")
