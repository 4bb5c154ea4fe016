"""Give the function a stand-in where it reads a float or a tensor that is an input of its program.

Other threads must go on seeing the real value. So the place keeps that, and the stand-in replaces
it on the stack, after the instruction that loaded it. Only for unobserved code, as when `Dropout`
reads its `p`, is a stand-in put into the place itself.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple, final

from treadle.capturing.guards.facts import Holds, Ledger
from treadle.capturing.guards.places import Place


class Swap(NamedTuple):
    place: Place
    label: str
    value: Any
    stand_in: Any


@final
class StandIns:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        #: By the identities of their places.
        self.swaps: dict[Hashable, Swap] = {}
        self.used: set[Hashable] = set()
        #: Those that the instruction which is about to run reads.
        self.met: list[Swap] = []
        self._placed: list[Swap] = []

    def meet(self, place: Place, value: Any) -> bool:
        """Whether the function is to get a stand-in for `value`, which it reads from `place`."""
        swap = self.swaps.get(place.identity)
        if swap is None or value is not swap.value:
            return False
        self.used.add(place.identity)
        if swap.stand_in is value:  # it shares its memory with other state, and stays itself
            return False
        self.met.append(swap)
        # It is no guard, but shows that a backward pass has read the place.
        self._ledger.noted.append(Holds(place, swap.label, None, True, swap.stand_in))
        return True

    def place_met(self) -> None:
        while self.met:
            swap = self.met.pop()
            if swap.place.read() is swap.value:
                swap.place.write(swap.stand_in)
                self._placed.append(swap)

    def miss(self, swap: Swap) -> None:
        """The function has got the real value after all."""
        self._ledger.add(Holds(swap.place, swap.label, None, True, swap.value))

    def put_back(self) -> None:
        while self._placed:
            swap = self._placed.pop()
            if swap.place.read() is swap.stand_in:
                swap.place.write(swap.value)
            self._ledger.forget(swap.stand_in, swap.value)
