"""The result columns of one point in scan.csv."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ngvmc_cli.analysis.momenta import find_equivalent_momenta, label_momentum, parse_momentum
from ngvmc_cli.errors import InputError
from ngvmc_cli.jobs.input_diff import flatten_settings
from ngvmc_cli.optimization.history import estimate_coupling_errors
from ngvmc_cli.optimization.optimizer import extract_couplings
from ngvmc_cli.spec.schema import LatticeSpec
from ngvmc_cli.storage.checkpoint import Checkpoint
from ngvmc_cli.storage.results import Report

Row = dict[str, Any]

_ORDER_KEYS = ("order_parameter", "correlation_ratio")
_ESTIMATE_KEYS = ("energy", "variance", *_ORDER_KEYS)


def extract_results(
    name: str, checkpoint: Checkpoint, report: Report, momenta: Sequence[str], gaps: Sequence[Report]
) -> Row:
    """`name` is the point's directory, `momenta` are those to follow, and `gaps` are the entries of its gap.json."""
    lattice, peak = checkpoint.spec.lattice, np.array(report["order_parameter"]["q"])
    cell_count = lattice.site_count // len(lattice.unit_cell.basis)
    row: Row = {"run": name}
    for key in _ESTIMATE_KEYS:
        row |= _expand_estimate(key, report[key])
    row |= {
        "relative_error": report.get("relative_error", {}).get("mean"),
        "exact_energy": report.get("exact_energy"),
        "n_sites": lattice.site_count,
        "L": cell_count ** (1 / lattice.dimension),
        "dimension": lattice.dimension,
        "peak": label_momentum(peak, lattice),
        "peak_qx": float(peak[0]),
        "peak_qy": float(peak[1]),
    }
    if field := flatten_settings(checkpoint.spec).get("model.magnetic_field"):
        row["magnetic_field_z"] = field[2]
    for momentum in momenta:
        if entry := _find_order_entry(report, momentum, lattice):
            for key in _ORDER_KEYS:
                row |= _expand_estimate(f"{key}_at_{momentum}", entry[key])
    for gap in gaps:
        row |= _expand_estimate(f"gap_{gap['sector']}", gap["gap"])
    errors = estimate_coupling_errors(checkpoint.history, checkpoint.optimizer)
    for coupling, value in extract_couplings(checkpoint.parameters).items():
        row |= _expand_estimate(f"coupling_{coupling}", {"mean": value, "error": errors.get(coupling)})
    return row


def _expand_estimate(column: str, estimate: Report) -> Row:
    return {column: estimate["mean"], f"{column}_error": estimate["error"]}


def _find_order_entry(report: Report, momentum: str, lattice: LatticeSpec) -> Report | None:
    """The report's entry of largest order parameter in the star of `momentum`; None if it has no such momentum."""
    if entries := report.get("order_by_momentum"):
        with suppress(InputError):  # an earlier command may have scanned a lattice without this point
            targets, vectors = parse_momentum(momentum, lattice), np.array(lattice.unit_cell.vectors)
            indices = find_equivalent_momenta(targets, np.array([entry["q"] for entry in entries]), vectors)
            candidates = (entries[index] for index in indices)
            return max(candidates, key=lambda entry: entry["order_parameter"]["mean"], default=None)
    return None
