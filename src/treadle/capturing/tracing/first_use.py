"""State that a trace makes on first use, as an optimizer's moments."""

from __future__ import annotations

from typing import Any, final

from treadle.capturing.guards.facts import Members


@final
class NewState:
    """Items that watched dicts have gained. They stay only if the call that made them succeeds."""

    def __init__(self) -> None:
        self._items: list[tuple[dict[Any, Any], Any, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._items)

    def add(self, grown: Members) -> None:
        gained = list(grown.container.items())[len(grown.members) :]
        self._items += [(grown.container, key, value) for key, value in gained]

    def withdraw(self) -> None:
        for container, key, value in self._items:
            if container.get(key) is value:
                del container[key]

    def put_back(self) -> None:
        """Undo `withdraw`, except where other state has been made since."""
        for container, key, value in self._items:
            container.setdefault(key, value)
