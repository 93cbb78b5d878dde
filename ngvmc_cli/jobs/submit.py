"""Validate a job's inputs before it is queued, then render and submit its script."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ngvmc_cli.backends.devices import require_device_support
from ngvmc_cli.errors import InputError
from ngvmc_cli.exact.state_vector import SpinBasis
from ngvmc_cli.jobs.gap import GapRun
from ngvmc_cli.jobs.gap_scan import create_scan
from ngvmc_cli.jobs.grid import build_scan_points
from ngvmc_cli.jobs.job_script import Submission, find_submit_program, render_job_script, submit_script
from ngvmc_cli.jobs.memory import estimate_measurement_memory, estimate_optimization_memory
from ngvmc_cli.jobs.optimize import OptimizationRun, validate_run
from ngvmc_cli.jobs.session import check_memory_limit
from ngvmc_cli.jobs.state import get_default_output_directory, is_checkpoint_path, load_state
from ngvmc_cli.measurement.spectrum import ParticleHoleBasis
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.spec.job import JobSpec, parse_megabytes
from ngvmc_cli.spec.validation import validate_table
from ngvmc_cli.storage.backup import back_up_runs, restore_runs

_SAMPLING_OPTIONS = {"samples", "error", "seed", "full-sum", "device"}
_OPTIONS_BY_COMMAND = {
    "optimize": {"from", "overwrite", "full-sum", "device"},
    "gap": {"sector", "from", "overwrite", *_SAMPLING_OPTIONS},
    "scan": {"vary", "zip", "sweep", "along", "sector", "momentum", "from", "overwrite", *_SAMPLING_OPTIONS},
}
_MEASUREMENT_OPTIONS = {"lanczos", *_SAMPLING_OPTIONS}
_SPECTRUM_OPTIONS = {"path", "samples", "seed", "full-sum"}


@dataclass(frozen=True)
class SubmitRequest:
    """`options` are passed to the job's command, keyed by option name; `resources` override [job]."""

    source: Path
    command: str | None
    output_directory: Path | None
    overrides: Sequence[str]
    removed_keys: Sequence[str]
    options: dict[str, Any]
    resources: dict[str, Any]


def submit_job(request: SubmitRequest, dry_run: bool) -> dict[str, str]:
    command = _select_command(request)
    directory = request.output_directory or get_default_output_directory(request.source)
    if command in _OPTIONS_BY_COMMAND:
        runs, point_count = _create_runs(request, command, directory)
        ansatzes, estimate_memory = [run.ansatz for run in runs], estimate_optimization_memory
    else:
        state = load_state(request.source, request.overrides, request.removed_keys, Workers(1))
        if "full-sum" in request.options:
            SpinBasis(state.ansatz.system)
        if command == "spectrum":
            ParticleHoleBasis(state.ansatz, state.parameters, request.options.get("path"))
        runs, point_count, ansatzes, estimate_memory = [], 1, [state.ansatz], estimate_measurement_memory
        directory = (request.output_directory or state.path.parent) if state.checkpoint else directory
    for ansatz in ansatzes:
        require_device_support(ansatz, request.options.get("device", "cpu"))
    job = validate_table(
        JobSpec, ansatzes[0].spec.job.model_dump(mode="json", exclude_none=True) | request.resources, ("job",)
    )
    source = request.source if is_checkpoint_path(request.source) else request.source.read_text(encoding="utf-8-sig")
    name = job.name or directory.resolve().name or "ngvmc"
    arguments, has_gpus = _format_arguments(request, directory), request.options.get("device") == "cuda"
    submission = Submission(job, command, source, arguments, directory, name, point_count, has_gpus)
    if job.memory:
        required_bytes = max(estimate_memory(ansatz, job.threads) for ansatz in ansatzes)
        check_memory_limit(required_bytes, submission.node_rank_count, parse_megabytes(job.memory) * 2**20)
    result = {"scheduler": submission.scheduler, "script": render_job_script(submission)}
    if dry_run:
        return result
    find_submit_program(submission)
    # Back up here, because the job may be requeued, and before submitting, because it may start immediately.
    backups = back_up_runs(run.output_directory for run in runs) if "overwrite" in request.options else []
    try:
        job_id, path = submit_script(submission, result["script"])
    except BaseException:
        restore_runs(backups)
        raise
    return result | {"job_id": job_id, "script_path": str(path), "logs": str(path.parent)}


def _select_command(request: SubmitRequest) -> str:
    is_checkpoint = is_checkpoint_path(request.source)
    default = "scan" if "vary" in request.options else "gap" if "sector" in request.options else "optimize"
    command = request.command or ("measure" if is_checkpoint else default)
    if is_checkpoint and command in _OPTIONS_BY_COMMAND:
        raise InputError(f"{request.source}: {command} needs an input file, not a checkpoint")
    state_options = _SPECTRUM_OPTIONS if command == "spectrum" else _MEASUREMENT_OPTIONS
    for option in sorted(request.options.keys() - _OPTIONS_BY_COMMAND.get(command, state_options)):
        raise InputError(f"--{option} is not an option of {command}, which this job would run: see --command")
    return command


def _create_runs(request: SubmitRequest, command: str, directory: Path) -> tuple[list[OptimizationRun], int]:
    """Every run that the job would start, validated, and the size of its array. A sweep is a single job."""
    options, warm_start = request.options, request.options.get("from")
    overwrite, full_sum, sector_names = "overwrite" in options, "full-sum" in options, options.get("sector", ())
    inputs = request.source, request.overrides, request.removed_keys
    if command == "gap":
        return GapRun.from_input(*inputs, sector_names, directory, warm_start, overwrite, full_sum).runs, 1
    if command == "optimize":
        run = OptimizationRun.from_input(*inputs, full_sum, directory, warm_start, overwrite)
        validate_run(run, overwrite, full_sum)
        return [run], 1
    points = build_scan_points(options.get("vary", ()), "zip" in options, options.get("sweep"), options.get("along"))
    scan = create_scan(sector_names, *inputs, points, directory, warm_start, overwrite, options.get("momentum", ()))
    runs = []
    for point in points:
        point_runs = scan.list_runs(point)
        scan.validate_point(point, point_runs[0], full_sum)
        runs += point_runs
    return runs, 1 if "sweep" in options else len(points)


def _format_arguments(request: SubmitRequest, directory: Path) -> list[str]:
    """Uses --option=value, so that no value can be parsed as an option."""
    options = {"set": tuple(request.overrides), "unset": tuple(request.removed_keys), **request.options}
    if request.output_directory or not is_checkpoint_path(request.source):
        options["out"] = directory
    options.pop("overwrite", None)
    arguments = []
    for option, values in options.items():
        for value in values if isinstance(values, tuple) else (values,):
            text = value.absolute() if isinstance(value, Path) else value
            arguments.append(f"--{option}" if value is True else f"--{option}={text}")
    return arguments
