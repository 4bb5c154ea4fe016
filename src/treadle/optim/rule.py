"""Optimizers that update each parameter on its own, by one rule for eager and captured steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from treadle.core.mode import using
from treadle.core.scopes import updating
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType, float64
from treadle.ir.types import DTypeError, Shape
from treadle.nn.parameter import allocate
from treadle.ops.complex import as_pairs
from treadle.ops.elementwise import where
from treadle.ops.limits import finfo
from treadle.optim.groups import ParamGroup
from treadle.optim.optimizer import Optimizer


class RuleOptimizer(Optimizer, ABC):
    """Its state is float64 numbers, and tensors shaped like the parameter, float32 at least."""

    #: The state that is one number. A float32 count would stop at 2^24, which takes only minutes.
    _scalars: ClassVar[tuple[str, ...]] = ("step",)
    #: Whether each element is updated on its own, so that ranks can each take a piece.
    is_elementwise: ClassVar[bool] = True

    @abstractmethod
    def _first_state(self, group: ParamGroup, state: Mapping[str, Tensor]) -> dict[str, float]:
        """The state that the rule needs, and what to fill it with if `state` lacks it."""

    @abstractmethod
    def _update(self, group: ParamGroup, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        """Call the rule. `state` has just what `_first_state` named."""

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        grads: Mapping[Tensor, Tensor] | None = None,
    ) -> Any:
        """Update each parameter that has a gradient: in `grads` if given, else its `.grad`.

        `closure` is called first, to compute the gradients, and its result is returned.
        """
        with using(grad=True):
            loss = None if closure is None else closure()
        updates = [
            (group, p, self._fitting(p, "gradient", grad))
            for group in self.param_groups
            for p in group["params"]
            if (grad := p.grad if grads is None else grads.get(p)) is not None
        ]
        for group in self.param_groups:
            group.read_tensors()
        with updating(type(self).__name__):
            for group, p, grad in updates:
                self._update_parts(group, p, grad, self._state_for(group, p))
        return loss

    def _update_parts(
        self, group: ParamGroup, p: Tensor, grad: Tensor, state: dict[str, Tensor]
    ) -> None:
        """`_update`, for which the two parts of a complex number are two parameters."""
        if p.dtype.is_complex:
            if not self.is_elementwise:
                raise DTypeError(f"{type(self).__name__} does not take complex parameters.")
            p, grad = as_pairs(p.detach()), as_pairs(grad.detach())
            state = {name: as_pairs(x) for name, x in state.items()}
        self._update(group, p, grad, state)

    def _state_for(self, group: ParamGroup, p: Tensor) -> dict[str, Tensor]:
        state = self.state.get(p, {})
        needed = self._needed(group, p, state)
        for name, fill in needed.items():
            if state.get(name) is None:
                with using(trace=None):
                    state = self.state[p]
                    state[name] = self._filled_state(p, name, fill)
            elif state[name]._storage.backend is not p._storage.backend:
                raise RuntimeError(
                    f"{type(self).__name__}: the {name} of a parameter is on {state[name].device}, "
                    f"and not on the device of the parameter, {p.device}. Make the optimizer after "
                    "moving the model, or load its state_dict() again."
                )
        return {name: state[name] for name in needed}

    def _needed(
        self, group: ParamGroup, p: Tensor, state: Mapping[str, Tensor]
    ) -> dict[str, float]:
        """The part of `_first_state` that a parameter of this shape has."""
        return self._first_state(group, state)

    def _check_state(self, group: ParamGroup, p: Tensor, state: Mapping[str, Any]) -> None:
        """A setting that was switched leaves state missing or unused, but not both."""
        if type(self).step is not RuleOptimizer.step:  # a subclass may keep whatever it likes
            return
        needed = self._needed(group, p, state).keys()
        if needed - state.keys() and state.keys() - needed:
            raise ValueError(
                f"{type(self).__name__}.load_state_dict: expected the state {list(needed)}, but "
                f"got {list(state)}. This state was saved by another kind of optimizer."
            )

    def _state_shape(self, p: Tensor, name: str) -> Shape:
        return () if name in self._scalars else p._shape

    def _new_state(self, p: Tensor, name: str) -> Tensor:
        dtype = float64 if name in self._scalars else p.dtype.compute
        return allocate(p, self._state_shape(p, name), dtype)

    def _filled_state(self, p: Tensor, name: str, fill: float) -> Tensor:
        state = self._new_state(p, name)
        as_pairs(state).fill_(fill)
        return state

    def _restored(self, p: Tensor, name: str, value: Any) -> Any:
        if name in self._scalars:
            return self._new_state(p, name).fill_(float(value))
        if isinstance(value, Tensor):
            return self._new_state(p, name).copy_(self._fitting(p, name, value))
        return super()._restored(p, name, value)

    def _checked_group(self, items: Mapping[str, Any]) -> ParamGroup:
        name = type(self).__name__
        if items.get("differentiable"):
            raise NotImplementedError(f"{name}: Treadle does not support differentiable=True.")
        return super()._checked_group(items)


def narrowed(dtype: DType, *numbers: Tensor) -> list[Tensor]:
    """Factors that were worked out in float64, in the dtype of the elements that they meet."""
    return [number.to(dtype) for number in numbers]


def operands(p: Tensor, grad: Tensor, maximize: bool) -> tuple[Tensor, Tensor]:
    """The weight and the gradient to descend along, in the dtype of the state."""
    grad = grad.to(p.dtype.compute)
    return p.to(grad.dtype), -grad if maximize else grad


def flushed(moment: Tensor) -> Tensor:
    """Zero in place of denormals, where a decaying moment would stay, at twice the cost."""
    return where(moment.abs() < finfo(moment.dtype).tiny, 0, moment)
