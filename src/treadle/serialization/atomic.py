"""Replace a file so that a crash at any moment leaves the old or the new one, whole."""

from __future__ import annotations

import errno
import fcntl
import io
import os
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, final

_LARGE_WRITE = 1 << 20


@final
class _HintedFile(io.FileIO):
    """A file that tells Linux what is coming. A hint that fails costs only time."""

    def reserve(self, size: int) -> None:
        """Writing into reserved space is much quicker."""
        if sys.platform == "linux":
            with suppress(OSError):
                os.posix_fallocate(self.fileno(), 0, size)

    def write(self, data: Any) -> int:
        count = super().write(data)
        if sys.platform == "linux" and count >= _LARGE_WRITE:
            # This starts the disk on these bytes, so that the final fsync has little left to do.
            with suppress(OSError):
                os.posix_fadvise(self.fileno(), self.tell() - count, count, os.POSIX_FADV_DONTNEED)
        return count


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
            file.reserve(size)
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
def _locked(path: Path) -> Iterator[_HintedFile]:
    """Open `path` for writing once nobody else is writing it."""
    while True:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with _HintedFile(descriptor, "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if _is_at(descriptor, path):  # the writer that we waited for may have renamed it
                yield file
                return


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
