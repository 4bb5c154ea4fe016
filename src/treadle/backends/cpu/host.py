"""Run a primitive that has no kernel, on the memory of a program."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np

from treadle.backends.cpu.linker import Entries
from treadle.compiler.plan import Home, HostCall
from treadle.ir.interpreter import run_reference
from treadle.ir.lengths import is_counted
from treadle.ir.substitution import evaluate, formula, has_symbols
from treadle.ir.symbolic import Symbols
from treadle.ir.types import Array


@final
class Views:
    """Shows `homes` as arrays, given the sizes of the symbols with the first `counts` counted."""

    def __init__(
        self, homes: Sequence[Home], entries: Entries, symbols: Symbols | None, counts: int
    ) -> None:
        self._places = [(h.buffer, len(h.layout.shape), *entries.locate(h.buffer)) for h in homes]
        numbers = []
        for buffer, (shape, strides, offset) in homes:
            numbers += [*shape, *(n * buffer.dtype.itemsize for n in (*strides, offset))]
        self._numbers: Callable[..., list[int]] = (
            formula(numbers, symbols, counts) if symbols else lambda: numbers
        )

    def __call__(self, arrays: Sequence[Array], sizes: Sequence[int]) -> list[Array]:
        views, numbers = [], iter(self._numbers(*sizes))
        for buffer, rank, entry, start in self._places:
            shape, strides = (tuple(itertools.islice(numbers, rank)) for _ in range(2))
            start, dtype = start + next(numbers), buffer.dtype.numpy
            assert entry is not None
            if 0 in shape:
                views.append(np.empty(shape, dtype))
            elif arrays[entry].flags.c_contiguous:
                views.append(np.ndarray(shape, dtype, arrays[entry], start, strides))
            else:  # an input with gaps, which NumPy does not take for a buffer
                memory = (ctypes.c_char * dtype.itemsize).from_address(
                    arrays[entry].ctypes.data + start
                )
                first = np.frombuffer(memoryview(memory), dtype)
                views.append(np.lib.stride_tricks.as_strided(first, shape, strides))
        return views


@final
class Caller:
    """A host call, before which `counts` lengths have been counted."""

    def __init__(
        self, call: HostCall, entries: Entries, symbols: Symbols | None, counts: int
    ) -> None:
        self.node = node = call.node
        self._symbols = symbols
        #: The length that it counts, if any: see `treadle.ir.primitives.counting`.
        self.symbol: Any = count if is_counted(count := node.params.get("count")) else None
        if self.symbol is not None:
            self._axis = [size is count for size in node.outputs[0].shape].index(True)
        self._varies = has_symbols([x for x in node.params.values() if x is not self.symbol])
        self._operands = Views(call.operands, entries, symbols, counts)
        self._results = Views(call.results, entries, symbols, counts + (self.symbol is not None))

    def compute(self, arrays: Sequence[Array], sizes: Sequence[int]) -> list[Array]:
        node = self.node
        params = (
            evaluate(node.params, self._symbols, sizes)
            if self._symbols and self._varies
            else node.params
        )
        return run_reference(np, node.op, self._operands(arrays, sizes), params, node.outputs)

    def count_in(self, results: Sequence[Array]) -> int:
        count: int = results[0].shape[self._axis]
        return count

    def store(
        self, results: Sequence[Array], arrays: Sequence[Array], sizes: Sequence[int]
    ) -> None:
        for view, result in zip(self._results(arrays, sizes), results, strict=True):
            view[...] = result
