"""ngvmc check: validate an input and describe it, without sampling."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from ngvmc_cli.cli.options import input_argument, json_option, override_options, threads_option

_PROGRESS_SITE_COUNT = 400  # smaller clusters are checked in a few seconds
_PROGRESS_INTERVAL_SECONDS = 10.0
_FORM_LABELS = {
    "product": "product state",
    "hopping": "determinant",
    "paired": "determinant after a particle-hole map",
    "pfaffian": "Pfaffian",
}
_PLAQUETTE_SHAPES = {3: "triangle", 4: "quadrangle", 6: "hexagon"}


@click.command()
@input_argument
@click.option("--expand", is_flag=True, help="Print the input with presets and defaults expanded.")
@override_options
@threads_option
@json_option
def check(
    input_path: Path,
    expand: bool,
    overrides: tuple[str, ...],
    removed_keys: tuple[str, ...],
    threads: int | None,
    as_json: bool,
) -> None:
    """Validate an input; show its bonds, fluxes, gap, symmetries and memory."""
    from ngvmc_cli.jobs.check import build_check_report
    from ngvmc_cli.parallel.workers import Workers
    from ngvmc_cli.spec.reader import dump_input, read_input
    from ngvmc_cli.states.ansatz import Ansatz

    spec = read_input(input_path, overrides, removed_keys)
    workers = Workers(threads)
    site_count = spec.lattice.site_count
    show_stage = partial(_show_stage, enabled=workers.rank == 0 and site_count >= _PROGRESS_SITE_COUNT)
    with workers, workers.enable_blas_threads():
        with show_stage(f"check 1/3  building {site_count} sites and choosing any fermion boundary"):
            ansatz = Ansatz(spec)
        with show_stage("check 2/3  diagonalising any mean field"):
            _ = ansatz.initial_orbitals
        with show_stage("check 3/3  testing symmetries and estimating memory"):
            report = build_check_report(ansatz, workers.thread_count)
    if workers.rank > 0:
        return
    spec = ansatz.spec.model_copy(update={"model": spec.model.expand_shorthands(spec.lattice.kind)})
    if as_json:
        expanded = {"input": spec.model_dump(mode="json", exclude_none=True)} if expand else {}
        click.echo(json.dumps(report | expanded, indent=2))
    elif expand:
        click.echo(dump_input(spec), nl=False)
    else:
        for label, text in _iter_rows(report):
            click.echo(f"{label:<12}{text}")
    for warning in report["warnings"]:
        click.echo(f"Warning: {warning}.", err=True)


@contextmanager
def _show_stage(description: str, enabled: bool) -> Iterator[None]:
    """Print `description` on standard error now, and with the elapsed time every _PROGRESS_INTERVAL_SECONDS.

    A thread repeats it, since a stage is a few LAPACK calls that report no progress.
    """
    if not enabled:
        yield
        return
    start_time, finished = time.monotonic(), threading.Event()

    def print_elapsed_time() -> None:
        while not finished.wait(_PROGRESS_INTERVAL_SECONDS):
            click.echo(f"{description} ({time.monotonic() - start_time:.0f} s)", err=True)

    click.echo(description, err=True)
    thread = threading.Thread(target=print_elapsed_time, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _iter_rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Cluster", f"{report['lattice']}, {report['sites']} sites"
    yield "Model", report["model"] + ("" if report["total_sz"] is None else f", total Sz = {report['total_sz']:g}")
    bond_lines = [f"{bond['name']} = {bond['value']:g} on {bond['count']}" for bond in report["bonds"]]
    yield from _label_lines("Bonds", bond_lines)
    term_lines = [f"{term['name']} = {term['value']:g} on {term['groups_per_cell']} a cell" for term in report["terms"]]
    yield from _label_lines("Terms", term_lines)
    if report["magnetic_field"]:
        yield "Field", ", ".join(f"{component:g}" for component in report["magnetic_field"])
    if report["terms"] or report["magnetic_field"]:
        yield "Conserved", report["conserved"] + (f" ({report['sz_parity']})" if report["sz_parity"] else "")
    if report["sign_rule"]:
        yield "Sign rule", report["sign_rule"]
    if "mean_field" in report:
        yield from _iter_mean_field_rows(report["mean_field"])
    if "jastrow_distances" in report:
        yield "Jastrow", f"{len(report['jastrow_distances'])} distances"
    if rbm := report.get("rbm"):
        yield "RBM", f"{rbm['hidden']} hidden units, symmetry {rbm['symmetry']} (a group of {rbm['group_size']})"
    if pairs := report.get("pair_product"):
        form = "Pfaffian" if pairs["pfaffian"] else "determinant"
        yield "Pairs", f"{pairs['amplitudes']} free {'complex' if pairs['complex'] else 'real'} amplitudes of a {form}"
    if projection := report.get("projection"):
        description = f"{projection['description']}, {projection['distinct_terms']} distinct"
        yield from _label_lines("Projection", description.split("; "))
    yield "Parameters", f"{report['parameters']} to optimise"
    step_seconds = float(f"{report['step_seconds']:.1g}")
    yield "Step time", f"roughly {step_seconds:g} s for the first {report['step_samples']} samples"
    yield "Memory", f"{report['memory_bytes'] / 2**20:,.0f} MiB for each rank, with --threads {report['threads']}"


def _iter_mean_field_rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Mean field", f"{'complex' if report['complex'] else 'real'} {_FORM_LABELS[report['form']]}"
    yield "Boundary", ", ".join(report["boundary"])
    yield from _label_lines("Couplings", [_format_coupling(**coupling) for coupling in report["couplings"]])
    yield "Gap", f"{report['gap']:.4g} ({report['relative_gap']:.3g} of the bandwidth)"
    yield from _label_lines("Flux / pi", [_format_flux(**flux) for flux in report["fluxes"]])
    names_by_status: dict[str, list[str]] = {}
    for name, status in report["symmetries"].items():
        names_by_status.setdefault(status, []).append(name)
    lines = [f"{name}: {status}" for status, names in names_by_status.items() if status != "kept" for name in names]
    kept = f"{len(names_by_status.get('kept', []))} of the model's {len(report['symmetries'])} kept as they are"
    yield from _label_lines("Symmetries", [kept, *lines])


def _format_coupling(name: str, value: float, fixed: bool, bonds: int | None) -> str:
    return f"{name} = {value:g}" + ("" if bonds is None else f" on {bonds} bonds") + (" (fixed)" if fixed else "")


def _format_flux(corners: list[tuple[int, int, int]], flux_over_pi: list[list[float | None]]) -> str:
    rows = [", ".join("none" if flux is None else f"{flux:.4g}" for flux in row) for row in flux_over_pi]
    fluxes = rows[0] if len(rows) == len(flux_over_pi[0]) == 1 else f"[[{'], ['.join(rows)}]] by cell"
    sites = " ".join(f"({x},{y};{basis})" for x, y, basis in corners)
    return f"{fluxes} through the {_PLAQUETTE_SHAPES.get(len(corners), 'plaquette')} {sites}"


def _label_lines(label: str, lines: list[str]) -> Iterator[tuple[str, str]]:
    return (("" if index else label, line) for index, line in enumerate(lines))
