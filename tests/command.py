"""Helpers that run the command line, and a minimal input whose steps take milliseconds."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import psutil
from click.testing import CliRunner, Result

from ngvmc_cli.cli.main import main
from ngvmc_cli.storage.checkpoint import read_checkpoint
from ngvmc_cli.storage.hdf5 import read_arrays

NGVMC_COMMAND = [sys.executable, "-m", "ngvmc_cli"]
# Unlike the default launcher, this one opens no network port.
MPIEXEC_COMMAND = [str(Path(sys.executable).with_name("mpiexec.gforker"))]
TIMEOUT_SECONDS = 300  # for a process that hangs

MINIMAL_INPUT = """\
[lattice]
kind = "chain"
size = [10]

[model]
kind = "heisenberg"
j2 = 0.2

[mean_field]
ansatz = "fermi_sea"

[mean_field.hopping.dimer]
value = 0.1
bonds = [{ vector = [1], pattern = [1, -1] }]

[correlator.rbm]
hidden = 2

[sampling]
samples = 256

[optimize]
steps = 10
"""


def write_minimal_input(directory: Path, text: str = MINIMAL_INPUT) -> Path:
    path = directory / "tiny.toml"
    path.write_text(text)
    return path


def invoke_cli(*arguments: object, status: int = 0) -> Result:
    """Run in this process, which avoids the start-up time, and assert the exit status."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def invoke_json(*arguments: object) -> dict:
    """Parsing the whole of standard output also checks that it holds nothing but the JSON."""
    return json.loads(invoke_cli(*arguments, "--json", "--threads=1").stdout)


def invoke_expecting_error(*arguments: object, status: int = 2) -> str:
    result = invoke_cli(*arguments, status=status)
    assert result.stdout == ""
    return result.stderr[result.stderr.index("Error: ") :].strip()


@contextmanager
def start_process(
    *arguments: object, ranks: int = 1, program: list[str] = NGVMC_COMMAND, **options
) -> Iterator[subprocess.Popen]:
    """Start a subprocess, and kill it and its children on exit."""
    command = [*([*MPIEXEC_COMMAND, "-n", str(ranks)] if ranks > 1 else []), *program, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes | options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for target in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        target.kill()


def wait_for_process(process: subprocess.Popen, status: int = 0) -> tuple[str, str]:
    output, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == status, stderr
    return output, stderr


def run_process(*arguments: object, status: int = 0, **options) -> tuple[str, str]:
    with start_process(*arguments, **options) as process:
        return wait_for_process(process, status)


def wait_until(condition: Callable[[], object], timeout_seconds: float = TIMEOUT_SECONDS) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "timeout"
        time.sleep(0.02)


def count_saved_steps(directory: Path) -> int:
    return read_checkpoint(directory).step_count if (directory / "checkpoint.h5").exists() else 0


def read_checkpoint_arrays(directory: Path) -> dict[str, object]:
    """The bytes of each dataset under /parameters, /history and /optimizer, which includes the chain states."""
    with h5py.File(directory / "checkpoint.h5") as file:
        arrays = read_arrays(file)
    prefixes = ("parameters", "history", "optimizer")
    return {name: values.tobytes() for name, values in arrays.items() if name.startswith(prefixes)}


def stop_at_call(monkeypatch, owner: type, method: str, call: int) -> None:
    """Request a stop at the start of call number `call` (from 1) of `owner.method`, which interrupts that call."""
    from ngvmc_cli.jobs.session import Session

    run_task, original, sessions, calls = Session.run_task, getattr(owner, method), [], []

    def record_session(self, *arguments, **options):
        sessions.append(self)
        return run_task(self, *arguments, **options)

    def count_call(self):
        calls.append(None)
        if len(calls) == call:
            sessions[-1].workers.request_stop()
        return original(self)

    monkeypatch.setattr(Session, "run_task", record_session)
    monkeypatch.setattr(owner, method, count_call)
