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
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import platformdirs

from treadle.system import Folder, NotPrivateError, private_folder, user_id

MEGABYTE = 1_000_000
_DEFAULT_MEGABYTES = 256
#: A file takes whole blocks of the disk, and most kernels are smaller than one.
_BLOCK = 4096
#: Eviction has to look at every file, so it frees enough to be rare.
_SHARE_KEPT = 0.75
#: A file that gains a byte for each block stored. Its length says how full the cache is.
_TALLY = "tally"
_KERNEL_NAME = re.compile(r"[0-9a-f]{64}\.kernel")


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
    return Path(os.path.expanduser(around), f"kernels-{user_id()}")


def limit() -> int:
    """The most bytes that the kernels may take."""
    setting = os.environ.get("TREADLE_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not setting.isdecimal():
        raise ValueError(f"TREADLE_CACHE_MB must be a whole number of megabytes, not {setting!r}.")
    return int(setting) * MEGABYTE


def cached(recipe: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, which depends on `recipe` alone."""
    return cached_all([recipe], lambda _: [build()])[0]


def cached_all(
    recipes: Sequence[str], build: Callable[[list[int]], Sequence[bytes]]
) -> list[bytes]:
    """The same for several. `build` is given the positions of those that are not there."""
    if not limit():
        return list(build(list(range(len(recipes)))))
    keys = [hashlib.sha256(recipe.encode()).digest() for recipe in recipes]
    images: dict[int, bytes] = {}
    for position, key in enumerate(keys):
        try:
            images[position] = _load(key)
        except NotPrivateError as error:
            advice = "Delete it, or set TREADLE_CACHE_DIR to another place."
            message = f"Compiled kernels are not cached. {error} {advice}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            break
        except OSError:
            pass
    if missing := [position for position in range(len(keys)) if position not in images]:
        for position, image in zip(missing, build(missing), strict=True):
            images[position] = image
            with contextlib.suppress(OSError):  # as on a full or read-only disk
                _store(keys[position], image)
    return [images[position] for position in range(len(keys))]


def usage() -> Usage:
    with contextlib.suppress(FileNotFoundError), private_folder(directory()) as folder:
        entries = _entries(folder)
        return Usage(len(entries), _BLOCK * sum(entry.blocks for entry in entries))
    return Usage(0, 0)


def clear() -> None:
    """Delete the kernels, and no other file."""
    with contextlib.suppress(FileNotFoundError), private_folder(directory()) as folder:
        _evict(folder, kept_bytes=0)


def _load(key: bytes) -> bytes:
    with private_folder(directory()) as folder, folder.open(_name(key), "rb") as file:
        stored = file.read(min(os.fstat(file.fileno()).st_size, limit()))
        checksum, image = stored[: len(key)], stored[len(key) :]
        if checksum != _checksum(key, image):
            raise OSError(f"{file.name} is damaged.")
        with contextlib.suppress(OSError):
            folder.touch(_name(key))  # Few file systems keep the time of the last read.
    return image


def _store(key: bytes, image: bytes) -> None:
    path = directory()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    with private_folder(path) as folder:
        folder.delete(_name(key))
        with folder.open(_name(key), "xb") as file:
            size = file.write(_checksum(key, image) + image)
        if _count(folder, _blocks(size)) > limit():
            _evict(folder, kept_bytes=int(_SHARE_KEPT * limit()))


def _evict(folder: Folder, kept_bytes: int) -> None:
    """Delete all but the most recently used kernels, and count those."""
    # The tally starts again first, so what others store meanwhile is counted at least once.
    folder.delete(_TALLY)
    entries = sorted(_entries(folder), reverse=True)
    blocks = sum(entry.blocks for entry in entries)
    while blocks * _BLOCK > kept_bytes:
        oldest = entries.pop()
        folder.delete(oldest.name)
        blocks -= oldest.blocks
    _count(folder, blocks)


def _count(folder: Folder, blocks: int) -> int:
    """Add to the tally, and give the bytes that it now stands for."""
    with folder.open(_TALLY, "ab") as tally:
        tally.write(bytes(blocks))
        return tally.tell() * _BLOCK


def _entries(folder: Folder) -> list[_Entry]:
    entries = []
    for name in filter(_KERNEL_NAME.fullmatch, folder.names()):
        with contextlib.suppress(FileNotFoundError):  # evicted by another process
            status = folder.status(name)
            if stat.S_ISREG(status.st_mode):
                entries.append(_Entry(status.st_mtime_ns, name, _blocks(status.st_size)))
    return entries


def _name(key: bytes) -> str:
    return f"{key.hex()}.kernel"


def _checksum(key: bytes, image: bytes) -> bytes:
    return hashlib.sha256(key + image).digest()


def _blocks(size: int) -> int:
    return max(1, math.ceil(size / _BLOCK))
