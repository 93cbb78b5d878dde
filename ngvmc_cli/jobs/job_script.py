"""Slurm and PBS job scripts that stop before their walltime limit and requeue themselves.

A script embeds a copy of the input, so that editing the file cannot change a pending job.
"""

import hashlib
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ngvmc_cli.errors import InputError, RunError
from ngvmc_cli.spec.job import JobSpec, parse_duration, parse_megabytes
from ngvmc_cli.storage.files import write_atomically

_SUBMIT_PROGRAMS = {"slurm": "sbatch", "pbs": "qsub"}
_MIN_JOB_SECONDS = 60
_DEFAULT_MAX_ARRAY_SIZE = 1001  # Slurm's MaxArraySize: task indices are below it
# sbatch lets these override the script's directives, or exports them to the job, where srun and MPI read them.
_SCHEDULER_VARIABLE = re.compile(r"(SBATCH|SLURM|SRUN|PMI|OMPI_COMM_WORLD)_.*|PMIX_(?!MCA_).*")
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE")
# Launchers that bind a rank to one core by default. Their options differ, but each ignores the others' variables.
_DISABLE_BINDING_VARIABLES = (
    "OMPI_MCA_hwloc_base_binding_policy=none",  # Open MPI 4
    "PRTE_MCA_hwloc_default_binding_policy=none",  # Open MPI 5
    "MV2_ENABLE_AFFINITY=0",  # MVAPICH
    "PALS_CPU_BIND=none",  # Cray PALS
)


@dataclass(frozen=True)
class Submission:
    """`source` is the text of an input or the path of a checkpoint; `point_count` is the job array size."""

    job: JobSpec
    command: str
    source: str | Path
    arguments: list[str]
    output_directory: Path
    name: str
    point_count: int = 1
    has_gpus: bool = False

    @property
    def gpus_per_node(self) -> int:
        """One for each rank, unless a directive of the input requests them in its site's way."""
        is_requested = any(re.search("gpus|gres", line, re.IGNORECASE) for line in self.job.directives)
        return self.node_rank_count if self.has_gpus and not is_requested else 0

    @property
    def scheduler(self) -> str:
        installed = (name for name, program in _SUBMIT_PROGRAMS.items() if shutil.which(program))
        return self.job.scheduler or next(installed, "slurm")

    @property
    def rank_count(self) -> int:
        return self.job.ranks or self.job.nodes

    @property
    def node_rank_count(self) -> int:
        if self.rank_count % self.job.nodes:
            raise InputError(f"job.ranks: {self.rank_count} ranks do not divide evenly among {self.job.nodes} nodes")
        return self.rank_count // self.job.nodes

    @property
    def time_limit_seconds(self) -> int:
        seconds = math.ceil(parse_duration(self.job.time))
        if seconds < _MIN_JOB_SECONDS:
            raise InputError(f"job.time: must be at least a minute, not {self.job.time}")
        return seconds

    @property
    def script_directory(self) -> Path:
        return self.output_directory / "jobs"


def render_job_script(submission: Submission) -> str:
    build_dialect = _build_slurm_dialect if submission.scheduler == "slurm" else _build_pbs_dialect
    return "\n".join(["#!/bin/bash", *_render_body(submission, build_dialect(submission)), ""])


def submit_script(submission: Submission, script: str) -> tuple[str, Path]:
    """Write the script and submit it from the log directory. Returns the job id and the script path.

    A scan past Slurm's array limit becomes several arrays, whose ids are joined by commas. If one is rejected, those
    already accepted are cancelled.
    """
    program = find_submit_program(submission)
    path = submission.script_directory / f"{submission.command}-{_hash_text(script)}.sh"
    write_atomically(path, script.encode(errors="surrogateescape"))
    job_ids: list[str] = []
    for arguments in _list_submit_arguments(submission, path.name):
        process = _run_scheduler_command([program, *arguments], path.parent)
        if process.returncode:
            message = f"{Path(program).name} rejected {path}: {process.stderr.strip() or process.stdout.strip()}"
            if job_ids:
                failed = _run_scheduler_command(["scancel", *job_ids], path.parent).returncode
                outcome = "could not be cancelled" if failed else "were cancelled"
                message += f". The scan's earlier arrays ({', '.join(job_ids)}) {outcome}"
            raise RunError(message)
        job_ids.append(process.stdout.strip().rpartition("\n")[2].partition(";")[0])
    return ",".join(job_ids), path


def _list_submit_arguments(submission: Submission, script_name: str) -> list[list[str]]:
    """The arguments of each call of sbatch or qsub. The script's own argument is the array's offset in the scan."""
    if submission.scheduler != "slurm":
        return [[script_name]]
    if submission.point_count == 1:
        return [["--parsable", script_name]]
    limit = _query_array_limit()
    if submission.point_count <= min(limit, _DEFAULT_MAX_ARRAY_SIZE - 1):
        return [["--parsable", script_name]]
    return [
        ["--parsable", f"--array=1-{min(limit, submission.point_count - offset)}", script_name, str(offset)]
        for offset in range(0, submission.point_count, limit)
    ]


def _query_array_limit() -> int:
    """The maximum task count of an array whose indices start at 1."""
    configuration = _run_scheduler_command(["scontrol", "show", "config"]).stdout if shutil.which("scontrol") else ""
    array_size = re.search(r"^MaxArraySize\s*=\s*(\d+)", configuration, re.MULTILINE)
    limits = [(int(array_size[1]) if array_size else _DEFAULT_MAX_ARRAY_SIZE) - 1]
    limits += map(int, re.findall(r"\bmax_array_tasks=(\d+)", configuration))
    return max(1, min(limits))


def _run_scheduler_command(command: list[str], directory: Path | None = None) -> subprocess.CompletedProcess[str]:
    """Run `command` without the variables of the job or shell from which it is submitted."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _SITE_VARIABLES or not _SCHEDULER_VARIABLE.fullmatch(name)
    }
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def find_submit_program(submission: Submission) -> str:
    name = _SUBMIT_PROGRAMS[submission.scheduler]
    if program := shutil.which(name):
        return str(Path(program).absolute())
    raise InputError(f"{name} is not on the PATH: submit from a login node, or print the script with --dry-run")


@dataclass(frozen=True)
class _SchedulerDialect:
    """The scheduler-specific parts of a script. All fields except `directives` are shell code."""

    directives: list[str]
    job_id: str
    point: str
    launcher: str
    requeue: str
    preamble: list[str]  # runs before the input's setup lines


def _build_slurm_dialect(submission: Submission) -> _SchedulerDialect:
    job, is_array = submission.job, submission.point_count > 1
    account = job.account or os.environ.get("SBATCH_ACCOUNT")  # some sites set the default account this way
    options = {
        "job-name": _quote_slurm_value(submission.name),
        "time": _format_walltime(submission.time_limit_seconds),
        "nodes": job.nodes,
        "ntasks": submission.rank_count,
        "ntasks-per-node": submission.node_rank_count,
        "cpus-per-task": job.threads,
        "gres": submission.gpus_per_node and f"gpu:{submission.gpus_per_node}",
        "mem": job.memory and f"{parse_megabytes(job.memory)}M",
        "partition": job.queue and _quote_slurm_value(job.queue),
        "account": account and _quote_slurm_value(account),
        "array": is_array and f"1-{min(submission.point_count, _DEFAULT_MAX_ARRAY_SIZE - 1)}",
        "output": "ngvmc-%A_%a.log" if is_array else "ngvmc-%j.log",
        "open-mode": "append",
    }
    lines = [*(f"--{key}={value}" for key, value in options.items() if value), "--requeue"]
    # Slurm 22.05 to 23.02 does not pass --cpus-per-task to srun. PyPI's MPICH requires PMI-2.
    launcher = f"srun --cpus-per-task={job.threads} --kill-on-bad-exit=1"
    if submission.rank_count > 1 and any(metadata.distributions(name="mpich")):
        launcher += " --mpi=pmi2"
    # The id of an array's last task is also that of the whole array, so a task is named by its index.
    task = '"${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"' if is_array else '"$SLURM_JOB_ID"'
    directives = _format_directives("#SBATCH", lines, job)
    preamble = [
        f"# The scan has {submission.point_count} points. To skip the first OFFSET: "
        "sbatch --array=1-COUNT SCRIPT OFFSET",
        "point_offset=${1:-0}",
    ]
    point = "$((point_offset + SLURM_ARRAY_TASK_ID))"
    requeue = f"scontrol requeue {task}"
    return _SchedulerDialect(directives, "$SLURM_JOB_ID", point, launcher, requeue, preamble if is_array else [])


def _build_pbs_dialect(submission: Submission) -> _SchedulerDialect:
    job, is_array, node_ranks = submission.job, submission.point_count > 1, submission.node_rank_count
    select = f"select={job.nodes}:ncpus={node_ranks * job.threads}:mpiprocs={node_ranks}:ompthreads={job.threads}"
    select += f":ngpus={submission.gpus_per_node}" if submission.gpus_per_node else ""
    name = re.sub(r"[^A-Za-z0-9_.+-]", "_", submission.name)[:200]  # safe in every version of PBS
    lines = [
        f"-N {name if name[0].isalnum() else f'ngvmc{name}'}",
        f"-l walltime={_format_walltime(submission.time_limit_seconds)}",
        f"-l {select}" + (f":mem={parse_megabytes(job.memory)}mb" if job.memory else ""),
        *([f"-q {_validate_pbs_value('job.queue', job.queue)}"] if job.queue else []),
        *([f"-A {_validate_pbs_value('job.account', job.account)}"] if job.account else []),
        *([f"-J 1-{submission.point_count}"] if is_array else []),
        "-S /bin/bash",
        "-j oe",
        "-r y",
    ]
    bundled_mpiexec = Path(sys.executable).with_name("mpiexec")
    mpiexec = shlex.quote(str(bundled_mpiexec)) if bundled_mpiexec.exists() else "mpiexec"
    launcher = f"{mpiexec} -n {submission.rank_count}" if submission.rank_count > 1 else ""
    # PBS has no single-task array, so a point is resubmitted as a plain job with its index in NGVMC_POINT.
    qsub = """sed '/^#PBS -J /d' "$script" | qsub -v "NGVMC_POINT=$point\"""" if is_array else 'qsub "$script"'
    requeue = f'cd "$jobs" && {qsub}'
    preamble = ['script=$(readlink -f "$0")']
    if launcher and not job.launcher:
        preamble += [f"export {assignment}" for assignment in _DISABLE_BINDING_VARIABLES]
    point = "${PBS_ARRAY_INDEX:-$NGVMC_POINT}"
    return _SchedulerDialect(_format_directives("#PBS", lines, job), "$PBS_JOBID", point, launcher, requeue, preamble)


def _render_body(submission: Submission, dialect: _SchedulerDialect) -> list[str]:
    job = submission.job
    margin_seconds = min(300, max(20, submission.time_limit_seconds // 10))  # start-up, saving, early SIGTERM
    lines = [
        *dialect.directives,
        "",
        *dialect.preamble,
        f"cd {shlex.quote(str(Path.cwd()))} || exit 1",
        *job.setup,
        "",
        f"jobs={shlex.quote(str(submission.script_directory.absolute()))}",
        'mkdir -p "$jobs" || exit 1',
        f'export NGVMC_STOP_FILE="$jobs/.stopped-{dialect.job_id}"',
        'rm -f "$NGVMC_STOP_FILE"',
    ]
    if isinstance(submission.source, Path):
        lines.append(f"source={shlex.quote(str(submission.source.absolute()))}")
    else:
        temp_path = f'"$source.{dialect.job_id}"'
        lines.append(f'source="$jobs/input-{_hash_text(submission.source)}.toml"')
        lines.append(f'printf %s {shlex.quote(submission.source)} > {temp_path} && mv {temp_path} "$source" || exit 1')
    words = [job.launcher or dialect.launcher, shlex.quote(sys.executable), "-P -m ngvmc_cli", submission.command]
    arguments = [*map(shlex.quote, submission.arguments), f"--threads={job.threads}"]
    if submission.point_count > 1:
        lines.append(f'point="{dialect.point}"')
        arguments.append('--point="$point"')
    arguments.append(f'--time-limit="$(({submission.time_limit_seconds - margin_seconds} - SECONDS))s"')
    return [
        *lines,
        "",
        "# SIGTERM means that the job was cancelled: wait while it saves, and do not queue it again.",
        "cancelled=",
        "trap cancelled=yes TERM",
        "trap : USR1",
        " \\\n  ".join([" ".join([*filter(None, words), '"$source"']), *arguments]),
        "status=$?",
        "",
        'if [ -e "$NGVMC_STOP_FILE" ]; then',
        '  rm "$NGVMC_STOP_FILE"',
        '  [ -n "$cancelled" ] && exit 75',
        f"  {dialect.requeue}",
        "  exit",
        "fi",
        'exit "$status"',
    ]


def _format_directives(prefix: str, generated_lines: list[str], job: JobSpec) -> list[str]:
    """User directives come last, so that they override the generated ones."""
    return [f"{prefix} {line.strip().removeprefix(prefix).strip()}" for line in (*generated_lines, *job.directives)]


def _quote_slurm_value(text: str) -> str:
    """sbatch splits a directive by its own rules: quotes group, a backslash escapes, and nothing is expanded."""
    if re.fullmatch(r"[\w.,+-]+", text):
        return text
    printable = "".join(character if character.isprintable() else "_" for character in text)
    return '"' + re.sub(r'(["\\])', r"\\\1", printable) + '"'


def _validate_pbs_value(key: str, text: str) -> str:
    if not re.fullmatch(r"[\w.@/:+-]+", text):
        raise InputError(f"{key}: PBS allows only letters, digits and . _ - + @ / :, not {text!r}")
    return text


def _format_walltime(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:8]
