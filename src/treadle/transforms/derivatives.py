"""Gradients, Jacobians and their products, as functions of functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from treadle.core.tensor import Tensor
from treadle.ir.types import DTypeError, ShapeError
from treadle.ops.creation import arange, ones_like
from treadle.transforms.linearization import Linearization
from treadle.transforms.mapping import Randomness, check_settings, vmap
from treadle.transforms.nests import matched, named_after, outline, rebuilt

type Argnums = int | tuple[int, ...]


def _chosen(
    name: str, func: Callable[..., Any], argnums: Argnums, args: Sequence[Any], kwargs: Any
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`func` as a function of just the arguments at `argnums`, and those."""
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    are_valid = all(isinstance(i, int) and -len(args) <= i < len(args) for i in numbers)
    positions = [i % len(args) for i in numbers] if are_valid else []
    if not positions or len(set(positions)) < len(positions):
        raise RuntimeError(
            f"{name}: expected argnums to name some of the {len(args)} positional arguments, each "
            f"once, but got {argnums!r}."
        )

    def partial(*chosen: Any) -> Any:
        given = dict(zip(positions, chosen, strict=True))
        return func(*[given.get(i, x) for i, x in enumerate(args)], **kwargs)

    return partial, tuple([args[i] for i in positions])


def _by_argument(argnums: Argnums, primals: tuple[Any, ...], leaves: Sequence[Any]) -> Any:
    nest = rebuilt(primals, leaves)
    return nest if isinstance(argnums, tuple) else nest[0]


def _vectors(name: str, role: str, like: Any, tensors: Sequence[Tensor], nest: Any) -> list[Tensor]:
    """The leaves of `nest`, which must be nested and shaped as `like`, whose own are `tensors`."""
    found = matched(like, nest)
    pairs = zip(found or (), tensors, strict=False)
    if found is None or not all(isinstance(v, Tensor) and v._shape == x._shape for v, x in pairs):
        raise ShapeError(f"{name}: expected {role} like {outline(like)}, but got {outline(nest)}.")
    return found


def _with_value(
    name: str, func: Any, argnums: Argnums, has_aux: bool, args: Any, kwargs: Any
) -> Any:
    partial, primals = _chosen(name, func, argnums, args, kwargs)
    point = Linearization(name, partial, primals, has_aux, for_batches=False)
    value = point.result
    if not isinstance(value, Tensor) or value._shape or value.dtype.is_complex:
        got = (
            f"{value.dtype.name} of shape {list(value._shape)}"
            if isinstance(value, Tensor)
            else "several"
        )
        raise RuntimeError(
            f"{name}: expected the function to return one real tensor without dimensions, but got "
            f"{got}. Use has_aux=True for further results, or jacrev for a Jacobian."
        )
    grads = _by_argument(argnums, primals, point.pull([ones_like(value)]))
    return grads, (value, point.aux) if has_aux else value


def grad_and_value(
    func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `grad`, but it gives `(gradient, value)`, or with `has_aux` `(gradient, (value, aux))`."""

    def both(*args: Any, **kwargs: Any) -> Any:
        return _with_value("grad_and_value", func, argnums, has_aux, args, kwargs)

    return named_after("grad_and_value", func, both)


def grad(
    func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives the gradient of `func`, which returns a tensor without dimensions.

    Args:
        argnums: the argument to differentiate, or a tuple of them. Each may be a nest of tensors.
        has_aux: `func` returns `(value, aux)`, and the result is `(gradient, aux)`.
    """

    def gradient(*args: Any, **kwargs: Any) -> Any:
        grads, value = _with_value("grad", func, argnums, has_aux, args, kwargs)
        return (grads, value[1]) if has_aux else grads

    return named_after("grad", func, gradient)


def vjp(func: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(func(*primals), pullback)`, and `aux` if `has_aux`.

    `pullback(cotangents)` takes a tensor for each result, and gives a gradient for each primal.
    It may be called any number of times.
    """
    point = Linearization("vjp", func, primals, has_aux)
    result = point.result

    def pullback(
        cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None
    ) -> Any:
        seeds = _vectors("vjp", "cotangents", result, point.outputs, cotangents)
        return rebuilt(primals, point.pull(seeds, create_graph))

    return (result, pullback, point.aux) if has_aux else (result, pullback)


def jvp(
    func: Callable[..., Any],
    primals: tuple[Any, ...],
    tangents: tuple[Any, ...],
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """`func(*primals)` and its derivative in the direction `tangents`, and `aux` if `has_aux`.

    With `strict` a result that does not depend on the primals raises, in place of getting zeros.
    """
    if not isinstance(primals, tuple) or not primals:
        got = "none" if isinstance(primals, tuple) else type(primals).__name__
        raise RuntimeError(f"jvp: expected a tuple of primals, as in (x,), but got {got}.")
    point = Linearization("jvp", func, primals, has_aux)
    pushed = point.push(_vectors("jvp", "tangents", primals, point.inputs, tangents), strict)
    result = point.result
    return (result, rebuilt(result, pushed), *([point.aux] if has_aux else []))


def _real(point: Linearization) -> Linearization:
    if any(x.dtype.is_complex for x in (*point.inputs, *point.outputs)):
        raise DTypeError(f"{point.name}: expected real arguments and results. Use view_as_real.")
    return point


def _for_each_element(
    product: Callable[[list[Tensor | None]], list[Tensor]],
    tensors: Sequence[Tensor],
    index: int,
    randomness: Randomness = "same",
    chunk_size: int | None = None,
) -> list[Tensor]:
    """`product` of each unit vector of `tensors[index]`, stacked."""
    x = tensors[index]
    count = math.prod(x._shape)

    def of_element(number: Tensor) -> list[Tensor]:
        unit = (arange(count, device=x.device) == number).to(x.dtype).reshape(x._shape)
        return product([unit if i == index else None for i in range(len(tensors))])

    numbers = arange(count, device=x.device)
    if count == 1:
        return [y.unsqueeze(0) for y in of_element(numbers[0])]
    stacks: list[Tensor] = vmap(of_element, 0, 0, randomness, chunk_size=chunk_size)(numbers)
    return stacks


def _jacobian(
    point: Linearization,
    argnums: Argnums,
    primals: tuple[Any, ...],
    has_aux: bool,
    block: Callable[[int, int], Tensor],
) -> Any:
    """For each result and within that for each argument, `block(i, j)` in their two shapes."""
    rows = [
        [block(i, j).reshape((*y._shape, *x._shape)) for j, x in enumerate(point.inputs)]
        for i, y in enumerate(point.outputs)
    ]
    nest = rebuilt(point.result, [_by_argument(argnums, primals, row) for row in rows])
    return (nest, point.aux) if has_aux else nest


def jacrev(
    func: Callable[..., Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """The function that gives the Jacobian of `func`, by one backward pass for all of its rows.

    It is nested as the results, and within that as the arguments. Each block has the shape of a
    result and then that of an argument. `chunk_size` bounds the rows that are computed at a time.
    """
    check_settings("jacrev", chunk_size=chunk_size)

    def jacobian(*args: Any, **kwargs: Any) -> Any:
        partial, primals = _chosen("jacrev", func, argnums, args, kwargs)
        point = _real(Linearization("jacrev", partial, primals, has_aux))
        rows = [
            _for_each_element(point.pull, point.outputs, i, chunk_size=chunk_size)
            for i in range(len(point.outputs))
        ]
        return _jacobian(point, argnums, primals, has_aux, lambda i, j: rows[i][j])

    return named_after("jacrev", func, jacobian)


def jacfwd(
    func: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: Randomness = "error",
) -> Callable[..., Any]:
    """As `jacrev`, by one forward pass for all columns, which is cheaper if those are the fewer."""
    check_settings("jacfwd", randomness)

    def jacobian(*args: Any, **kwargs: Any) -> Any:
        partial, primals = _chosen("jacfwd", func, argnums, args, kwargs)
        is_refusing = randomness == "error"
        point = _real(Linearization("jacfwd", partial, primals, has_aux, refuses_draws=is_refusing))
        _ = point.transpose  # once, and outside of the traces of the columns

        def push(tangents: list[Tensor | None]) -> list[Tensor]:
            if randomness == "different":
                return Linearization("jacfwd", partial, primals, has_aux).push(tangents)
            return point.push(tangents)

        draws: Randomness = "different" if randomness == "different" else "same"
        columns = [
            _for_each_element(push, point.inputs, j, draws) for j in range(len(point.inputs))
        ]
        return _jacobian(
            point, argnums, primals, has_aux, lambda i, j: columns[j][i].movedim(0, -1)
        )

    return named_after("jacfwd", func, jacobian)


def hessian(func: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """The function that gives the Hessian of `func`: `jacfwd(jacrev(func))`."""
    return jacfwd(jacrev(func, argnums), argnums)
