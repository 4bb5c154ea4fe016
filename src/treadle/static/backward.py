"""Add gradients to a program, by running the tape while it is being recorded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.autograd.differentiate import differentiate
from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.ir.primitives.pointwise import copy
from treadle.static.program import Program, Variables, program_of_all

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
    program = program_of_all("gradients", targets)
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
    program = program_of_all("append_backward", [loss])
    wanted = None
    if parameter_list is not None:
        wanted = program.find("append_backward", parameter_list)
    found = _add_gradients(program, [loss], [None], wanted, no_grad_set, create_graph=False)
    return [(x, found[x]) for x in wanted or program.all_parameters() if x in found]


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
