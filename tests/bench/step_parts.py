"""The CPU seconds of the parts of an SR step on one core: `python -m tests.bench.step_parts INPUT [KEY=VALUE...]`.

Ranks share the sampling and the Gram matrix, and each repeats the rest. By Amdahl's law the speed-up on n ranks is
1 / (s + (1 - s) / n) for the serial fraction s, so the efficiency falls to 50% at n = 1 + 1 / s.
Communication is not included.
"""

import inspect
import time
from collections import Counter
from functools import wraps

import click

from ngvmc_cli.optimization import jacobian, solvers
from ngvmc_cli.optimization.optimizer import Optimizer
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.sampling.task import SamplingTask
from ngvmc_cli.spec.reader import read_input
from ngvmc_cli.states.ansatz import Ansatz

_WARM_UP_STEPS = 2  # they include compilation and the burn-in
_SHARED_PARTS = ("sampling", "centering", "Gram matrix")


def record_seconds(function, part, seconds, enclosing_parts):
    """Wrap `function` to add its CPU time to `seconds[part]`, less that of any nested parts."""

    @wraps(function)
    def timed(*arguments, **options):
        start_time = time.process_time()
        enclosing_parts.append(part)
        result = function(*arguments, **options)
        enclosing_parts.pop()
        elapsed = time.process_time() - start_time
        seconds[part] += elapsed
        if enclosing_parts:
            seconds[enclosing_parts[-1]] -= elapsed
        return result

    return timed


@click.command()
@click.argument("input_path")
@click.argument("overrides", nargs=-1)
@click.option("--steps", default=4, show_default=True)
def time_step_parts(input_path, overrides, steps):
    ansatz, seconds, enclosing_parts = Ansatz(read_input(input_path, overrides)), Counter(), []
    for owner, name, part in [
        (Optimizer, "run_step", "rest"),
        (SamplingTask, "map_chains", "sampling"),
        (solvers.ConjugateGradientSolver, "__init__", "centering"),
        (solvers.StoredParameterSpaceSolver, "__init__", "Gram matrix"),
        (jacobian, "assemble_symmetric_matrix", "Gram matrix"),
        (solvers, "_solve_positive_definite", "factorisation"),
    ]:
        function = getattr(owner, name)
        if inspect.isgeneratorfunction(function):
            function = wraps(function)(lambda *arguments, generate=function: list(generate(*arguments)))
        setattr(owner, name, record_seconds(function, part, seconds, enclosing_parts))
    with Workers(1) as workers:
        optimizer = Optimizer(ansatz, workers)
        for _ in range(_WARM_UP_STEPS):
            optimizer.run_step()
        seconds.clear()
        sample_count = sum(optimizer.run_step().sample_count for _ in range(steps)) // steps
    click.echo(
        f"{ansatz.parameter_count} parameters, {sample_count} samples, {solvers.choose_solver(ansatz, sample_count)}"
    )
    for part, total in seconds.items():
        click.echo(f"{part:<16}{total / steps:9.4f} s  {'shared' if part in _SHARED_PARTS else 'serial'}")
    shared_seconds = sum(seconds[part] for part in _SHARED_PARTS)
    serial_seconds = seconds.total() - shared_seconds
    click.echo(f"serial fraction {serial_seconds / seconds.total():.4f}")
    click.echo(f"parallel efficiency is 50% at {1 + seconds.total() / serial_seconds:.0f} ranks")


if __name__ == "__main__":
    time_step_parts()
