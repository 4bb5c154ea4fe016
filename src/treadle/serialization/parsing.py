"""Read the JSON in a file that may be damaged."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

#: NumPy allows no more.
MAX_DIMENSIONS = 64

_NOT_BRACKETS_OR_QUOTES = bytes(set(range(256)) - set(b'[]{}"'))


def parse_json(text: str, max_depth: int) -> Any:
    """Python's parser recurses in C: under a high recursion limit, deep nesting crashes it."""
    unescaped = text.encode(errors="replace").replace(rb"\\", b"").replace(rb"\"", b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_BRACKETS_OR_QUOTES), "S1")
    is_quote = marks == b'"'
    brackets = marks[~(is_quote | np.logical_xor.accumulate(is_quote))]
    steps = np.where((brackets == b"[") | (brackets == b"{"), np.int8(1), np.int8(-1))
    if steps.cumsum(dtype=np.int32).max(initial=0) > max_depth:
        raise ValueError(f"its JSON nests more than {max_depth} deep")
    return json.loads(text)


def as_sizes(numbers: Any) -> tuple[int, ...]:
    """A shape or a pair of offsets. These bounds keep their product quick to compute."""
    if type(numbers) is not list or len(numbers) > MAX_DIMENSIONS:
        raise ValueError(f"expected a list of up to {MAX_DIMENSIONS} sizes")
    if not all(type(number) is int and 0 <= number < 1 << 63 for number in numbers):
        raise ValueError("expected natural numbers under 2**63 as sizes")
    return tuple(numbers)
