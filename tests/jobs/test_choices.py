"""A stored run keeps its preset values and automatic choices, and new input keys orphan no samples."""

import pytest

from ngvmc_cli.errors import InputError
from ngvmc_cli.jobs.input_diff import flatten_settings, get_stable_settings
from ngvmc_cli.jobs.optimize import OptimizationRun
from ngvmc_cli.spec.couplings import FermionBond
from ngvmc_cli.spec.reader import parse_input
from ngvmc_cli.spec.run_options import SamplingSpec
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.states.ansatz import Ansatz
from ngvmc_cli.storage.checkpoint import Checkpoint, write_checkpoint
from tests.command import MINIMAL_INPUT

SQUARE = '[lattice]\nkind = "square"\nsize = [4, 4]\n[model]\nj2 = 0.6\n[mean_field]\nansatz = "staggered_flux"\n'
OTHER_CHOICES = ["mean_field.field.h.value=0.2", "mean_field.boundary=[antiperiodic,periodic]"]


@pytest.fixture
def build_run(tmp_path):
    source = tmp_path / "input.toml"

    def create_run(*overrides, text=SQUARE, removed_keys=(), overwrite=False):
        source.write_text(text)
        return OptimizationRun.from_input(source, overrides, removed_keys, False, tmp_path / "run", None, overwrite)

    return create_run


def store_run(run, automatic_keys):
    history = {"energy": [], "variance": []}
    write_checkpoint(run.checkpoint_path, Checkpoint(run.ansatz.spec, {}, history, automatic_keys=automatic_keys))


@pytest.mark.parametrize("is_format_1", [True, False])
def test_run_keeps_values_that_another_version_chose(build_run, is_format_1):
    fresh, old = build_run(), build_run(*OTHER_CHOICES)
    store_run(old, None if is_format_1 else fresh.automatic_keys)
    continued = build_run()
    assert continued.load_checkpoint() and flatten_settings(continued.ansatz.spec) == flatten_settings(old.ansatz.spec)
    assert "mean_field.field.h.value = 0.2" in " ".join(continued.notes)
    assert flatten_settings(build_run(overwrite=True).ansatz.spec) == flatten_settings(fresh.ansatz.spec)

    changed_runs = [
        build_run("Mean-Field.field.h.value=0.37"),
        build_run(text=SQUARE + 'boundary = ["periodic", "periodic"]'),
        build_run("mean_field.field.h.fixed=true"),
        build_run("mean_field.ansatz=z2"),
        build_run(removed_keys=["mean_field.field"]),
    ]
    for run in changed_runs:
        with pytest.raises(InputError, match="different input"):
            run.load_checkpoint()


@pytest.mark.parametrize(
    "text",
    [
        '[lattice]\nkind = "chain"\nsize = [6]\n[model]\n[correlator.rbm]',
        '[lattice]\nkind = "chain"\nsize = [6]\n[model]\nj2 = 0.5\n[correlator.rbm]',
        SQUARE.replace("staggered_flux", "classical") + "[correlator.rbm]",
    ],
    ids=["sign rule", "frustrated", "classical order"],
)
def test_format_1_run_keeps_its_signs(build_run, tmp_path, text):
    """87c2d05 had no sign rule, and its classical order was (pi, pi) for every j2."""
    stored = parse_input(text, ["mean_field.field.h.q=[pi,pi]"] if "classical" in text else [])
    stored = Ansatz(stored).spec
    write_checkpoint(tmp_path / "run/checkpoint.h5", Checkpoint(stored, {}, {"energy": [], "variance": []}))
    run = build_run(text=text)
    assert (
        run.load_checkpoint()
        and flatten_settings(run.ansatz.spec) == flatten_settings(stored)
        and not run.ansatz.sign_rule_description
    )


def test_new_run_keeps_its_sign_rule(build_run):
    text = '[lattice]\nkind = "chain"\nsize = [6]\n[model]\n[correlator.rbm]'
    run = build_run(text=text)
    store_run(run, run.automatic_keys)
    continued = build_run(text=text)
    assert continued.load_checkpoint() and continued.ansatz.spec.correlator.sign_rule == (1, -1) * 3


@pytest.mark.parametrize("override", [*OTHER_CHOICES, "sampling.samples=100"])
def test_omitted_override_is_rejected(build_run, override):
    run = build_run(override)
    store_run(run, run.automatic_keys)
    with pytest.raises(InputError, match=override.partition("=")[0]):
        build_run().load_checkpoint()


class LaterBond(FermionBond):
    spin: str = "both"


class LaterSampling(SamplingSpec):
    move: str = "exchange"
    bonds: tuple[LaterBond, ...] = ()


class LaterInput(InputSpec):
    sampling: LaterSampling


def test_new_key_changes_the_settings_only_away_from_its_default():
    spec = parse_input(MINIMAL_INPUT)

    def build_later_input(**sampling):
        return LaterInput(**dict(spec) | {"sampling": dict(spec.sampling) | sampling})

    assert flatten_settings(build_later_input()) != flatten_settings(spec)
    assert get_stable_settings(build_later_input()) == get_stable_settings(spec)
    assert get_stable_settings(build_later_input(move="flip")) == get_stable_settings(spec) | {"sampling.move": "flip"}
    bonds = [{"vector": [1]}, {"vector": [2], "spin": "up"}]
    assert get_stable_settings(build_later_input(bonds=bonds))["sampling.bonds"] == bonds


def test_stable_settings_include_all_format_1_defaults():
    text = """
    lattice = { kind = "chain", size = [4] }
    model = { j1 = 1, coupling.k = { value = 1, bonds = [{ vector = [2] }] } }
    correlator = { jastrow = {}, rbm = {} }
    [mean_field]
    hopping.t = { value = 1, bonds = [{ vector = [1], phase = { a = 1 } }] }
    pairing.d = { value = 1, bonds = [{ vector = [1] }] }
    field.h.value = 1
    angle.a.value = 1
    """
    values = get_stable_settings(parse_input(text))
    # The settings that 87c2d05 hashes.
    expected = {
        "lattice.kind": "chain",
        "lattice.size": [4],
        "lattice.boundary": ["periodic"],
        "model.kind": "heisenberg",
        "model.j1": 1.0,
        "model.total_sz": 0.0,
        "model.coupling.k.value": 1.0,
        "model.coupling.k.bonds": [{"vector": [2], "sites": [0, 0], "factor": 1.0}],
        "mean_field.hopping.t.value": 1.0,
        "mean_field.hopping.t.fixed": False,
        "mean_field.hopping.t.bonds": [{"vector": [1], "sites": [0, 0], "factor": 1.0, "phase": {"a": 1.0}}],
        "mean_field.pairing.d.value": 1.0,
        "mean_field.pairing.d.fixed": False,
        "mean_field.pairing.d.bonds": [{"vector": [1], "sites": [0, 0], "factor": 1.0}],
        "mean_field.field.h.value": 1.0,
        "mean_field.field.h.fixed": False,
        "mean_field.field.h.axis": "xy",
        "mean_field.angle.a.value": 1.0,
        "mean_field.angle.a.fixed": False,
        "correlator.jastrow.values": [],
        "correlator.rbm.hidden": 4,
        "correlator.rbm.symmetry": "translations",
        "correlator.rbm.complex": False,
        "correlator.rbm.visible_bias": False,
        "sampling.seed": 1,
        "sampling.sweeps": 1,
        "sampling.replicas": 1,
        "sampling.precision": "mixed",
    }
    assert {key: value for key, value in values.items() if not key.startswith("optimize")} == expected
