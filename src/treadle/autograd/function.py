"""Operations whose derivative rule the user writes."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, final

from treadle.autograd.grad_mode import no_grad
from treadle.core.engine import depends_on
from treadle.core.mode import mode
from treadle.core.mutation import write
from treadle.core.tape import Edge, Node, Saved, edge_of, freed, with_history
from treadle.core.tensor import Tensor
from treadle.ir.op import Needs
from treadle.ir.primitives.creation import zeros
from treadle.ir.primitives.pointwise import copy
from treadle.ir.types import Shape, ShapeError, TensorType


class FunctionCtx:
    """What `forward` hands on to `backward`. Any attribute may be set on it."""

    def __init__(self, needs_input_grad: Needs) -> None:
        self.needs_input_grad = needs_input_grad
        self._to_save: Sequence[Tensor | None] = ()
        self._dirty: Sequence[Tensor] = ()
        self._constant: Sequence[Tensor] = ()
        self._materialize = True
        self._node: Callable[[], _FunctionNode | None] = lambda: None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep `tensors` for `saved_tensors`, which refuses them once they were written to."""
        for i, x in enumerate(tensors):
            if x is not None and not isinstance(x, Tensor):
                raise TypeError(
                    f"save_for_backward: expected tensors or None, but argument {i} is "
                    f"{type(x).__name__}. Keep it as an attribute of ctx."
                )
        self._to_save = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Does nothing: forward derivatives come from `backward`, and not from a `jvp` method."""

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What was given to `save_for_backward`."""
        node = self._node()
        return tuple(self._to_save) if node is None else node.unpack()

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declare the inputs that `forward` wrote to. It must return them."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Declare the results that have no gradient."""
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Whether a result that got no gradient gives `backward` zeros, the default, or None."""
        self._materialize = value


class Function:
    """Subclass it with two static methods, and call `apply`:

    - `forward(ctx, *args)` runs with the tape off. Or it takes no `ctx`, and
      `setup_context(ctx, inputs, output)` fills that in afterwards.
    - `backward(ctx, *grads)` takes a gradient for each result and returns one, or None, for each
      argument. If it is written in tensor operations, it can be differentiated in turn.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    setup_context: Callable[..., None]

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`, and put `backward` on the tape."""
        if not hasattr(cls, "forward"):
            raise NotImplementedError(f"{cls.__name__} needs a static method forward(ctx, ...).")
        if hasattr(cls, "setup_context"):
            bound = inspect.signature(cls.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        if kwargs:
            raise TypeError(f"{cls.__name__}.apply takes no keywords, but got {list(kwargs)}.")
        edges = [edge_of(x) if mode.grad else None for x in args]
        ctx = FunctionCtx(tuple([edge is not None for edge in edges]))
        with no_grad():
            if hasattr(cls, "setup_context"):
                output = cls.forward(*args)
                cls.setup_context(ctx, args, output)
            else:
                output = cls.forward(ctx, *args)
        if not any(ctx.needs_input_grad):
            return output
        if isinstance(output, tuple):
            return tuple(_record(cls, ctx, args, edges, output))
        return _record(cls, ctx, args, edges, (output,))[0]


def _record(
    function: type[Function],
    ctx: FunctionCtx,
    args: Sequence[Any],
    edges: Sequence[Edge],
    outputs: Sequence[Any],
) -> list[Any]:
    """Put the call on the tape, and give its results their history."""
    dirty, constant = set(ctx._dirty), set(ctx._constant)
    positions = {x: i for i, x in enumerate(outputs) if isinstance(x, Tensor)}
    if not dirty.issubset(positions):
        raise RuntimeError(f"{function.__name__}: forward must return what it marks as dirty.")
    borrowed = {x._storage for x in args if isinstance(x, Tensor)}
    results, tracked = list(outputs), {}
    for i, x in enumerate(outputs):
        if isinstance(x, Tensor):
            # On the memory of an input, a later write would escape the history of one of the two.
            with no_grad():
                results[i] = copy(x) if x._storage in borrowed else x._alias()
            if x.dtype.is_inexact and x not in constant:
                tracked[i] = results[i]
    node = _FunctionNode(function, ctx, args, edges, outputs, tracked)
    for x in dirty:
        write(x, results[positions[x]])
        results[positions[x]] = x

    unchanged = {x for x in args if isinstance(x, Tensor)} - dirty
    indices = {outputs[i]: index for index, i in enumerate(tracked) if outputs[i] not in unchanged}
    node.saved = [
        None if x is None else (Saved(x), indices[x] if x in indices else edge_of(x))
        for x in ctx._to_save
    ]
    ctx._node, ctx._to_save, ctx._dirty, ctx._constant = weakref.ref(node), (), (), ()
    return results


@final
class _FunctionNode(Node):
    __slots__ = ("ctx", "function", "output_types", "positions", "saved", "shapes")

    def __init__(
        self,
        function: type[Function],
        ctx: FunctionCtx,
        args: Sequence[Any],
        edges: Sequence[Edge],
        outputs: Sequence[Any],
        tracked: dict[int, Tensor],
    ) -> None:
        """`tracked` has the results that get a gradient, by their position among `outputs`."""
        super().__init__(edges, list(tracked.values()))
        self.function = function
        self.ctx = ctx
        self.shapes = [x._shape if isinstance(x, Tensor) else None for x in args]
        self.output_types = [
            TensorType(x._shape, x.dtype) if isinstance(x, Tensor) else None for x in outputs
        ]
        self.positions = list(tracked)
        #: Each tensor with its edge. A result has its index, since its edge would be a cycle.
        self.saved: list[tuple[Saved, Edge | int] | None] | None = []

    def __repr__(self) -> str:
        return f"<{self.function.__name__} backward>"

    def release(self) -> None:
        if self.saved:
            self.saved = None

    def unpack(self) -> tuple[Tensor | None, ...]:
        if self.saved is None:
            raise freed(self.function.__name__)
        return tuple(entry and self._unpack(*entry) for entry in self.saved)

    def _unpack(self, saved: Saved, edge: Edge | int) -> Tensor:
        # Always with its history: `backward` may turn the tape on and differentiate by it.
        values = saved.unpack(self.function.__name__)
        return with_history(values, (self, edge) if isinstance(edge, int) else edge)

    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        name = self.function.__name__
        if not hasattr(self.function, "backward"):
            raise NotImplementedError(f"{name} needs a static method backward(ctx, ...).")
        found = self.function.backward(self.ctx, *self._for_every_output(grads))
        found = found if isinstance(found, tuple | list) else (found,)
        if len(found) < len(needs) or any(grad is not None for grad in found[len(needs) :]):
            raise RuntimeError(
                f"{name}.backward returned an incorrect number of gradients: expected "
                f"{len(needs)}, one for each argument of forward, but got {len(found)}."
            )
        for i, (grad, shape) in enumerate(zip(found, self.shapes, strict=False)):
            if grad is not None:
                _check_gradient(f"{name}.backward", i, grad, shape, needs[i])
                if mode.transposing and mode.grad and needs[i]:
                    _require_history(name, grad, grads)
        return found[: len(needs)]

    def _for_every_output(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        arrived = {i: g for i, g in zip(self.positions, grads, strict=True) if g is not None}
        if self.ctx._materialize:
            some = next(iter(arrived.values()))
            for i, like in enumerate(self.output_types):
                if like is not None and i not in arrived:
                    arrived[i] = zeros(some, like)
        return [arrived.get(i) for i in range(len(self.output_types))]


def _require_history(name: str, found: Tensor, grads: Sequence[Tensor | None]) -> None:
    """Without one, the forward derivative would silently be zero."""
    tracked = [grad for grad in grads if grad is not None and grad.requires_grad]
    if tracked and not depends_on(found, tracked):
        raise RuntimeError(
            f"A forward derivative of {name} is made from its backward, but that returns a "
            "gradient that is not computed from its arguments on the tape. Write it in tensor "
            "operations, without detach or no_grad, and return None for zeros."
        )


def _check_gradient(name: str, i: int, grad: object, shape: Shape | None, needed: bool) -> None:
    if shape is None:
        raise RuntimeError(f"{name}: argument {i} is no tensor, so its gradient must be None.")
    if not isinstance(grad, Tensor):
        raise TypeError(f"{name}: expected a tensor or None, but got {type(grad).__name__}.")
    sizes = zip(reversed(shape), reversed(grad._shape), strict=False)
    if needed and (len(shape) > len(grad._shape) or any(n not in (1, m) for n, m in sizes)):
        raise ShapeError(
            f"{name}: expected a gradient of shape {list(shape)} for argument {i}, but got shape "
            f"{list(grad._shape)}."
        )


@final
class _Final(Node):
    """The history of gradients that must not be differentiated."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "<once_differentiable backward>"

    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        raise RuntimeError("A backward that is marked @once_differentiable was differentiated.")


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a `backward` that leaves the tape, so that its derivative raises and is not wrong."""

    @functools.wraps(backward)
    def wrapper(ctx: FunctionCtx, *grads: Tensor | None) -> Any:
        with no_grad():
            found = backward(ctx, *grads)
        node = ctx._node()
        if not mode.grad or node is None:
            return found
        found = found if isinstance(found, tuple | list) else (found,)
        found = [x._alias() if isinstance(x, Tensor) else x for x in found]
        _Final([*node.edges, *map(edge_of, grads)], [x for x in found if isinstance(x, Tensor)])
        return found

    return wrapper
