"""Maps the state of a stored run onto another ansatz, with one function for each block of parameters."""

from typing import NamedTuple

import numpy as np

from ngvmc_cli.errors import InputError, StateError
from ngvmc_cli.spec.couplings import COUPLING_KINDS, MeanFieldSpec, Parameter
from ngvmc_cli.spec.projection import ProjectionSpec
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.states.ansatz import Ansatz, Parameters, stack_filters
from ngvmc_cli.states.filter_mapping import add_noise, change_group, embed_filters
from ngvmc_cli.states.pair_mapping import map_pair_matrix
from ngvmc_cli.states.signs import find_site_signs, has_default_order, replace_classical_order
from ngvmc_cli.system.sectors import list_sectors
from ngvmc_cli.system.symmetry import build_symmetry_group


class WarmStart(NamedTuple):
    parameters: Parameters
    notes: list[str]  # lines for the user: which parameters were transferred


class _Source(NamedTuple):
    ansatz: Ansatz
    parameters: Parameters
    strength: float = 1.0


def compute_warm_start(
    ansatz: Ansatz, source_spec: InputSpec, source_parameters: Parameters, strength: float = 1.0
) -> WarmStart:
    """Parameters of `ansatz` for the source's state, or an approximation. Raises InputError if a block would be lost.

    `strength` multiplies the quadratic part of log psi in each correlator that has no exact map.
    """
    source = _load_source(source_spec, source_parameters, strength)
    parameters, notes = ansatz.create_small_parameters(), []
    for map_block in (_map_fermions, _map_jastrow, _map_filters, _map_visible_bias):
        block = map_block(ansatz, source, parameters)
        parameters |= block.parameters
        notes += block.notes
    ansatz.require_nonzero_state(parameters)
    return WarmStart(parameters, notes + _describe_state_changes(ansatz, source.ansatz))


def inherit_from_source(ansatz: Ansatz, source_spec: InputSpec, source_parameters: Parameters) -> Ansatz:
    """The ansatz of a warm start: where the input leaves part of the state to a default, the source's is used."""
    source = _load_source(source_spec, source_parameters)
    spec, has_same_cluster = ansatz.spec, ansatz.spec.lattice == source_spec.lattice
    source_rbm = source_spec.correlator.rbm
    site_signs = find_site_signs(ansatz.system)
    # Complex weights have adapted to the source's signs. With real ones, the model's own signs are never worse.
    if has_same_cluster and source_rbm and source_rbm.complex and site_signs == find_site_signs(source.ansatz.system):
        spec = _inherit_signs(spec, source_spec)
    if spec.mean_field and source_spec.mean_field:
        spec = _inherit_fixed_values(spec, source_spec, source.parameters)
        is_boundary_explicit = spec.provenance.is_explicit("mean_field.boundary")
        if has_same_cluster and not is_boundary_explicit and not _list_structural_changes(spec, source):
            spec = spec.replace_mean_field(boundary=source_spec.mean_field.boundary)
    if ansatz.is_projected and has_same_cluster:
        spec = _inherit_projection(spec, ansatz, source.ansatz)
    return ansatz if spec == ansatz.spec else Ansatz(spec)


def _inherit_projection(spec: InputSpec, ansatz: Ansatz, source: Ansatz) -> InputSpec:
    """The source's sector, its complex pair amplitudes, and enough hidden units for its symmetry copies."""
    is_explicit, changes = spec.provenance.is_explicit, dict[str, object]()
    is_sector_explicit = any(is_explicit(f"projection.{key}") for key in ProjectionSpec.model_fields)
    if (
        ansatz.sector
        and source.sector
        and not is_sector_explicit
        and source.sector.spec in list_sectors(ansatz.system, ProjectionSpec())
    ):
        changes["projection"] = source.sector.spec
    has_complex_pairs = source.pair_product and source.pair_product.is_complex
    if spec.pair_product and has_complex_pairs and spec.pair_product.complex is None:
        changes["pair_product"] = spec.pair_product.model_copy(update={"complex": True})
    if (rbm := spec.correlator.rbm) and ansatz.network and source.network and not is_explicit("correlator.rbm.hidden"):
        hidden = max(rbm.hidden, source.network.hidden_count, source.network.unit_count // len(ansatz.network.group))
        changes["correlator"] = spec.correlator.model_copy(update={"rbm": rbm.model_copy(update={"hidden": hidden})})
    return spec.model_copy(update=changes)


def _inherit_signs(spec: InputSpec, source_spec: InputSpec) -> InputSpec:
    if has_default_order(spec) and source_spec.mean_field and "h" in source_spec.mean_field.field:
        spec = replace_classical_order(spec, source_spec.mean_field.field["h"])
    elif spec.mean_field or source_spec.mean_field:
        return spec
    if not spec.provenance.is_explicit("correlator.sign_rule"):
        spec = spec.replace_sign_rule(source_spec.correlator.sign_rule)
    return spec.freeze_signs()


def _inherit_fixed_values(spec: InputSpec, source_spec: InputSpec, source_parameters: Parameters) -> InputSpec:
    """A fixed coupling whose value is the preset's takes the source's value."""
    for name, kind in _find_shared_couplings(spec.mean_field, source_spec.mean_field).items():
        tables = getattr(spec.mean_field, kind)
        if tables[name].fixed and not spec.provenance.is_explicit(f"mean_field.{kind}.{name}.value"):
            table = tables[name].model_copy(update={"value": float(source_parameters[f"mean_field/{name}"])})
            spec = spec.replace_mean_field(**{kind: tables | {name: table}})
    return spec


def _load_source(spec: InputSpec, parameters: Parameters, strength: float = 1.0) -> _Source:
    """With free pair amplitudes, the couplings are those of the source's input."""
    source = _Source(Ansatz(spec), parameters, strength)
    _require_source_parameters(source)
    if source.ansatz.pair_product and spec.mean_field:
        couplings = {f"mean_field/{name}": np.array(table.value) for name, table in spec.mean_field.parameters.items()}
        return source._replace(parameters=couplings | parameters)
    return source


def _require_source_parameters(source: _Source) -> None:
    for key, expected in source.ansatz.create_small_parameters().items():
        if key not in source.parameters:
            raise InputError(f"--from: /parameters/{key} is missing in the checkpoint")
        if (shape := np.shape(source.parameters[key])) != expected.shape:
            raise InputError(f"--from: /parameters/{key} has shape {shape} in the checkpoint, not {expected.shape}")
        if np.iscomplexobj(source.parameters[key]) and not np.iscomplexobj(expected):
            raise InputError(f"--from: /parameters/{key} is complex, but the checkpoint's input makes it real")


def _list_couplings(table: MeanFieldSpec | None) -> dict[str, tuple[str, Parameter]]:
    """The kind and the table of each coupling, by name."""
    return {name: (kind, entry) for kind in COUPLING_KINDS for name, entry in getattr(table, kind, {}).items()}


def _find_shared_couplings(table: MeanFieldSpec | None, source_table: MeanFieldSpec | None) -> dict[str, str]:
    """The kind of each coupling that has the same name and kind in both tables."""
    source_kinds = {name: kind for name, (kind, _) in _list_couplings(source_table).items()}
    return {name: kind for name, (kind, _) in _list_couplings(table).items() if source_kinds.get(name) == kind}


def _list_structural_changes(spec: InputSpec, source: _Source) -> list[str]:
    """The reasons why no values of the couplings of `spec` give the source's H0."""
    source_table = source.ansatz.spec.mean_field
    shared = _find_shared_couplings(spec.mean_field, source_table)
    changes = [
        f"the source's {name} is absent"
        for name in _list_couplings(source_table)
        if name not in shared and source.parameters[f"mean_field/{name}"]
    ]
    return changes + [
        f"the fixed coupling {name} is new"
        for name, (_, table) in _list_couplings(spec.mean_field).items()
        if name not in shared and table.fixed and table.value
    ]


def _map_fermions(ansatz: Ansatz, source: _Source, defaults: Parameters) -> WarmStart:
    pairs = ansatz.pair_product
    if pairs is None or ansatz.mean_field is None:
        if source.ansatz.pair_product:
            raise InputError(
                "--from: the checkpoint has free pair amplitudes and this input has none; add pair_product"
            )
        return _map_couplings(ansatz, source, defaults)
    if result := map_pair_matrix(ansatz, source.ansatz, source.parameters):
        return WarmStart({"pair_product": result[0]}, [result[1]])
    note = "Not carried over: the fermion factor, which needs the same cluster and total_sz. It starts from mean_field."
    return WarmStart({}, [note])


def _map_couplings(ansatz: Ansatz, source: _Source, defaults: Parameters) -> WarmStart:
    spec, source_table = ansatz.spec, source.ansatz.spec.mean_field
    if spec.mean_field is None:
        return WarmStart({}, ["Not carried over: mean_field, which this input lacks."] if source_table else [])
    if source_table is None:
        return WarmStart({}, ["The source has no mean_field, so the state changes: couplings start as in the input."])
    couplings, source_couplings = _list_couplings(spec.mean_field), source_table.parameters
    shared = _find_shared_couplings(spec.mean_field, source_table)
    source_values = {name: float(source.parameters[f"mean_field/{name}"]) for name in shared}
    changes = _list_structural_changes(spec, source)
    scale = _compute_coupling_scale(spec.mean_field, source_values)
    values: dict[str, float] = {}
    groups: dict[str, list[str]] = {}
    for name, (kind, table) in couplings.items():
        is_explicit = spec.provenance.is_explicit(f"mean_field.{kind}.{name}.value")
        if name in shared:
            value, label = source_values[name] * (1 if kind == "angle" else scale), "Carried over"
            if table.fixed and not np.isclose(value, table.value, rtol=1e-12, atol=0):
                value, label = table.value, "Fixed at the input's value, which is not the source's"
            elif is_explicit and not table.fixed and table.value != source_couplings[name].value:
                value, label = table.value, "Set by the input"
            exclude = {"value", "fixed"}
            if table.model_dump(exclude=exclude) != source_couplings[name].model_dump(exclude=exclude):
                groups.setdefault("Defined differently in the source, so the state may change", []).append(name)
        elif is_explicit or table.fixed or changes:
            value, label = table.value, "Set by the input"
        else:
            value, label = 0.0, "Added by the preset"
        values[f"mean_field/{name}"] = table.value if table.fixed else value
        groups.setdefault(label, []).append(f"{name} = {value:.6g}")
    parameters = {key: np.array(value) for key, value in values.items()}
    try:
        ansatz.compute_orbitals(parameters, derivatives=False)
    except StateError as error:
        return WarmStart({}, [f"Not carried over: the couplings, which give no state here ({error})."])
    notes = [f"{label}: {', '.join(entries)}." for label, entries in groups.items()]
    if scale != 1:
        notes.append(f"The source's couplings were multiplied by {scale:.6g} to match the fixed ones.")
    if changes:
        notes.append(f"The mean-field state differs from the source's: {'; '.join(changes)}.")
    return WarmStart(parameters, notes)


def _compute_coupling_scale(table: MeanFieldSpec, source_values: dict[str, float]) -> float:
    """The positive factor on H0, which leaves its ground state unchanged, that gives all fixed couplings. Else 1."""
    pairs = np.array(
        [
            (entry.value, source_values[name])
            for name, entry in table.parameters.items()
            if entry.fixed and entry.value and source_values.get(name) and name not in table.angle
        ]
    ).reshape(-1, 2)
    ratios = pairs[:, 0] / pairs[:, 1]
    return float(ratios[0]) if len(ratios) and ratios[0] > 0 and np.allclose(ratios, ratios[0], 1e-12, 0) else 1.0


def _map_jastrow(ansatz: Ansatz, source: _Source, defaults: Parameters) -> WarmStart:
    jastrow, source_jastrow = ansatz.spec.correlator.jastrow, source.ansatz.spec.correlator.jastrow
    if source_jastrow is None:
        return WarmStart({}, [])
    if jastrow is None:
        raise InputError("--from: the checkpoint has a Jastrow factor and this input has none; add correlator.jastrow")
    lattice, source_lattice = ansatz.system.lattice, source.ansatz.system.lattice
    values, note = np.array(source.parameters["jastrow"], float), "Carried over: the Jastrow values"
    if ansatz.spec.lattice != source.ansatz.spec.lattice:
        # At fixed Sz a constant in v has no effect, so the neutral continuation is the last value and not zero.
        tail = 0.0 if ansatz.up_count is None else values[-1]
        distances = np.append(source_lattice.distances, source_lattice.distances[-1] * (1 + 1e-6))
        values = source.strength * np.interp(lattice.distances, distances, np.append(values, values[-1]), right=tail)
        note += f", by distance{_describe_strength(source)}"
    if jastrow.values and jastrow.values != source_jastrow.values:
        values[: len(jastrow.values)] = jastrow.values
        note += f", except the first {len(jastrow.values)}, which correlator.jastrow.values sets"
    return WarmStart({"jastrow": values}, [f"{note}."])


def _map_filters(ansatz: Ansatz, source: _Source, defaults: Parameters) -> WarmStart:
    rbm, source_rbm = ansatz.spec.correlator.rbm, source.ansatz.spec.correlator.rbm
    if rbm is None or ansatz.network is None:
        if source_rbm:
            raise InputError("--from: the checkpoint has an RBM and this input has none; add correlator.rbm")
        return WarmStart({}, [])
    noise, notes = stack_filters(defaults), []
    mapped = np.zeros((0, ansatz.site_count + 1))
    if source_rbm and source.ansatz.network:
        if source_rbm.complex and not rbm.complex:
            raise InputError("--from: the checkpoint's RBM is complex; set correlator.rbm.complex = true")
        mapped, group = stack_filters(source.parameters), source.ansatz.network.group
        note = f"Carried over: {len(mapped)} RBM filters"
        has_same_cluster = ansatz.spec.lattice == source.ansatz.spec.lattice
        if not has_same_cluster:
            if ansatz.spec.lattice.unit_cell != source.ansatz.spec.lattice.unit_cell:
                raise InputError(
                    f"--from: lattice.kind: the checkpoint's RBM filters belong to another unit cell "
                    f"({source.ansatz.spec.lattice.kind}) than this input's ({ansatz.spec.lattice.kind})"
                )
            try:
                group = build_symmetry_group(ansatz.system, source_rbm)
            except InputError as error:
                raise InputError(f"--from: this cluster lacks the symmetry of the checkpoint's RBM: {error}") from None
            mapped, note = embed_filters(mapped, source.ansatz, ansatz, group), f"{note}, by displacement"
        mapped, is_exact = change_group(mapped, group, ansatz.network.group)
        if len(mapped) > rbm.hidden:
            raise InputError(
                f"--from: correlator.rbm.hidden = {rbm.hidden} cannot hold the checkpoint's {source_rbm.hidden} units"
                f"{' and their symmetry copies' * (len(mapped) > source_rbm.hidden)}; "
                f"set correlator.rbm.hidden = {len(mapped)}"
            )
        if len(mapped) > source_rbm.hidden:
            note += f", as {len(mapped)} with their symmetry copies"
        note += "" if is_exact else ", symmetrised"
        if not (is_exact and has_same_cluster):
            mapped = np.sqrt(source.strength) * mapped
            note += f"{_describe_strength(source)}, which only approximates the source"
        notes.append(f"{note}.")
    is_scale_explicit = rbm.start_scale not in (None, source_rbm and source_rbm.start_scale)
    filters = add_noise(mapped, noise, ansatz, limit_added_units=not is_scale_explicit)
    if len(mapped) < rbm.hidden:
        size = "at correlator.rbm.start_scale" if is_scale_explicit else "with small random weights"
        notes.append(f"Added: {rbm.hidden - len(mapped)} RBM filters {size}.")
    return WarmStart({"rbm/weights": filters[:, :-1].copy(), "rbm/bias": filters[:, -1].copy()}, notes)


def _map_visible_bias(ansatz: Ansatz, source: _Source, defaults: Parameters) -> WarmStart:
    key, network, source_network = "rbm/visible_bias", ansatz.network, source.ansatz.network
    if key not in source.parameters or network is None or source_network is None:
        return WarmStart({}, [])
    if key not in defaults:
        raise InputError("--from: the checkpoint has a visible bias; set correlator.rbm.visible_bias = true")
    lattice = ansatz.system.lattice
    source_sites, _ = source.ansatz.system.lattice.locate_sites(
        lattice.cells[:, None], np.arange(lattice.basis_site_count)
    )
    site_values = np.append(source.parameters[key][source_network.orbit], 0)[source_sites.ravel()]
    values = np.zeros_like(defaults[key])
    np.add.at(values, network.orbit, site_values / np.bincount(network.orbit)[network.orbit])
    suffix = "" if np.allclose(values[network.orbit], site_values) else ", averaged over equivalent sites"
    return WarmStart({key: values}, [f"Carried over: the visible bias{suffix}."])


def _describe_strength(source: _Source) -> str:
    return "" if source.strength == 1 else f", at {source.strength:.0%} of their strength"


def _describe_state_changes(ansatz: Ansatz, source: Ansatz) -> list[str]:
    """Differences in the parts of the state that are not parameters."""
    notes = []
    table, source_table = ansatz.spec.mean_field, source.spec.mean_field
    if source.sector and ansatz.spec.projection != source.spec.projection:
        notes.append(f"Not carried over: the source's projection on {source.sector.description}.")
    if table and source_table and not ansatz.pair_product and table.boundary != source_table.boundary:
        new, old = (", ".join(entry.boundary or ()) for entry in (table, source_table))
        notes.append(f"Not carried over: mean_field.boundary, which is {new} here and {old} in the source.")
    if ansatz.spec.lattice == source.spec.lattice and ansatz.sign_rule_description != source.sign_rule_description:
        new, old = (entry.sign_rule_description or "none" for entry in (ansatz, source))
        notes.append(f"Not carried over: the sign rule. Here: {new}. In the source: {old}.")
    return notes
