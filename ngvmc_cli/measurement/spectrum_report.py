"""The momenta and the report format of the dynamical structure factor, for sampled and exact spectra alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ngvmc_cli.errors import InputError
from ngvmc_cli.system.brillouin_zone import build_momentum_path, get_default_path
from ngvmc_cli.system.crystal import FloatArray
from ngvmc_cli.system.lattice import Lattice

POLE_COLUMNS = ("qx", "qy", "energy", "energy_error", "weight", "weight_error")


class Poles(NamedTuple):
    """S(q, omega) = sum_n weights[n] delta(omega - energies[n]) at one q, in rising energy. Exact without errors."""

    energies: FloatArray
    weights: FloatArray
    energy_errors: FloatArray | None = None
    weight_errors: FloatArray | None = None


def select_momenta(lattice: Lattice, path: str | None) -> FloatArray:
    """(Q, 2): every allowed momentum, or those along `path`, in its order."""
    if path is None:
        return lattice.momenta
    geometry = _build_geometry(lattice)
    momenta = build_momentum_path(path, geometry["vectors"], geometry["periods"]).momenta
    if len(momenta) == 0:
        raise InputError(f"--path: the cluster has no allowed momentum on {path!r}")
    return momenta


def build_spectrum_report(lattice: Lattice, path: str | None, poles: Sequence[Poles]) -> dict[str, Any]:
    """`poles` has one entry for each of `select_momenta(lattice, path)`."""
    momenta = select_momenta(lattice, path)
    component_count = 2 if lattice.dimension == 2 or np.any(momenta[:, 1]) else 1
    geometry = _build_geometry(lattice)
    return {
        "spectrum": [
            {"q": q[:component_count].tolist(), "poles": _encode_poles(entry)}
            for q, entry in zip(momenta, poles, strict=True)
        ],
        "path": path or get_default_path(geometry["vectors"]),
        "geometry": {name: rows.tolist() for name, rows in geometry.items()},
    }


def list_pole_rows(report: dict[str, Any]) -> list[dict[str, float]]:
    """One row of `POLE_COLUMNS` for each pole of a report."""
    return [
        dict(zip(("qx", "qy"), (*entry["q"], 0.0), strict=False))
        | {f"{name}{suffix}": pole[name][key] for name in pole for suffix, key in (("", "mean"), ("_error", "error"))}
        for entry in report["spectrum"]
        for pole in entry["poles"]
    ]


def _build_geometry(lattice: Lattice) -> dict[str, FloatArray]:
    vectors, dimension = lattice.crystal.vectors, lattice.dimension
    periods = lattice.supercell @ vectors
    return {"vectors": vectors[:dimension], "basis": lattice.crystal.basis, "periods": periods[:dimension]}


def _encode_poles(poles: Poles) -> list[dict[str, dict[str, float]]]:
    columns = [np.zeros(len(poles.energies)) if column is None else column for column in poles]
    return [
        {"energy": {"mean": energy, "error": energy_error}, "weight": {"mean": weight, "error": weight_error}}
        for energy, weight, energy_error, weight_error in np.array(columns, float).T.tolist()
    ]
