"""Treadle's update rules on the weights and the state of a `torch.optim` optimizer."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Mapping
from typing import Any, final

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.optim import optimizer as registry

from treadle import optim
from treadle.bridge import memory
from treadle.bridge.updates import Updates, parameters_of
from treadle.capturing.step.accumulation import Accumulator
from treadle.capturing.tracing.recorder import afterwards
from treadle.core.tensor import Tensor
from treadle.optim.groups import Number
from treadle.optim.optimizer import GATHERED
from treadle.optim.rule import RuleOptimizer

#: The classes whose settings, state and formula are the same in both libraries.
KNOWN = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")
_MIRROR = "_treadle_mirror"
_MOVING = "The update, since the forward pass gives a weight other memory"
_data_ptr = torch.Tensor.data_ptr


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


def mirror_of(optimizer: torch.optim.Optimizer) -> Mirror:
    """All steps of an optimizer have the same, and so share what they have accumulated."""
    if _MIRROR not in vars(optimizer):  # a copy of the optimizer starts without
        vars(optimizer)[_MIRROR] = Mirror(optimizer)
    return vars(optimizer)[_MIRROR]


@final
class Mirror:
    """The optimizer that a captured step sees. Call `follow` before each step.

    Attributes:
        weights: for each of PyTorch's parameters, by its `id`, Treadle's on the same memory.
        parameters: PyTorch's, in the order of their groups.
        generation: counts the changes that outdate recordings.
        obstacle: why the update has to be PyTorch's own, if it has to. `updates` then makes it.
        has_stepped: whether an update has been stored since `follow`.
    """

    #: For capture: `generation` says when to record again.
    _read_when_called = ()

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._outline: Any = None
        self._rule: Any = None
        self._moves = 0
        #: The state that the rule has and PyTorch's optimizer gets at the first update.
        self._unborn: dict[Tensor, tuple[torch.Tensor, dict[str, torch.Tensor]]] = {}
        #: Where `CapturedStep` accumulates.
        self._gathered = Accumulator()
        self.weights: dict[int, Tensor] = {}
        self.parameters: list[torch.Tensor] = []
        self.generation = 0
        self.obstacle: str | None = None
        self.updates = Updates(optimizer)
        self.has_stepped = False
        self.lock = threading.RLock()
        # A wrapper, such as Accelerate's, has no hooks, and gives the state dict of what it wraps.
        for owner in optimizer, getattr(optimizer, "optimizer", None):
            if owner is not None and hasattr(owner, "_optimizer_state_dict_post_hooks"):
                owner.register_state_dict_post_hook(self._save_gathered)
                owner.register_load_state_dict_post_hook(lambda _: self._restore_gathered(None))
                break

    @property
    def param_groups(self) -> Any:
        return [] if self._rule is None else self._rule.param_groups

    @property
    def _live(self) -> dict[str, Number]:
        """The settings that a recording reads when it runs."""
        return {x.key: x for x in getattr(optim, type(self._optimizer).__name__)._live}

    def _current_outline(self) -> Any:
        """All that a recording depends on."""
        optimizer, live = self._optimizer, self._live
        parameters = parameters_of(optimizer)
        state = _state_of(optimizer, parameters)
        settings = [
            [
                len(group["params"]),
                *(group.get(key) for key in optimizer.defaults if key not in live),
                *(bool(group[key]) for key, number in live.items() if number.switches),
            ]
            for group in optimizer.param_groups
        ]
        return (
            settings,
            list(map(id, itertools.chain(parameters, optimizer.state, state))),
            [None if is_lazy(p) else memory.placement(p) for p in parameters],
            [_data_ptr(x) for x in state if isinstance(x, torch.Tensor)],
        )

    def follow(self, *, after_forward: bool = False) -> None:
        """Take over what has changed in PyTorch's optimizer."""
        optimizer, self.has_stepped = self._optimizer, False
        reason = _MOVING if self._moves > 1 else obstacle(optimizer)
        outline = reason or self._current_outline()
        # Once is a lazy layer. More often, and each step would need a new recording.
        self._moves += after_forward and reason is None and outline != self._outline
        loaded = optimizer.param_groups[0].pop(GATHERED, None)
        if outline != self._outline or loaded:
            gathered, self.obstacle = loaded or self._saved_gathered(), reason
            if reason is None:
                self._rebuild()
            self._restore_gathered(gathered)
            self._outline, self.generation = outline, self.generation + 1
        if self.obstacle is None:
            for ours, theirs in zip(self.param_groups, optimizer.param_groups, strict=True):
                for key in ours.live:
                    if ours[key] is not theirs[key]:
                        ours[key] = _number(theirs[key])

    def _saved_gathered(self) -> dict[str, Any] | None:
        """What has been accumulated, by the positions of the parameters."""
        positions = {id(p): i for i, p in enumerate(parameters_of(self._optimizer))}
        if self.updates.count:
            sums = {positions[id(p)]: x for p, x in self.updates.sums.items() if id(p) in positions}
            return {"count": self.updates.count, "sums": sums}
        known = {self.weights[key]: i for key, i in positions.items() if key in self.weights}
        saved = self._gathered.saved(known)
        return saved and saved | {"sums": {i: memory.to_torch(x) for i, x in saved["sums"].items()}}

    def _save_gathered(self, optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
        # In a group, since PyTorch loads those whole, even before there is a step.
        if gathered := self._saved_gathered():
            state_dict["param_groups"][0][GATHERED] = gathered

    def _restore_gathered(self, gathered: dict[str, Any] | None) -> None:
        self._gathered.restore(0, {})
        self.updates.sums, self.updates.count = {}, 0
        if gathered is None:
            return
        parameters = parameters_of(self._optimizer)
        sums = {parameters[i]: x for i, x in gathered["sums"].items()}
        if self.obstacle is None:
            dense = {self.weights[id(p)]: memory.from_torch(x.to_dense()) for p, x in sums.items()}
            copies = {w: x.to(w.dtype.compute).contiguous().clone() for w, x in dense.items()}
            self._gathered.restore(gathered["count"], copies)
        else:
            self.updates.sums = {p: x.to(p) for p, x in sums.items()}
            self.updates.count = int(gathered["count"])

    def _rebuild(self) -> None:
        optimizer = self._optimizer
        parameters = parameters_of(optimizer)
        state = _state_of(optimizer, parameters)
        self.obstacle = _obstacle_among(optimizer, parameters, state)
        if self.obstacle is not None:
            return
        self.weights, self.parameters = {}, parameters
        for p in parameters:
            self.weights[id(p)] = memory.from_torch(p, p.is_floating_point())

        kind: Any = getattr(optim, type(optimizer).__name__)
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


def _state_of(optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor]) -> list[Any]:
    states = filter(None, map(optimizer.state.get, parameters))
    return [x for state in states for x in state.values() if x is not None]


def _new_state(p: torch.Tensor, name: str, fill: float) -> torch.Tensor:
    if name in ("step", "mu_product"):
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
