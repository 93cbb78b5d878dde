"""The status of runs, read from their files without affecting a running process."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ngvmc_cli.errors import InputError
from ngvmc_cli.storage.checkpoint import CHECKPOINT_FILENAME, Checkpoint, get_checkpoint_path, read_checkpoint
from ngvmc_cli.storage.files import is_locked
from ngvmc_cli.storage.results import RESULT_NAMES, count_samples, read_result

_RECENT_STEP_COUNT = 20
_MIN_ACCEPTANCE_RATE = 0.01


def collect_run_statuses(runs: Sequence[Path]) -> tuple[list[dict[str, Any]], list[str]]:
    """The status of each readable run, and an error message for each unreadable one."""
    statuses, errors = [], []
    for path in (path for run in runs for path in _find_checkpoints(run)):
        try:
            statuses.append(_read_status(path))
        except InputError as error:
            errors.append(str(error))
    return statuses, errors


def _find_checkpoints(run: Path) -> list[Path]:
    """The checkpoint of a run, or those of a scan's points, of a gap run's sectors, or of each point's sectors."""
    paths = [path for prefix in ("", "*/", "*=*/*/") for path in sorted(run.glob(prefix + CHECKPOINT_FILENAME))]
    return paths or [get_checkpoint_path(run)]


def _read_status(path: Path) -> dict[str, Any]:
    is_running = path.name == CHECKPOINT_FILENAME and is_locked(path.parent)
    checkpoint = read_checkpoint(path)
    run_status, history = checkpoint.status, checkpoint.history
    saved_state = "failed" if run_status.failure_message else "finished" if run_status.stop_reason else "stopped"
    status: dict[str, Any] = {
        "run": str(path.parent if path.name == CHECKPOINT_FILENAME else path),
        "state": "running" if is_running else saved_state,
        "reason": run_status.failure_message or run_status.stop_reason or None,
        "steps": checkpoint.step_count,
        "progress": run_status.progress,
        "seconds": run_status.elapsed_seconds,
        "saved_seconds_ago": max(0.0, time.time() - path.stat().st_mtime),
        "energy": None,
        "energy_source": None,
        "variance": None,
        "acceptance": None,
        "warnings": _list_health_warnings(checkpoint),
    }
    if checkpoint.step_count:
        last = {name: float(values[-1]) for name, values in history.items()}
        status |= {"energy": {"mean": last["energy"], "error": last["error"]}, "energy_source": "last step"}
        status |= {"variance": last["variance"], "acceptance": last["acceptance"]}
    results = {name: report for name in RESULT_NAMES if (report := read_result(path, name, checkpoint))}
    if results:
        name, report = max(results.items(), key=lambda item: count_samples(item[1]))
        status |= {"energy": report["energy"], "energy_source": name, "variance": report["variance"]["mean"]}
        status["warnings"] += report["warnings"]
    return status


def _list_health_warnings(checkpoint: Checkpoint) -> list[str]:
    if not checkpoint.step_count:
        return []
    recent = {name: values[-_RECENT_STEP_COUNT:] for name, values in checkpoint.history.items()}
    warnings = []
    acceptance = recent["acceptance"].mean()
    if acceptance < _MIN_ACCEPTANCE_RATE and not checkpoint.spec.optimize.full_sum:
        warnings.append(f"Only {acceptance:.2%} of recent moves were accepted: the chains may be frozen.")
    if (rollback_count := int((recent["undone"] > 0).sum())) > _RECENT_STEP_COUNT // 4:
        warnings.append(f"{rollback_count} of the last {len(recent['undone'])} steps were rolled back.")
    return warnings
