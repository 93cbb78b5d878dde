"""Momenta by name: the label of a measured peak, and the momenta that a scan follows."""

from itertools import product

import numpy as np

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.numbers import evaluate_expression
from ngvmc_cli.spec.schema import LatticeSpec
from ngvmc_cli.system.brillouin_zone import find_high_symmetry_points, locate_momenta
from ngvmc_cli.system.lattice import Lattice

_SOURCES = "--momentum or scan.momenta"
_ORIGIN = np.zeros((1, 2))


def list_star(momentum: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """(images, 2): `momentum` under the point group of the Bravais lattice, whose primitive `vectors` are reduced."""
    dimension, metric = len(vectors), vectors @ vectors.T
    matrices = np.array(list(product((-1, 0, 1), repeat=dimension**2))).reshape(-1, dimension, dimension)
    is_isometry = np.isclose(matrices @ metric @ matrices.transpose(0, 2, 1), metric, atol=1e-5).all(axis=(1, 2))
    images: np.ndarray = matrices[is_isometry] @ vectors @ momentum @ np.linalg.pinv(vectors).T
    return images


def find_equivalent_momenta(targets: np.ndarray, momenta: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """The indices of the `momenta` that equal one of `targets` modulo the reciprocal lattice."""
    return np.flatnonzero(locate_momenta(momenta, targets, vectors, _ORIGIN) >= 0)


def label_momentum(momentum: np.ndarray, lattice: LatticeSpec) -> str:
    """The name of the high-symmetry point whose star contains `momentum`, or else one member of its star over pi."""
    vectors = np.array(lattice.unit_cell.vectors)
    star = list_star(momentum, vectors)
    points = find_high_symmetry_points(vectors)
    if len(matches := find_equivalent_momenta(star, np.array(list(points.values())), vectors)):
        return list(points)[matches[0]]
    components = max((star / np.pi).round(4).tolist())[: 2 if np.any(star[:, 1]) else 1]
    return f"[{','.join(f'{value:z.4g}pi' for value in components)}]"


def parse_momentum(text: str, lattice: LatticeSpec) -> np.ndarray:
    """(count, 2): the star of a high-symmetry point's name, or the one Cartesian momentum of a list."""
    vectors = np.array(lattice.unit_cell.vectors)
    points = find_high_symmetry_points(vectors)
    if text in points:
        return list_star(points[text], vectors)
    try:
        components = [evaluate_expression(entry.strip("\"'")) for entry in text.strip("[]").split(",")]
    except ValueError:
        components = []
    if not lattice.dimension <= len(components) <= 2 or any(component.imag for component in components):
        raise InputError(
            f"{_SOURCES}: {text} is unknown; choose from {', '.join(points)}, or a list such as [pi,2pi/3]"
        )
    return np.array([[*np.real(components), 0.0][:2]])


def normalize_momentum_name(text: str) -> str:
    """The spelling in column names: no white space, an upper-case name, and brackets around components."""
    text = "".join(text.split()).replace("Γ", "G")
    return text.upper() if text[:1].isalpha() and text[1:] in ("", "2") else f"[{text.strip('[]').lower()}]"


def validate_momentum(text: str, spec: LatticeSpec, lattice: Lattice) -> None:
    if not len(find_equivalent_momenta(parse_momentum(text, spec), lattice.momenta, np.array(spec.unit_cell.vectors))):
        raise InputError(f"{_SOURCES}: {text} is not an allowed momentum of the cluster of {spec.site_count} sites")
