"""Functions that run before and after an optimizer steps, saves or loads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.autograd.handles import RemovableHandle
from treadle.core.watched import Watched
from treadle.nn.hooks import Hook, Hooks

type _Function = Callable[..., Any]


class OptimizerHooks(Watched):
    """The hooks of an optimizer. Each kind becomes an attribute when its first hook is added."""

    # A recording is guarded by the attributes that the methods spell out.
    _step_pre_hooks: Hooks | None = None
    _step_post_hooks: Hooks | None = None

    def __getstate__(self) -> dict[str, Any]:
        """As in PyTorch, a copy has no hooks."""
        return {name: x for name, x in vars(self).items() if not isinstance(x, Hooks)}

    def _add_hook(self, kind: str, hook: _Function, prepend: bool = False) -> RemovableHandle:
        if getattr(self, name := f"_{kind}_hooks", None) is None:
            setattr(self, name, Hooks())
        return getattr(self, name).add(Hook(hook), prepend)

    def _hooks_for(self, kind: str) -> list[_Function]:
        hooks = getattr(self, f"_{kind}_hooks", None)
        return hooks.functions() if hooks else []

    def _between_step_hooks(self, step: _Function, /, *args: Any, **kwargs: Any) -> Any:
        """Call `step(self, ...)`. As in PyTorch, the `args` of a hook begin with the optimizer."""
        args = (self, *args)
        for hook in self._hooks_for("step_pre"):
            if (replaced := hook(self, args, kwargs)) is not None:
                if not isinstance(replaced, tuple) or len(replaced) != 2:
                    raise RuntimeError(
                        "register_step_pre_hook: expected the hook to return None or "
                        f"(args, kwargs), but got {type(replaced).__name__}."
                    )
                args, kwargs = replaced
        result = step(*args, **kwargs)
        for hook in self._hooks_for("step_post"):
            hook(self, args, kwargs)
        return result

    def _notify(self, kind: str) -> None:
        for hook in self._hooks_for(kind):
            hook(self)

    def _edited(self, kind: str, state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in self._hooks_for(kind):
            if (replaced := hook(self, state_dict)) is not None:
                state_dict = replaced
        return state_dict

    def register_step_pre_hook(self, hook: _Function) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before `step`. It may return another such pair."""
        return self._add_hook("step_pre", hook)

    def register_step_post_hook(self, hook: _Function) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after `step`."""
        return self._add_hook("step_post", hook)

    def register_state_dict_pre_hook(
        self, hook: _Function, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer)` before `state_dict`."""
        return self._add_hook("state_dict_pre", hook, prepend)

    def register_state_dict_post_hook(
        self, hook: _Function, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` after `state_dict`. It may return another."""
        return self._add_hook("state_dict_post", hook, prepend)

    def register_load_state_dict_pre_hook(
        self, hook: _Function, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` before `load_state_dict`. It may return another."""
        return self._add_hook("load_state_dict_pre", hook, prepend)

    def register_load_state_dict_post_hook(
        self, hook: _Function, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer)` after `load_state_dict`."""
        return self._add_hook("load_state_dict_post", hook, prepend)
