"""Products of matrices and vectors."""

from __future__ import annotations

import functools
import math
import string
from typing import Any

from treadle.core.dispatch import apply
from treadle.core.tensor import Tensor, not_a_tensor
from treadle.ir.primitives import products, views
from treadle.ir.types import DTypeError, Shape, ShapeError, broadcast_shapes
from treadle.ops.arguments import check_tensors
from treadle.ops.declaration import attach, operation


def _product(x: Tensor, y: Tensor, spec: str) -> Tensor:
    return apply(products.matmul, (x, y), {"spec": spec})


@operation(autocast="narrow")
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """`[..., m, k] @ [..., k, n] -> [..., m, n]`. Batches broadcast; a vector has no `m` or `n`."""
    check_tensors("matmul", other)
    left, right = input._shape, other._shape
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ShapeError(f"matmul: shapes {list(left)} and {list(right)} cannot be multiplied.")
    if input.dtype.kind == "bool":
        raise DTypeError("matmul: expected numbers, but got bool.")
    if len(left) > 2 >= len(right):
        rows = views.reshape(input, shape=(math.prod(left[:-1]), left[-1]))
        return views.reshape(matmul(rows, other), shape=left[:-1] + right[1:])
    spec, new_left, new_right = _plan(left, right)
    x = input if new_left == left else views.reshape(input, shape=new_left)
    y = other if new_right == right else views.reshape(other, shape=new_right)
    return _product(x, y, spec)


@functools.lru_cache(1024)
def _plan(left: Shape, right: Shape) -> tuple[str, Shape, Shape]:
    """The spec of a product, and the shapes of its operands without the batches that stretch."""
    batch = broadcast_shapes("matmul", left[:-2], right[:-2])
    labels = string.ascii_uppercase[: len(batch)]

    def term(shape: Shape, matrix: str) -> tuple[str, Shape]:
        own = enumerate(shape[:-2], len(batch) - len(shape[:-2]))
        kept = [axis for axis, size in own if size == batch[axis]]
        return "".join(labels[i] for i in kept) + matrix, (*(batch[i] for i in kept), *shape[-2:])

    rows, columns = "m" * (len(left) > 1), "n" * (len(right) > 1)
    (first, left), (second, right) = term(left, rows + "k"), term(right, "k" + columns)
    return f"{first},{second}->{labels}{rows}{columns}", left, right


def _check_ranks(name: str, x: Tensor, y: Tensor, ranks: tuple[int, int]) -> None:
    if not isinstance(y, Tensor):
        raise not_a_tensor(name, y)
    if (len(x._shape), len(y._shape)) != ranks:
        raise ShapeError(
            f"{name}: expected {ranks[0]} and {ranks[1]} dimensions, but got shapes "
            f"{list(x._shape)} and {list(y._shape)}."
        )


@operation(autocast="narrow")
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of matrices (n, k) and (k, m)."""
    _check_ranks("mm", input, mat2, (2, 2))
    return _product(input, mat2, "mk,kn->mn")


@operation(autocast="narrow")
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of matrices (B, n, k) and (B, k, m)."""
    _check_ranks("bmm", input, mat2, (3, 3))
    return _product(input, mat2, "bmk,bkn->bmn")


@operation(autocast="narrow on cuda")
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix (n, k) and a vector (k,)."""
    _check_ranks("mv", input, vec, (2, 1))
    return _product(input, vec, "mk,k->m")


@operation(autocast="widen on cuda")
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """`sum(input * other)` of two vectors."""
    _check_ranks("dot", input, tensor, (1, 1))
    return _product(input, tensor, "k,k->")


@operation
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """`out[i, j] = input[i] * vec2[j]`"""
    _check_ranks("outer", input, vec2, (1, 1))
    return input.unsqueeze(1) * vec2


@operation(autocast="narrow")
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """`beta * input + alpha * mat1 @ mat2`. With `beta` zero, `input` is not read."""
    return _plus_product(input, mm(mat1, mat2), beta, alpha)


@operation(autocast="narrow")
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """As `addmm`, for batches of matrices."""
    return _plus_product(input, bmm(batch1, batch2), beta, alpha)


def _plus_product(x: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    scaled = product if alpha == 1 else product * alpha
    if beta == 0:
        return scaled
    fits = x._shape == product._shape[-len(x._shape) :]
    return scaled.add(x if fits else x.expand(product._shape), alpha=beta)


def _operator(self: Tensor, other: Any) -> Tensor:
    return matmul(self, other) if isinstance(other, Tensor) else NotImplemented


attach(_operator, "__matmul__")
