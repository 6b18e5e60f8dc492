"""Writing a file so that a crash, a full disk or a second writer leaves a whole one."""

import contextlib
import glob
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_ABANDONED_AFTER_SECONDS = 3600


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. When the block ends, that file or folder takes the place of `path`, atomically.

    Each writer gets a path of its own. Of several at once, the last to finish wins.
    """
    _remove_abandoned(path)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
        _flush(path.parent)
    finally:
        _remove(partial)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Takes turns with other writers, so that files which belong together all come from one of them."""
    import fcntl  # only here, since Windows has none

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned(path: Path) -> None:
    """A killed writer cannot remove its partial file, which may be as large as a checkpoint."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*partial"):
        with contextlib.suppress(FileNotFoundError):  # its writer has just finished
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                _remove(partial)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
