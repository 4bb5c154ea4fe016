"""Operations that are written in other operations, yet are one kernel call and one tape node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, final

from treadle.core.engine import backpropagate
from treadle.core.fused import Fused, as_argument
from treadle.core.mode import mode, using
from treadle.core.tape import record
from treadle.core.tensor import Tensor
from treadle.ir.op import ALL, Joint, Lengths, Needs, Op, Params, Vjp, positional_names
from treadle.ir.primitives.pointwise import copy


@final
class Composite(Op):
    """An operation whose `body` is a function as `Fused` takes them, but without writes.

    Without a `vjp` of its own it saves its operands, and differentiates a second run of the body.
    The compiler drops whatever of that run the gradients do not need.
    """

    def __init__(
        self,
        body: Callable[..., Any],
        vjp: Vjp = None,
        results: tuple[str, ...] | None = None,
        lengths: Lengths = (ALL,),
    ) -> None:
        name = body.__name__.lstrip("_")
        super().__init__(name, positional_names(body), vjp or Joint(self._differentiate), results)
        self.lengths = lengths
        self.body = Fused(body, name, self.lengths)

    def __call__(self, *operands: Any, **params: Any) -> Any:
        return self.call(operands, params)

    def call(self, operands: Sequence[Any], params: Params) -> Any:
        result = self.body.call(operands, params)
        for x in operands:
            if isinstance(x, Tensor) and (x._requires_grad or x._base is not None):
                op = self._by_its_body if x.dtype.is_complex else self
                record(op, operands, params, result if self.returns_tuple else (result,))
                break
        return result

    @functools.cached_property
    def _by_its_body(self) -> Composite:
        """The same without its own rule, which holds only for real numbers."""
        return Composite(self.body.function, None, self.results if self.returns_tuple else None)

    def pullback(
        self, grads: Sequence[Any], operands: Sequence[Any], *rest: Any, **named: Any
    ) -> Sequence[Any]:
        """Like the body, its rules get Python numbers as tensors."""
        return super().pullback(
            grads, [as_argument(x, self.name) for x in operands], *rest, **named
        )

    def _differentiate(
        self, grads: Sequence[Tensor | None], operands: Sequence[Any], needs: Needs, params: Params
    ) -> list[Tensor | None]:
        create_graph = mode.grad
        with using(grad=True, autocast=()):
            inputs = [
                _stand_in(x, create_graph) if need else x
                for x, need in zip(operands, needs, strict=True)
            ]
            results = self.body.function(*inputs, **params)
        seeds = [
            (result, grad)
            for result, grad in zip(
                results if self.returns_tuple else (results,), grads, strict=True
            )
            if grad is not None and result.requires_grad
        ]
        wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
        found = backpropagate(seeds, wanted, retain_graph=True, create_graph=create_graph)
        return [found.get(x) if need else None for x, need in zip(inputs, needs, strict=True)]


def _stand_in(x: Tensor, keep_history: bool) -> Tensor:
    """A tensor with the values of `x` that only this one use reaches, for a partial derivative."""
    stand_in: Tensor = copy(x) if keep_history else x._alias()
    stand_in._requires_grad = True
    return stand_in


def composite(
    vjp: Vjp = None,
    results: tuple[str, ...] | None = None,
    lengths: Lengths = (ALL,),
) -> Callable[[Callable[..., Any]], Composite]:
    """Declare the decorated function as a `Composite`. Pass every keyword in every call."""
    return lambda body: Composite(body, vjp, results, lengths)
