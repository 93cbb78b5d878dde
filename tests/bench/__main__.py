"""Time ngvmc's commands and Python interface: `python -m tests.bench [PATTERN...]`, on an idle machine.

Each case runs in a process of its own. A short and a long run of one command give the time of a further sample,
free of start-up. A `once/` case is the whole command in a new process, with the kernels cached.
"""

import fnmatch
import json
import multiprocessing
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from functools import partial

import click

from tests.bench.cases import CASES

NGVMC = [sys.executable, "-m", "ngvmc_cli"]


def build_arguments(case, threads, output_directory):
    out = [] if case.command == "exact" else [f"--out={tempfile.mkdtemp(dir=output_directory)}"]
    return [case.command, str(case.source), *case.options, f"--threads={threads}", "--json", *out]


def run_command(case, threads, output_directory, work_units):
    """The sample count and the energy's error, if any, of `work_units` steps or samples per chain."""
    import h5py
    from click.testing import CliRunner

    from ngvmc_cli.cli.main import main

    size = f"--set=optimize.steps={work_units}" if case.command == "optimize" else f"--samples={12 * work_units}"
    result = CliRunner().invoke(main, [*build_arguments(case, threads, output_directory), size], catch_exceptions=False)
    if result.exit_code:
        raise RuntimeError(result.stderr)
    report = json.loads(result.stdout)
    if case.command != "optimize":
        return report["samples"], (report["lanczos"][-1] if "lanczos" in report else report)["energy"]["error"]
    with h5py.File(report["checkpoint"]) as file:
        return int(file["history/samples"][:].sum()), 0.0


def create_method_runner(case, threads, output_directory):
    """As `run_command`, for a method of `ngvmc.State`. The operator is S . S on every bond of H."""
    import numpy as np

    import ngvmc_cli
    from ngvmc_cli.spec.reader import parse_value

    changes = [option.split("=", 2)[1:] for option in case.options]
    overrides = {key: parse_value(*value) if value else None for key, *value in changes}
    state = ngvmc_cli.load_state(case.source, overrides, threads=threads)
    spins = state.draw_samples(12) if case.command == "compute_log_amplitudes" else None
    bonds = state._ansatz.system.hamiltonian.pairs
    methods = {
        "measure_observables": lambda count: state.measure_observables(
            count, output_directory=tempfile.mkdtemp(dir=output_directory)
        ),
        "measure_operator": lambda count: state.measure_operator("heisenberg", bonds, count),
        "compute_log_amplitudes": lambda count: state.compute_log_amplitudes(np.tile(spins, (count // 12, 1))),
        "draw_samples": state.draw_samples,
    }

    def run_method(work_units):
        sample_count = 12 * 32 * -(-work_units // 32)  # measurements round up to 32 bins for each of 12 chains
        methods[case.command](sample_count)
        return sample_count, 0.0

    return run_method


def time_samples(case, threads, seconds, output_directory):
    """Microseconds a sample, the energy's squared error times the CPU seconds that it took, and peak megabytes."""
    from ngvmc_cli import State
    from ngvmc_cli.measurement.measurement import MeasurementRequest
    from ngvmc_cli.optimization.optimizer import Optimizer

    Optimizer.create_final_request = lambda self: MeasurementRequest(sample_count=24)  # exclude the final measurement
    if hasattr(State, case.command):
        run_case = create_method_runner(case, threads, output_directory)
    else:
        run_case = partial(run_command, case, threads, output_directory)

    def time_case(work_units):
        start_time, cpu_seconds = time.perf_counter(), time.process_time()
        sample_count, error = run_case(work_units)
        return time.perf_counter() - start_time, sample_count, error**2 * (time.process_time() - cpu_seconds)

    work_units = 1 if case.command == "optimize" else 32
    time_case(work_units)
    short = time_case(work_units)
    long = time_case(case.steps) if case.steps else short
    while (extra_seconds := long[0] - short[0]) < seconds and not case.steps:
        work_units = int(work_units * min(1.3 * seconds / max(extra_seconds, 1e-3), 8)) + 1
        long = time_case(work_units)
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return 1e6 * extra_seconds / (long[1] - short[1]), long[2], peak_megabytes


def time_process(arguments):
    """Seconds and peak megabytes of the second of two runs."""
    for command in (arguments(), arguments()):
        start_time = time.perf_counter()
        child = subprocess.Popen([*NGVMC, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise RuntimeError(f"{shlex.join(command)} failed")
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024


def time_baseline(template, name):
    """The last word that the command prints, as microseconds a sample; None if it fails for this case."""
    process = subprocess.run([*shlex.split(template), name], capture_output=True, text=True)
    return None if process.returncode else float(process.stdout.split()[-1])


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--threads", default=1, show_default=True)
@click.option("--seconds", default=2.0, show_default=True, help="The minimum duration of each timing.")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override an input key in every case.")
@click.option("--baseline", metavar="COMMAND", help="Takes a case's name, and prints another program's us a sample.")
def run_benchmark(patterns, threads, seconds, overrides, baseline):
    """Time the cases whose names match a pattern such as 'step/*', or all."""
    click.echo(f"{'case':<46}{'us/sample':>11}{'error^2 s':>11}{'peak MB':>9}{'baseline':>10}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as output_directory:
        for name, case in ({"once/--help": None} | CASES).items():
            if patterns and not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
                continue
            case = case and case._replace(options=(*case.options, *(f"--set={change}" for change in overrides)))
            if name.startswith("once/"):
                elapsed, peak = time_process(
                    lambda c=case: build_arguments(c, threads, output_directory) if c else ["--help"]
                )
                click.echo(f"{name:<46}{elapsed:>9.2f} s{'':>11}{peak:>9.0f}")
                continue
            with multiprocessing.get_context("fork").Pool(1) as pool:
                cost, error_cost, peak = pool.apply(time_samples, (case, threads, seconds, output_directory))
            line = f"{name:<46}{cost:>11.1f}{f'{error_cost:.1e}' if error_cost else '':>11}{peak:>9.0f}"
            baseline_cost = time_baseline(baseline, name) if baseline else None
            click.echo(line + (f"{baseline_cost:>10.1f}{cost / baseline_cost:>8.3f}" if baseline_cost else ""))


if __name__ == "__main__":
    run_benchmark()
