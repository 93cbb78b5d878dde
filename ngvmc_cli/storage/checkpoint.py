"""checkpoint.h5: the data needed to resume a run, and the parameters that measurements use."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.reader import dump_input, parse_input
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.storage import hdf5

CHECKPOINT_FILENAME = "checkpoint.h5"


@dataclass(frozen=True)
class RunStatus:
    """The metadata of a run. An empty string means that the field does not apply."""

    progress: float = 0.0
    elapsed_seconds: float = 0.0
    stop_reason: str = ""
    failure_message: str = ""
    warm_start_path: str = ""
    warm_start_digest: str = ""


@dataclass(frozen=True)
class Checkpoint:
    spec: InputSpec
    parameters: dict[str, np.ndarray]
    history: dict[str, np.ndarray]
    optimizer: hdf5.Tree = field(default_factory=dict)
    status: RunStatus = RunStatus()
    automatic_keys: tuple[str, ...] | None = None  # keys of `spec` that ngvmc chose; None if not recorded

    @property
    def step_count(self) -> int:
        return len(self.history["energy"])


def get_checkpoint_path(run: Path) -> Path:
    return run / CHECKPOINT_FILENAME if run.is_dir() else run


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    with hdf5.create_file(path, "checkpoint") as file:
        file["input"] = dump_input(checkpoint.spec)
        for name, arrays in (("parameters", checkpoint.parameters), ("history", checkpoint.history)):
            group = file.create_group(name)
            for key, values in arrays.items():
                hdf5.write_array(group, key, values)
        hdf5.write_tree(file, "optimizer", checkpoint.optimizer)
        hdf5.write_tree(file, "standing", _encode_status(checkpoint.status))
        hdf5.write_tree(file, "choices", {"automatic_keys": checkpoint.automatic_keys})


def read_checkpoint(run: Path | str) -> Checkpoint:
    """Read a checkpoint, given the file or its run directory."""
    path = get_checkpoint_path(Path(run))
    with hdf5.open_file(path, "checkpoint") as file:
        text = file["input"][()].decode()
        parameters = hdf5.read_arrays(file["parameters"])
        history = {name: file["history"][name][()] for name in ("energy", "variance", *file["history"])}
        optimizer = hdf5.read_tree(file["optimizer"])
        status = _decode_status(hdf5.read_tree(file["standing"]))
        keys = hdf5.read_tree(file["choices"])["automatic_keys"] if "choices" in file else None
    for name, values in parameters.items():
        if values.dtype.kind not in "iufc" or not np.isfinite(values).all():
            raise InputError(f"{path}: /parameters/{name} must contain finite numbers")
    try:
        spec = parse_input(text)
    except InputError as error:
        raise InputError(f"{path} contains an input that this ngvmc cannot read: {error}") from error
    return Checkpoint(spec, parameters, history, optimizer, status, None if keys is None else tuple(keys))


def _encode_status(status: RunStatus) -> hdf5.Tree:
    return {
        "progress": status.progress,
        "seconds": status.elapsed_seconds,
        "finished": status.stop_reason,
        "failure": status.failure_message,
        "origin": status.warm_start_path,
        "origin_digest": status.warm_start_digest,
    }


def _decode_status(tree: hdf5.Tree) -> RunStatus:
    return RunStatus(
        progress=tree["progress"],
        elapsed_seconds=tree["seconds"],
        stop_reason=tree["finished"],
        failure_message=tree["failure"],
        warm_start_path=tree["origin"],
        warm_start_digest=tree["origin_digest"],
    )


def hash_parameters(parameters: dict[str, np.ndarray]) -> str:
    """A digest of the exact values, which links a result to the parameters that it was measured on."""
    digest = hashlib.sha256()
    for name in sorted(parameters):
        digest.update(name.encode() + np.asarray(parameters[name], dtype=np.complex128).tobytes())
    return digest.hexdigest()[:16]
