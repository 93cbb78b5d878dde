"""The reference cases: full sums to nine digits, and sampling within the errors."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.measurements import (
    compute_full_sum_report,
    compute_initial_state_vector,
    compute_sampled_report,
    mark_slow_except,
)
from tests.oracle import Oracle
from tests.reports import assert_matches_oracle, collect_estimates

CASES = {path.stem: path for path in sorted((Path(__file__).parents[1] / "cases").glob("*.toml"))}
KEYS = (
    "energy",
    "variance",
    "correlations",
    "structure_factor",
    "bonds",
    "dimer_correlations",
    "chirality",
    "order_parameter",
    "correlation_ratio",
)
ROUNDING = 1e-6  # of single-precision ratios, where a quantity has no statistical error


@cache
def get_full_sum_report(name):
    return compute_full_sum_report(CASES[name].read_text())


@pytest.mark.parametrize("name", CASES)
def test_full_sum(name):
    expected, report = json.loads(CASES[name].with_suffix(".json").read_text()), get_full_sum_report(name)
    for key in ("energy", "variance"):
        assert (report[key]["mean"], report[key]["error"]) == (pytest.approx(expected[key], abs=1e-9), 0)
    rows = {tuple(row["vector"]): row for row in report["correlations"]}
    if not expected["correlations"]:  # no reference values: compare with dense operators
        text = CASES[name].read_text()
        oracle = Oracle(text)
        assert_matches_oracle(report, oracle, oracle.embed_vector(compute_initial_state_vector(text)[0]))
    for row in expected["correlations"]:
        for key in ("in_plane", "out_of_plane"):
            assert rows[tuple(row["vector"])][key]["mean"] == pytest.approx(row[key], abs=1e-9)


@pytest.mark.parametrize("name", mark_slow_except(CASES, "chain_dimers", "chain_second_hopping", "square_bcs"))
def test_sampling_agrees_with_the_full_sum(name):
    """Some 4000 values are compared in all, with errors from few chains, hence six sigma for the worst."""
    report = compute_sampled_report(CASES[name].read_text(), samples=20_000)
    assert report["energy"]["error"] < 4e-3  # 5e-4 is typical, but a pilot run can select too broad a density
    for key in KEYS:
        (means, errors), (exact, _) = (
            collect_estimates(report[key]).T,
            collect_estimates(get_full_sum_report(name)[key]).T,
        )
        z_scores = np.maximum(np.abs(means - exact) - ROUNDING, 0) / (errors + 1e-300)
        assert np.all(z_scores < (4 if len(means) == 1 else 6)), (key, z_scores.max())
        assert np.all(errors < 0.1), key


@pytest.mark.slow
def test_error_bars_cover_the_full_sum_of_a_state_with_nodes():
    reports = [compute_sampled_report(CASES["square_bcs"].read_text(), samples=1500, seed=seed) for seed in range(30)]
    for key in ("correlations", "structure_factor", "bonds", "dimer_correlations"):
        means, errors = np.array([collect_estimates(report[key]) for report in reports]).T
        covered = np.abs(means - collect_estimates(get_full_sum_report("square_bcs")[key])[:, :1]) <= errors
        assert 0.58 < covered[errors > ROUNDING].mean() < 0.8, key
