"""Three ways to get gradients: onto `.grad`, as a tuple, and as a mapping."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, final

from treadle import system
from treadle.core.engine import backpropagate
from treadle.core.mode import mode, using
from treadle.core.tape import Node, anomaly, edge_of
from treadle.core.tensor import Tensor, wrap
from treadle.ir.op import Needs
from treadle.ir.primitives.creation import full, zeros
from treadle.ir.primitives.pointwise import add, copy
from treadle.ir.types import ShapeError, type_of

type Tensors = Tensor | Iterable[Tensor]
type Seeds = Tensor | Iterable[Tensor | None] | None

#: Graphs on different threads may share leaves.
_accumulating = threading.Lock()


def _forget_other_threads() -> None:
    global _accumulating
    _accumulating = threading.Lock()


system.register_at_fork(after_in_child=_forget_other_threads)


@final
class AfterAccumulating:
    """Among the hooks of a leaf, one that waits for `.grad`, and lets the gradient itself pass."""

    def __init__(self, function: Callable[[Tensor], None]) -> None:
        self.function = function

    def __call__(self, grad: Tensor) -> None:
        return None

    def run(self, leaf: Tensor) -> None:
        if self.function(leaf) is not None:
            raise RuntimeError(
                "register_post_accumulate_grad_hook: expected the hook to return None. Change "
                "the tensor or its .grad in place."
            )


def hooks_after_accumulating(x: Tensor) -> list[AfterAccumulating]:
    hooks = () if x._hooks is None else x._hooks.functions.values()
    return [hook for hook in hooks if type(hook) is AfterAccumulating]


def backward(
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradients of `tensors` onto `.grad` of every leaf, or of `inputs` only.

    Args:
        grad_tensors: the gradient of each of `tensors`; where it is None, ones.
        retain_graph: keep the saved values for another pass. It defaults to `create_graph`.
        create_graph: record this pass, so that the gradients can be differentiated.
    """
    wanted = None if inputs is None else _tracked("backward", "input", inputs)
    found = differentiate(
        "backward", tensors, grad_tensors, wanted, retain_graph, create_graph, retained=True
    )
    before = mode.grad
    try:
        mode.grad = create_graph
        reached = list(found)
        with _accumulating:
            for x in reached:
                _accumulate(x, found)
        for x in reached:
            if x._hooks is not None:
                for hook in hooks_after_accumulating(x):
                    hook.run(x)
    finally:
        mode.grad = before


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` for each of `inputs`. No `.grad` is touched.

    An input that the outputs do not depend on is an error, unless `allow_unused` asks for None or
    `materialize_grads` for zeros. The other arguments are those of `backward`.
    With `is_grads_batched`, `grad_outputs` and the results have a first dimension for `vmap`.
    """
    if not only_inputs:
        raise NotImplementedError("grad: Treadle lacks only_inputs=False.")
    if materialize_grads and allow_unused is False:
        raise ValueError("grad: materialize_grads=True contradicts allow_unused=False.")
    wanted = _tracked("grad", "input", inputs)
    if is_grads_batched:

        def of_seeds(seeds: Seeds) -> tuple[Any, ...]:
            unused = {"allow_unused": allow_unused, "materialize_grads": materialize_grads}
            return grad(outputs, wanted, seeds, retain_graph, create_graph, **unused)  # type: ignore[arg-type]

        seeds = grad_outputs if isinstance(grad_outputs, Tensor) else list(grad_outputs or ())
        return tuple(for_batch(of_seeds, seeds, create_graph))
    found = differentiate("grad", outputs, grad_outputs, wanted, retain_graph, create_graph)
    for i, x in enumerate(wanted):
        if x in found:
            continue
        if materialize_grads:
            found[x] = _constant(zeros(x, x), x) if create_graph else zeros(x, x)
        elif not allow_unused:
            raise RuntimeError(
                f"grad: input {i} appears to not have been used in the graph of the outputs. Pass "
                "allow_unused=True to get None for it, or materialize_grads=True to get zeros."
            )
    return tuple([found.get(x) for x in wanted])


def for_batch(
    gradients_of: Callable[[Any], Sequence[Tensor | None]], seeds: Any, create_graph: bool
) -> list[Tensor | None]:
    """`vmap(gradients_of)(seeds)`, which leaves a gradient that is None as it is."""
    from treadle.transforms.mapping import vmap  # it is built on this package

    found: list[Tensor | None] = []

    def present(sample: Any) -> list[Tensor]:
        found.extend(gradients_of(sample))
        return [x for x in found if x is not None]

    with using(grad=create_graph):
        stacks = iter(vmap(present, randomness="same")(seeds))
    return [None if x is None else next(stacks) for x in found]


@final
class Gradients(MutableMapping[Tensor, Tensor]):
    """A gradient for each of some tensors, which are told apart by identity."""

    def __init__(self, pairs: Any = ()) -> None:
        self._found: dict[Tensor, Tensor] = {}
        self.update(pairs)

    def __getitem__(self, tensor: Tensor) -> Tensor:
        if tensor not in self._found:
            like = type_of(tensor) if isinstance(tensor, Tensor) else repr(tensor)
            raise KeyError(f"Gradients: there is none for this {like}. Use .get() to get None.")
        return self._found[tensor]

    def __setitem__(self, tensor: Tensor, gradient: Tensor) -> None:
        if not isinstance(tensor, Tensor) or not isinstance(gradient, Tensor):
            got = f"{type(tensor).__name__} and {type(gradient).__name__}"
            raise TypeError(f"Gradients: expected a tensor and its gradient, but got {got}.")
        if gradient._shape != tensor._shape or gradient.dtype is not tensor.dtype:
            raise ShapeError(
                f"Gradients: expected {type_of(tensor)}, like the tensor, but got "
                f"{type_of(gradient)}."
            )
        self._found[tensor] = gradient

    def __delitem__(self, tensor: Tensor) -> None:
        del self._found[tensor]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def __repr__(self) -> str:
        return f"Gradients({', '.join(str(type_of(x)) for x in self)})"


def gradients(
    loss: Tensors,
    gradient: Seeds = None,
    *,
    inputs: Tensors | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
) -> Gradients:
    """The gradients of `loss` for each leaf that it depends on, or for those of `inputs`.

    No `.grad` is touched, and each gradient has memory of its own.
    """
    wanted = None if inputs is None else _tracked("gradients", "input", inputs)
    found = differentiate("gradients", loss, gradient, wanted, retain_graph, create_graph)
    before = mode.grad
    try:
        mode.grad = create_graph
        return Gradients([(x, _take(found, x)) for x in list(found)])
    finally:
        mode.grad = before


def differentiate(
    name: str,
    outputs: Tensors,
    seeds: Seeds,
    inputs: Sequence[Tensor] | None,
    retain_graph: bool | None,
    create_graph: bool,
    **options: Any,
) -> dict[Tensor, Tensor]:
    """`backpropagate`, for the function `name`, which takes its arguments from the user."""
    outputs = _tracked(name, "output", outputs)
    if seeds is None:
        seeds = [None] * len(outputs)
    seeds = [seeds] if isinstance(seeds, Tensor) else list(seeds)
    if len(seeds) != len(outputs):
        raise RuntimeError(f"{name}: got {len(outputs)} outputs, but {len(seeds)} gradients.")
    found = backpropagate(
        [(x, _seed(name, x, seed)) for x, seed in zip(outputs, seeds, strict=True)],
        inputs,
        retain_graph=create_graph if retain_graph is None else retain_graph,
        create_graph=create_graph,
        refuse_nan=anomaly.enabled and anomaly.check_nan,
        **options,
    )
    if create_graph:
        return {x: g if g.requires_grad else _constant(g, x) for x, g in found.items()}
    return found


def _tracked(name: str, role: str, tensors: Tensors) -> list[Tensor]:
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not tensors:
        raise RuntimeError(f"{name}: expected at least one {role}, but got none.")
    for i, x in enumerate(tensors):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name}: expected {role} {i} to be a tensor, not {type(x).__name__}.")
        if not x.requires_grad:
            raise RuntimeError(
                f"{name}: {role} {i} does not require grad. Call .requires_grad_() on the leaves "
                "before computing from them, and compute outside of no_grad()."
            )
    return tensors


def _seed(name: str, output: Tensor, seed: Tensor | None) -> Tensor:
    if seed is None:
        return full.beside(output, shape=output._shape, dtype=output.dtype, value=1)
    if not isinstance(seed, Tensor):
        raise TypeError(f"{name}: expected a tensor as gradient, not {type(seed).__name__}.")
    if seed._shape != output._shape:
        raise ShapeError(
            f"{name}: expected a gradient of shape {list(output._shape)}, like its output, but "
            f"got shape {list(seed._shape)}."
        )
    return seed


@final
class _Constant(Node):
    """The history of a gradient that depends on nothing: its own derivative is zero."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "<constant backward>"

    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        return [grad if grad is None else zeros(grad, grad) for grad in grads]


def _constant(gradient: Tensor, x: Tensor) -> Tensor:
    tracked = gradient._alias()
    _Constant((edge_of(x),), (tracked,))
    return tracked


def _accumulate(x: Tensor, found: dict[Tensor, Tensor]) -> None:
    total = x.grad
    if total is None:
        x.grad = _take(found, x)
    elif mode.grad or total.requires_grad:
        x.grad = add(total, found.pop(x))
    else:
        total.add_(found.pop(x))


def _take(found: dict[Tensor, Tensor], x: Tensor) -> Tensor:
    """Remove the gradient of `x` from `found`, as a contiguous tensor that shares no memory."""
    gradient = found.pop(x)
    array, storage = gradient._array, gradient._storage
    if mode.grad or mode.trace is not None or storage.lent or not array.flags.c_contiguous:
        return copy(gradient)
    if array.size < storage.array.size:
        return copy(gradient)
    # A storage that dies with our references had no other user, so its array is free to take.
    backend, others = storage.backend, weakref.ref(storage)
    del gradient, storage
    return wrap(array if others() is None else array.copy(), backend)
