"""What a function can do to the world, or learn from it, that a replay would not do again."""

from __future__ import annotations

from typing import NamedTuple

from treadle.core.errors import CaptureError
from treadle.ir.graph import Source

_PASS_IN = "Do that outside, and pass the result in as an argument."


class Effect(NamedTuple):
    does: str
    advice: str

    def refusal(self, name: str, source: Source | None) -> CaptureError:
        problem = f"{name} {self.does}, which a replay would not do again."
        return CaptureError.at(problem, self.advice, source)


RANDOM = Effect(
    "draws random numbers on the host",
    "Draw them with td.rand, td.randn or td.randint, or pass them in as an argument.",
)
ITERATOR = Effect("advances an iterator", "Fetch the item outside, and pass it in as an argument.")
THREAD = Effect(
    "hands work to another thread", "Do that outside: only the calling thread is recorded."
)
CLOCK = Effect("reads the clock", "Read it outside, and pass the time in as a float.")
OUTPUT = Effect(
    "prints or writes", "Use td.print, which prints on every replay, or write after the call."
)
INPUT = Effect("opens a file or reads input", _PASS_IN)
SYSTEM = Effect("calls the operating system", _PASS_IN)


def in_extension(package: str) -> Effect:
    return Effect(
        f"uses the C extension {package}",
        f"No guard can see its state. {_PASS_IN} If that never changes, get it from a function "
        "under functools.cache, and call that once before.",
    )
