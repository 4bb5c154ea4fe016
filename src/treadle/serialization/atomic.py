"""Replace a file so that a crash at any moment leaves the old or the new one, whole."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


@contextmanager
def replacing(path: str | os.PathLike[str], size: int) -> Iterator[IO[bytes]]:
    """A file for exactly `size` bytes that durably replaces `path`, unless the block raises."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as stream:  # a pipe or a device must not be renamed over
            yield stream
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory to save in", str(target.parent))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", str(target))
    # One name for each target, so that the next save reuses what a killed one has left.
    partial = target.with_name(f".treadle-{zlib.crc32(os.fsencode(target.name)):08x}.partial")
    with _locked(partial) as file:
        try:
            file.truncate(0)
            _reserve(file, size)
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            os.fsync(file.fileno())
        except BaseException:
            partial.unlink()
            raise
        partial.replace(target)
    _sync_directory(target.parent)


@contextmanager
def _locked(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for writing once nobody else is writing it."""
    while True:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with open(descriptor, "wb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if _is_at(descriptor, path):  # the writer that we waited for may have renamed it
                yield file
                return


def _reserve(file: IO[bytes], size: int) -> None:
    """Writing into reserved space is much quicker. It is only a hint: the writes report faults."""
    if hasattr(os, "posix_fallocate"):
        with suppress(OSError):
            os.posix_fallocate(file.fileno(), 0, size)


def _is_at(descriptor: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
