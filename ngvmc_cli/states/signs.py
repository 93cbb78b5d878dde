"""The signs and phases that follow from the model: the sign rule, and the order of the `classical` preset."""

from fractions import Fraction
from itertools import product

import numpy as np

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.couplings import FieldCoupling
from ngvmc_cli.spec.presets import PRESETS
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.states.quadratic import compute_field_profile
from ngvmc_cli.system.crystal import FloatArray, find_minimum_images
from ngvmc_cli.system.flip_table import FlipTable, compute_element_bounds
from ngvmc_cli.system.lattice import Lattice
from ngvmc_cli.system.system import System

SiteSigns = tuple[int, ...]

_CANCELLATION_TOLERANCE = 1e-14  # of the largest exchange: the residue of bonds that cancel on one pair
_ENERGY_TOLERANCE = 1e-9  # of the sum of |exchange|: classical energies that are closer count as degenerate
_MAX_LISTED_SITES = 8


def find_site_signs(system: System) -> SiteSigns | None:
    """Signs e_i that make all off-diagonal elements of H non-positive, or None if none are found.

    For XXZ models these are e_i e_j exchange_ij <= 0 and e_i transverse_field >= 0.
    """
    hamiltonian, site_count = system.hamiltonian, system.lattice.site_count
    if hamiltonian.up_count in (0, site_count):  # one configuration has no off-diagonal elements
        return (1,) * site_count
    if not system.is_xxz:
        return _find_flip_table_signs(system.flip_table, site_count)
    if hamiltonian.up_count is None:  # the Ising model has no exchange
        return (-1 if hamiltonian.transverse_field < 0 else 1,) * site_count
    is_coupled = np.abs(hamiltonian.exchange) > _CANCELLATION_TOLERANCE * np.abs(hamiltonian.exchange).max(initial=0)
    return _color_sites(hamiltonian.pairs[is_coupled], -np.sign(hamiltonian.exchange[is_coupled]), site_count)


def _find_flip_table_signs(table: FlipTable, site_count: int) -> SiteSigns | None:
    """The flips of one and two sites determine the signs; the others must agree with them."""
    if np.iscomplexobj(table.entry_values):
        return None
    tolerance = _CANCELLATION_TOLERANCE * np.abs(table.entry_values).max()
    lower, upper = compute_element_bounds(table)
    is_negative = upper[1:] <= tolerance
    if not (is_negative | (lower[1:] >= -tolerance)).all():
        return None
    # Vertex 0 is the padding of `flipped_sites`, and has the sign 1.
    vertices, products, is_edge = table.flipped_sites[1:] + 1, np.where(is_negative, 1, -1), table.flip_counts[1:] <= 2
    signs = _color_sites(vertices[is_edge, :2], products[is_edge], site_count + 1)
    return signs[1:] if signs and np.array_equal(np.array(signs)[vertices].prod(axis=1), products) else None


def _color_sites(pairs: np.ndarray, products: np.ndarray, site_count: int) -> SiteSigns | None:
    """Signs with e_i e_j = products for each pair, by depth-first search. A component's first site has the sign 1."""
    neighbors: list[list[tuple[int, int]]] = [[] for _ in range(site_count)]
    for (i, j), relative_sign in zip(pairs.tolist(), products.astype(int).tolist(), strict=True):
        neighbors[i].append((j, relative_sign))
        neighbors[j].append((i, relative_sign))
    signs = [0] * site_count
    for root in range(site_count):
        if signs[root]:
            continue
        signs[root], stack = 1, [root]
        while stack:
            site = stack.pop()
            for neighbor, relative_sign in neighbors[site]:
                if not signs[neighbor]:
                    signs[neighbor] = relative_sign * signs[site]
                    stack.append(neighbor)
                elif signs[neighbor] != relative_sign * signs[site]:
                    return None
    return tuple(signs)


def resolve_signs(spec: InputSpec, system: System) -> InputSpec:
    """The input with the sign rule and the classical order of its model, unless it specifies them."""
    if spec.mean_field is None:
        return _add_sign_rule(spec, find_site_signs(system)) if spec.provenance.selects_sign_rule else spec
    if not has_default_order(spec):
        return spec
    field, energy = _find_classical_order(spec.mean_field.field["h"], system)
    site_signs, lowest_energy = find_site_signs(system), -np.abs(system.hamiltonian.exchange).sum()
    if site_signs and energy > (1 - _ENERGY_TOLERANCE) * lowest_energy and spec.correlator.sign_rule is None:
        # The order is collinear, but patterned bonds give it more than one momentum.
        field, spec = field.model_copy(update={"q": None, "factors": None}), _add_sign_rule(spec, site_signs)
    return replace_classical_order(spec, field)


def has_default_order(spec: InputSpec) -> bool:
    """Whether the input has the in-plane field of the `classical` preset, and specifies no order."""
    return (
        spec.provenance.preset == "classical"
        and spec.mean_field is not None
        and "h" in spec.mean_field.field
        and not any(spec.provenance.is_explicit(f"mean_field.field.h.{key}") for key in ("q", "factors", "axis"))
    )


def replace_classical_order(spec: InputSpec, order: FieldCoupling) -> InputSpec:
    """The input with `q` and `factors` of `order` in its field `h`."""
    assert spec.mean_field is not None
    field = spec.mean_field.field["h"].model_copy(update={"q": order.q, "factors": order.factors})
    return spec.replace_mean_field(field=spec.mean_field.field | {"h": field})


def check_sign_structure(spec: InputSpec, system: System) -> None:
    """Raises InputError if all amplitudes are positive and the model has no sign rule."""
    is_complex = spec.correlator.rbm is not None and spec.correlator.rbm.complex
    is_positive = spec.mean_field is None and spec.correlator.sign_rule is None and not is_complex
    if is_positive and spec.provenance.selects_sign_rule and find_site_signs(system) is None:
        presets = [name for name, lattice_kinds in PRESETS.items() if spec.lattice.kind in lattice_kinds]
        remedy = f"Set mean_field.ansatz to {' or '.join(presets)}" if presets else "Add a [mean_field] table"
        raise InputError(
            "mean_field: is missing. The model is frustrated, so no sign rule exists, and all amplitudes of this state "
            f"are positive. {remedy}, or set correlator.rbm.complex = true"
        )


def describe_sign_rule(site_signs: SiteSigns | None) -> str | None:
    sites = [site for site, sign in enumerate(site_signs or ()) if sign < 0]
    if not site_signs or not sites:
        return None
    if len(sites) == len(site_signs):
        return "a factor -1 for each down spin"
    listed = ", ".join(map(str, sites[:_MAX_LISTED_SITES])) + ", ..." * (len(sites) > _MAX_LISTED_SITES)
    return f"a factor -1 for each down spin on {len(sites)} of {len(site_signs)} sites ({listed})"


def _add_sign_rule(spec: InputSpec, site_signs: SiteSigns | None) -> InputSpec:
    if spec.correlator.sign_rule is not None or site_signs is None or min(site_signs) > 0:
        return spec
    return spec.replace_sign_rule(site_signs)


def _find_classical_order(default: FieldCoupling, system: System) -> tuple[FieldCoupling, float]:
    """The planar order exp(i q . R) factors[basis site] that minimises sum exchange cos(angle_i - angle_j).

    Among degenerate orders `default` comes first, then a collinear one. Exact for one or two basis sites.
    """
    lattice, hamiltonian = system.lattice, system.hamiltonian
    tolerance = _ENERGY_TOLERANCE * np.abs(hamiltonian.exchange).sum()
    start, end = hamiltonian.pairs.T
    start_basis, end_basis = start % lattice.basis_site_count, end % lattice.basis_site_count
    orientation = np.sign(end_basis - start_basis)
    separations = (lattice.positions[end] - lattice.positions[start]) * np.where(orientation < 0, -1, 1)[:, None]
    # Rows of (separation, joins different basis sites): there are few, whatever the size of the cluster.
    _, first_indices, classes = np.unique(
        np.column_stack([separations.round(7) + 0.0, orientation != 0]), axis=0, return_index=True, return_inverse=True
    )
    momenta = _list_momenta(lattice)
    terms = np.exp(1j * momenta @ separations[first_indices].T) * np.bincount(classes, hamiltonian.exchange)
    is_mixed = orientation[first_indices] != 0
    mixed_sums = terms[:, is_mixed].sum(axis=1)  # multiplied by factors[1] / factors[0] in the energy
    energies = terms[:, ~is_mixed].sum(axis=1).real - np.abs(mixed_sums)
    lowest_energy = float(energies.min())
    try:
        profile = compute_field_profile(default, lattice, "mean_field.field.h")
    except InputError:  # the default order does not fit the cluster
        pass
    else:
        default_energy = float((profile[start].conj() * profile[end]).real @ hamiltonian.exchange)
        if default_energy <= lowest_energy + tolerance:
            return default, default_energy
    index = int(np.argmax(energies <= lowest_energy + tolerance))
    q = tuple(_format_angle(component) for component in momenta[index, : lattice.dimension])
    factors = None
    if lattice.basis_site_count == 2:
        angle = np.angle(-mixed_sums[index].conj()) if abs(mixed_sums[index]) > tolerance else 0.0
        formatted_angle = _format_angle(float(angle))
        factors = (1.0, f"exp(i ({formatted_angle}))" if formatted_angle else 1.0)
    return default.model_copy(update={"q": q, "factors": factors}), lowest_energy


def _list_momenta(lattice: Lattice) -> FloatArray:
    """(count, 2): the cluster's momenta, collinear ones first. An open axis of L cells takes the multiples of pi/L."""
    spans = lattice.supercell * np.where(lattice.is_periodic, 1, 2)[:, None]
    if lattice.dimension == 1:
        spans[1, 1] = 1
    determinant = round(abs(np.linalg.det(spans)))
    generators = np.rint(determinant * np.linalg.inv(spans).T).astype(np.int64)  # in units of 2 pi / determinant
    first_order = determinant // np.gcd.reduce([*generators[0], determinant])
    multiples = np.array(list(product(range(first_order), range(determinant // first_order))))
    numerators = multiples @ generators % determinant
    numerators = numerators[np.argsort((2 * numerators % determinant).any(axis=1), kind="stable")]
    reciprocal = np.asarray(2 * np.pi * np.linalg.inv(lattice.crystal.vectors).T, float)
    return find_minimum_images(numerators / determinant @ reciprocal, reciprocal)


def _format_angle(angle: float) -> float | str:
    """A rational multiple of pi as an expression, and any other value as it is."""
    ratio = Fraction(angle / np.pi).limit_denominator(4096)
    if abs(float(ratio) * np.pi - angle) > 1e-12:
        return float(angle)
    if not ratio:
        return 0.0
    numerator = {1: "", -1: "-"}.get(ratio.numerator, str(ratio.numerator))
    return f"{numerator}pi" + (f"/{ratio.denominator}" if ratio.denominator > 1 else "")
