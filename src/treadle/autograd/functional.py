"""Jacobians and Hessians, at one backward pass for each row or for all, and products with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from treadle.autograd.differentiate import grad
from treadle.autograd.grad_mode import enable_grad, set_grad_enabled
from treadle.core.engine import backpropagate
from treadle.core.missing import lacking as _lacking
from treadle.core.tensor import Tensor
from treadle.ops.creation import arange
from treadle.ops.joining import stack

__all__ = ["hessian", "jacobian", "vjp"]


def jacobian(
    func: Callable[..., Any],
    inputs: Tensor | tuple[Tensor, ...],
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """`J[i][j]` is d output `i` / d input `j`, with the shape of the output and then the input's.

    The index `i` or `j` is left out where there is one tensor in place of a tuple.

    Args:
        strict: raise if an output does not depend on an input, in place of giving zeros.
        vectorize: compute all rows at once, by `func.jacrev`, or all columns by `func.jacfwd` if
            `strategy` is "forward-mode".
    """
    if strategy not in ("reverse-mode", "forward-mode"):
        raise ValueError(f"jacobian: expected 'reverse-mode' or 'forward-mode', not {strategy!r}.")
    if vectorize and strict:
        raise RuntimeError("jacobian: strict=True needs vectorize=False.")
    if vectorize:
        return _at_once(func, inputs, create_graph, strategy == "forward-mode")
    if strategy == "forward-mode":
        raise NotImplementedError("jacobian: strategy='forward-mode' needs vectorize=True.")
    with enable_grad():
        xs = [_variable(x, create_graph) for x in _as_tensors("jacobian", "input", inputs)]
        outputs = func(*xs)
    table = []
    for i, y in enumerate(_as_tensors("jacobian", "output", outputs)):
        blocks = blocks_of(y, xs, create_graph)
        for j, x in enumerate(xs):
            if blocks[j] is None and strict and y.numel():
                raise RuntimeError(
                    f"jacobian: output {i} ignores input {j}. Pass strict=False to get zeros."
                )
            if blocks[j] is None:
                blocks[j] = x.new_zeros((*y.shape, *x.shape))
        table.append(blocks[0] if isinstance(inputs, Tensor) else tuple(blocks))
    return table[0] if isinstance(outputs, Tensor) else tuple(table)


def _at_once(func: Callable[..., Any], inputs: Any, create_graph: bool, forward: bool) -> Any:
    from treadle.transforms.derivatives import jacfwd, jacrev  # they are built on this package

    def of_tensors(*xs: Tensor) -> Any:
        ys = func(*xs)
        return ys if isinstance(ys, Tensor) else tuple(_as_tensors("jacobian", "output", ys))

    xs = _as_tensors("jacobian", "input", inputs)
    argnums = 0 if isinstance(inputs, Tensor) else tuple(range(len(xs)))
    with set_grad_enabled(create_graph):
        if forward:
            return jacfwd(of_tensors, argnums, randomness="same")(*xs)
        return jacrev(of_tensors, argnums)(*xs)


def hessian(
    func: Callable[..., Tensor],
    inputs: Tensor | tuple[Tensor, ...],
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The Jacobian of the gradient of `func`, which must return a tensor with one element."""

    def scalar(*xs: Tensor) -> Tensor:
        y = func(*xs)
        if not isinstance(y, Tensor) or y.numel() != 1:
            got = f"shape {list(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
            raise RuntimeError(f"hessian: expected func to return one element, but got {got}.")
        return y.reshape(())

    def gradient(*xs: Tensor) -> Any:
        return jacobian(scalar, xs[0] if isinstance(inputs, Tensor) else xs, True, strict)

    return jacobian(gradient, inputs, create_graph, strict, vectorize, outer_jacobian_strategy)


def vjp(
    func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False
) -> tuple[Any, Any]:
    """`func(*inputs)`, and the product of `v` with its Jacobian for each input."""
    with enable_grad():
        xs = [_variable(x, create_graph) for x in _as_tensors("vjp", "input", inputs)]
        output = func(*xs)
        ys = _as_tensors("vjp", "output", output)
        seeds = [y.new_ones(y.shape) for y in ys] if v is None else _as_tensors("vjp", "v", v)
        pairs = [(y, seed) for y, seed in zip(ys, seeds, strict=True) if y.requires_grad]
        grads = grad(
            [y for y, _ in pairs],
            xs,
            [seed for _, seed in pairs],
            create_graph=create_graph,
            materialize_grads=True,
        )
    values = tuple(y if create_graph else y.detach() for y in ys)
    return (
        values[0] if isinstance(output, Tensor) else values,
        grads[0] if isinstance(inputs, Tensor) else grads,
    )


def _as_tensors(name: str, role: str, value: Any) -> Sequence[Tensor]:
    values = value if isinstance(value, tuple | list) else (value,)
    for i, x in enumerate(values):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name}: expected {role} {i} to be a tensor, not {type(x).__name__}.")
    return values


def _variable(x: Tensor, keep_history: bool) -> Tensor:
    return x.view_as(x) if keep_history and x.requires_grad else x.detach().requires_grad_()


def blocks_of(y: Tensor, xs: Sequence[Tensor], create_graph: bool = False) -> list[Any]:
    """The Jacobian of `y` for each of `xs`, or None where `y` does not depend on it."""
    if not y.requires_grad:
        return [None] * len(xs)
    positions = arange(y.numel(), device=y.device).reshape(y.shape)
    rows = [
        backpropagate(
            [(y, (positions == i).to(y.dtype))], xs, retain_graph=True, create_graph=create_graph
        )
        for i in range(y.numel())
    ]
    with set_grad_enabled(create_graph):
        return [
            stack([row[x] for row in rows]).reshape((*y.shape, *x.shape))
            if rows and x in rows[0]
            else None
            for x in xs
        ]


if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
