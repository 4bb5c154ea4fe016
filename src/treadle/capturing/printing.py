"""`treadle.print`."""

from __future__ import annotations

import builtins
from typing import Any, NamedTuple, TextIO

import numpy as np

from treadle.backends.cpu import CPU
from treadle.capturing import trees
from treadle.capturing.tracing.floats import Number
from treadle.core.dispatch import apply
from treadle.core.fused import number
from treadle.core.mode import mode
from treadle.core.tensor import Tensor, wrap
from treadle.ir.dtypes import DType, float64, int64
from treadle.ir.primitives.control import callback
from treadle.ir.symbolic import Symbolic
from treadle.ir.types import Array

#: Marks where a value goes in the text. No encoding can write a lone surrogate, so no text has one.
_GAP = "\udbff"
#: The numbers that may differ in each replay.
_STAND_INS: dict[type, DType] = {Number: float64, Symbolic: int64}


class _Gap:
    def __repr__(self) -> str:
        return _GAP


class _Line(NamedTuple):
    #: The text before, between and after the values.
    pieces: tuple[str, ...]
    #: The dtype of each value that is a tensor, or None for a number.
    dtypes: tuple[DType | None, ...]
    file: TextIO | None
    flush: bool


def print(
    *values: object,
    sep: str = " ",
    end: str = "\n",
    file: TextIO | None = None,
    flush: bool = False,
) -> None:
    """Like the built-in, but inside a captured function it prints on every replay.

    Tensors, also those inside tuples, lists and dicts, appear without their history. Pass them as
    they are: in an f-string they have no values yet.
    """
    if mode.trace is None:
        detached = trees.mapped(lambda x: x.detach() if isinstance(x, Tensor) else x, values)
        builtins.print(*detached, sep=sep, end=end, file=file, flush=flush)
        return
    operands: list[Tensor] = []
    dtypes: list[DType | None] = []

    def leave_gap(x: Any) -> object:
        if not isinstance(x, Tensor) and type(x) not in _STAND_INS:
            return x
        operands.append(x if isinstance(x, Tensor) else number(x, _STAND_INS[type(x)]))
        dtypes.append(x.dtype if isinstance(x, Tensor) else None)
        return _Gap()

    text = sep.join(map(str, trees.mapped(leave_gap, values))) + end
    line = _Line(tuple(text.split(_GAP)), tuple(dtypes), file, flush)
    apply(callback, operands, {"function": _write, "details": line})


def _write(line: _Line, *arrays: Array) -> None:
    shown = [
        array.item() if dtype is None else wrap(_on_host(array).astype(dtype.numpy), CPU)
        for array, dtype in zip(arrays, line.dtypes, strict=True)
    ]
    text = "".join(f"{piece}{x!r}" for piece, x in zip(line.pieces, shown, strict=False))
    builtins.print(text, end=line.pieces[-1], file=line.file, flush=line.flush)


def _on_host(array: Array) -> Array:
    return array if isinstance(array, np.ndarray) else array.get()
