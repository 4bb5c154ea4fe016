"""The processes of a job, and how they talk: through MPI, unless there is only one.

MPI hangs when ranks disagree on what comes next. So each exchange starts with a roll call, in which
every rank names what it is about to do. If the answers differ, all of them raise. Arrays on
GPUs then travel through NCCL, which would hang likewise.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import time
import zlib
from typing import Any, NoReturn, final

import numpy as np

from treadle import system
from treadle.backends.cpu import threads
from treadle.backends.cuda.backend import open_gpu
from treadle.backends.cuda.nccl import Communicator
from treadle.core.errors import CaptureError, user_source
from treadle.core.mode import mode
from treadle.fabric import launcher
from treadle.fabric.gpus import portable
from treadle.ir.graph import Source
from treadle.ir.types import Array
from treadle.utils.data import workers

#: A rank that has waited this many seconds for the others sleeps between its looks.
_PATIENCE = 0.02
#: The seconds that a rank which ends with an error status gives the others to end too.
_GRACE = 3.0
_LEAVING = "the end of its script"


class OutOfStep(RuntimeError):
    """The ranks have come for different exchanges. All of them raise it together."""

    #: What each has come for.
    purposes: list[str]


class World:
    """A job of one process. Every method that exchanges data must be called by all ranks."""

    #: Nothing in it changes, so a recording needs no guards for it.
    _read_when_called = ()

    rank = local_rank = node_rank = 0
    size = local_size = nodes = 1

    def meet(self, purpose: str, optional: bool = False) -> bool:
        """Wait until all ranks have come for the same `purpose`, and raise if they have not.

        If it is `optional`, return False instead. The ranks that came for another then wait on.
        """
        return True

    def reduce(self, purpose: str, array: Array, operation: str = "sum") -> Array:
        """The elementwise "sum", "max" or "min" over the ranks."""
        return array.copy()

    def stack(self, purpose: str, array: Array) -> Array:
        """The arrays of all ranks, which have one shape, along a new first axis."""
        return array[None].copy()

    def gather(self, purpose: str, value: Any) -> list[Any]:
        """The Python objects of all ranks."""
        return [value]

    def broadcast(self, purpose: str, value: Any, source: int = 0) -> Any:
        """The Python object of the rank `source`."""
        return value


@final
class MpiWorld(World):
    """The processes that a launcher has started. When one of them fails, it ends all."""

    def __init__(self, expected: int) -> None:
        self._mpi = mpi = launcher.import_mpi("MPI")
        # Unlike the plain communicator, this one sends objects of more than 2 GB.
        self._all = launcher.import_mpi("util.pkl5").Intracomm(mpi.COMM_WORLD.Dup())
        self.rank, self.size = self._all.rank, self._all.size
        workers.rank = self.rank
        if self.size != expected:
            raise RuntimeError(
                f"Fabric: the launcher started {expected} processes, but MPI connects {self.size}. "
                "Use the mpiexec of the MPI that mpi4py loads, or srun --mpi=pmi2."
            )
        self._answers = np.empty(self.size, np.int64)
        self._nccl: Communicator | None = None
        self._pid = os.getpid()
        #: The status that this rank is about to end with, and the line that asked for it.
        self._status = 0
        self._exit_source: Source | None = None
        self._watch_for_the_end()

        local = self._all.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank, self.local_size = local.rank, local.size
        leaders = self._all.allgather(local.bcast(self.rank))
        self.nodes = len(set(leaders))
        self.node_rank = sorted(set(leaders)).index(leaders[self.rank])
        _divide_cores(local.allgather(_cores()))

    def meet(self, purpose: str, optional: bool = False) -> bool:
        if mode.trace is not None:
            raise CaptureError.at(
                f"{purpose} waits for the other ranks, which a replay of {mode.trace.name} would "
                "not do again.",
                "Call it outside the captured function.",
            )
        if purpose != _LEAVING:  # If it was told to exit, it has caught that.
            self._status, self._exit_source = 0, None
        answer = _answer(purpose, optional)
        while True:
            self._wait(self._all.Iallgather(answer, self._answers))
            answers = self._answers.tolist()
            if answers.count(answers[0]) == self.size:
                return True
            if optional:
                return False
            if min(answers) >= 0:
                raise self._disagreement(purpose)

    def _wait(self, request: Any) -> None:
        """MPI's own wait would keep a core from the rank that is awaited, and ignore Ctrl-C."""
        start = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - start
            if waited < _PATIENCE:
                os.sched_yield()
            else:
                time.sleep(0.0005)
            if self._status and waited > _GRACE:
                self._abort()

    def _disagreement(self, purpose: str) -> OutOfStep:
        place = _spelled(self._exit_source or user_source())
        ranks: dict[str, list[str]] = {}
        purposes = self._all.allgather(purpose + place)
        for rank, where in enumerate(purposes):
            ranks.setdefault(where, []).append(str(rank))
        lines = [f"  rank {', '.join(numbers)}: {where}" for where, numbers in ranks.items()]
        advice = (
            "All must take the same steps in the same order. If some have run out of batches, pass "
            "pad=True to setup_dataloaders."
        )
        error = OutOfStep("\n".join(["Fabric: the ranks are out of step.", *lines, advice]))
        error.purposes = purposes
        return error

    def reduce(self, purpose: str, array: Array, operation: str = "sum") -> Array:
        self.meet(f"{purpose} ({operation} of {_described(array)})")
        if _is_on_gpu(array):
            return self._between_gpus().reduce(array, operation)
        result = np.empty(array.shape, array.dtype)
        how = getattr(self._mpi, operation.upper())
        self._all.Allreduce(np.asarray(array, order="C"), result, how)
        return result

    def stack(self, purpose: str, array: Array) -> Array:
        self.meet(f"{purpose} ({_described(array)})")
        if _is_on_gpu(array):
            return self._between_gpus().stack(array)
        result = np.empty((self.size, *array.shape), array.dtype)
        self._all.Allgather(np.asarray(array, order="C"), result)
        return result

    def gather(self, purpose: str, value: Any) -> list[Any]:
        self.meet(purpose)
        return self._all.allgather(portable(value))

    def broadcast(self, purpose: str, value: Any, source: int = 0) -> Any:
        self.meet(f"{purpose} from rank {source}")
        received = self._all.bcast(portable(value) if self.rank == source else None, source)
        return value if self.rank == source else received

    def _between_gpus(self) -> Communicator:
        """It is made by the first exchange, for which all ranks have just met."""
        if self._nccl is None:
            gpu = open_gpu().gpu
            self._nccl = Communicator(gpu, self.rank, self.node_rank, self._all.allgather)
        return self._nccl

    # The end of the job.

    def _watch_for_the_end(self) -> None:
        report, leave, vanish = sys.excepthook, sys.exit, os._exit

        def fail(*error: Any) -> None:
            print(f"Rank {self.rank} of {self.size} failed:", file=sys.stderr)
            report(*error)
            if os.getpid() == self._pid:  # and not a child that it has forked
                self._status, self._exit_source = 1, None
                self._abort()

        def exit(status: Any = None, /) -> NoReturn:
            # Python tells its exit handlers nothing of the status.
            self._status = status if isinstance(status, int) else int(status is not None)
            self._exit_source = user_source()
            leave(status)

        def exit_at_once(status: int) -> NoReturn:
            # The launcher would kill the ranks that still work, and might report success.
            if status == 0 and threading.current_thread() is threading.main_thread():
                self._exit_source = user_source()
                self._leave()
            vanish(status)

        sys.excepthook, sys.exit, os._exit = fail, exit, exit_at_once
        atexit.register(self._leave)

    def _leave(self) -> None:
        """Answer each roll call until all ranks are leaving, so that none waits for this one."""
        if os.getpid() != self._pid or self._mpi.Is_finalized():
            return
        while True:
            try:
                self.meet(_LEAVING)
            except RuntimeError:
                if self._status:
                    self._abort()
            else:
                break
        if self._nccl:
            self._nccl.close()

    def _abort(self) -> None:
        place = _spelled(self._exit_source)
        print(f"Rank {self.rank} ends the job with status {self._status}{place}.", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # The launcher drops the output that it has not passed on yet.
        self._mpi.COMM_WORLD.Abort(self._status)


@functools.lru_cache(256)
def _answer(purpose: str, optional: bool) -> Array:
    """A number for `purpose`, negative if it is optional."""
    code = zlib.crc32(purpose.encode(errors="replace"))
    return np.array([~code if optional else code], np.int64)


def _is_on_gpu(array: Array) -> bool:
    return not isinstance(array, np.ndarray | np.generic)


def _described(array: Array) -> str:
    return f"{array.dtype.char}{list(array.shape)}{' on a GPU' if _is_on_gpu(array) else ''}"


def _spelled(source: Source | None) -> str:
    return f", at {os.path.basename(source.file)}:{source.line}" if source else ""


def _cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}


def _divide_cores(neighbours: list[set[int]]) -> None:
    """Share this rank's cores with the ranks that may run on them too, unless the user chose."""
    available = system.available_cores()
    if not os.environ.get("TREADLE_NUM_THREADS") and threads.get_num_threads() == available:
        sharing = sum(not cores.isdisjoint(_cores()) for cores in neighbours)
        threads.set_num_threads(max(1, available // sharing))


@functools.cache
def current_world() -> World:
    """The job that this process is part of. The first call joins it."""
    size = launcher.claim_job()
    return World() if size == 1 else MpiWorld(size)
