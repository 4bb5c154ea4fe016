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
    """A hyperparameter that a rule takes at run time. It lies in [least, limit)."""

    key: str
    #: How many numbers it holds; more than one come as a tuple.
    size: int = 1
    limit: float = float("inf")
    #: Whether the rule takes another form while it is zero.
    switches: bool = False
    least: float = 0

    def floats(self, value: Any) -> list[float]:
        if type(value) is float and self.size == 1:
            return [value]
        parts = _parts(value)
        if len(parts) != self.size or not all(isinstance(x, Real) for x in parts):
            expected = "a number" if self.size == 1 else f"{self.size} numbers"
            raise TypeError(
                f"{self.key}: expected {expected}, but got {value!r}. A tensor can be "
                "given only to the constructor, and has one element. Pass float(tensor), which "
                "costs a captured step nothing."
            )
        return [float(x) for x in parts]


def _parts(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def _has_tensors(value: Any) -> bool:
    return any(isinstance(x, Tensor) for x in _parts(value))


def as_numbers(value: Any) -> Any:
    """A setting with the present value in place of each tensor of one element."""
    if isinstance(value, tuple | list):
        return tuple(map(as_numbers, value)) if _has_tensors(value) else value
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


@final
class ParamGroup(WatchedDict[str, Any]):
    """Some parameters and their settings.

    The items named by `live` are mirrored in `numbers`, a float64 tensor, in that order. A
    recording reads that tensor, so setting them needs no new epoch. One that was given as a tensor
    is an ordinary item, until it is set to a number.
    """

    def __init__(self, items: Mapping[str, Any], live: tuple[Number, ...] = ()) -> None:
        super().__init__(items, params=WatchedList(items["params"]))
        self._kinds = {number.key: number for number in live}
        self.live = {key: n for key, n in self._kinds.items() if not _has_tensors(self[key])}
        floats: list[float] = []
        self._starts: dict[str, int] = {}
        for number in live:
            self._starts[number.key] = len(floats)
            floats += number.floats(as_numbers(self[number.key]))
        self.numbers: Tensor = wrap(np.array(floats, np.float64), CPU)

    def __setitem__(self, key: str, value: Any) -> None:
        number = self.live.get(key)
        if number is None and key in self._kinds and not _has_tensors(value):
            number = self._kinds[key]
            number.floats(value)
            super().__setitem__(key, value)
            self.live = {**self.live, key: number}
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

    def read_tensors(self) -> None:
        """Bring `numbers` up to date with the settings that are tensors."""
        if len(self.live) == len(self._kinds):
            return
        for key in (key for key in self._kinds if key not in self.live):
            for position, x in enumerate(_parts(self[key]), self._starts[key]):
                self.numbers[position] = x.detach().reshape(()) if isinstance(x, Tensor) else x

    def __reduce__(self) -> tuple[Any, ...]:
        return ParamGroup, (dict(self), tuple(self._kinds.values()))

    def check_ranges(self, optimizer: str) -> None:
        for key, number in self._kinds.items():
            if not all(
                number.least <= x < number.limit for x in number.floats(as_numbers(self[key]))
            ):
                raise ValueError(
                    f"{optimizer}: expected {key} in [{number.least}, {number.limit}), but got "
                    f"{self[key]}."
                )
