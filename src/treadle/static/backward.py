"""Add gradients and updates to a program, by running the tape while it is being recorded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.autograd.differentiate import Gradients, differentiate
from treadle.capturing.clipping import as_limit, clipped
from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.ir.primitives.pointwise import copy
from treadle.ops.clipping import total_norm
from treadle.static.program import Program, Variables, program_of

GRAD = "@GRAD"


def strip_grad_suffix(name: str) -> str:
    """The name of the tensor that the gradient `name` belongs to: `x` for `x@GRAD@RENAME@1`."""
    stem, renamed, _ = name.partition(GRAD + "@")
    return (stem if renamed else name.removesuffix(GRAD)).rpartition("grad/")[2]


def gradients(
    targets: Tensor | Sequence[Tensor],
    inputs: Variables,
    target_gradients: Tensor | Sequence[Tensor | None] | None = None,
    no_grad_set: Variables = None,
) -> list[Any]:
    """Add the gradient of `targets` for each of `inputs`, or None where there is no path.

    The gradient of `x` is named `x@GRAD`, and can be differentiated in turn.

    Args:
        target_gradients: the gradient of each target; where it is None, ones.
        no_grad_set: tensors to treat as constants.
    """
    targets = [targets] if isinstance(targets, Tensor) else list(targets)
    program = _program("gradients", targets)
    wanted = program.find("gradients", inputs)
    seeds = [target_gradients] if isinstance(target_gradients, Tensor) else target_gradients
    seeds = [None] * len(targets) if seeds is None else list(seeds)
    if len(seeds) != len(targets):
        raise ValueError(f"gradients: got {len(targets)} targets, but {len(seeds)} gradients.")
    found = _add_gradients(program, targets, seeds, wanted, no_grad_set, create_graph=True)
    return [found.get(x) for x in wanted]


def append_backward(
    loss: Tensor, parameter_list: Variables = None, no_grad_set: Variables = None
) -> list[tuple[Tensor, Tensor]]:
    """Add the gradients of `loss`, and return the pairs of a parameter and its gradient."""
    program = _program("append_backward", [loss])
    wanted = None
    if parameter_list is not None:
        wanted = program.find("append_backward", parameter_list)
    found = _add_gradients(program, [loss], [None], wanted, no_grad_set, create_graph=False)
    return [(x, found[x]) for x in wanted or program.all_parameters() if x in found]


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
    program = _program("minimize", [loss])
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


def _program(name: str, targets: Sequence[Tensor]) -> Program:
    if not targets or not all(isinstance(x, Tensor) for x in targets):
        raise TypeError(f"{name}: expected tensors to differentiate, but got {targets!r}.")
    program = program_of(targets[0])
    if program is None or not all(x in program for x in targets):
        raise ValueError(f"{name}: expected tensors that were computed under one program_guard.")
    return program


def _add_gradients(
    program: Program,
    targets: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    inputs: Sequence[Tensor] | None,
    no_grad_set: Variables,
    create_graph: bool,
) -> dict[Tensor, Tensor]:
    stopped = program.find("no_grad_set", no_grad_set)
    with using(trace=program.trace, grad=create_graph):
        pairs = [(x, seed) for x, seed in zip(targets, seeds, strict=True) if x.requires_grad]
        inputs = inputs and [x for x in inputs if x.requires_grad]
        if not pairs or inputs == []:
            return {}
        outputs, seeds = zip(*pairs, strict=True)
        found = differentiate(
            "gradients", outputs, seeds, inputs, True, create_graph, stopped=stopped
        )
        # Copies, since two gradients can be one tensor, and each needs a name and may be clipped.
        found = {x: copy(gradient) for x, gradient in found.items()}
    for x, gradient in found.items():
        program.suggest_name(gradient, program.name_of(x) + GRAD)
    return found
