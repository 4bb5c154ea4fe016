"""Instruction sets, as far as the emitters need to know them."""

from __future__ import annotations

import functools
from typing import NamedTuple

import llvmlite.binding as llvm

from treadle.ir.dtypes import DType, bfloat16

#: Each row of a tile takes a general register for its address.
_MOST_ROWS = 12
#: With more, LLVM spills on some cores, as it loads the next rows ahead of their turn.
_MOST_NEON_SUMS = 25


class Isa(NamedTuple):
    name: str
    vector_bytes: int
    registers: int
    triple: str
    cpu: str
    features: str = ""

    @property
    def is_avx512(self) -> bool:
        """Then masks cost nothing, and one instruction multiplies by a power of two."""
        return self.vector_bytes == 64

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_jit_link(self) -> bool:
        """Whether llvmlite offers LLVM's newer linker."""
        return "windows" not in self.triple

    @property
    def tile_vectors(self) -> int:
        """How many vectors wide a product's register tile is, given enough columns."""
        return self.registers // 8

    def tile_rows(self, vectors: int) -> int:
        """The most rows of a tile that is so many vectors wide."""
        rows = min(_MOST_ROWS, (self.registers - 1) // vectors - 1)
        return rows if self.is_x86 else min(rows, _MOST_NEON_SUMS // vectors)

    def multiplies_pairs(self, dtype: DType) -> bool:
        """Whether one instruction adds two products of `dtype` to each float32 lane."""
        return dtype is bfloat16 and self.is_avx512 and "+avx512bf16" in self.features

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


AVX2 = Isa("AVX2", 32, 16, "x86_64-unknown-linux-gnu", "x86-64-v3")
NEON = Isa("NEON", 16, 32, "aarch64-unknown-linux-gnu", "generic", "+neon")


@functools.cache
def host() -> Isa:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if "windows" in triple:  # its calling convention, in objects that need no unwind tables
        triple += "-elf"
    if not triple.startswith("x86_64"):
        shape = NEON[:3]
    elif features["avx512bw"] and features["avx512vl"]:
        shape = ("AVX-512", 64, 32)
    else:
        shape = AVX2[:3] if features["avx2"] else ("SSE", 16, 16)
    return Isa(*shape, triple, llvm.get_host_cpu_name(), features.flatten())
