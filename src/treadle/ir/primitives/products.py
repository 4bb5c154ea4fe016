"""The matrix product, with any batch and contracting axes."""

from __future__ import annotations

import functools
import string
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.ir.op import Batch, Operand, Primitive
from treadle.ir.types import Array, DTypeError, ShapeError, TensorType, Typed

#: Up to this many elements in each operand, BLAS beats a kernel of ours and wakes no threads.
_FEW = 256


def terms(spec: str) -> list[str]:
    """The labels of the left operand, the right operand and the result."""
    return spec.replace("->", ",").split(",")


def batch_labels(count: int) -> str:
    """Labels for the leading dimensions of a product, which leave the lower case free."""
    return "".join(chr(ord("A") + axis) for axis in range(count))


def free_label(spec: str) -> str:
    return next(label for label in reversed(string.ascii_letters) if label not in spec)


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
def _by_blas(spec: str) -> Callable[[Array, Array], Array] | None:
    """`spec` as a call of BLAS, if it multiplies vectors, matrices or stacks of matrices."""
    left, right, result = terms(spec)
    summed = [label for label in left if label not in result]
    stack = left[:-2]
    if len(summed) != 1 or right[:-2] != stack or summed[0] in stack:
        return None
    if result != (left + right[len(stack) :]).replace(summed[0], ""):
        return None
    multiply: Any = np.matmul if stack else np.ndarray.dot
    turn_left, turn_right = left[-1] != summed[0], right[len(stack)] != summed[0]
    return lambda x, y: multiply(x.mT if turn_left else x, y.mT if turn_right else y)


def _product(xp: Any, x: Array, y: Array, *, spec: str) -> Array:
    # To `dot`, one element is a scale, and a scale of zero makes zeros even of NaN.
    if 1 < x.size <= _FEW >= y.size > 1 and xp is np and (multiply := _by_blas(spec)):
        return multiply(x, y)
    # Without `optimize` einsum calls no BLAS, whose threads would fight ours for the cores.
    return xp.einsum(spec, x, y)


def _product_batch(batch: Batch, x: Operand, y: Operand, *, spec: str) -> Operand:
    label, (left, right, result) = free_label(spec), terms(spec)
    first, second = (label * has for has in batch.has)
    return matmul(x, y, spec=f"{first}{left},{second}{right}->{label}{result}")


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
    batch=_product_batch,
    direct=_FEW,
)
