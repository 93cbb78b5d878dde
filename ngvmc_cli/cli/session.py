"""Process-wide setup of the computing commands: ranks, threads, signals, progress display and exit status."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import click

from ngvmc_cli.cli.main import EXPECTED_ERRORS, print_error
from ngvmc_cli.errors import NgvmcError, StoppedError

if TYPE_CHECKING:
    from ngvmc_cli.jobs.session import Session
    from ngvmc_cli.parallel.workers import Workers

_COMPILE_MESSAGE = "Compiling kernels. This happens once for each kind of state."


@contextmanager
def open_session(threads: int | None, time_limit: float | None = None, device: str = "cpu") -> Iterator[Session]:
    """Enter this before the slow imports, so that a signal during start-up is handled."""
    from ngvmc_cli.cli.signals import StopHandler

    with closing(StopHandler(time_limit)) as stop_handler:
        from ngvmc_cli.cli.progress import create_display
        from ngvmc_cli.jobs.session import Session
        from ngvmc_cli.parallel.workers import Workers

        workers = Workers(threads, device)
        if device == "cuda" and workers.node_rank_count > 1:
            _select_gpu(workers.rank_on_node)
        display = create_display(workers.rank)
        session = Session(workers, display)

        def force_exit(error: NgvmcError) -> None:
            display.close()
            workers.abort(print_error(error))

        stop_handler.start_listener(session, force_exit)
        try:
            with workers, closing(display):
                from ngvmc_cli.backends.cpu.kernels.compiler import register_compile_callback

                is_open = True  # the callback outlives the command, and must not print in later calls of this process
                register_compile_callback(lambda: display.print_message(_COMPILE_MESSAGE) if is_open else None)
                try:
                    yield session
                except StoppedError as stop:
                    stop_error = stop_handler.create_stop_error(session.has_progressed) if workers.rank == 0 else stop
                    raise workers.broadcast(stop_error) from None
                finally:
                    is_open = False
        except Exception as error:
            if workers.rank_count == 1:
                raise
            _terminate_all_ranks(workers, error)


def _select_gpu(rank_on_node: int) -> None:
    """Leave one GPU visible to this rank. A scheduler may have done so already."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [str(rank_on_node)] if visible is None else visible.split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = names[rank_on_node % len(names)]


def print_result(session: Session, report: dict[str, Any], as_json: bool) -> None:
    """Print a report once, however many ranks there are."""
    if session.workers.rank > 0:
        return
    if as_json:
        from ngvmc_cli.storage import files

        click.echo(files.format_json(report))
    else:
        from ngvmc_cli.cli.report import print_report

        print_report(report)
    for warning in report.get("warnings", ()):
        session.display.print_message(f"Warning: {warning}")


def _terminate_all_ranks(workers: Workers, error: Exception) -> NoReturn:
    """Print an error that all ranks raised once. Abort on any other error, which would deadlock the rest."""
    if not isinstance(error, EXPECTED_ERRORS):
        traceback.print_exception(error)
    elif workers.has_failed_on_all_ranks():
        status = workers.broadcast(print_error(error) if workers.rank == 0 else None)
        raise click.exceptions.Exit(status or 1)
    workers.abort(print_error(error, f"Rank {workers.rank}: "))
