"""The magnetization curve M(h) from the lowest energy of each Sz sector."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ngvmc_cli.analysis.scan_data import ScanPoint, group_points, select_lowest_seeds
from ngvmc_cli.spec.numbers import evaluate_expression

TOTAL_SZ_KEY = "model.total_sz"


def find_lower_hull(x: np.ndarray, y: np.ndarray) -> list[int]:
    """The indices of the vertices of the lower convex hull, for ascending x (Andrew's monotone chain)."""
    hull: list[int] = []
    for index in range(len(x)):
        while len(hull) > 1:
            first, last = hull[-2:]
            if (y[last] - y[first]) * (x[index] - x[first]) < (y[index] - y[first]) * (x[last] - x[first]):
                break
            hull.pop()
        hull.append(index)
    return hull


def compute_magnetization_steps(points: Sequence[ScanPoint]) -> list[dict[str, Any]]:
    """The steps of M(h) on each curve of a scan over model.total_sz, in rising field. Empty for any other scan.

    The sector of lowest E(Sz) - h Sz changes at the slopes of the lower convex hull of E(Sz). A step's `plateau_width`
    is the field range of the sector after it. The input's own field along z is added to each slope.
    """
    points = [point for point in points if point.varied.get(TOTAL_SZ_KEY) and "n_sites" in point.results]
    steps = []
    for label, curve in group_points(points, TOTAL_SZ_KEY).items():
        selected = select_lowest_seeds(curve, TOTAL_SZ_KEY, "energy")
        selected.sort(key=_get_total_sz)
        if len({point.results["n_sites"] for point in selected}) == 1:  # a zipped scan may vary the size with Sz
            steps += [{"curve": label} | step for step in _compute_curve_steps(selected)]
    return steps


def _get_total_sz(point: ScanPoint) -> float:
    return evaluate_expression(point.get_key_value(TOTAL_SZ_KEY)).real


def _compute_curve_steps(points: Sequence[ScanPoint]) -> list[dict[str, Any]]:
    site_count = points[0].results["n_sites"]
    total_sz = np.array([_get_total_sz(point) for point in points])
    energies = site_count * np.array([point.results["energy"] for point in points])
    energies += total_sz * [point.results.get("magnetic_field_z", 0.0) for point in points]
    errors = site_count * np.array([point.get_error("energy") for point in points])
    edges = list(pairwise(find_lower_hull(total_sz, energies)))
    identity = np.eye(len(points))
    slopes = [(identity[end] - identity[start]) / (total_sz[end] - total_sz[start]) for start, end in edges]

    def estimate_combination(weights: np.ndarray) -> dict[str, float]:
        return {"mean": float(weights @ energies), "error": math.hypot(*(weights * errors))}

    return [
        {
            "field": estimate_combination(slopes[index]),
            "total_sz_before": float(total_sz[start]),
            "total_sz_after": float(total_sz[end]),
            "magnetization_before": float(2 * total_sz[start] / site_count),
            "magnetization_after": float(2 * total_sz[end] / site_count),
            "plateau_width": estimate_combination(slopes[index + 1] - slopes[index]) if end != edges[-1][1] else None,
        }
        for index, (start, end) in enumerate(edges)
    ]
