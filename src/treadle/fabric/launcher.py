"""Start the processes of a job, and recognise one that a launcher has started."""

from __future__ import annotations

import faulthandler
import importlib
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from treadle import system

#: Where MPICH, Open MPI and srun say how many processes they have started.
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
#: The process that is the rank. Its children inherit the launcher's variables, but are no ranks.
_RANK_PID = "TREADLE_RANK_PID"
#: Set if the launcher writes to a terminal, which the ranks cannot tell from their pipes.
_TERMINAL = "TREADLE_TERMINAL"
#: The seconds that a rank waits for the others to join, and how many if it is not set.
_TIMEOUT, _DEFAULT_TIMEOUT = "TREADLE_JOIN_TIMEOUT", 1800
#: Python's letters without a value, then perhaps one that takes a value, and that value.
_OPTION = re.compile(r"-[^cmWX-]*([cmWX]?)(.*)", re.DOTALL)
_BINDING_POLICIES = ("OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy")
_RANK = ("-m", "treadle.fabric.rank")
_INSTALL = "Several processes need Treadle's mpi extra: pip install mpi4py mpich"


def claim_job() -> int:
    """The number of processes in this one's job."""
    size = next((int(os.environ[name]) for name in _SIZES if name in os.environ), 1)
    if size == 1 or os.environ.setdefault(_RANK_PID, str(os.getpid())) != str(os.getpid()):
        return 1
    return size


def has_terminal() -> bool:
    """Whether what is written to standard error ends up on a terminal."""
    return sys.stderr.isatty() or os.environ.get(_TERMINAL) == "1"


def import_mpi(module: str) -> Any:
    """A module of mpi4py. Importing `MPI` starts a thread and opens sockets, so it comes late."""
    try:
        if "mpi4py.MPI" not in sys.modules:
            _wait_for_all_ranks_to_reach_fabric()
        return importlib.import_module(f"mpi4py.{module}")
    except (ImportError, RuntimeError) as error:  # the second if mpi4py finds no MPI library
        error.add_note(_INSTALL)
        raise


def find_mpiexec() -> str:
    """The launcher's path, or a `RuntimeError` that says what is missing."""
    if not system.RUNS_RANKS:
        raise RuntimeError("Several processes need Linux or macOS. Use devices=1, or WSL.")
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    mpiexec = shutil.which("mpiexec", path=folders)
    if mpiexec is None:
        raise RuntimeError(f"Found no mpiexec. {_INSTALL}")
    if importlib.util.find_spec("mpi4py") is None:
        raise RuntimeError(f"Found no mpi4py. {_INSTALL}")
    return mpiexec


def _wait_for_all_ranks_to_reach_fabric() -> None:
    """MPI would wait for ever for a rank that has ended before it joined.

    It holds the interpreter's lock meanwhile, so only `faulthandler` can keep the time. That prints
    "Timeout" and the stack, with this function's name, and exits. The launcher then ends the job.
    """
    seconds = os.environ.get(_TIMEOUT) or str(_DEFAULT_TIMEOUT)
    if not seconds.isdecimal() or int(seconds) == 0:
        raise ValueError(f"Fabric: expected whole seconds > 0 in {_TIMEOUT}, but got {seconds!r}.")
    faulthandler.dump_traceback_later(int(seconds), exit=True, file=2)
    try:
        importlib.import_module("mpi4py.MPI")
    finally:
        faulthandler.cancel_dump_traceback_later()


def exec_ranks(count: int, command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process by a launcher that runs `command` as `count` ranks on this machine."""
    mpiexec = find_mpiexec()
    # The ranks' output goes through pipes, and they have no need to listen to the network.
    defaults = {"PYTHONUNBUFFERED": "1", "UCX_NET_DEVICES": "lo"}
    # Open MPI, up to version 4 and from 5 on, would bind all threads of a rank to one core.
    defaults |= dict.fromkeys(_BINDING_POLICIES, "none")
    defaults[_TERMINAL] = str(int(has_terminal()))
    inherited = {name: value for name, value in environment.items() if name != _RANK_PID}
    sys.stdout.flush()
    sys.stderr.flush()
    system.replace_process([mpiexec, "-n", str(count), *command], defaults | inherited)


def exec_script(count: int, argv: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process by `count` ranks of the script `argv[0]`."""
    exec_ranks(count, [sys.executable, *_RANK, *argv], environment)


def restart_as_ranks(count: int) -> NoReturn:
    """Run this program again from its start, as `count` ranks."""
    if hasattr(sys, "ps1") or "ipykernel" in sys.modules or sys.argv[0] in ("", "-"):
        raise RuntimeError(
            f"Fabric.launch: {count} processes each run the script from its start, but this is an "
            "interactive session. Put the code in a file, or use devices=1."
        )
    if _RANK_PID in os.environ:
        raise RuntimeError(
            "Fabric.launch: this process is the child of a rank, and cannot start a job. Keep the "
            "launch under `if __name__ == '__main__':`."
        )
    options, program = split_command(sys.orig_argv[1:])
    exec_ranks(count, [sys.executable, *options, *_RANK, *program], os.environ)


def split_command(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Python's own options, and the rest, which begins with a script, "-m" or "-c"."""
    options: list[str] = []
    rest = list(arguments)
    while match := _OPTION.fullmatch(rest[0]):
        word, (letter, value) = rest.pop(0), match.groups()
        if word == "--":
            break
        if letter in ("c", "m"):
            if match.start(1) > 1:
                options.append(word[: match.start(1)])
            return options, [f"-{letter}", *filter(None, [value]), *rest]
        options.append(word)
        if (letter and not value) or word == "--check-hash-based-pycs":
            options.append(rest.pop(0))
    return options, rest
