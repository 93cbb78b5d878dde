"""The execution context of a job, and the loop that advances, saves and stops a resumable task."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ngvmc_cli.errors import InputError, StoppedError
from ngvmc_cli.parallel.resources import get_memory_limit
from ngvmc_cli.parallel.workers import Workers

_SNAPSHOT_INTERVAL_SECONDS = 0.25  # bounds the completed work that a forced exit loses
_FIRST_SAVE_SECONDS = 1.0


class ProgressUpdate(NamedTuple):
    """The progress of a job; `progress` is the completed fraction, from 0 to 1."""

    progress: float
    step: int | None = None
    energy: float | None = None
    error: float = 0.0
    variance: float | None = None
    acceptance: float | None = None


class Display:
    """The receiver of messages and progress. This base class discards them."""

    def print_message(self, text: str) -> None: ...

    def start_activity(self, activity: str) -> None: ...

    def update_progress(self, update: ProgressUpdate, is_final: bool) -> None: ...

    def close(self) -> None: ...


class ResumableTask(Protocol):
    """A computation in atomic steps: an interrupted step leaves the state unchanged."""

    @property
    def is_done(self) -> bool: ...

    def advance(self) -> ProgressUpdate: ...

    def create_snapshot_writer(self) -> Callable[[], None]:
        """Snapshot the state and return a function that writes it. Collective; only rank 0 calls the writer."""
        ...


@dataclass
class Session:
    """Jobs run in any thread and report only to `display`. `workers.request_stop()` cancels one: it saves its
    completed steps and raises StoppedError. If it cannot respond, another thread may call `write_last_snapshot`.
    """

    workers: Workers
    display: Display = field(default_factory=Display)
    write_last_snapshot: Callable[[], None] | None = field(default=None, init=False)
    has_progressed: bool = field(default=False, init=False)

    def run_task(self, task: ResumableTask, save_interval: float, save_early: bool = True) -> None:
        """Save on a stop request and every `save_interval` seconds; with `save_early`, also after 1, 2, 4... s."""
        start_time = save_time = time.monotonic()
        snapshot_time, self.write_last_snapshot = -float("inf"), None
        try:
            while not task.is_done:
                self.workers.raise_if_stopped()
                update, now = task.advance(), time.monotonic()
                early_interval = max(_FIRST_SAVE_SECONDS, save_time - start_time)
                interval = min(save_interval, early_interval) if save_early else save_interval
                is_due = now - snapshot_time >= _SNAPSHOT_INTERVAL_SECONDS, now - save_time >= interval
                is_snapshot_due, is_save_due = self.workers.broadcast(is_due)
                if is_snapshot_due or is_save_due:
                    self.write_last_snapshot, snapshot_time = task.create_snapshot_writer(), now
                self.has_progressed = True
                if is_save_due and self.write_last_snapshot:
                    self.workers.run_on_root(self.write_last_snapshot)
                    save_time = time.monotonic()
                self.display.update_progress(update, is_final=task.is_done)
        except StoppedError:
            self.save_task(task)
            raise
        except KeyboardInterrupt:  # it can arrive within a step's update, so only a snapshot is consistent
            if self.write_last_snapshot and self.workers.rank == 0:
                self.write_last_snapshot()
            raise

    def save_task(self, task: ResumableTask) -> None:
        self.write_last_snapshot = None  # an older snapshot must not overwrite this one
        self.workers.run_on_root(task.create_snapshot_writer())

    def check_memory_limit(self, bytes_per_rank: int) -> None:
        check_memory_limit(bytes_per_rank, self.workers.node_rank_count, get_memory_limit())


def check_memory_limit(bytes_per_rank: int, ranks_on_node: int, limit_bytes: int) -> None:
    if (total_bytes := bytes_per_rank * ranks_on_node) > limit_bytes:
        rank_suffix = f" for the {ranks_on_node} ranks of a node" if ranks_on_node > 1 else ""
        raise InputError(
            f"this needs {_format_bytes(total_bytes)} of memory{rank_suffix}, but {_format_bytes(limit_bytes)} is "
            "allotted: request more, or use fewer ranks per node, threads, samples or parameters"
        )


def _format_bytes(byte_count: int) -> str:
    return f"{byte_count / 2**30:,.1f} GiB" if byte_count >= 2**30 else f"{byte_count / 2**20:.0f} MiB"
