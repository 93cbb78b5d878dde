"""Small inputs, and comparisons of reports with each other and with the oracle."""

import numpy as np
import pytest

from ngvmc_cli.spec.reader import parse_input
from ngvmc_cli.system.system import build_system
from tests.oracle import compute_expectation


def make_model_toml(lattice, size, model='kind = "heisenberg"'):
    return f'[lattice]\nkind = "{lattice}"\nsize = {size}\n[model]\n{model}\n'


def build_system_from_toml(text, *overrides):
    return build_system(parse_input(text, overrides))


def collect_estimates(value):
    """(count, 2): the mean and error of every estimate under a key of a report, in order."""
    if isinstance(value, dict) and "mean" in value:
        return np.array([[value["mean"], value["error"]]])
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return np.concatenate([np.zeros((0, 2)), *map(collect_estimates, children)])


def assert_matches_oracle(report, oracle, vector, tolerance=1e-9):
    """Energy, variance, correlations and chirality, of which the last tells a state from its conjugate."""
    actual = report["energy"]["mean"], report["variance"]["mean"]
    assert actual == pytest.approx(oracle.compute_energy_and_variance(vector), abs=tolerance)
    assert len(report["correlations"]) == oracle.site_count * len(oracle.basis)
    for row in report["correlations"]:
        expected = oracle.compute_correlation(vector, row["vector"], row.get("sites", (0, 0)))
        assert (row["in_plane"]["mean"], row["out_of_plane"]["mean"]) == pytest.approx(expected, abs=tolerance)
    for row in report["chirality"]:
        values = [
            compute_expectation(oracle.build_chirality_operator(*shift[row["sites"]]), vector)
            for shift in oracle.list_translations()
        ]
        assert row["value"]["mean"] == pytest.approx(np.mean(values), abs=tolerance)
