"""Turn Triton source into machine code, through a cache on disk. None of this needs a GPU."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import linecache
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from treadle.backends.cache import cached
from treadle.backends.cuda.emit import ENTRY, Module

# Without fusion a value has the same bits in every kernel that computes it. Denormals are kept.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}
_SIZE_BYTES = 4
#: Two threads can neither import Triton's modules, which form circles, nor parse at once.
_one_at_a_time = threading.Lock()


class Chip(NamedTuple):
    #: As in 90 for the H100.
    capability: int
    #: The most that one block of threads can have.
    shared_bytes: int

    @property
    def has_tensor_cores(self) -> bool:
        """Whether Triton uses them. Without, it writes out every multiplication of a tile."""
        return self.capability >= 80


class Cubin(NamedTuple):
    image: bytes
    shared_bytes: int


def cubins(modules: Sequence[Module], chip: Chip) -> list[Cubin | None]:
    """None for each that needs more shared memory than `chip` has."""

    def cubin(module: Module) -> Cubin | None:
        entry = cached(repr((_version(), _OPTIONS, chip, module)), lambda: _compile(module, chip))
        shared_bytes = int.from_bytes(entry[:_SIZE_BYTES])
        fits = shared_bytes <= chip.shared_bytes
        return Cubin(entry[_SIZE_BYTES:], shared_bytes) if fits else None

    with ThreadPoolExecutor() as pool:
        return list(pool.map(cubin, modules))


@functools.cache
def _version() -> str:
    return importlib.metadata.version("triton")


def define(module: Module, names: dict[str, Any]) -> Any:
    """The function of `module`, given `jit` and the other `names` that it uses."""
    file = f"<treadle {hashlib.sha256(module.text.encode()).hexdigest()[:16]}>"
    # Triton reads a function's source back through `inspect`.
    linecache.cache[file] = (len(module.text), None, module.text.splitlines(keepends=True), file)
    scope = {"__name__": __name__, **names}
    exec(compile(module.text, file, "exec"), scope)
    return scope[ENTRY]


def _compile(module: Module, chip: Chip) -> bytes:
    """The bytes of shared memory that the kernel needs, followed by its cubin if it fits."""
    with _one_at_a_time:
        import triton  # It takes half a second, which a warm cache saves.
        from triton.backends.compiler import GPUTarget
        from triton.language.extra import cuda, libdevice

        def jit(function: Any) -> Any:
            function = triton.jit(function)
            tree = function.parse()
            function.parse = lambda: tree
            return function

        names = {"jit": jit, "tl": triton.language, "libdevice": libdevice, "cuda": cuda}
        function = define(module, names)
    source = triton.compiler.ASTSource(function, dict.fromkeys(function.arg_names, "i64"))
    # Each stage of a loop's pipeline holds one more pair of tiles in shared memory.
    for stages in (4, 2, 1):
        options = {**_OPTIONS, "num_warps": module.warps, "num_stages": stages}
        compiled = triton.compile(source, GPUTarget("cuda", chip.capability, 32), options)
        shared_bytes = compiled.metadata.shared.to_bytes(_SIZE_BYTES)
        if compiled.metadata.shared <= chip.shared_bytes:
            assert not compiled.metadata.global_scratch_size
            return shared_bytes + compiled.asm["cubin"]
    return shared_bytes
