"""What registering a hook returns, on a tensor or on a module."""

from __future__ import annotations

from typing import Any, final

from treadle.core import epoch


@final
class RemovableHandle:
    """Removes its hook on `remove()`, or at the end of a `with` block.

    With `announce`, that starts a new epoch, as it must if `hooks` outlast a step unwatched.
    """

    def __init__(self, hooks: dict[Any, Any], key: object, announce: bool = False) -> None:
        self._hooks = hooks
        self.id = key
        self._announce = announce

    def remove(self) -> None:
        self._hooks.pop(self.id, None)
        if self._announce:
            epoch.bump()

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
