"""Run LLVM's code generator, on several cores if there is enough to do.

llvmlite lets one thread into LLVM at a time, so the other cores work in helper processes. Those run
this file as a script, which is why it imports nothing of Treadle's.
"""

from __future__ import annotations

__lazy_modules__ = ["subprocess", "tempfile"]

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm

#: What a module takes in milliseconds: this much, and that much for each line.
_MODULE_TIME, _LINE_TIME = 3, 0.035
#: A helper takes about half of this to start.
_TIME_FOR_A_HELPER = 200
_MOST_HELPERS = 7


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: str
    has_jit_link: bool


def object_code(machine: Machine, module: str) -> bytes:
    with llvm.create_context() as context, llvm.parse_assembly(module, context) as parsed:
        parsed.triple = machine.triple
        parsed.verify()
        return target_machine(machine).emit_object(parsed)


def object_codes(machine: Machine, modules: Sequence[str], cores: int) -> list[bytes]:
    """This thread works up from the smallest module, and helpers work down from the largest.

    It never waits for them, so one that is slow, fails or cannot start costs only its help.
    """
    time = sum(_MODULE_TIME + _LINE_TIME * module.count("\n") for module in modules)
    helpers = min(cores - 1, int(time / _TIME_FOR_A_HELPER), _MOST_HELPERS)
    images: dict[str, bytes] = {}
    ascending = sorted(modules, key=len)
    with contextlib.ExitStack() as stack:
        for i in range(helpers if _can_start_python() else 0):
            with contextlib.suppress(OSError, RuntimeError):  # no more processes, or threads
                stack.enter_context(_helper(machine, ascending[::-1][i::helpers], images))
        for module in ascending:
            if module not in images:
                images[module] = object_code(machine, module)
    return [images[module] for module in modules]


def _can_start_python() -> bool:
    """In a frozen or an embedding application, `sys.executable` is that application."""
    name = os.path.basename(sys.executable or "").lower()
    return name.startswith("python") and not getattr(sys, "frozen", False)


@contextlib.contextmanager
def _helper(machine: Machine, modules: Sequence[str], images: dict[str, bytes]) -> Iterator[None]:
    """While the block runs, a process compiles `modules` in order, and `images` gains them."""
    # A file, since writing to the pipe of a helper that has died could end this process too.
    with tempfile.TemporaryFile() as work:
        pickle.dump((llvm.llvm_version_info, tuple(machine), modules), work)
        work.seek(0)
        process: Any = subprocess.Popen(
            [sys.executable, "-S", "-P", __file__],
            stdin=work,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.path.dirname(os.path.dirname(llvm.__path__[0]))},
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )

    def collect() -> None:
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            for module in modules:
                images[module] = pickle.load(process.stdout)

    collector = threading.Thread(target=collect, name="treadle-compile", daemon=True)
    with process:
        try:
            collector.start()
            yield
        finally:
            process.kill()
            if collector.is_alive():
                collector.join()


@functools.cache
def target_machine(machine: Machine) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Without JITLink, a function's code and its constants may lie any distance apart.
    reloc, model = ("pic", "small") if machine.has_jit_link else ("static", "large")
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        machine.cpu, machine.features, opt=2, reloc=reloc, codemodel=model
    )


def _help() -> None:
    version, machine, modules = pickle.load(sys.stdin.buffer)
    for module in modules if version == llvm.llvm_version_info else ():
        pickle.dump(object_code(Machine(*machine), module), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _help()
