import os
import sys
import threading
from contextlib import ExitStack

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from ngvmc_cli.errors import InputError
from ngvmc_cli.parallel import resources
from ngvmc_cli.parallel import workers as workers_module
from ngvmc_cli.parallel.workers import Workers
from tests.command import run_process

INTERACTIVE_STEP = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getppid())}
COLLECTIVES_PROGRAM = """
import numpy as np
from ngvmc_cli.parallel import workers as module
module._MAX_MESSAGE_ELEMENTS = 4
workers = module.Workers()
assert workers.gather(list(workers.get_local_range(2))) == [0, 1]
assert workers.gather(list(workers.get_local_range(7))) == list(range(7))
terms = (1j * np.arange(6).reshape(2, 3)).T
assert (workers.sum(terms * workers.rank) == 3 * terms).all()
assert workers.run_on_root(lambda: workers.rank + 5) == 5 and workers.node_rank_count == 3

# Scale the limit of a message from 2 GiB down to 1 KiB, for the plain pickled collectives and for pkl5.
import pickle
from mpi4py import MPI
from mpi4py.util import pkl5
def dump_within_limit(value, *arguments):
    if len(content := pickle.dumps(value)) > 1024:
        raise OverflowError("integer does not fit in 'int'")
    return content
MPI.pickle.__init__(dump_within_limit, pickle.loads)
pkl5._bigmpi.blocksize = 1024
blocks = [np.arange(50_000.0) + rank for rank in range(3)]
gathered = workers.gather([blocks[workers.rank]])
assert np.array_equal(gathered, blocks) and all(block.flags.writeable for block in gathered)
assert np.array_equal(workers.broadcast(blocks[workers.rank]), blocks[0])
"""


def test_map_preserves_order_and_bounds_pending_tasks():
    started, second_done = [], threading.Event()

    def task(item):
        started.append(item)
        assert item != 0 or second_done.wait(60)
        second_done.set()
        return item

    results = Workers(2).map(task, range(100))
    assert next(results) == 0 and len(started) <= 4
    assert list(results) == list(range(1, 100))


def test_blas_limit_lasts_until_the_last_workers_exit():
    def get_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(3), ExitStack() as first_context:
        first, second = Workers(2), Workers(2)
        assert get_thread_counts() == {3}
        first_context.enter_context(first)
        with second:
            first_context.close()  # overlapping, not nested, as in two threads
            assert get_thread_counts() == {1}
            with second.enable_blas_threads():
                assert get_thread_counts() == {2}
            assert get_thread_counts() == {1}
        assert get_thread_counts() == {3}


def test_collectives_on_three_ranks():
    run_process(program=[sys.executable, "-c", COLLECTIVES_PROGRAM], ranks=3)


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Sixteen cores, in a control group with no limit yet, outside any queue."""
    monkeypatch.setattr(resources.os, "environ", {})
    monkeypatch.setattr(resources, "get_cpu_affinity", lambda: set(range(16)))
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "PROCESS_CGROUP_FILE", tmp_path / "own")
    (tmp_path / "own").write_text("0::/job/step\n3:cpu,cpuacct:/\n")
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "cpu").mkdir()
    (tmp_path / "job/step/cpu.max").write_text("max 100000\n")
    return tmp_path


@pytest.mark.parametrize(
    ("variables", "files", "other_affinities", "threads"),
    [
        ({}, {}, [], 16),
        ({}, {}, [range(16)] * 2, 5),
        ({}, {}, [range(16, 32)], 16),
        ({}, {"job/cpu.max": "250000 100000"}, [], 2),
        ({}, {"cpu/cpu.cfs_quota_us": "800000", "cpu/cpu.cfs_period_us": "100000"}, [range(16)], 4),
        ({}, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, [], 16),
        ({"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": "3", "SLURM_CPUS_ON_NODE": "12"}, {}, [], 3),
        ({"PBS_JOBID": "1", "NCPUS": "6"}, {}, [range(16)], 6),
        ({"PBS_JOBID": "1", "PBS_NUM_PPN": "6"}, {}, [range(16)], 3),
        ({"NCPUS": "6"}, {}, [], 16),
    ],
)
def test_default_thread_count_matches_allocation(node, variables, files, other_affinities, threads):
    resources.os.environ.update(variables)
    for name, text in files.items():
        (node / name).write_text(text)
    assert resources.get_thread_limit([set(range(16)), *map(set, other_affinities)]) == threads


def test_memory_limit_is_the_minimum(node):
    (node / "job/memory.max").write_text(f"{2**28}\n")
    assert resources.get_memory_limit() == 2**28
    resources.os.environ.update(SLURM_MEM_PER_CPU="50", SLURM_CPUS_ON_NODE="2")
    assert resources.get_memory_limit() == 100 * 2**20


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8"}, False),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_PTY_PORT": "1"}, False),
        ({"SLURM_STEP_NUM_TASKS": "8"}, True),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMI_SIZE": "8"}, True),
        ({"PMIX_RANK": "0"}, True),
        (INTERACTIVE_STEP | {"PMIX_RANK": "0"}, False),
        (INTERACTIVE_STEP | {"PMI_SIZE": "8"}, False),
        (INTERACTIVE_STEP | {"PMI_SIZE": "8", "MPI_LOCALNRANKS": "8"}, True),
        (INTERACTIVE_STEP | {"PMIX_RANK": "0", "OMPI_COMM_WORLD_SIZE": "8"}, True),
        (INTERACTIVE_STEP | {"PMIX_RANK": "0", "SLURM_TASK_PID": str(os.getpid())}, True),
    ],
)
def test_mpi_is_loaded_only_under_a_launcher(node, variables, expected):
    resources.os.environ.update(variables)
    assert resources.is_under_launcher() == expected


def test_without_mpi4py_only_a_launch_with_other_ranks_is_rejected(node, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    resources.os.environ.update(PMIX_RANK="0")
    assert workers_module._get_world_communicator.__wrapped__() is None
    for variables in ({"PMIX_RANK": "1"}, {"PMIX_RANK": "0", "SLURM_STEP_NUM_TASKS": "2"}):
        resources.os.environ.update(variables)
        with pytest.raises(InputError, match="MPI cannot be loaded"):
            workers_module._get_world_communicator.__wrapped__()
