"""The matrix product, with any batch and contracting axes."""

from __future__ import annotations

import functools
from typing import Any

from treadle.ir.op import Primitive
from treadle.ir.types import Array, DTypeError, ShapeError, TensorType, Typed

#: Up to this many elements in each operand, BLAS beats a kernel of ours and wakes no threads.
_FEW = 256


def terms(spec: str) -> list[str]:
    """The labels of the left operand, the right operand and the result."""
    return spec.replace("->", ",").split(",")


def _product_type(x: Typed, y: Typed, *, spec: str) -> TensorType:
    if x.dtype is not y.dtype:
        raise DTypeError(
            f"matmul: expected operands of one dtype, but got {x.dtype.name} and {y.dtype.name}."
        )
    left, right, result = terms(spec)
    sizes = dict(zip(left, x.shape, strict=True))
    for label, size in zip(right, y.shape, strict=True):
        if sizes.setdefault(label, size) != size:
            raise ShapeError(
                f"matmul: shapes {list(x.shape)} and {list(y.shape)} cannot be multiplied: "
                f"{sizes[label]} does not match {size}."
            )
    return TensorType(tuple(sizes[label] for label in result), x.dtype)


@functools.lru_cache(1024)
def _as_dot(spec: str) -> tuple[bool, bool] | None:
    """If `dot` computes `spec`, whether each operand has to be transposed for it."""
    left, right, result = terms(spec)
    shared = [label for label in left if label in right]
    if len(shared) != 1 or max(len(left), len(right)) > 2:
        return None
    if result != (left + right).replace(shared[0], ""):
        return None
    return left[-1] != shared[0], right[0] != shared[0]


def _product(xp: Any, x: Array, y: Array, *, spec: str) -> Array:
    turns = _as_dot(spec)
    # To `dot`, one element is a scale, and a scale of zero makes zeros even of NaN.
    if turns and 1 < x.size <= _FEW >= y.size > 1:
        return (x.T if turns[0] else x).dot(y.T if turns[1] else y)
    # Without `optimize` einsum calls no BLAS, whose threads would fight ours for the cores.
    return xp.einsum(spec, x, y)


#: `spec` is in the notation of einsum, as in "mk,nk->mn". A label stands at most once in a term,
#: and in at least two of the three terms. Sizes do not broadcast. 16-bit floats sum in float32.
matmul: Primitive = Primitive(
    "matmul",
    reference=_product,
    infer=_product_type,
    vjp=(
        lambda grad, y, spec: matmul(grad, y, spec="{2},{1}->{0}".format(*terms(spec))),
        lambda grad, x, spec: matmul(grad, x, spec="{2},{0}->{1}".format(*terms(spec))),
    ),
    direct=_FEW,
)
