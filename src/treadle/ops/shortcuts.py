"""Fast paths for the usual call of an elementwise operation, whose operands need no promotion.

A small operation takes under a microsecond, so each Python call on its way counts. Every other call
goes to the `general` form, which must give the same results.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.core.dispatch import binary, unary
from treadle.core.tensor import Tensor
from treadle.ir.primitives.pointwise import Elementwise

type Shortcut = Callable[[Callable[..., Any]], Callable[..., Any]]

#: Integers that each native dtype of a kind holds exactly.
_EXACT = {"float": range(-(1 << 24), 1 << 24), "signed": range(-128, 128), "unsigned": range(256)}


def of_one(op: Elementwise) -> Shortcut:
    """For an operation that is `op(input)` on the dtypes that `op` takes as they are."""
    native = op.native

    def before(general: Callable[..., Any]) -> Callable[..., Any]:
        def shortcut(input: Any, **options: Any) -> Any:
            if isinstance(input, Tensor) and input.dtype in native and not options:
                return unary(op, input)
            return general(input, **options)

        return shortcut

    return before


def of_two(op: Elementwise, *, swap: bool = False, numbers: bool = True) -> Shortcut:
    """For `op(input, other)` on two tensors of one dtype, or with `numbers` on one and a number."""
    exact: dict[Any, Any] = {dtype: _EXACT.get(dtype.kind, ()) for dtype in op.native}

    def before(general: Callable[..., Any]) -> Callable[..., Any]:
        def shortcut(input: Any, other: Any, **options: Any) -> Any:
            if isinstance(input, Tensor):
                dtype: Any = input.dtype
                second = other
            else:
                dtype, second = other.dtype if isinstance(other, Tensor) else None, input
            if dtype in exact and not options:
                if isinstance(second, Tensor):
                    is_plain = second.dtype is dtype
                elif second.__class__ is float:
                    is_plain = numbers and dtype.is_floating_point
                else:
                    is_plain = numbers and type(second) is int and second in exact[dtype]
                if is_plain:
                    return binary(op, other, input) if swap else binary(op, input, other)
            return general(input, other, **options)

        return shortcut

    return before
