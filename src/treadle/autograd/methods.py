"""The methods of `Tensor` that belong to autodiff."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from treadle.autograd import differentiate
from treadle.autograd.handles import RemovableHandle
from treadle.core import epoch
from treadle.core.errors import CaptureError
from treadle.core.mode import mode
from treadle.core.tape import Hooks, edge_of
from treadle.core.tensor import Tensor
from treadle.ops.declaration import attach, method


@method
def backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: differentiate.Tensors | None = None,
    *,
    grad_tensor: Tensor | None = None,
) -> None:
    """`autograd.backward` from this tensor. `grad_tensor` is another name for `gradient`."""
    if gradient is not None and grad_tensor is not None:
        raise ValueError("backward: expected gradient or grad_tensor, but got both.")
    seed = grad_tensor if gradient is None else gradient
    differentiate.backward(self, (seed,), retain_graph, create_graph, inputs)


@method
def clear_grad(self: Tensor) -> None:
    """Drop `.grad`."""
    self.grad = None


def _stops_gradient(self: Tensor) -> bool:
    return not self.requires_grad


def _set_stop_gradient(self: Tensor, stop: bool) -> None:
    self.requires_grad = not stop


attach(property(_stops_gradient, _set_stop_gradient, doc="`not requires_grad`."), "stop_gradient")


@method
def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook` with this tensor's gradient in each backward pass. It may return another."""
    return _register("register_hook", self, _function("register_hook", hook))


@method
def register_post_accumulate_grad_hook(
    self: Tensor, hook: Callable[[Tensor], None]
) -> RemovableHandle:
    """Call `hook` with this leaf each time that `backward` has added to its `.grad`."""
    name = "register_post_accumulate_grad_hook"
    if not self.is_leaf:
        raise RuntimeError(f"{name}: expected a leaf, but this tensor was computed from others.")
    return _register(name, self, differentiate.AfterAccumulating(_function(name, hook)))


def _function[Hook](name: str, hook: Hook) -> Hook:
    if not callable(hook):
        raise TypeError(f"{name}: expected a function, but got {type(hook).__name__}.")
    return hook


def _register(name: str, x: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    key, hooks, of_leaf = object(), _hooks_of(name, x), x.is_leaf
    hooks.functions[key] = hook
    if of_leaf:
        epoch.bump()
    return RemovableHandle(hooks.functions, key, announce=of_leaf)


@method
def retain_grad(self: Tensor) -> None:
    """Have `backward` fill in `.grad` of this tensor, as it does for leaves."""
    if not (self.requires_grad and self.is_leaf):
        _hooks_of("retain_grad", self).retained = weakref.ref(self)


def _retains_grad(self: Tensor) -> bool:
    edge = edge_of(self)
    hooks = (edge[0].hooks or {}).get(edge[1]) if isinstance(edge, tuple) else None
    return hooks is not None and hooks.retained is not None


attach(property(_retains_grad, doc="Whether `retain_grad` took effect on it."), "retains_grad")


def _hooks_of(name: str, x: Tensor) -> Hooks:
    edge = edge_of(x)
    if edge is None:
        raise RuntimeError(f"{name}: this tensor does not require grad, so it gets no gradient.")
    if isinstance(edge, tuple):
        return edge[0].hooks_of(edge[1])
    if mode.trace is not None and x._array is not None:
        raise CaptureError.at(
            f"{name} leaves a hook on a tensor from outside {mode.trace.name}, and a replay would "
            "not add another.",
            "Register the hook once, before the call.",
        )
    return vars(x).setdefault("_hooks", Hooks())
