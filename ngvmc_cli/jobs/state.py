"""Load the state to measure from a checkpoint, a run directory or an input file."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from ngvmc_cli.errors import InputError
from ngvmc_cli.jobs.input_diff import diff_inputs, get_stable_settings
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.spec.reader import dump_input, parse_input, read_input
from ngvmc_cli.spec.schema import InputSpec
from ngvmc_cli.states.ansatz import Ansatz
from ngvmc_cli.storage.checkpoint import Checkpoint, get_checkpoint_path, hash_parameters, read_checkpoint


@dataclass(frozen=True)
class LoadedState:
    """`checkpoint` is None for an input's initial state; `model_overrides` lists changes to the stored model."""

    ansatz: Ansatz
    parameters: dict[str, np.ndarray]
    path: Path
    checkpoint: Checkpoint | None = None
    model_overrides: tuple[str, ...] = ()

    def build_description(self) -> dict[str, object]:
        steps = self.checkpoint.step_count if self.checkpoint else 0
        return {
            "source": str(self.path),
            "optimized": steps > 0,
            "steps": steps,
            "digest": hash_parameters(self.parameters),
            "input_digest": self._compute_input_digest(),
            "changes": list(self.model_overrides),
        }

    def _compute_input_digest(self) -> str:
        """A hash of the lattice, the model and the form of the state."""
        values = get_stable_settings(self.ansatz.spec)
        physical = {key: value for key, value in values.items() if not key.startswith(("sampling.", "optimize."))}
        return hashlib.sha256(json.dumps(physical, sort_keys=True).encode()).hexdigest()[:16]

    def list_warnings(self) -> list[str]:
        if self.checkpoint is None:
            return ["This state is unoptimised: it is the input's starting state."]
        lines = [f"The model differs from the run's: {change}" for change in self.model_overrides]
        if not self.checkpoint.status.stop_reason:
            lines.append(
                f"The optimisation has not finished: this is its state after {self.checkpoint.step_count} steps."
            )
        return lines


def get_default_output_directory(input_path: Path) -> Path:
    return Path("runs") / input_path.stem


def is_checkpoint_path(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".h5", ".hdf5") or (path.is_file() and h5py.is_hdf5(path))


def create_initial_state(spec: InputSpec, input_path: Path) -> LoadedState:
    ansatz = Ansatz(spec)
    return LoadedState(ansatz, ansatz.create_initial_parameters(), input_path)


def load_state(path: Path, overrides: Sequence[str], removed_keys: Sequence[str], workers: Workers) -> LoadedState:
    if not is_checkpoint_path(path):
        return create_initial_state(read_input(path, overrides, removed_keys), path)
    path = get_checkpoint_path(path)
    saved = workers.run_on_root(lambda: read_checkpoint(path))  # a live run may replace the file between two reads
    spec = parse_input(dump_input(saved.spec), overrides, removed_keys) if overrides or removed_keys else saved.spec
    differences = diff_inputs(saved.spec, spec)
    for key, change in differences.items():
        if not key.startswith(("model.", "sampling.", "optimize.")):
            raise InputError(
                f"{change}: a checkpoint fixes the lattice and the state, so only [model] and [sampling] can be "
                "overridden. To change the state, use optimize --from"
            )
    changes = tuple(change for key, change in differences.items() if key.startswith("model."))
    if changes and spec.model.exact_energy == saved.spec.model.exact_energy:  # it belongs to the run's own model
        spec = spec.model_copy(update={"model": spec.model.model_copy(update={"exact_energy": None})})
    ansatz = Ansatz(spec)
    parameters = _cast_parameters(saved.parameters, ansatz.create_small_parameters(), path)
    if ansatz.pair_product:
        ansatz.pair_product.require_ties(parameters["pair_product"], str(path))
    return LoadedState(ansatz, parameters, path, saved, changes)


def _cast_parameters(
    saved: dict[str, np.ndarray], expected: dict[str, np.ndarray], path: Path
) -> dict[str, np.ndarray]:
    """Check the names and shapes of `saved` and cast to the expected dtypes. Kernels check no bounds."""
    for name in sorted(saved.keys() ^ expected.keys()):
        cause = "is missing" if name in expected else "is not a parameter of the saved input"
        raise InputError(f"{path}: /parameters/{name} {cause}")
    converted = {}
    for name, template in expected.items():
        values, is_complex = saved[name], np.iscomplexobj(template)
        if values.shape != np.shape(template):
            raise InputError(f"{path}: /parameters/{name} has shape {values.shape}, not {np.shape(template)}")
        if not is_complex and np.imag(values).any():
            raise InputError(f"{path}: /parameters/{name} is complex, but the saved input makes it real")
        converted[name] = np.array(values if is_complex else values.real, dtype=np.asarray(template).dtype)
    return converted
