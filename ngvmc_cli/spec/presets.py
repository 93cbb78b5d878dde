"""The presets of `mean_field.ansatz`: [mean_field] tables whose initial values depend on the cluster."""

import math
from collections.abc import Callable
from typing import Any

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.schema import LatticeSpec, ModelSpec
from ngvmc_cli.spec.terms import expand_operator

Document = dict[str, Any]

_CHECKERBOARD = [[1, -1], [-1, 1]]
_EVEN_COLUMNS = [[1], [-1]]
_MAGNETIC_ORDER: dict[str, Document] = {
    "chain": {"q": ["pi"]},
    "square": {"q": ["pi", "pi"]},
    "honeycomb": {"factors": [1, -1]},
    "triangular": {"q": ["4pi/3", 0]},
}
_KAGOME_ORDER: Document = {"factors": [1, "exp(2i pi/3)", "exp(-2i pi/3)"]}
_KITAEV_VECTORS = {"x": [0, 0], "y": [-1, 0], "z": [0, -1]}  # from basis site 0 to basis site 1
_UNIFORM_FIELD = 0.1


def _build_signed_coupling(value: float, positive: list[list[int]], negative: list[list[int]]) -> Document:
    bonds: list[Document] = [{"vector": vector} for vector in positive]
    return {"value": value, "bonds": bonds + [{"vector": vector, "factor": -1} for vector in negative]}


def _build_unit_hopping(bonds: list[Document]) -> Document:
    return {"value": 1.0, "fixed": True, "bonds": bonds}


def _build_square_hopping() -> Document:
    return _build_unit_hopping([{"vector": [1, 0]}, {"vector": [0, 1]}])


def _is_torus(lattice: LatticeSpec) -> bool:
    return lattice.size is not None and "open" not in lattice.boundary


def _build_staggered_flux(lattice: LatticeSpec, model: ModelSpec) -> Document:
    chi, h = (0.38, 1.1) if model.kind == "xy" else (0.33, 0.37)
    bonds = [
        {"vector": [1, 0], "factor": "1j", "pattern": _CHECKERBOARD},
        {"vector": [0, 1], "factor": "-1j", "pattern": _CHECKERBOARD},
    ]
    # From 6 x 6 on no boundary has a lower sampled energy, and the general ranking would select a mixed one.
    is_large_torus = _is_torus(lattice) and min(lattice.size or ()) >= 6
    boundary = {"boundary": ["periodic", "periodic"]} if is_large_torus else {}
    return boundary | {
        "hopping": {"t": _build_square_hopping(), "chi": {"value": chi, "bonds": bonds}},
        "field": {"h": {"value": h, **_MAGNETIC_ORDER["square"]}},
    }


def _select_z2_boundary(lattice: LatticeSpec) -> Document:
    """Select the boundary that maximizes the distance of the allowed momenta from the nodes at (pi/2, pi/2)."""
    if not _is_torus(lattice) or any(length % 2 for length in lattice.size or ()):
        return {}
    return {"boundary": ["periodic" if length % 4 else "antiperiodic" for length in lattice.size or ()]}


def _build_z2_table(lattice: LatticeSpec, **values: float) -> Document:
    signs = {
        "delta1": ([[1, 0]], [[0, 1]]),
        "delta4": ([[1, 2], [1, -2]], [[2, 1], [2, -1]]),
        "delta5": ([[2, 2]], [[2, -2]]),
        "delta6": ([[3, 0]], [[0, 3]]),
    }
    pairing = {name: _build_signed_coupling(value, *signs[name]) for name, value in values.items()}
    return _select_z2_boundary(lattice) | {"hopping": {"t": _build_square_hopping()}, "pairing": pairing}


def _build_z2(lattice: LatticeSpec, model: ModelSpec) -> Document:
    if lattice.site_count < 64:
        return _build_z2_table(lattice, delta1=1.16, delta5=0.44)
    return _build_z2_table(lattice, delta1=1.8, delta5=0.56)


def _build_z2_extended(lattice: LatticeSpec, model: ModelSpec) -> Document:
    """Hu et al. 2013, with F. Ferrari's values for 6 x 6 and 10 x 10 from VarBench."""
    if lattice.site_count < 64:
        return _build_z2_table(lattice, delta1=4.77, delta4=0.85, delta5=0.43, delta6=0.0)
    return _build_z2_table(lattice, delta1=4.65, delta4=1.15, delta5=0.54, delta6=0.29)


def _build_triangular_dirac(lattice: LatticeSpec, model: ModelSpec) -> Document:
    bonds: list[Document] = [
        {"vector": [1, 0]},
        {"vector": [0, 1], "pattern": _EVEN_COLUMNS},
        {"vector": [-1, 1], "pattern": _EVEN_COLUMNS},
    ]
    h = 0.71 if lattice.site_count < 81 else 0.535
    # On 12 x 12 this boundary has the lowest sampled energy, and the general ranking misses it.
    has_known_boundary = _is_torus(lattice) and not any(length % 12 for length in lattice.size or ())
    boundary = {"boundary": ["periodic", "periodic"]} if has_known_boundary else {}
    field = {"value": h, **_MAGNETIC_ORDER["triangular"]}
    return boundary | {"hopping": {"t": _build_unit_hopping(bonds)}, "field": {"h": field}}


def _build_kagome_dirac(lattice: LatticeSpec, model: ModelSpec) -> Document:
    """Flux 0 through triangles and pi through hexagons. A t2 bond has the sign of the two t bonds that it spans."""

    def list_intercell_bonds(along_a1: list[int], along_a2: list[int], across: list[int]) -> list[Document]:
        return [
            {"vector": [1, 0], "sites": along_a1},
            {"vector": [0, 1], "sites": along_a2, "pattern": _EVEN_COLUMNS},
            {"vector": [1, -1], "sites": across, "pattern": _EVEN_COLUMNS, "factor": -1},
        ]

    intracell: list[Document] = [{"vector": [0, 0], "sites": sites} for sites in ([0, 1], [1, 2], [2, 0])]
    second_shell = list_intercell_bonds([2, 0], [1, 0], [0, 2]) + list_intercell_bonds([1, 2], [2, 1], [1, 0])
    t = _build_unit_hopping(intracell + list_intercell_bonds([1, 0], [2, 0], [1, 2]))
    return {"hopping": {"t": t, "t2": {"value": 0.0, "fixed": True, "bonds": second_shell}}}


def _sum_kitaev_couplings(model: ModelSpec) -> dict[str, float]:
    """K_a for each axis a: the coefficient of Sa Sa, summed over the term tables that spell out their strings."""
    terms = [term for term in model.expand_terms("honeycomb").values() if not isinstance(term.operator, str)]
    return {
        axis: sum(term.value * expand_operator(term.operator).get(2 * axis, 0).real for term in terms) for axis in "xyz"
    }


def _build_kitaev(lattice: LatticeSpec, model: ModelSpec) -> Document:
    """H0 = sum over a-bonds of |K_a| (t i c c + u i b^a b^a), with f_up = (c + i b^z) / 2, f_dn = (i b^x - b^y) / 2.

    The singlet hopping is i (c c + sum_a b^a b^a) / 2, and the triplet term a has the opposite sign for the other two
    b. So H0 needs t + u on the singlet and on the bond's own triplet term, and t - u on the others; u = sign(K) t / 2.
    """
    couplings = _sum_kitaev_couplings(model)
    if math.prod(couplings.values()) == 0:
        couplings = dict.fromkeys("xyz", sum(couplings.values()) or -1.0)
    largest = max(couplings.values(), key=abs)

    def build_coupling(value: float, axes: str, phase: str) -> Document:
        weights = {axis: abs(couplings[axis] / largest) for axis in axes}
        return {
            "value": value,
            "bonds": [
                {
                    "vector": _KITAEV_VECTORS[axis],
                    "sites": [0, 1],
                    "factor": phase if weight == 1 else f"{phase} * {weight!r}",
                }
                for axis, weight in weights.items()
            ],
        }

    tables: Document = {"hopping": {"t": build_coupling(1.0, "xyz", "1j") | {"fixed": True}}, "pairing": {}}
    for spin, kind, name, phase in [
        ("x", "pairing", "dx", "-1j"),
        ("y", "pairing", "dy", "1"),
        ("z", "hopping", "tz", "1j"),
    ]:
        others = "xyz".replace(spin, "")
        tables[kind][name] = build_coupling(1.0, spin, phase) | {"spin": spin}
        tables[kind][f"{name}_{others}"] = build_coupling(1 / 3 if largest > 0 else 3.0, others, phase) | {"spin": spin}
    return tables


def _build_fermi_sea(lattice: LatticeSpec, model: ModelSpec) -> Document:
    return {"hopping": {"t": _build_unit_hopping([{"vector": [1]}])}}


def _build_classical(lattice: LatticeSpec, model: ModelSpec) -> Document:
    return {"field": {"h": {"value": 1.0, "fixed": True, **_MAGNETIC_ORDER[lattice.kind]}}}


PRESETS: dict[str, dict[str, Callable[[LatticeSpec, ModelSpec], Document]]] = {
    "staggered_flux": {"square": _build_staggered_flux},
    "z2": {"square": _build_z2},
    "z2_extended": {"square": _build_z2_extended},
    "dirac": {"triangular": _build_triangular_dirac, "kagome": _build_kagome_dirac},
    "kitaev": {"honeycomb": _build_kitaev},
    "fermi_sea": {"chain": _build_fermi_sea},
    "classical": dict.fromkeys(_MAGNETIC_ORDER, _build_classical),
}


def build_canting_fields(lattice: LatticeSpec) -> Document:
    """In-plane order and a uniform field along z, which give a singlet preset weight at every Sz."""
    order = _KAGOME_ORDER if lattice.kind == "kagome" else _MAGNETIC_ORDER[lattice.kind]
    return {"h_order": {"value": 0.3, **order}, "h_z": {"value": 0.0, "axis": "z"}}


def build_preset_table(name: str, lattice: LatticeSpec, model: ModelSpec) -> Document:
    """Expand the preset `name` to its [mean_field] table on this cluster."""
    if lattice.kind not in PRESETS[name]:
        available = [other for other, lattices in PRESETS.items() if lattice.kind in lattices]
        hint = f"available presets: {', '.join(available)}" if available else "define the couplings explicitly"
        raise InputError(f"mean_field.ansatz: {name} is not a preset of the {lattice.kind} lattice; {hint}")
    table = PRESETS[name][lattice.kind](lattice, model)
    x, y, z = model.magnetic_field or (0.0, 0.0, 0.0)
    if not (x or y or (z and name == "kitaev")):
        return table
    fields = table.get("field") or ({} if name == "kitaev" else build_canting_fields(lattice))
    return table | {"field": fields | _build_uniform_fields(x, y, z, len(lattice.unit_cell.basis))}


def _build_uniform_fields(x: float, y: float, z: float, basis_count: int) -> Document:
    """Fields that favour the direction (x, y, z): one in the plane, unless x = y = 0, and one along z."""
    scale = -_UNIFORM_FIELD / math.hypot(x, y, z)
    in_plane = {"value": scale * math.hypot(x, y), "factors": [f"exp({-math.atan2(y, x)!r}j)"] * basis_count}
    return ({"h_xy": in_plane} if x or y else {}) | {"h_z": {"value": scale * z + 0.0, "axis": "z"}}
