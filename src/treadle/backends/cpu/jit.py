"""Turn LLVM modules into machine code in this process, through a cache on disk."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from treadle import system
from treadle.backends.cache import cached
from treadle.backends.cpu.builder import ENTRY
from treadle.backends.cpu.isa import Isa, host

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


@functools.lru_cache(_LOADED_FUNCTIONS)
def load(isa: Isa, emit: Callable[..., str], *arguments: Hashable) -> MachineCode:
    """The function of the module that `emit(*arguments)` builds."""
    module = emit(*arguments)
    with _lock:
        image = cached(
            repr((llvm.llvm_version_info, isa, module)), lambda: object_code(isa, module)
        )
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for name, address in system.stack_probes().items():
            builder.import_symbol(name, address)
        if (number := next(_numbers)) % _LOADED_FUNCTIONS == 0:
            # Were only the least used dropped, a popular function would keep each old linker alive.
            load.cache_clear()
        linker = _linker(number // _LIBRARIES_PER_LINKER)
        library = builder.export_symbol(ENTRY).link(linker, f"kernel{number}")
    return MachineCode(library[ENTRY], library)


def object_code(isa: Isa, module: str) -> bytes:
    with _lock, llvm.create_context() as context, llvm.parse_assembly(module, context) as parsed:
        parsed.triple = isa.triple
        parsed.verify()
        return _machine(isa).emit_object(parsed)


@functools.cache
def _machine(isa: Isa) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Without JITLink, a function's code and its constants may lie any distance apart.
    reloc, model = ("pic", "small") if isa.has_jit_link else ("static", "large")
    return llvm.Target.from_triple(isa.triple).create_target_machine(
        isa.cpu, isa.features, opt=2, reloc=reloc, codemodel=model
    )


@functools.lru_cache(1)
def _linker(generation: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=host().has_jit_link, suppress_errors=True)
