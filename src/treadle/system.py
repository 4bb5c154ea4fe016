"""All that Treadle does differently on Windows, Linux and macOS."""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, NoReturn

#: The C function by which a thread offers its core to others.
YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
#: Whether a job can have several processes.
RUNS_RANKS = sys.platform != "win32"
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class NotPrivateError(OSError):
    """Somebody else may have written to a folder."""


class Folder(NamedTuple):
    """An open folder: by its descriptor, or by its path where files cannot be opened in one."""

    descriptor: int | None
    path: Path = Path()

    def names(self) -> list[str]:
        return os.listdir(self.path if self.descriptor is None else self.descriptor)

    def status(self, name: str) -> os.stat_result:
        return os.lstat(self.path / name, dir_fd=self.descriptor)

    def touch(self, name: str) -> None:
        os.utime(self.path / name, dir_fd=self.descriptor)

    def delete(self, name: str) -> None:
        # Windows refuses while another process has the file open.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            os.unlink(self.path / name, dir_fd=self.descriptor)

    def open(self, name: str, mode: str) -> IO[bytes]:
        def opener(path: str, flags: int) -> int:
            return os.open(path, flags | _PLAIN_FILE, 0o600, dir_fd=self.descriptor)

        return open(self.path / name, mode, opener=opener)


def available_cores() -> int:
    """The cores that this process may run on, within the quota of each cgroup around it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_quotas()])


def _quotas() -> Iterator[int]:
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, files = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = PurePosixPath(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or a quota of "max"
                text = " ".join((root / folder / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


if sys.platform == "win32":
    import _winapi
    import ctypes
    import msvcrt
    import signal
    import threading

    _PLAIN_FILE = 0
    _SHARE_READ, _SHARE_WRITE, _SHARE_DELETE = 1, 2, 4
    _CREATE_NEW = 1
    _OPEN_FOLDER, _OPEN_LINK_ITSELF = 0x0200_0000, 0x0020_0000
    _OWNER_AND_ACCESS_LIST = 1 | 4
    _seeking = threading.Lock()

    def sync(descriptor: int) -> None:
        os.fsync(descriptor)

    def register_at_fork(**hooks: Callable[[], Any]) -> None:
        """Windows does not fork."""

    def stack_probes() -> dict[str, int]:
        """The addresses of what machine code calls before it takes much of the stack."""
        return {"__chkstk": ctypes.cast(ctypes.WinDLL("ntdll")["__chkstk"], ctypes.c_void_p).value}

    def replace_process(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
        """`os.execve` would hand the console back to the shell while the command still runs."""
        import subprocess

        signal.signal(signal.SIGINT, lambda *_: None)  # the child gets its own Ctrl-C
        sys.exit(subprocess.call(command, env=environment))

    def read_at(file: IO[bytes], offset: int, out: Any) -> int:
        with _seeking, open(file.fileno(), "rb", buffering=0, closefd=False) as unbuffered:
            unbuffered.seek(offset)
            return unbuffered.readinto(out)

    def open_alone(path: Path, *, create: bool) -> int:
        how = _CREATE_NEW if create else _winapi.OPEN_EXISTING
        shared = _SHARE_READ | _SHARE_DELETE  # the second lets it be renamed while it is open
        handle = _winapi.CreateFile(
            str(path), _winapi.GENERIC_WRITE, shared, 0, how, _OPEN_LINK_ITSELF, 0
        )
        return msvcrt.open_osfhandle(handle, os.O_WRONLY | os.O_NOINHERIT)

    def replace_file(source: Path, target: Path) -> None:
        """A file that is open cannot be replaced. Virus scanners and readers soon let go."""
        for pause in (0.01, 0.03, 0.1, 0.3, 1.0):
            with contextlib.suppress(PermissionError):
                return os.replace(source, target)
            time.sleep(pause)
        try:
            os.replace(source, target)
        except PermissionError as error:
            error.add_note(f"Windows cannot replace {target} while a program has it open.")
            raise

    def _permissions(path: str | Path) -> bytes:
        memory, size = ctypes.create_string_buffer(1 << 16), ctypes.c_ulong()
        read = ctypes.WinDLL("advapi32", use_last_error=True).GetFileSecurityW
        if not read(str(path), _OWNER_AND_ACCESS_LIST, memory, len(memory), ctypes.byref(size)):
            raise ctypes.WinError(ctypes.get_last_error())
        return memory.raw[: size.value]

    @functools.cache
    def _private_permissions() -> bytes:
        """Those that Python gives a folder of mode 0o700. They name this user as its owner."""
        import tempfile

        with tempfile.TemporaryDirectory() as folder:
            return _permissions(folder)

    def user_id() -> int:
        import zlib

        return zlib.crc32(_private_permissions())

    @contextlib.contextmanager
    def private_folder(path: Path) -> Iterator[Folder]:
        flags, shared = _OPEN_FOLDER | _OPEN_LINK_ITSELF, _SHARE_READ | _SHARE_WRITE
        # While this is open, nobody can rename the folder.
        handle = _winapi.CreateFile(
            str(path), _winapi.GENERIC_READ, shared, 0, _winapi.OPEN_EXISTING, flags, 0
        )
        try:
            is_folder = path.is_dir() and not path.lstat().st_reparse_tag
            if not is_folder or _permissions(path) != _private_permissions():
                raise NotPrivateError(f"{path} must be a folder that only this user can use.")
            yield Folder(None, path)
        finally:
            _winapi.CloseHandle(handle)

else:
    import fcntl

    #: Neither follow a link nor wait at a pipe.
    _PLAIN_FILE = os.O_NOFOLLOW | os.O_NONBLOCK

    register_at_fork = os.register_at_fork

    def stack_probes() -> dict[str, int]:
        return {}

    def replace_process(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
        """Run `command` in the place of this process, which ends with its status."""
        os.execve(command[0], list(command), environment)

    def read_at(file: IO[bytes], offset: int, out: Any) -> int:
        """Fill `out` from a file that threads and forked processes share, and count the bytes."""
        return os.preadv(file.fileno(), [out], offset)

    def open_alone(path: Path, *, create: bool) -> int:
        """A descriptor for writing. While it is open, this function raises for the same file."""
        flags = os.O_WRONLY | _PLAIN_FILE | (os.O_CREAT | os.O_EXCL if create else 0)
        descriptor = os.open(path, flags, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if create else fcntl.LOCK_NB))
        except OSError:
            if not create:  # a file system without locks can still be written to
                os.close(descriptor)
                raise
        return descriptor

    def sync(descriptor: int) -> None:
        """Wait until the disk has all that was written. On macOS, `fsync` only sends it off."""
        os.fsync(descriptor)
        if command := getattr(fcntl, "F_FULLFSYNC", None):
            with contextlib.suppress(OSError):  # a network's file system lacks it
                fcntl.fcntl(descriptor, command)

    def replace_file(source: Path, target: Path) -> None:
        """Rename at one stroke, in a way that survives a loss of power."""
        os.replace(source, target)
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            sync(folder)
        except OSError as error:
            # Some shared folders and mounted buckets sync only files. The new one is in place.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(folder)

    def user_id() -> int:
        return os.geteuid()

    @contextlib.contextmanager
    def private_folder(path: Path) -> Iterator[Folder]:
        """Open a folder that only this user can write to. It cannot be swapped after the check."""
        _require_private(path, path.lstat())
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            _require_private(path, os.fstat(descriptor))
            yield Folder(descriptor)
        finally:
            os.close(descriptor)

    def _require_private(path: Path, status: os.stat_result) -> None:
        is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == user_id()
        if not is_ours or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            raise NotPrivateError(
                f"{path} must be a folder that only user {user_id()} can use, but it is "
                f"{stat.filemode(status.st_mode)} and belongs to user {status.st_uid}."
            )
