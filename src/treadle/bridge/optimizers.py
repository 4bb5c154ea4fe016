"""Treadle's update rules on the weights and the state of a `torch.optim` optimizer."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any, final

import numpy as np
import torch
from torch.optim import optimizer as registry

from treadle import optim
from treadle.bridge import memory
from treadle.capturing.tracing.recorder import afterwards
from treadle.core.tensor import Tensor
from treadle.optim.rule import RuleOptimizer

#: The classes whose settings, state and formula are the same in both libraries.
KNOWN = ("SGD", "Adam", "AdamW", "RAdam", "RMSprop", "Adagrad", "Adadelta")
_data_ptr = torch.Tensor.data_ptr


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def obstacle(optimizer: torch.optim.Optimizer) -> str | None:
    """Why Treadle cannot make the updates of `optimizer`, if so. It does not look at tensors."""
    name = type(optimizer).__name__
    if name not in KNOWN or type(optimizer) is not getattr(torch.optim, name):
        return f"The update of {name}, an optimizer that Treadle does not know"
    step = vars(optimizer).get("step")
    # A scheduler wraps `step`, but only to note that it was called.
    if step is not None and not (
        hasattr(step, "_wrapped_by_lr_sched") and step.__wrapped__ is type(optimizer).step
    ):
        return f"The update of a {name} whose step() has been replaced"
    if (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or registry._global_optimizer_pre_hooks
        or registry._global_optimizer_post_hooks
    ):
        return f"The update of a {name} that has hooks"
    return None


def _number(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_number, value))
    return value if type(value) is float else float(value)


@final
class Mirror:
    """The optimizer that a captured step sees. Call `follow` before each step.

    Attributes:
        weights: for each of PyTorch's parameters, by its `id`, Treadle's on the same memory.
        parameters: PyTorch's, in the order of their groups.
        obstacle: why the update has to be PyTorch's own, if it has to.
        has_stepped: whether an update has been stored since `follow`.
    """

    #: For capture: all of it is made anew, with new recordings, when anything but a number changes.
    _read_when_called = ()

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._outline: Any = None
        self._rule: Any = None
        self._live: list[str] = []
        #: The state that the rule has and PyTorch's optimizer gets at the first update.
        self._unborn: dict[Tensor, tuple[torch.Tensor, dict[str, torch.Tensor]]] = {}
        self.weights: dict[int, Tensor] = {}
        self.parameters: list[torch.Tensor] = []
        self.obstacle: str | None = None
        self.has_stepped = False

    @property
    def param_groups(self) -> Any:
        return [] if self._rule is None else self._rule.param_groups

    def _current_outline(self) -> Any:
        """All that a recording depends on. Of the numbers, that is whether they are zero."""
        optimizer = self._optimizer
        parameters = parameters_of(optimizer)
        state = list(itertools.chain.from_iterable(map(dict.values, optimizer.state.values())))
        tensors = [x for x in state if isinstance(x, torch.Tensor)]
        settings = [
            [len(group["params"]), *(bool(group.get(key)) for key in _FORMS)]
            for group in optimizer.param_groups
        ]
        return (
            settings,
            list(map(id, itertools.chain(parameters, optimizer.state, state))),
            list(map(memory.placement, parameters)),
            list(map(_data_ptr, tensors)),
        )

    def follow(self) -> bool:
        """Take over what has changed in PyTorch's optimizer. True if recordings are outdated."""
        self.has_stepped = False
        if reason := obstacle(self._optimizer):
            self.obstacle, self._outline = reason, None
            return False
        outline = self._current_outline()
        if changed := outline != self._outline:
            self._rebuild()
            self._outline = outline
        if self.obstacle is None:
            for ours, theirs in zip(self.param_groups, self._optimizer.param_groups, strict=True):
                for key in self._live:
                    if ours[key] is not theirs[key]:
                        ours[key] = _number(theirs[key])
        return changed

    def _rebuild(self) -> None:
        optimizer, earlier = self._optimizer, (self.weights, self.parameters)
        parameters = parameters_of(optimizer)
        state = [
            x for p in parameters for x in optimizer.state.get(p, {}).values() if x is not None
        ]
        self.obstacle = _obstacle_among(optimizer, parameters, state)
        if self.obstacle is not None:
            return
        self.weights, self.parameters = {}, parameters
        for p in parameters:
            weight = memory.from_torch(p, p.is_floating_point())
            # Accumulated gradients know a weight by its identity.
            if (known := earlier[0].get(id(p))) is not None:
                known._rebind(weight)
            self.weights[id(p)] = weight if known is None else known

        kind: Any = getattr(optim, type(optimizer).__name__)
        self._live = [number.key for number in kind._live]
        groups = [
            {key: _number(x) if key in self._live else x for key, x in group.items()}
            | {"params": [self.weights[id(p)] for p in group["params"]]}
            for group in optimizer.param_groups
        ]
        self._rule = rule = kind(groups)
        self._unborn = {}
        for ours, theirs in zip(rule.param_groups, optimizer.param_groups, strict=True):
            for weight, p in zip(ours["params"], theirs["params"], strict=True):
                rule.state[weight] = self._state(rule, ours, weight, p)

    def _state(
        self, rule: RuleOptimizer, group: Any, weight: Tensor, p: torch.Tensor
    ) -> dict[str, Tensor]:
        theirs = {k: x for k, x in self._optimizer.state.get(p, {}).items() if x is not None}
        new = {}
        for name, fill in rule._first_state(group, theirs).items():
            if name not in theirs:
                new[name] = _new_state(p, name, fill)
        state = {name: memory.from_torch(x) for name, x in (theirs | new).items()}
        if isinstance(rule, optim.SGD):
            new.pop("step", None)  # PyTorch tells the first step by its lack of a momentum
        if new:
            self._unborn[weight] = p, new
        return state

    def step(self, *, grads: Mapping[Tensor, Tensor]) -> None:
        self._rule.step(grads=grads)
        afterwards(functools.partial(self._stepped, tuple(grads)))

    def _stepped(self, updated: tuple[Tensor, ...]) -> None:
        """Leave PyTorch's optimizer as its own `step` would."""
        optimizer, self.has_stepped = self._optimizer, True
        if self._unborn and (born := [x for x in updated if x in self._unborn]):
            for p, state in map(self._unborn.pop, born):
                optimizer.state[p].update(state)
            self._outline = self._current_outline()
        torch.autograd.graph.increment_version([p for p in self.parameters if p.requires_grad])
        optimizer._opt_called = True


#: The settings that choose among the forms of a rule, by being true or not zero.
_FORMS = (
    *("amsgrad", "centered", "dampening", "decoupled_weight_decay", "differentiable"),
    *("maximize", "momentum", "nesterov"),
)


def _new_state(p: torch.Tensor, name: str, fill: float) -> torch.Tensor:
    if name == "step":
        return torch.tensor(fill, dtype=registry._get_scalar_dtype(), device="cpu")
    if fill or not p.is_contiguous():
        return torch.full_like(p, fill)
    # Untouched zeros take no memory, which matters for the weights that are frozen.
    like = memory.array_of(p)
    return memory.from_array(np.zeros(like.shape, like.dtype))


def _obstacle_among(
    optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor], state: list[Any]
) -> str | None:
    name = type(optimizer).__name__
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return f"The update of a differentiable {name}"
    for x in (*parameters, *state):
        if type(x) not in (torch.Tensor, torch.nn.Parameter):
            return f"The update of a {name} that holds a {type(x).__name__}"
        if kind := memory.obstacle(x):
            return f"The update of {kind}"
    if memory.overlap([*parameters, *state], []):
        return "The update of weights or moments that share their memory"
    return None
