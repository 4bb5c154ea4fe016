"""Compiled kernels, kept on disk between runs.

The files hold code that is executed, so they lie in a folder that only its owner can enter. Any
number of processes may read, write and evict at once, without a lock: each file starts with a
checksum, and one that is missing, half written or damaged costs only another build.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import stat
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import platformdirs

MEGABYTE = 1_000_000
_DEFAULT_MEGABYTES = 256
#: A file takes whole blocks of the disk, and most kernels are smaller than one.
_BLOCK = 4096
#: Eviction has to look at every file, so it frees enough to be rare.
_SHARE_KEPT = 0.75
#: A file that gains a byte for each block stored. Its length says how full the cache is.
_TALLY = "tally"
_KERNEL_NAME = re.compile(r"[0-9a-f]{64}\.kernel")


class NotPrivateError(OSError):
    """Somebody else may have put code into the cache's folder."""


class Usage(NamedTuple):
    kernels: int
    nbytes: int


class _Entry(NamedTuple):
    last_used: int
    name: str
    blocks: int


def directory() -> Path:
    """This user's folder. The one around it may be shared, or hold other files."""
    around = os.environ.get("TREADLE_CACHE_DIR") or platformdirs.user_cache_dir("treadle")
    return Path(os.path.expanduser(around), f"kernels-{os.geteuid()}")


def limit() -> int:
    """The most bytes that the kernels may take."""
    setting = os.environ.get("TREADLE_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not setting.isdecimal():
        raise ValueError(f"TREADLE_CACHE_MB must be a whole number of megabytes, not {setting!r}.")
    return int(setting) * MEGABYTE


def cached(recipe: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, which depends on `recipe` alone."""
    if not limit():
        return build()
    key = hashlib.sha256(recipe.encode()).digest()
    try:
        return _load(key)
    except NotPrivateError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)
    except OSError:
        pass
    image = build()
    with contextlib.suppress(OSError):  # as on a full or read-only disk
        _store(key, image)
    return image


def usage() -> Usage:
    with contextlib.suppress(FileNotFoundError), _private_folder() as folder:
        entries = _entries(folder)
        return Usage(len(entries), _BLOCK * sum(entry.blocks for entry in entries))
    return Usage(0, 0)


def clear() -> None:
    """Delete the kernels, and no other file."""
    with contextlib.suppress(FileNotFoundError), _private_folder() as folder:
        _evict(folder, kept_bytes=0)


def _load(key: bytes) -> bytes:
    with _private_folder() as folder, _open(folder, _name(key), "rb") as file:
        stored = file.read(min(os.fstat(file.fileno()).st_size, limit()))
        checksum, image = stored[: len(key)], stored[len(key) :]
        if checksum != _checksum(key, image):
            raise OSError(f"{file.name} is damaged.")
        with contextlib.suppress(OSError):
            os.utime(file.fileno())  # Few file systems keep the time of the last read.
    return image


def _store(key: bytes, image: bytes) -> None:
    path = directory()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    with _private_folder() as folder:
        _delete(folder, _name(key))
        with _open(folder, _name(key), "xb") as file:
            size = file.write(_checksum(key, image) + image)
        if _count(folder, _blocks(size)) > limit():
            _evict(folder, kept_bytes=int(_SHARE_KEPT * limit()))


def _evict(folder: int, kept_bytes: int) -> None:
    """Delete all but the most recently used kernels, and count those."""
    # The tally starts again first, so what others store meanwhile is counted at least once.
    _delete(folder, _TALLY)
    entries = sorted(_entries(folder), reverse=True)
    blocks = sum(entry.blocks for entry in entries)
    while blocks * _BLOCK > kept_bytes:
        oldest = entries.pop()
        _delete(folder, oldest.name)
        blocks -= oldest.blocks
    _count(folder, blocks)


def _count(folder: int, blocks: int) -> int:
    """Add to the tally, and give the bytes that it now stands for."""
    with _open(folder, _TALLY, "ab") as tally:
        tally.write(bytes(blocks))
        return tally.tell() * _BLOCK


def _entries(folder: int) -> list[_Entry]:
    entries = []
    for name in filter(_KERNEL_NAME.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):  # evicted by another process
            status = os.lstat(name, dir_fd=folder)
            if stat.S_ISREG(status.st_mode):
                entries.append(_Entry(status.st_mtime_ns, name, _blocks(status.st_size)))
    return entries


@contextlib.contextmanager
def _private_folder() -> Iterator[int]:
    """A descriptor of the folder, which unlike its path cannot be swapped after the check."""
    path = directory()
    _require_private(path, path.lstat())
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _require_private(path, os.fstat(folder))
        yield folder
    finally:
        os.close(folder)


def _require_private(path: Path, status: os.stat_result) -> None:
    is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    if not is_ours or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise NotPrivateError(
            f"Compiled kernels are not cached. {path} must be a folder that only user "
            f"{os.geteuid()} can use, but it is {stat.filemode(status.st_mode)} and belongs to "
            f"user {status.st_uid}. Delete it, or set TREADLE_CACHE_DIR to another place."
        )


def _open(folder: int, name: str, mode: str) -> IO[bytes]:
    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)

    return open(name, mode, opener=opener)


def _delete(folder: int, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)


def _name(key: bytes) -> str:
    return f"{key.hex()}.kernel"


def _checksum(key: bytes, image: bytes) -> bytes:
    return hashlib.sha256(key + image).digest()


def _blocks(size: int) -> int:
    return max(1, math.ceil(size / _BLOCK))
