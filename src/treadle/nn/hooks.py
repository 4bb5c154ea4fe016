"""Functions that run before or after something, in order, until they are removed."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, final

from treadle.autograd.handles import RemovableHandle
from treadle.core.watched import WatchedDict

_numbers = itertools.count()


class Hook(NamedTuple):
    function: Callable[..., Any]
    with_kwargs: bool = False


@final
class Hooks(WatchedDict[int, Hook]):
    def add(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        number = next(_numbers)
        while number in self:  # as after unpickling in another process
            number = next(_numbers)
        later = list(self) if prepend else []
        self[number] = hook
        for other in later:
            self[other] = self.pop(other)
        return RemovableHandle(self, number)
