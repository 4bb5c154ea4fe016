"""Parameter groups, whose numbers reach compiled steps at run time."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple, final

import numpy as np

from treadle.backends.cpu import CPU
from treadle.core import watched
from treadle.core.mode import mode
from treadle.core.tensor import Tensor, wrap
from treadle.core.watched import WatchedDict, WatchedList


class Number(NamedTuple):
    """A hyperparameter that a rule takes at run time. It lies in [0, limit)."""

    key: str
    #: How many numbers it holds; more than one come as a tuple.
    size: int = 1
    limit: float = float("inf")
    #: Whether the rule takes another form while it is zero.
    switches: bool = False

    def floats(self, value: Any) -> list[float]:
        if type(value) is float and self.size == 1:
            return [value]
        parts = list(value) if isinstance(value, tuple | list) else [value]
        if len(parts) != self.size or not all(isinstance(x, Real) for x in parts):
            expected = "a number" if self.size == 1 else f"{self.size} numbers"
            raise TypeError(
                f"{self.key}: expected {expected}, but got {value!r}. For a tensor, pass "
                "float(tensor): a new number costs a captured step nothing."
            )
        return [float(x) for x in parts]


@final
class ParamGroup(WatchedDict[str, Any]):
    """Some parameters and their settings.

    The items named by `live` are mirrored in `numbers`, a float64 tensor, in that order. A
    recording reads that tensor, so setting them needs no new epoch.
    """

    def __init__(self, items: Mapping[str, Any], live: tuple[Number, ...] = ()) -> None:
        super().__init__(items, params=WatchedList(items["params"]))
        self.live = {number.key: number for number in live}
        floats: list[float] = []
        self._starts: dict[str, int] = {}
        for number in live:
            self._starts[number.key] = len(floats)
            floats += number.floats(self[number.key])
        self.numbers: Tensor = wrap(np.array(floats, np.float64), CPU)

    def __setitem__(self, key: str, value: Any) -> None:
        number = self.live.get(key)
        if number is None:
            plain_list = key == "params" and not isinstance(value, WatchedList)
            super().__setitem__(key, WatchedList(value) if plain_list else value)
            return
        floats = number.floats(value)
        if number.switches and bool(value) != bool(self[key]):
            super().__setitem__(key, value)
        else:
            watched.changing(self, key)
            dict.__setitem__(self, key, value)
        for position, x in enumerate(floats, self._starts[key]):
            if mode.trace is None:
                self.numbers._array[position] = x
            else:
                self.numbers[position].fill_(x)

    def __reduce__(self) -> tuple[Any, ...]:
        return ParamGroup, (dict(self), tuple(self.live.values()))

    def check_ranges(self, optimizer: str) -> None:
        for key, number in self.live.items():
            if not all(0 <= x < number.limit for x in number.floats(self[key])):
                raise ValueError(
                    f"{optimizer}: expected {key} in [0, {number.limit}), but got {self[key]}."
                )
