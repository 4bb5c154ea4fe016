"""Functions that run before or after something, in order, until they are removed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, final

from treadle.autograd.function import Function, FunctionCtx
from treadle.autograd.handles import RemovableHandle
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.core.watched import Watched, WatchedDict

type _Grads = tuple[Tensor | None, ...]

_numbers = itertools.count()


class Hook(NamedTuple):
    function: Callable[..., Any]
    with_kwargs: bool = False
    always_call: bool = False


class Hooks(WatchedDict[int, Hook]):
    def add(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        if not callable(hook.function):
            raise TypeError(f"Expected a function as a hook, but got {hook.function!r}.")
        number = next(_numbers)
        while number in self:  # as after unpickling in another process
            number = next(_numbers)
        later = list(self) if prepend else []
        self[number] = hook
        for other in later:
            self[other] = self.pop(other)
        return RemovableHandle(self, number)

    def functions(self) -> list[Callable[..., Any]]:
        return [hook.function for hook in self.values()]


@final
class _NoHooks(Hooks):
    def __setitem__(self, key: int, value: Hook) -> NoReturn:
        raise TypeError("Add a hook with one of the module's register_*_hook methods.")


class Hooked(Watched):
    """The hooks of a module."""

    forward: Callable[..., Any]
    _forward_pre_hooks: Hooks
    _forward_hooks: Hooks
    _backward_pre_hooks: Hooks = _NoHooks()
    _backward_hooks: Hooks = _NoHooks()
    # Few modules have these, and a captured call looks at each attribute of each module.
    _state_dict_pre_hooks: Hooks = _NoHooks()
    _state_dict_hooks: Hooks = _NoHooks()
    _load_state_dict_pre_hooks: Hooks = _NoHooks()
    _load_state_dict_post_hooks: Hooks = _NoHooks()

    def _own_hooks(self, name: str) -> Hooks:
        if name not in vars(self):
            Watched.__setattr__(self, name, Hooks())
        return vars(self)[name]

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`. It may return other arguments."""
        return self._forward_pre_hooks.add(Hook(hook, with_kwargs), prepend)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`. It may return another output.

        With `always_call` it also runs if the call raises.
        """
        return self._forward_hooks.add(Hook(hook, with_kwargs, always_call), prepend)

    def register_full_backward_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, grad_output)` before the backward pass. It may return others."""
        return self._own_hooks("_backward_pre_hooks").add(Hook(hook), prepend)

    def register_full_backward_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)`. It may return another `grad_input`.

        Both are tuples, with an entry for each positional argument and each result.
        """
        return self._own_hooks("_backward_hooks").add(Hook(hook), prepend)

    register_backward_hook = register_full_backward_hook

    def register_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before the module's state is collected."""
        return self._own_hooks("_state_dict_pre_hooks").add(Hook(hook))

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, local_metadata)`, which may edit the dict."""
        return self._own_hooks("_state_dict_hooks").add(Hook(hook))

    _register_state_dict_hook = register_state_dict_post_hook

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, ...)` first thing in `_load_from_state_dict`, with its arguments."""
        return self._own_hooks("_load_state_dict_pre_hooks").add(Hook(hook))

    def _register_load_state_dict_pre_hook(
        self, hook: Callable[..., Any], with_module: bool = False
    ) -> RemovableHandle:
        hook = hook if with_module else functools.partial(_without_module, hook)
        return self.register_load_state_dict_pre_hook(hook)

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` after loading. It may edit the lists of keys."""
        return self._own_hooks("_load_state_dict_post_hooks").add(Hook(hook))

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = None
        waiting = list(self._forward_hooks.values())

        def after(hook: Hook) -> Any:
            return hook.function(self, args, *[kwargs] * hook.with_kwargs, output)

        try:
            for hook, with_kwargs, _ in list(self._forward_pre_hooks.values()):
                if with_kwargs:
                    args, kwargs = hook(self, args, kwargs) or (args, kwargs)
                elif (changed := hook(self, args)) is not None:
                    args = changed if isinstance(changed, tuple) else (changed,)
            backward = None
            if mode.grad and (self._backward_pre_hooks or self._backward_hooks):
                backward = _BackwardHooks(self)
                args = backward.watch_inputs(args)
            output = self.forward(*args, **kwargs)
            waiting = list(self._forward_hooks.values())
            while waiting:
                if (changed := after(waiting.pop(0))) is not None:
                    output = changed
        except Exception:
            for entry in waiting:
                if entry.always_call:
                    after(entry)
            raise
        return output if backward is None else backward.watch_output(output)


def _without_module(hook: Callable[..., Any], module: Hooked, *args: Any) -> Any:
    return hook(*args)


@final
class _BackwardHooks:
    """The backward hooks of one call of a module."""

    def __init__(self, module: Hooked) -> None:
        self.module = module
        self.before = module._backward_pre_hooks.functions()
        self.after = module._backward_hooks.functions()
        self.grad_output: _Grads | None = None
        #: What `grad_input` is if no input needs a gradient, and so none will ever arrive.
        self.no_grad_input: _Grads | None = None

    def watch_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not any(map(_needs_grad, args)):
            self.no_grad_input = (None,) * len(args)
        return _intercepted(args, self._leave)

    def watch_output(self, output: Any) -> Any:
        if not isinstance(output, tuple):
            return _intercepted((output,), self._enter)[0]
        return getattr(output, "_make", tuple)(_intercepted(output, self._enter))

    def _enter(self, grads: _Grads) -> _Grads:
        self.grad_output = grads = self._run(self.before, grads)
        if self.no_grad_input is not None:
            self._leave(self.no_grad_input)
        return grads

    def _leave(self, grads: _Grads) -> _Grads:
        # A second derivative may reach the inputs without passing the outputs.
        grad_output, self.grad_output = self.grad_output, None
        return grads if grad_output is None else self._run(self.after, grads, grad_output)

    def _run(self, hooks: Sequence[Callable[..., Any]], grads: _Grads, *rest: _Grads) -> _Grads:
        for hook in hooks:
            if (changed := hook(self.module, grads, *rest)) is None:
                continue
            if not isinstance(changed, tuple | list) or len(changed) != len(grads):
                raise RuntimeError(
                    f"A backward hook of {type(self.module).__name__} must return None or a tuple "
                    f"of {len(grads)} gradients."
                )
            grads = tuple(changed)
        return grads


def _needs_grad(x: object) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _intercepted(values: tuple[Any, ...], change: Callable[[_Grads], _Grads]) -> tuple[Any, ...]:
    """`values`, whose gradients will go through `change` together."""
    tracked = [x if _needs_grad(x) else None for x in values]
    passed = _Intercept.apply(change, *tracked)
    return tuple(old if new is None else new for old, new in zip(values, passed, strict=True))


@final
class _Intercept(Function):
    @staticmethod
    def forward(ctx: FunctionCtx, change: Callable[[_Grads], _Grads], *tensors: Any) -> _Grads:
        vars(ctx)["change"] = change
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Tensor | None) -> _Grads:
        return None, *vars(ctx)["change"](grads)
