"""What it takes to go through the first part of an epoch again, and get the same batches."""

from __future__ import annotations

import copy
import random
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from treadle.ops.exchange import from_numpy
from treadle.ops.generator import default_generator


@dataclass
class Position:
    """How far an epoch has got. From `start`, the same epoch can be made again."""

    #: The state of the default generator and of the loader's own, before the epoch drew from them.
    start: list[Any]
    #: The indices of its first batch, to tell whether it does come out the same.
    opening: list[int] | None = None
    batches: int = 0
    #: Whether the loop has let go of the epoch's iterator.
    left: bool = False
    #: Whether its workers had served an earlier epoch, and so did not run `worker_init_fn`.
    warm: bool = False
    #: Where the user's code decides the order: `host_state()` at the start, and its later draws.
    host: dict[str, Any] | None = None
    journal: Journal | None = None

    def saved(self) -> dict[str, Any]:
        return vars(self) | {"journal": self.journal and self.journal.saved()}

    @staticmethod
    def of(saved: Mapping[str, Any]) -> Position:
        position = Position(**saved)
        if position.host is not None:
            check_host_state(position.host)
            position.journal = Journal(saved["journal"])
        return position


@final
class Journal:
    """The state of the default generator before each step in which a sampler or stream drew.

    The training loop draws from that generator too, so its state at the start is not enough.
    """

    def __init__(self, saved: Any = ()) -> None:
        #: The number of a step and the two words of the state, one entry after another.
        self._entries = array("q", np.asarray(saved, np.int64).reshape(-1, 3).tobytes())
        self._step = self._read = 0

    def saved(self) -> np.ndarray[Any, Any]:
        return np.array(self._entries, np.int64).reshape(-1, 3)

    def take(self, step: Callable[..., Any], *args: Any) -> Any:
        """Call `step`. One that has been taken before draws the same, and leaves no mark."""
        before = _words()
        entry = self._entries[self._read : self._read + 3]
        is_replay = bool(entry) and entry[0] == self._step
        if is_replay:
            default_generator.set_state(from_numpy(np.array(entry[1:])))
        try:
            return step(*args)
        finally:
            if is_replay:
                default_generator.set_state(from_numpy(np.array(before)))
                self._read += 3
            elif not entry and _words() != before:
                self._entries.extend([self._step, *before])
                self._read += 3
            self._step += 1


def _words() -> list[int]:
    return default_generator._state._array.tolist()


def host_state() -> dict[str, Any]:
    """The state of the global generators of `random` and NumPy."""
    return {"python": random.getstate(), "numpy": np.random.get_state()}


def set_host_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


def check_host_state(state: Mapping[str, Any]) -> None:
    """Try a `host_state` that comes from a file on other generators."""
    random.Random().setstate(state["python"])
    trial = np.random.RandomState(copy.deepcopy(np.random.get_bit_generator()))
    trial.set_state(state["numpy"])
    # NumPy takes any position, and then reads the memory there.
    twister = trial.get_state(legacy=False)["state"]
    if "pos" in twister and not 0 <= twister["pos"] <= len(twister["key"]):
        raise ValueError(f"NumPy's generator is at position {twister['pos']}")
