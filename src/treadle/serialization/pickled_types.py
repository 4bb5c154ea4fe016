"""The names of Python and NumPy that a pickle may use, and what each builds."""

from __future__ import annotations

import math
import re
from collections import Counter, OrderedDict
from typing import Any

import numpy as np

from treadle.ir.types import Array
from treadle.serialization.errors import LoadError
from treadle.serialization.parsing import as_sizes
from treadle.serialization.unpickling import Name, Pending, Source

#: Numbers, strings and dates, but no objects or records.
_KIND = re.compile(r"[biufcSUMm]\d{1,9}")


def plain_names(source: Source) -> list[Name]:
    def sized(value: Any, *kinds: type) -> Any:
        if type(value) not in kinds:
            raise TypeError(f"expected a {kinds[0].__name__}, but got a {type(value).__name__}")
        source.spend(len(value))
        return value

    def as_bytes(data: Any = b"", encoding: str = "latin1") -> bytes:
        """Before protocol 3, bytes are pickled as text."""
        if encoding not in ("latin1", "latin-1"):
            raise ValueError("expected bytes as Latin-1")
        data = sized(data, bytes, bytearray, str)
        return data.encode("latin1") if isinstance(data, str) else bytes(data)

    def members(items: Any = ()) -> list[Any]:
        return [source.key(item) for item in sized(items, list, tuple)]

    def array(data: Any, dtype: Any, shape: Any, order: Any) -> Array:
        sizes, data = as_sizes(list(sized(shape, tuple))), as_bytes(data)
        if not isinstance(dtype, np.dtype) or len(data) != math.prod(sizes) * dtype.itemsize:
            raise ValueError("an array does not fit its shape and dtype")
        if (
            dtype.kind == "U"
            and np.frombuffer(data, f"{dtype.byteorder}u4").max(initial=0) > 0x10FFFF
        ):
            raise ValueError("an array of strings holds no Unicode")
        flat = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
        return flat.reshape(sizes, order="F" if order in (True, "F") else "C")

    def reconstruct(*_: Any) -> Pending:
        return Pending(lambda state: array(state[4], state[2], state[1], state[3]))

    def from_buffer(*parts: Any) -> Pending:
        return Pending(lambda state: array(*state), parts)

    def scalar(*parts: Any) -> Pending:
        return Pending(lambda state: array(state[1], state[0], (), "C")[()], parts)

    return [
        Name(
            "collections.OrderedDict", lambda x=(): OrderedDict(source.pairs(sized(x, list, tuple)))
        ),
        Name("collections.Counter", lambda x: Counter(source.pairs(sized(x, dict).items()))),
        Name("builtins.set", lambda *x: set(members(*x))),
        Name("builtins.frozenset", lambda *x: frozenset(members(*x))),
        Name("builtins.complex", lambda real, imag: complex(real + 0.0, imag + 0.0)),
        Name("builtins.bytes", as_bytes),
        Name("builtins.bytearray", lambda *x: bytearray(as_bytes(*x))),
        Name("_codecs.encode", as_bytes),
        Name("numpy.ndarray"),
        Name("numpy.dtype", _numpy_dtype),
        Name("numpy._core.multiarray._reconstruct", reconstruct),
        Name("numpy._core.multiarray.scalar", scalar),
        Name("numpy._core.numeric._frombuffer", from_buffer),
    ]


def _numpy_dtype(code: str, *_: Any) -> Pending:
    if not _KIND.fullmatch(code):
        raise LoadError(f"holds a NumPy array of objects or records ({code!r}), which is refused.")

    def make(state: Any) -> np.dtype[Any]:
        unit = ""
        if code[0] in "Mm":
            name, count = state[8][1][:2]
            unit = f"[{count:d}{name.decode()}]"
        if state[1] not in ("<", ">", "|") or not re.fullmatch(r"(\[\w+\])?", unit):
            raise ValueError("a dtype is not valid")
        return np.dtype(state[1] + code + unit)

    return Pending(make)
