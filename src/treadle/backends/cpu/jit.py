"""Turn LLVM modules into machine code in this process, through a cache on disk."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from treadle import system
from treadle.backends.cache import cached_all
from treadle.backends.cpu import codegen
from treadle.backends.cpu.builder import ENTRY
from treadle.backends.cpu.isa import Isa, host
from treadle.backends.cpu.threads import get_num_threads

#: Each takes two memory mappings, of which Linux allows a process 65,530.
_LOADED_FUNCTIONS = 4096
#: A linker keeps 10 kB for each library that it has ever had, until it goes with the last of them.
_LIBRARIES_PER_LINKER = 64

_numbers = itertools.count()
# A child that is forked in the middle of a compile would wait for LLVM's own lock for ever.
_lock = threading.RLock()
system.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class MachineCode(NamedTuple):
    """A function at `address`, for as long as `library` lives."""

    address: int
    library: Any


class Request(NamedTuple):
    """Asks for the function of the module that `emit(*arguments)` builds."""

    isa: Isa
    emit: Callable[..., str]
    arguments: tuple[Hashable, ...]


_loaded: dict[Request, MachineCode] = {}


def load(isa: Isa, emit: Callable[..., str], *arguments: Hashable) -> MachineCode:
    return load_all([Request(isa, emit, arguments)])[0]


def load_all(requests: Sequence[Request]) -> list[MachineCode]:
    """They are for one instruction set. Those that have to be compiled share the cores."""
    found = [_loaded.get(request) for request in requests]
    missing = [request for request, code in zip(requests, found, strict=True) if code is None]
    new: list[MachineCode] = []
    if missing:
        isa, modules = missing[0].isa, [emit(*arguments) for _, emit, arguments in missing]
        recipes = [repr((llvm.llvm_version_info, isa, module)) for module in modules]
        with _lock:
            images = cached_all(
                recipes, lambda which: object_codes(isa, [modules[i] for i in which])
            )
            for request, image in zip(missing, images, strict=True):
                _loaded[request] = code = _link(image)
                new.append(code)
    remaining = iter(new)
    return [code or next(remaining) for code in found]


def object_codes(isa: Isa, modules: Sequence[str]) -> list[bytes]:
    with _lock:
        return codegen.object_codes(
            machine_of(isa), modules, get_num_threads() if modules[1:] else 1
        )


def machine_of(isa: Isa) -> codegen.Machine:
    return codegen.Machine(isa.triple, isa.cpu, isa.features, isa.has_jit_link)


def _link(image: bytes) -> MachineCode:
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
    for name, address in system.stack_probes().items():
        builder.import_symbol(name, address)
    if (number := next(_numbers)) % _LOADED_FUNCTIONS == 0:
        # Were only the least used dropped, a popular function would keep each old linker alive.
        _loaded.clear()
    linker = _linker(number // _LIBRARIES_PER_LINKER)
    library = builder.export_symbol(ENTRY).link(linker, f"kernel{number}")
    return MachineCode(library[ENTRY], library)


@functools.lru_cache(1)
def _linker(generation: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=host().has_jit_link, suppress_errors=True)
