"""Threads and MPI ranks behind one interface. Without a launcher there is one rank, and MPI is never loaded."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache
from typing import Any, NoReturn, Self, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from ngvmc_cli.errors import InputError, NgvmcError, StoppedError
from ngvmc_cli.parallel import resources

Item = TypeVar("Item")
Result = TypeVar("Result")

_ABORT_DELAY_SECONDS = 0.3  # on MPI_Abort, a launcher discards unread output
_MAX_MESSAGE_ELEMENTS = 2**24  # counts stay within an int, and MPI's buffers stay small

_blas_lock, _blas_limits = threading.Lock(), ExitStack()
_open_workers: list["Workers"] = []


class Workers:
    """This rank's thread pool and MPI communicator. All ranks must make collective calls in the same order."""

    def __init__(self, threads: int | None = None, device: str = "cpu") -> None:
        self.device = device
        self._world = _get_world_communicator()
        self.rank: int = self._world.rank if self._world else 0
        self.rank_count: int = self._world.size if self._world else 1
        cores_of_ranks = self._gather_on_node(resources.get_cpu_affinity())
        self.rank_on_node = self._gather_on_node(self.rank).index(self.rank)
        self.node_rank_count = len(cores_of_ranks)
        self.thread_count = threads or resources.get_thread_limit(cores_of_ranks)
        self.is_stop_requested = False
        self._failure_communicator = _get_failure_communicator()
        self._pool = ThreadPoolExecutor(self.thread_count, "ngvmc")

    def __enter__(self) -> Self:
        """Limit BLAS to one thread. The limit is process-wide, so the last open Workers restores it on exit."""
        import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, which must be limited too)

        with _blas_lock:
            _open_workers.append(self)
            _blas_limits.enter_context(_get_blas_controller(len(sys.modules)).limit(limits=1, user_api="blas"))
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(wait=exception[0] is None, cancel_futures=True)  # after an error, tasks may still run
        with _blas_lock:
            _open_workers.remove(self)
            if not _open_workers:
                _blas_limits.close()

    def get_local_range(self, count: int) -> range:
        """This rank's contiguous part of `count` tasks."""
        return range(count * self.rank // self.rank_count, count * (self.rank + 1) // self.rank_count)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield results in input order, with at most 2 * thread_count tasks running or queued."""
        if self.thread_count == 1:
            yield from map(function, items)
            return
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(self._pool.submit(function, item))
                if len(pending) >= 2 * self.thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:  # no task may outlive the call that owns its arrays
            wait([future for future in pending if not future.cancel()])

    @contextmanager
    def enable_blas_threads(self) -> Iterator[None]:
        """Let BLAS use this rank's threads, for linear algebra outside `map`."""
        if self.thread_count == 1:
            yield
            return
        with _get_blas_controller(len(sys.modules)).limit(limits=self.thread_count, user_api="blas"):
            yield

    def gather(self, local: list[Item]) -> list[Item]:
        """Every rank's list, joined in rank order. Collective."""
        return [item for part in self._world.allgather(local) for item in part] if self._world else local

    def sum(self, array: np.ndarray) -> np.ndarray:
        """The sum over ranks. Collective."""
        if not self._world:
            return array
        local = np.asarray(array)
        terms = local.ravel()
        total = np.empty_like(terms)
        for start in range(0, terms.size, _MAX_MESSAGE_ELEMENTS):
            part = slice(start, start + _MAX_MESSAGE_ELEMENTS)
            self._world.Allreduce(terms[part], total[part])
        return total.reshape(local.shape)

    def broadcast(self, value: Item) -> Item:
        """Rank 0's value. Collective."""
        return self._world.bcast(value) if self._world else value

    def run_on_root(self, function: Callable[[], Result]) -> Result:
        """Call on rank 0 alone, as for files; every rank gets the result or the error. Collective."""
        result: Any = None
        if self.rank == 0:
            try:
                result = function()
            except NgvmcError as error:
                result = error
        result = self.broadcast(result)
        if isinstance(result, NgvmcError):
            raise result
        return result

    def request_stop(self) -> None:
        self.is_stop_requested = True

    def raise_if_stopped(self) -> None:
        """Raise StoppedError on every rank if any rank has a stop request. Collective."""
        if self.sum(np.array([int(self.is_stop_requested)]))[0]:
            self.is_stop_requested = True
            raise StoppedError("stopped")

    def has_failed_on_all_ranks(self, timeout_seconds: float = 2.0) -> bool:
        """Call after an error. Whether all other ranks also call it within `timeout_seconds`."""
        if self._failure_communicator is None:
            return True
        barrier = self._failure_communicator.Ibarrier()
        deadline = time.monotonic() + timeout_seconds
        while not barrier.Test():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def abort(self, status: int) -> NoReturn:
        """Terminate all ranks immediately with exit status `status`."""
        sys.stderr.flush()
        if self._world:
            time.sleep(_ABORT_DELAY_SECONDS)
            self._world.Abort(status)
        os._exit(status)

    def _gather_on_node(self, value: Item) -> list[Item]:
        if not self._world:
            return [value]
        from mpi4py import MPI

        node = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        values: list[Item] = node.allgather(value)
        node.Free()
        return values


@lru_cache(maxsize=1)
def _get_blas_controller(_modules_loaded: int) -> ThreadpoolController:
    """Library discovery takes milliseconds, so it is cached until the module count changes."""
    return ThreadpoolController()


@cache
def _get_failure_communicator() -> Any:
    """One duplicate for all Workers of a process, since MPI has few communicator handles."""
    world = _get_world_communicator()
    return world.Dup() if world else None


@cache
def _get_world_communicator() -> Any:
    """The world communicator, or None for a single process. Importing mpi4py.MPI initializes MPI."""
    if not resources.is_under_launcher():
        return None
    tasks = resources.get_launcher_task_count()
    try:
        from mpi4py import MPI
        from mpi4py.util import pkl5
    except (ImportError, RuntimeError) as error:
        if tasks is None and resources.get_launcher_rank() == 0:
            return None  # nothing shows that other ranks exist; if they do, each of them raises the error below
        cause = str(error).splitlines()[0]
        raise InputError(
            f"an MPI launcher started this process, but MPI cannot be loaded ({cause}): "
            "install ngvmc[mpi] and load your site's MPI module"
        ) from error
    size = MPI.COMM_WORLD.size
    if tasks and tasks[1] != size:
        library = " ".join(MPI.Get_library_version().splitlines()[0].split()).strip("\0")
        raise InputError(
            f"the launcher started {tasks[1]} tasks ({tasks[0]}), but MPI sees {size}: the launcher does not match "
            f"the MPI library ({library}). Use that library's mpiexec, or srun with --mpi=pmi2 or --mpi=pmix"
        )
    return pkl5.Intracomm(MPI.COMM_WORLD) if size > 1 else None  # plain pickled collectives fail past 2 GiB
