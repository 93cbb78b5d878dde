"""A state at fixed parameters: its samples, amplitudes and expectation values."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ngvmc_cli.api.arguments import (
    PathArgument,
    Table,
    convert_operator,
    parse_input_table,
    split_overrides,
    validate_path,
    validate_spins,
)
from ngvmc_cli.api.execution import ExecutionOptions, ProgressCallback
from ngvmc_cli.api.report import Report
from ngvmc_cli.backends.amplitudes import AmplitudeEvaluator
from ngvmc_cli.backends.devices import select_evaluator
from ngvmc_cli.errors import RunError
from ngvmc_cli.jobs import state as state_jobs
from ngvmc_cli.jobs.measure import measure_state, save_report
from ngvmc_cli.jobs.memory import estimate_measurement_memory
from ngvmc_cli.jobs.samples import draw_state_samples
from ngvmc_cli.limits import ERROR_RANGE, LANCZOS_RANGE, SAMPLE_RANGE, SEED_RANGE, NumberRange
from ngvmc_cli.measurement.measurement import MeasurementRequest
from ngvmc_cli.measurement.operators import measure_operator
from ngvmc_cli.measurement.statistics import Estimate
from ngvmc_cli.storage.results import get_report_name
from ngvmc_cli.system.flip_table import build_flip_table
from ngvmc_cli.system.operators import build_operator

_SWEEP_RANGE = NumberRange(1, 10_000)
_COUNT_RANGE = NumberRange(1, SAMPLE_RANGE.maximum)


class State:
    """A wave function from `load_state` or `Run.state`. It is immutable, and threads may share it.

    A `seed` of None is the input's `sampling.seed`, so equal calls return equal results. `on_progress` is called
    several times a second; if it raises StoppedError, the call stops.
    """

    def __init__(self, loaded: state_jobs.LoadedState, execution: ExecutionOptions) -> None:
        self._loaded, self._ansatz, self._execution = loaded, loaded.ansatz, execution

    def __repr__(self) -> str:
        steps = self._loaded.checkpoint.step_count if self._loaded.checkpoint else 0
        return f"<State of {self._ansatz.site_count} sites from {self._loaded.path}, after {steps} steps>"

    @property
    def positions(self) -> NDArray[np.float64]:
        """(N, 2): the Cartesian position of each site, in the order of site indices and of the columns of samples."""
        return np.array(self._ansatz.system.lattice.positions, float)

    @property
    def parameters(self) -> dict[str, np.ndarray]:
        """A copy of the parameters, by their names under /parameters in a checkpoint."""
        return {name: np.array(values) for name, values in self._loaded.parameters.items()}

    @cached_property
    def _evaluator(self) -> AmplitudeEvaluator:
        return AmplitudeEvaluator(self._ansatz, self._loaded.parameters, self._execution.device)

    def draw_samples(
        self, count: int, seed: int | None = None, *, sweeps: int = 8, on_progress: ProgressCallback | None = None
    ) -> NDArray[np.int8]:
        """(count, N) configurations of +-1, distributed as |psi|^2 and without weights.

        The rows are those of one Markov chain after another, at least `sweeps` sweeps apart within a chain.
        """
        count, sweeps = _COUNT_RANGE.parse_argument("count", count), _SWEEP_RANGE.parse_argument("sweeps", sweeps)
        seed = SEED_RANGE.parse_optional_argument("seed", seed)
        with self._execution.open_session(on_progress) as session:
            return draw_state_samples(session, self._loaded, count, seed, sweeps)

    def compute_log_amplitudes(self, spins: ArrayLike) -> NDArray[np.complex128]:
        """log <spins|psi> in the Sz basis, with every sign, up to one constant that is the same in every call.

        `spins` is (..., N) of +-1, and the result has the shape (...). Imaginary parts lie in [-pi, pi]. A vanishing
        amplitude gives -inf, or a real part at the level of rounding errors.
        """
        array = validate_spins(spins, self._ansatz.system)
        with self._execution.open_session() as session:
            logs = self._evaluator.compute_log_amplitudes(array.reshape(-1, array.shape[-1]), session.workers)
        return logs.reshape(array.shape[:-1])

    def measure_operator(
        self,
        operator: str | Mapping[str, complex | str],
        sites: ArrayLike,
        samples: int | None = None,
        seed: int | None = None,
    ) -> Estimate:
        """The expectation value of a Hermitian operator, summed over groups of site indices.

        `operator` is that of a term table: a name such as "chirality", or strings such as {"xy": 1, "yx": -1}.
        `sites` has one row for each group, with one index for each letter.
        """
        table = build_flip_table(build_operator(convert_operator(operator), sites, self._ansatz.site_count))
        samples = SAMPLE_RANGE.parse_optional_argument("samples", samples)
        seed = SEED_RANGE.parse_optional_argument("seed", seed)
        with self._execution.open_session() as session:
            session.check_memory_limit(estimate_measurement_memory(self._ansatz, session.workers.thread_count))
            return measure_operator(self._ansatz, self._loaded.parameters, table, session.workers, samples, seed)

    def measure_observables(
        self,
        samples: int | None = None,
        seed: int | None = None,
        *,
        error: float | None = None,
        lanczos: int = 0,
        full_sum: bool = False,
        correlations: bool = True,
        output_directory: PathArgument | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> Report:
        """The report of `ngvmc measure`, or of `ngvmc energy` without `correlations`.

        As with the commands, the samples and the report are saved in `output_directory` or else in the state's run,
        and a call with more `samples` or a smaller `error` of the energy per site extends the saved samples.
        """
        request = MeasurementRequest(
            sample_count=SAMPLE_RANGE.parse_optional_argument("samples", samples),
            target_error=ERROR_RANGE.parse_optional_argument("error", error),
            seed=SEED_RANGE.parse_optional_argument("seed", seed),
            has_correlations=bool(correlations),
            lanczos_steps=LANCZOS_RANGE.parse_argument("lanczos", lanczos),
        )
        out = None if output_directory is None else validate_path("output_directory", output_directory).absolute()
        name = "measure" if correlations else "energy"
        with self._execution.open_session(on_progress) as session:
            report = Report(measure_state(session, self._loaded, request, full_sum, out))
            try:
                save_report(session, self._loaded, get_report_name(name, request.lanczos_steps), report, out)
            except RunError as cause:
                report["warnings"].append(f"The report is not saved: {cause}")
        return report


def load_state(
    source: PathArgument | Table, overrides: Table | None = None, *, threads: int | None = None, device: str = "cpu"
) -> State:
    """Load the saved state of a run or a checkpoint, or the starting state of an input.

    Args:
        source: A run, a checkpoint, an input file, or a dict with the tables of an input.
        overrides: New values by dotted key; None removes the key. A saved state allows [model] and [sampling].
        threads: For all methods of the state; by default, the allocated cores.
        device: "cpu" or "cuda".
    """
    execution = ExecutionOptions.from_arguments(threads, device)
    with execution.open_session() as session:
        if isinstance(source, Mapping):
            loaded = state_jobs.create_initial_state(parse_input_table(source, overrides), Path("input"))
        else:
            path = validate_path("source", source).absolute()  # the working directory may change
            loaded = state_jobs.load_state(path, *split_overrides(overrides), session.workers)
        select_evaluator(loaded.ansatz, execution.device)
    return State(loaded, execution)
