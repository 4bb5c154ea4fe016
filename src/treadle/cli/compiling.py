"""`torch.compile`: `capture`, except that what cannot be captured runs eagerly."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, final

import numpy as np

from treadle.capturing import capture, trees
from treadle.capturing.guards.observer import is_observed
from treadle.capturing.trial import run_trial
from treadle.core.errors import CaptureError, warn_user
from treadle.nn import Module

_HINTS = {"backend", "dynamic", "mode", "options", "recompile_limit"}


@final
class _Attempt:
    """Calls a function through `capture` until that refuses, and eagerly from then on.

    A refused recording has run a part of the function, and not all of that can be taken back. So
    the first call is an eager one that is only watched, and if it prints, draws or iterates on the
    host, no recording is begun. It also fills the function's caches with real tensors.
    """

    _read_when_called = ("function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._captured = capture(function)
        self._call = self._first_call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_observed():
            return self.function(*args, **kwargs)
        return self._call(*args, **kwargs)

    def _first_call(self, /, *args: Any, **kwargs: Any) -> Any:
        result, objection = run_trial(self._captured.__name__, self.function, args, kwargs)
        trees.mapped(self._check_argument, (args, kwargs))
        if objection:
            self._give_up(objection)
        elif self._call == self._first_call:
            self._call = self._captured_call
        return result

    def _check_argument(self, argument: object) -> None:
        if isinstance(argument, np.ndarray):
            self._give_up("It is given a NumPy array, which a recording would see as a tensor.")

    def _captured_call(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._captured(*args, **kwargs)
        except CaptureError as error:
            self._give_up(str(error))
        return self.function(*args, **kwargs)

    def _give_up(self, reason: object) -> None:
        if self._call is not self.function:
            self._call = self.function
            self._captured.free()
            message = f"torch.compile: {self._captured.__name__} runs eagerly. {reason}"
            warn_user(message)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Attempt, (self.function,)


@final
class CompiledModule(Module):
    """Calls `_orig_mod` compiled. Its attributes are those of `_orig_mod`."""

    _orig_mod: Module

    def __init__(self, module: Module, call: Callable[..., Any]) -> None:
        super().__init__()
        del vars(self)["training"]
        self.add_module("_orig_mod", module)
        vars(self)["forward"] = call

    def __getattr__(self, name: str) -> Any:
        modules = vars(self).get("_modules", {})
        if name == "_orig_mod" or "_orig_mod" not in modules or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(modules["_orig_mod"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)


def _compiled(
    function: Callable[..., Any], fullgraph: bool = False, disable: bool = False, **hints: Any
) -> Callable[..., Any]:
    if unknown := hints.keys() - _HINTS:
        raise TypeError(f"compile: got the unexpected argument {min(unknown)!r}.")
    if disable:
        return function
    return capture(function) if fullgraph else _Attempt(function)


def compile(model: Callable[..., Any] | None = None, **options: Any) -> Callable[..., Any]:
    """Capture a function or a module. Without one, this gives a decorator.

    With `fullgraph=True`, what cannot be captured raises `CaptureError`. `disable=True` captures
    nothing. PyTorch's other options tune its own compiler, and have no effect.
    """
    if model is None:
        return functools.partial(compile, **options)
    call = _compiled(model, **options)
    if isinstance(model, Module):
        return CompiledModule(model, call)

    # A plain function binds as a method, and is pickled by its name.
    @functools.wraps(model, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    return compiled


def compile_in_place(self: Module, **options: Any) -> None:
    """`Module.compile`, which keeps the module and its state-dict keys."""
    self.forward = _compiled(self.forward, **options)
