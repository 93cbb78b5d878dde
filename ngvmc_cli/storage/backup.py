"""--overwrite: an old run moves to a backup directory, which is deleted only when its replacement has finished.

A marker file records that the run in a directory belongs to an --overwrite command that has not ended, so that the same
command continues the run. The caller holds the lock of each run directory, unless a function takes it.
"""

import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from ngvmc_cli.storage.checkpoint import CHECKPOINT_FILENAME, read_checkpoint
from ngvmc_cli.storage.files import lock_directory, translate_write_errors
from ngvmc_cli.storage.results import list_result_files

BACKUP_DIRECTORY = ".replaced"
_MARKER_FILENAME = ".overwriting"


def is_overwrite_pending(directory: Path) -> bool:
    return (directory / _MARKER_FILENAME).exists()


def set_overwrite_pending(directory: Path, is_pending: bool) -> None:
    with translate_write_errors(directory):
        if is_pending:
            (directory / _MARKER_FILENAME).touch()
        elif is_overwrite_pending(directory):
            (directory / _MARKER_FILENAME).unlink(missing_ok=True)


def back_up_run(directory: Path) -> Path | None:
    """Move the checkpoint and its results to a new numbered backup, and return that; None without a checkpoint."""
    if not (directory / CHECKPOINT_FILENAME).exists():
        return None
    backup = next(path for index in count(1) if not (path := directory / BACKUP_DIRECTORY / str(index)).exists())
    _move_run(directory, backup)
    return backup


def restore_run(backup: Path) -> None:
    """Undo back_up_run, replacing any checkpoint written since."""
    directory = backup.parent.parent
    set_overwrite_pending(directory, False)
    _move_run(backup, directory)
    with translate_write_errors(backup):
        shutil.rmtree(backup if len(list(backup.parent.iterdir())) > 1 else backup.parent)


def restore_runs(backups: Iterable[Path]) -> None:
    """Restore each backup under its run's lock."""
    for backup in backups:
        with lock_directory(backup.parent.parent):
            restore_run(backup)


def back_up_runs(directories: Iterable[Path]) -> list[Path]:
    """Back up all of the runs or none, each under its lock."""
    backups = []
    try:
        for directory in directories:
            if directory.exists():
                with lock_directory(directory):
                    if backup := back_up_run(directory):
                        backups.append(backup)
    except BaseException:
        restore_runs(backups)
        raise
    return backups


def delete_backups(directory: Path) -> None:
    if (path := directory / BACKUP_DIRECTORY).exists():
        with translate_write_errors(path):
            shutil.rmtree(path)


def has_progress(directory: Path) -> bool:
    """Whether the directory holds a run with a saved step, or one that needs none."""
    if not (directory / CHECKPOINT_FILENAME).exists():
        return False
    checkpoint = read_checkpoint(directory)
    return bool(checkpoint.step_count or checkpoint.status.stop_reason)


def _move_run(source: Path, destination: Path) -> None:
    """The checkpoint moves last, so that an interrupted move leaves no report without it in `source`."""
    with translate_write_errors(destination):
        for path in [*list_result_files(source), source / CHECKPOINT_FILENAME]:
            target = destination / path.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
