"""Products of matrices and vectors."""

from __future__ import annotations

import functools
import math
import string
from typing import Any

from treadle.core.composite import composite
from treadle.core.dispatch import apply
from treadle.core.tensor import Tensor, not_a_tensor
from treadle.ir.primitives import products, views
from treadle.ir.types import DTypeError, Shape, ShapeError, broadcast_shapes
from treadle.ops.arguments import as_axis, as_ints, as_shape, check_tensors
from treadle.ops.declaration import attach, function, operation
from treadle.ops.einsum import einsum
from treadle.ops.promotion import in_one_dtype, to_dtype, widened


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


@operation(aliases=("ger",))
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """`out[i, j] = input[i] * vec2[j]`"""
    _check_ranks("outer", input, vec2, (1, 1))
    return input.unsqueeze(1) * vec2


@operation(in_place=True, autocast="narrow")
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """`beta * input + alpha * mat1 @ mat2`. With `beta` zero, `input` is not read."""
    return _plus_product(input, mm(mat1, mat2), beta, alpha)


@operation(in_place=True, autocast="narrow")
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """As `addmm`, for batches of matrices."""
    return _plus_product(input, bmm(batch1, batch2), beta, alpha)


@operation(in_place=True, autocast="narrow")
def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """As `addmm`, with the sum of the products of two batches."""
    check_tensors("addbmm", batch1)
    _check_ranks("addbmm", batch1, batch2, (3, 3))
    return _plus_product(input, _product(batch1, batch2, "bmk,bkn->mn"), beta, alpha)


@operation(in_place=True, autocast="narrow on cuda")
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """As `addmm`, with the product of a matrix and a vector."""
    return _plus_product(input, mv(mat, vec), beta, alpha)


@operation(in_place=True, autocast="narrow on cuda")
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """As `addmm`, with the outer product of two vectors."""
    return _plus_product(input, outer(vec1, vec2), beta, alpha)


def _plus_product(x: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    scaled = product if alpha == 1 else product * alpha
    if beta == 0:
        return scaled
    fits = x._shape == product._shape[-len(x._shape) :]
    return scaled.add(x if fits else x.expand(product._shape), alpha=beta)


@operation(autocast="widen on cuda")
def vdot(input: Tensor, other: Tensor) -> Tensor:
    """`dot`, with the conjugate of `input`."""
    return dot(input.conj(), other)


@function
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    """Multiply, and sum over pairs of dimensions. The others of `a` come before those of `b`.

    `dims` is two lists of dimensions, or a number: of the last of `a` and the first of `b`.
    """
    check_tensors("tensordot", b)
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    if isinstance(dims, tuple | list) and len(dims) == 2:
        left, right = as_ints("tensordot", dims[:1]), as_ints("tensordot", dims[1:])
    else:
        (count,) = as_shape("tensordot", (dims,))
        left, right = tuple(range(-count, 0)), tuple(range(count))
    return einsum(_equation(len(a._shape), len(b._shape), left, right), a, b)


@functools.lru_cache(1024)
def _equation(first: int, second: int, left: Shape, right: Shape) -> str:
    pairs = {
        as_axis("tensordot", j, second): as_axis("tensordot", i, first)
        for i, j in zip(left, right, strict=False)
    }
    if not len(left) == len(right) == len(set(pairs.values())) <= min(first, second):
        raise ShapeError(f"tensordot: cannot pair the dimensions {list(left)} with {list(right)}.")
    a = string.ascii_letters[:first]
    b = "".join([string.ascii_letters[pairs.get(j, first + j)] for j in range(second)])
    return f"{a},{b}->{''.join([label for label in a + b if (label in a) != (label in b)])}"


@operation
def inner(input: Tensor, other: Tensor) -> Tensor:
    """Multiply, and sum over the last dimension of both."""
    check_tensors("inner", other)
    if not input._shape or not other._shape:
        return input * other
    if input._shape[-1] != other._shape[-1]:
        raise ShapeError(
            f"inner: shapes {list(input._shape)} and {list(other._shape)} end in different sizes."
        )
    return tensordot(input, other, ((-1,), (-1,)))


@operation
def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a block `input[i, j] * other` for each element of `input`."""
    check_tensors("kron", other)
    return _kron(input, other)


@composite()
def _kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(len(input._shape), len(other._shape))
    left, right = ((1,) * (rank - len(x._shape)) + x._shape for x in (input, other))
    outside = input.view(tuple([n for size in left for n in (size, 1)]))
    inside = other.view(tuple([n for size in right for n in (1, size)]))
    return (outside * inside).view(tuple([m * n for m, n in zip(left, right, strict=True)]))


@composite(
    vjp=(
        lambda grad, y, axis: y.conj().cross(grad, axis),
        lambda grad, x, axis: grad.cross(x.conj(), axis),
    )
)
def _cross(x: Tensor, y: Tensor, *, axis: int) -> Tensor:
    a, b = widened(x).unbind(axis), widened(y).unbind(axis)
    parts = [a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)]
    return to_dtype(views.stack(*parts, axis=axis), x.dtype)


@operation
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product of vectors along `dim`, by default the first dimension of size 3."""
    x, y = in_one_dtype("cross", (input, other))
    if dim is None:
        dim = x._shape.index(3) if 3 in x._shape else -1
    axis = as_axis("cross", dim, len(x._shape))
    if len(x._shape) != len(y._shape) or not x._shape or not x._shape[axis] == y._shape[axis] == 3:
        raise ShapeError(
            f"cross: expected one rank, and size 3 in dimension {dim}, but got shapes "
            f"{list(x._shape)} and {list(y._shape)}."
        )
    return _cross(x, y, axis=axis)


@function
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """A row of the powers `N - 1` down to 0, or up if `increasing`, for each element of `x`."""
    if len(x._shape) != 1:
        raise ShapeError(f"vander: expected a vector, but got shape {list(x._shape)}.")
    (count,) = x._shape if N is None else as_shape("vander", (N,))
    factors = x.unsqueeze(1).repeat(1, count)
    factors[:, :1] = 1
    return factors.cumprod(1) if increasing else factors.cumprod(1).flip(1)


def _operator(self: Tensor, other: Any) -> Tensor:
    return matmul(self, other) if isinstance(other, Tensor) else NotImplemented


attach(_operator, "__matmul__")
