"""The matrix product, with any batch and contracting axes."""

from __future__ import annotations

from treadle.ir.op import Primitive
from treadle.ir.types import DTypeError, ShapeError, TensorType, Typed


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


#: `spec` is in the notation of einsum, as in "mk,nk->mn". A label stands at most once in a term,
#: and in at least two of the three terms. Sizes do not broadcast. 16-bit floats sum in float32.
matmul: Primitive = Primitive(
    "matmul",
    # Without `optimize` einsum calls no BLAS, whose threads would fight ours for the cores.
    reference=lambda xp, x, y, *, spec: xp.einsum(spec, x, y),
    infer=_product_type,
    vjp=(
        lambda grad, y, spec: matmul(grad, y, spec="{2},{1}->{0}".format(*terms(spec))),
        lambda grad, x, spec: matmul(grad, x, spec="{2},{0}->{1}".format(*terms(spec))),
    ),
    direct=256,
)
