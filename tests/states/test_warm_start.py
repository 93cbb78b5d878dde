"""Warm starts, against full sums of the source's state."""

import numpy as np
import pytest

from ngvmc_cli.errors import InputError
from ngvmc_cli.exact.full_sum import build_full_sum_report
from ngvmc_cli.measurement.measurement import MeasurementRequest
from ngvmc_cli.optimization.warm_start_search import search_warm_start
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.spec.reader import dump_input, parse_input
from ngvmc_cli.states.ansatz import Ansatz, stack_filters
from ngvmc_cli.states.warm_start import compute_warm_start, inherit_from_source
from tests.reports import make_model_toml

RING = make_model_toml("chain", [12]) + "[correlator.jastrow]\n[correlator.rbm]\nhidden = 2\n"
SQUARE = make_model_toml("square", [4, 4], "j2 = 0.5") + '[mean_field]\nansatz = "z2"\n[correlator.jastrow]\n'
FULL, COMPLEX, VISIBLE = (f"correlator.rbm.{key}" for key in ("symmetry=full", "complex=true", "visible_bias=true"))
DELTA = "mean_field.pairing.delta"


def build_source(text, *overrides, selects_sign_rule=True):
    """A stored input, and parameters with no special values."""
    spec = Ansatz(parse_input(text, overrides, selects_sign_rule=selects_sign_rule)).spec
    ansatz = Ansatz(parse_input(dump_input(spec)))
    vector = ansatz.to_vector(ansatz.create_initial_parameters())
    return ansatz, ansatz.from_vector(vector + 0.04 * np.random.default_rng(5).normal(size=len(vector)))


def apply_warm_start(source, text, *overrides, removed_keys=()):
    ansatz = Ansatz(parse_input(text, overrides, removed_keys, selects_sign_rule=True))
    ansatz = inherit_from_source(ansatz, source[0].spec, source[1])
    parameters, notes = compute_warm_start(ansatz, source[0].spec, source[1])
    return ansatz, ansatz.from_vector(ansatz.to_vector(parameters)), "\n".join(notes)


def compute_energy(ansatz, parameters, *_):
    return build_full_sum_report(ansatz, parameters, MeasurementRequest(has_correlations=False), Workers(1))["energy"][
        "mean"
    ]


@pytest.mark.parametrize(
    ("text", "source_overrides", "overrides"),
    [
        (RING, [FULL], ["correlator.rbm.hidden=4"]),
        (RING, [FULL, COMPLEX, VISIBLE], [COMPLEX, VISIBLE, "correlator.rbm.cell=3", "correlator.rbm.hidden=12"]),
        (RING, [VISIBLE], [VISIBLE, "correlator.rbm.symmetry=none", "correlator.rbm.hidden=24"]),
        (RING, [], ["mean_field.ansatz=classical"]),
        (SQUARE, [], ["mean_field.ansatz=z2_extended"]),
        (SQUARE, [], ["mean_field.hopping.t.value=2"]),
        (SQUARE, [], [f"{DELTA}5.fixed=true"]),
        (SQUARE, [f"{DELTA}1.value=2"], [f"{DELTA}1.value=2"]),
        (SQUARE, ["mean_field.hopping.t.fixed=false"], []),
        (SQUARE, ["mean_field.boundary=[periodic,antiperiodic]"], []),
    ],
)
def test_an_exact_map_preserves_the_energy(text, source_overrides, overrides):
    source = build_source(text, *source_overrides)
    assert compute_energy(*apply_warm_start(source, text, *overrides)) == pytest.approx(
        compute_energy(*source), rel=1e-9
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("overrides", [[COMPLEX], ["correlator.rbm.hidden=9"], [COMPLEX, "correlator.rbm.hidden=5"]])
def test_noise_leaves_the_saddle_point_within_a_thousandth_of_the_energy(overrides, seed):
    source = build_source(RING)
    start = apply_warm_start(source, RING, *overrides, f"sampling.seed={seed}")
    assert compute_energy(*start) == pytest.approx(compute_energy(*source), rel=1e-3)
    weights = start[1]["rbm/weights"]
    assert np.abs(weights.imag if COMPLEX in overrides else weights).max(axis=1).min() > 1e-4


def test_a_larger_group_averages_the_quadratic_part_of_the_network():
    source = build_source(RING, "correlator.rbm.cell=2")
    ansatz, parameters, notes = apply_warm_start(source, RING, FULL)
    gram, group = source[0].network.compute_gram_matrix(source[1]["rbm/weights"]), ansatz.network.group
    expected = gram[group[:, :, None], group[:, None, :]].mean(axis=0)
    np.testing.assert_allclose(ansatz.network.compute_gram_matrix(parameters["rbm/weights"]), expected, atol=1e-12)
    assert "approximates" in notes


def test_explicit_values_are_used():
    source = build_source(SQUARE)
    overrides = ["mean_field.ansatz=z2_extended", f"{DELTA}4.value=0.2", f"{DELTA}1={{value=3}}"]
    _, parameters, notes = apply_warm_start(source, SQUARE, *overrides, "correlator.jastrow.values=[0.3]")
    values = [parameters[f"mean_field/delta{index}"] for index in (1, 4, 5)]
    assert values == [3, 0.2, source[1]["mean_field/delta5"]]
    assert parameters["jastrow"].tolist() == [0.3, *source[1]["jastrow"][1:]]
    assert "Set by the input: delta1 = 3, delta4 = 0.2" in notes


def test_another_preset_starts_at_its_own_values():
    _, parameters, notes = apply_warm_start(build_source(SQUARE), SQUARE, "mean_field.ansatz=staggered_flux")
    assert parameters["mean_field/chi"] == 0.33
    assert "delta1 is absent" in notes


def test_a_complex_source_keeps_its_lack_of_a_sign_rule_and_a_real_one_gains_it():
    source = build_source(RING, COMPLEX, selects_sign_rule=False)
    assert compute_energy(*apply_warm_start(source, RING, COMPLEX)) == pytest.approx(compute_energy(*source))
    source = build_source(RING, selects_sign_rule=False)
    start = apply_warm_start(source, RING)
    assert compute_energy(*start) < 0 < compute_energy(*source)
    assert "sign rule" in start[2]


def test_a_larger_cluster_keeps_local_filters_and_jastrow_values():
    text = SQUARE + "[correlator.rbm]\nhidden = 1\n"
    source = build_source(text)
    source[1]["rbm/weights"][:] = 0.05  # a constant has no effect at Sz = 0
    source[1]["rbm/weights"][0, [0, 3, 12, 15]] += [0.4, 0.1, -0.2, 0.3]  # cells (0, 0), (-1, 0), (0, -1), (-1, -1)
    ansatz, parameters, _ = apply_warm_start(source, text, "lattice.size=[6,6]")
    expected = np.zeros(37)
    expected[[0, 5, 30, 35, 36]] = [0.4, 0.1, -0.2, 0.3, *source[1]["rbm/bias"]]
    np.testing.assert_allclose(stack_filters(parameters)[0], expected, atol=1e-12)
    np.testing.assert_allclose(parameters["jastrow"], source[1]["jastrow"][[0, 1, 2, 3, 4, 4, 4, 4, 4]])
    assert parameters["mean_field/delta1"] == source[1]["mean_field/delta1"]
    assert ansatz.spec.mean_field.boundary == ("periodic", "periodic")


@pytest.mark.parametrize(
    ("source_overrides", "removed_keys", "message"),
    [
        ([FULL], [], "set correlator.rbm.hidden = 4"),
        (["correlator.rbm.hidden=3"], [], "set correlator.rbm.hidden = 3"),
        ([COMPLEX], [], "correlator.rbm.complex"),
        ([VISIBLE], [], "correlator.rbm.visible_bias"),
        ([], ["correlator.rbm"], "add correlator.rbm"),
        ([], ["correlator.jastrow"], "add correlator.jastrow"),
    ],
)
def test_a_block_that_would_be_lost_is_rejected_with_its_key(source_overrides, removed_keys, message):
    with pytest.raises(InputError, match=message):
        apply_warm_start(build_source(RING, *source_overrides), RING, removed_keys=removed_keys)


@pytest.mark.parametrize("overrides", [[], [COMPLEX]])
def test_wide_filters_gain_no_quadratic_part_beyond_the_range_of_the_source(overrides):
    """The source, a ring of 12, couples sites up to a distance of 6. Padding alone would couple them up to 11."""
    source = build_source(RING, *overrides)
    _, parameters, _ = apply_warm_start(source, RING, *overrides, "lattice.size=[36]")
    weights = parameters["rbm/weights"]
    by_distance = np.abs([np.sum(weights * np.roll(weights, distance, axis=1)) for distance in range(19)])
    assert by_distance[7:].max() < 0.02 * by_distance[0]


@pytest.mark.slow
def test_the_search_replaces_parameters_that_raise_the_energy_on_a_larger_cluster():
    text = make_model_toml("square", [4, 4], "j2 = 0.5") + '[mean_field]\nansatz = "z2"\n[correlator.jastrow]\n'
    source, parameters = build_source(text)
    parameters |= {"mean_field/delta1": np.array(0.02), "jastrow": np.array([0.15, 0, 0, 0, 0])}
    ansatz = Ansatz(parse_input(text, ["lattice.size=[6,6]"]))
    start = search_warm_start(ansatz, source.spec, parameters, Workers(1))
    assert start.parameters["mean_field/delta1"] == 1.16
    assert 0 < start.parameters["jastrow"][0] <= 0.06


def test_the_search_draws_no_samples_for_an_exact_map():
    source, parameters = build_source(SQUARE)
    exact = search_warm_start(source, source.spec, parameters, workers=None)
    np.testing.assert_array_equal(source.to_vector(exact.parameters), source.to_vector(parameters))
