"""Replace a file so that a crash at any moment leaves the old or the new one, whole."""

from __future__ import annotations

import errno
import io
import os
import shutil
import socket
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, final

from treadle import system

_LARGE_WRITE = 1 << 20
_PREFIX, _SUFFIX = ".treadle-", ".partial"
#: For the file of another machine, whose lock a network's file system may not show.
_SECONDS_UNTIL_ABANDONED = 3600
#: A large folder is searched less often, so that filling it does not take quadratic time.
_NAMES_PER_SAVE = 1000
_saves_until_search: dict[Path, int] = {}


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
    _delete_abandoned(target.parent)
    with _partial(target.parent) as (partial, file):
        try:
            file.reserve(size)
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            system.sync(file.fileno())
            system.replace_file(partial, target)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise


def _own_prefix() -> str:
    return f"{_PREFIX}{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"


@contextmanager
def _partial(folder: Path) -> Iterator[tuple[Path, _HintedFile]]:
    """A new hidden file. Its lock says that its writer is alive."""
    while True:
        path = folder / f"{_own_prefix()}{os.urandom(8).hex()}{_SUFFIX}"
        with _HintedFile(system.open_alone(path, create=True), "wb") as file:
            if path.exists():  # before it was locked, another save may have taken it for abandoned
                yield path, file
                return


def _delete_abandoned(folder: Path) -> None:
    """Delete what killed saves have left."""
    if saves := _saves_until_search.pop(folder, 0):
        _saves_until_search[folder] = saves - 1
        return
    names = os.listdir(folder)
    if saves := len(names) // _NAMES_PER_SAVE:
        _saves_until_search[folder] = saves
    for name in names:
        if name.startswith(_PREFIX) and name.endswith(_SUFFIX):
            with suppress(OSError):  # its writer is alive, or it is another user's
                age = time.time() - (folder / name).lstat().st_mtime
                if name.startswith(_own_prefix()) or age > _SECONDS_UNTIL_ABANDONED:
                    with io.FileIO(system.open_alone(folder / name, create=False), "wb"):
                        (folder / name).unlink()
