"""Add the step of an optimizer to a program."""

from __future__ import annotations

from typing import Any

from treadle.autograd.differentiate import Gradients
from treadle.capturing.step.clipping import as_limit, clipped
from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.ops.clipping import total_norm
from treadle.static.backward import append_backward
from treadle.static.program import Program, Variables, program_of_all


def minimize(
    optimizer: Any,
    loss: Tensor,
    no_grad_set: Variables = None,
    *,
    max_grad_norm: float | None = None,
) -> list[tuple[Tensor, Tensor]]:
    """Add the gradients of `loss` and a step of `optimizer`; return what `append_backward` does.

    The optimizer keeps its state and its learning rate, so a scheduler works between runs.
    With `max_grad_norm` the step takes clipped gradients; those that are returned are not clipped.
    """
    program = program_of_all("minimize", [loss])
    limit = None if max_grad_norm is None else as_limit(max_grad_norm)
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if any(p._storage.array is None for p in parameters):
        raise ValueError(
            "minimize: a tensor that is made in a program lasts only for one run. Wrap the ones "
            "to optimize in nn.Parameter."
        )
    pairs = append_backward(loss, parameters, no_grad_set)
    if not pairs:
        raise ValueError("minimize: the loss depends on none of the optimizer's parameters.")
    known = set(_state_of(optimizer))
    with using(trace=program.trace, grad=False):
        grads = dict(pairs)
        if limit is not None:
            grads = clipped(grads, total_norm(list(grads.values())), limit)
        optimizer.step(grads=Gradients(grads))
    state = _state_of(optimizer)
    if not all(isinstance(x, Tensor) and x._storage.array is not None for x in state):
        raise TypeError(
            f"minimize: {type(optimizer).__name__} keeps state that would not last from run to "
            "run. It must be tensors that exist before the program is built, written in place."
        )
    with using(trace=None, grad=False):
        program.resets += [(x, _compact(x)) for x in state if x not in known]
    _watch(program, optimizer)
    return pairs


def _state_of(optimizer: Any) -> list[Any]:
    return [x for state in optimizer.state.values() for x in state.values() if x is not None]


def _compact(x: Tensor) -> Tensor:
    """A copy of `x`, or one number if all of its elements are the same."""
    flat = x.reshape(-1)
    return flat[0].clone() if len(flat) and bool((flat == flat[0]).all()) else x.clone()


def _watch(program: Program, optimizer: Any) -> None:
    built = _built_in(optimizer)

    def guard() -> None:
        now = _built_in(optimizer)
        for key, old in built.items():
            new = now.get(key)
            if new is not old and (isinstance(old, Tensor) or new != old):
                raise RuntimeError(
                    f"Executor.run: {key[1]!r} of {type(optimizer).__name__} was replaced after "
                    "minimize(). Change it before that, or build the program again."
                )

    program.guards.append(guard)


def _built_in(optimizer: Any) -> dict[tuple[object, str], Any]:
    """What a recorded step holds on to. Of a number that it reads at run time, that is little."""
    found: dict[tuple[object, str], Any] = {(None, "param_groups"): len(optimizer.param_groups)}
    for i, group in enumerate(optimizer.param_groups):
        found |= {(i, key): value for key, value in group.items() if key not in group.live}
        found |= {(i, key): bool(group[key]) for key, n in group.live.items() if n.switches}
        found |= {(i, "params"): list(map(id, group["params"])), (i, "group"): group.numbers}
    for p, state in optimizer.state.items():
        found |= {(p, key): value for key, value in state.items()}
    return found
