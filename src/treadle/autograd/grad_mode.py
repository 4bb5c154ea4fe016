"""Turn the tape on and off, for a block or a function. Each thread has its own setting."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, cast, final

from treadle.core.mode import mode


def is_grad_enabled() -> bool:
    """Whether this thread records operations for a backward pass."""
    return mode.grad


class _GradMode:
    """A context manager and a decorator. The decorator may be written without parentheses."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and callable(args[0]) and cls is not set_grad_enabled:
            return cast(Any, cls)()(args[0])
        return super().__new__(cls)

    def __init__(self, enabled: bool) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"{type(self).__name__}: expected a bool, but got {enabled!r}.")
        self.enabled = enabled
        self._before: list[tuple[bool, bool]] = []

    def __enter__(self) -> None:
        self._before.append((mode.grad, mode.paused))
        mode.grad, mode.paused = self.enabled, not self.enabled

    def __exit__(self, *error: object) -> None:
        mode.grad, mode.paused = self._before.pop()

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        enabled = self.enabled

        def call(*args: Any, **kwargs: Any) -> Any:
            return _run(enabled, function, *args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from _stepwise(enabled, function(*args, **kwargs)))

        wrapper = generate if inspect.isgeneratorfunction(function) else call
        return cast(F, functools.wraps(function)(wrapper))


def _run(enabled: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = mode.grad, mode.paused
    try:
        mode.grad, mode.paused = enabled, not enabled
        return function(*args, **kwargs)
    finally:
        mode.grad, mode.paused = before


def _stepwise(enabled: bool, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Run `generator` in a mode of its own, which its consumer never sees."""
    resume: Callable[[Any], Any] = generator.send
    message: Any = None
    while True:
        try:
            item = _run(enabled, resume, message)
        except StopIteration as stop:
            return stop.value
        try:
            resume, message = generator.send, (yield item)
        except BaseException as error:
            resume, message = generator.throw, error


@final
class no_grad(_GradMode):
    """Record nothing: results need no gradient, and leaves may be written to."""

    def __init__(self) -> None:
        super().__init__(False)


@final
class enable_grad(_GradMode):
    """Record operations, even inside `no_grad`."""

    def __init__(self) -> None:
        super().__init__(True)


@final
class inference_mode(_GradMode):
    """The same as `no_grad`, or as `enable_grad` if `mode` is False."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__(not mode)


@final
class set_grad_enabled(_GradMode):
    """Record or not, as `mode` says. A plain call takes effect at once, and stays."""

    def __init__(self, mode: bool) -> None:
        super().__init__(mode)
        super().__enter__()

    def __enter__(self) -> None:
        if self._before:
            mode.grad, mode.paused = self.enabled, not self.enabled
        else:
            super().__enter__()

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        if self._before:
            self.__exit__()
        return super().__call__(function)
