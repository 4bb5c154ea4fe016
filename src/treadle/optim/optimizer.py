"""The base of all optimizers: groups of parameters, their state, and state dicts."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, final

from treadle.capturing.step.accumulation import Accumulator
from treadle.capturing.step.rules import averagers, averagers_of
from treadle.core.errors import CaptureError
from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor
from treadle.core.watched import WatchedDict, WatchedList
from treadle.ir.types import Shape, ShapeError
from treadle.nn.module import zero_grads
from treadle.nn.parameter import allocate
from treadle.optim.groups import Number, ParamGroup, as_numbers
from treadle.optim.hooks import OptimizerHooks

#: Tensors, pairs of a name and a tensor, or groups: dicts with "params" and settings of their own.
type Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]

#: The key of a state dict for what `capture_step`'s `accumulate` has gathered, if anything.
GATHERED = "accumulated"


@final
class States(WatchedDict[Any, Any]):
    """A dict of state for each parameter, made when it is first asked for."""

    def __missing__(self, key: Any) -> Any:
        if mode.trace is not None:
            raise CaptureError.at(
                f"An optimizer makes its state here, but {mode.trace.name} is being recorded, and "
                "a replay could not tell the first step from the others.",
                "Take one step eagerly, or fill optimizer.state, before the first captured call.",
            )
        self[key] = {}
        return self[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, WatchedDict(value) if type(value) is dict else value)


class Optimizer(OptimizerHooks):
    """Holds parameters in groups, each with settings that start from `defaults`.

    A subclass defines `step`, and keeps what it remembers of a parameter in `self.state[p]`.
    Every `step` takes `grads=`, a mapping from parameter to gradient to use in place of `.grad`.
    """

    #: The settings that `step` reads from `group.numbers` alone.
    _live: ClassVar[tuple[Number, ...]] = ()

    #: The class whose `step` is called first. Those that it calls in turn run no hooks.
    _steps_as: ClassVar[type | None] = None

    #: Whether the rates come from a state dict, and no scheduler has been made since.
    _has_loaded_rates = False

    defaults: dict[str, Any]
    state: dict[Any, Any]
    param_groups: list[ParamGroup]

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        self.defaults = defaults
        self.state = {}
        self.param_groups = []
        self._gathered = Accumulator()
        if isinstance(params, Tensor):
            raise TypeError(
                f"{type(self).__name__}: expected an iterable of tensors or of dicts, but got one "
                "tensor. Put it in a list."
            )
        groups: list[Any] = self._ordered(params)
        if not groups:
            raise ValueError(f"{type(self).__name__} got an empty parameter list.")
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            self.add_param_group(group)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "step" in vars(cls):
            takes_grads = "grads" in inspect.signature(cls.step).parameters
            step = cls.step if takes_grads else _taking_grads(cls.step)
            cls._steps_as = cls
            cls.step = _wrapped(step, cls)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state" and not isinstance(value, States):
            states = States()
            states.update(value)
            value = states
        elif name == "param_groups" and not isinstance(value, WatchedList):
            value = WatchedList(
                group if isinstance(group, ParamGroup) else ParamGroup(group, self._live)
                for group in value
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_gathered": Accumulator()} | state)

    def _ordered(self, params: Iterable[Any]) -> list[Any]:
        if isinstance(params, set | frozenset):
            raise TypeError(
                f"{type(self).__name__}: expected parameters in a fixed order, which state dicts "
                "rely on, but got a set."
            )
        if not isinstance(params, Iterable):
            raise TypeError(
                f"{type(self).__name__}: expected an iterable such as model.parameters(), but got "
                f"{type(params).__name__}."
            )
        return list(params)

    def _parameters(self) -> Iterator[Tensor]:
        return (p for group in self.param_groups for p in group["params"])

    def _average_gradients(self) -> None:
        """Among several ranks, make each `.grad` the mean of all, unless it is already."""
        for averager in averagers_of(self._parameters()):
            averager.average(self._parameters())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a dict with "params", and with any settings that differ from `defaults`."""
        name = type(self).__name__
        if not isinstance(param_group, dict):
            raise TypeError(f"{name}: expected a dict, but got {type(param_group).__name__}.")
        if "params" not in param_group:
            raise KeyError(f"{name}: expected 'params' in a group, but got {list(param_group)}.")
        params = param_group["params"]
        params = [params] if isinstance(params, Tensor) else self._ordered(params)
        items = {"params": params, **self.defaults, **param_group}
        if params and all(isinstance(p, tuple) for p in params):
            items["param_names"], params = map(list, zip(*params, strict=True))
        known = set(self._parameters())
        for p in params:
            if not isinstance(p, Tensor):
                got = type(p).__name__
                if type(p).__module__.startswith("torch"):
                    got = f"PyTorch's {got}. Use torch.optim, which capture_step takes too"
                raise TypeError(f"{name} can only optimize Treadle's tensors, but got {got}.")
            if not p.is_leaf:
                raise ValueError(f"{name} can't optimize a non-leaf tensor. Pass its .detach().")
            if p in known:
                raise ValueError(f"{name}: a parameter of shape {list(p.shape)} is given twice.")
            known.add(p)
        self.param_groups.append(self._checked_group({**items, "params": params}))

    def _checked_group(self, items: Mapping[str, Any]) -> ParamGroup:
        group = ParamGroup(items, self._live)
        group.check_ranges(type(self).__name__)
        return group

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the `.grad` of all parameters, or else fill it with zeros."""
        zero_grads(self._parameters(), set_to_none)

    def step(self, closure: Any = None) -> Any:
        """Update the parameters. `closure`, if given, computes the loss and the gradients."""
        raise NotImplementedError(f"{type(self).__name__} defines no step method.")

    def _with_hooks(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """`step(optimizer, ...)` between the hooks, which find the gradients in `.grad`."""
        if not (self._step_pre_hooks or self._step_post_hooks):
            return step
        return _taking_grads(lambda _, *args, **kw: self._between_step_hooks(step, *args, **kw))

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, with numbers in place of parameters. Tensors are not copied."""
        self._notify("state_dict_pre")
        numbers = {p: number for number, p in enumerate(self._parameters())}
        whole: dict[str, Any] = {
            "state": {
                numbers.get(key, key): dict(state) if isinstance(state, dict) else state
                for key, state in self.state.items()
                if key in numbers or not isinstance(key, Tensor)
            },
            "param_groups": [
                {**group, "params": [numbers[p] for p in group["params"]]}
                for group in self.param_groups
            ],
        }
        if gathered := self._gathered.saved(numbers):
            whole[GATHERED] = gathered
        return self._edited("state_dict_post", whole)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take a copy of all of `state_dict`, or raise and change nothing."""
        if self._hooks_for("load_state_dict_pre"):
            state_dict = self._edited("load_state_dict_pre", dict(state_dict))
        if "state" not in state_dict or "param_groups" not in state_dict:
            raise KeyError(
                f"{type(self).__name__}.load_state_dict: expected the keys 'state' and "
                f"'param_groups', but got {list(state_dict)}."
            )
        saved = state_dict["param_groups"]
        sizes, got = ([len(g["params"]) for g in groups] for groups in (self.param_groups, saved))
        if sizes != got:
            raise ValueError(
                f"{type(self).__name__}.load_state_dict: expected groups of {sizes} parameters, "
                f"but got {got}."
            )
        if absent := [n.key for n in self._live if any(n.key not in group for group in saved)]:
            raise ValueError(
                f"{type(self).__name__}.load_state_dict: expected the settings {absent} in every "
                "group. This state was saved by another kind of optimizer."
            )
        loaded = [
            self._checked_group({**group, **self._settings(settings), "params": group["params"]})
            for group, settings in zip(self.param_groups, saved, strict=True)
        ]
        keys = (key for group in saved for key in group["params"])
        owners = dict(zip(keys, self._parameters(), strict=True))
        states: dict[Any, Any] = {}
        with using(grad=False):
            for key, state in state_dict["state"].items():
                if (p := owners.get(key)) is None:
                    states[key] = copy.deepcopy(state)
                else:
                    states[p] = {name: self._restored(p, name, x) for name, x in state.items()}
            for group in loaded:
                for p in filter(states.get, group["params"]):
                    self._check_state(group, p, states[p])
            gathered = state_dict.get(GATHERED) or {"count": 0, "sums": {}}
            sums = {
                (p := owners[key]): allocate(p, dtype=p.dtype.compute).copy_(
                    self._fitting(p, "accumulated gradient", total)
                )
                for key, total in gathered["sums"].items()
            }

        self._gathered.restore(gathered["count"], sums)
        self.state, self._has_loaded_rates = states, True
        for group, settings in zip(self.param_groups, loaded, strict=True):
            group.update(settings, params=group["params"])
        self._notify("load_state_dict_post")

    def _check_state(self, group: ParamGroup, p: Tensor, state: Mapping[str, Any]) -> None:
        """Raise if the state that is being loaded for `p` cannot be this optimizer's."""

    def _settings(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of a saved group, with numbers in place of tensors."""
        keys = [number.key for number in self._live]
        return copy.deepcopy({k: as_numbers(x) if k in keys else x for k, x in saved.items()})

    def _fitting(self, p: Tensor, name: str, value: Any) -> Tensor:
        shape = self._state_shape(p, name)
        if not isinstance(value, Tensor) or value._shape != shape:
            got = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ShapeError(
                f"{type(self).__name__}: expected the {name} of a parameter to be a tensor of "
                f"shape {list(shape)}, but got {got}."
            )
        return value

    def _state_shape(self, p: Tensor, name: str) -> Shape:
        return p._shape

    def _restored(self, p: Tensor, name: str, value: Any) -> Any:
        """A copy of the saved `value`, fit to be the state `name` of `p`."""
        if isinstance(value, Tensor):
            dtype = value.dtype
            if dtype.is_inexact and name != "step":
                dtype = p.dtype.to_complex() if dtype.is_complex else p.dtype.to_real()
            return allocate(p, value.shape, dtype).copy_(value)
        if type(value) in (list, tuple):
            return type(value)(self._restored(p, name, item) for item in value)
        return copy.deepcopy(value)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {number}")
            lines += [f"    {key}: {group[key]}" for key in sorted(group) if key != "params"]
        return "\n".join([*lines, ")"])


def _wrapped(step: Callable[..., Any], cls: type) -> Callable[..., Any]:
    """`step` with hooks, and on the mean gradients of all ranks if Fabric has set them up."""

    @functools.wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        own = self._with_hooks(step) if self._steps_as is cls else step
        if averagers and (found := averagers_of(self._parameters())):
            return found[0].step(self, functools.partial(own, self), *args, **kwargs)
        return own(self, *args, **kwargs)

    return wrapper


def _taking_grads(step: Callable[..., Any]) -> Callable[..., Any]:
    """`step`, which reads only `.grad`, taught to take `grads=`."""

    @functools.wraps(step)
    def wrapper(self: Optimizer, *args: Any, grads: Any = None, **kwargs: Any) -> Any:
        if grads is None:
            return step(self, *args, **kwargs)
        before = {p: p.grad for p in self._parameters()}
        try:
            for p in before:
                # A copy, because a step may use `.grad` as scratch space.
                p.grad = None if (grad := grads.get(p)) is None else grad.detach().clone()
            return step(self, *args, **kwargs)
        finally:
            for p, grad in before.items():
                p.grad = grad

    return wrapper
