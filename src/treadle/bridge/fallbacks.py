"""Say what runs in PyTorch, and where in the user's code that is."""

from __future__ import annotations

import linecache
import os
import warnings
from collections.abc import Iterable
from typing import NamedTuple, final

from treadle.ir.graph import Source


class FallbackWarning(UserWarning):
    """Some part of a model or a step runs in PyTorch. The numbers are right, but it is slower."""


class Fallback(NamedTuple):
    """A reason to leave something to PyTorch."""

    what: str
    source: Source | None

    def __str__(self) -> str:
        if self.source is None:
            return self.what
        text = linecache.getline(self.source.file, self.source.line).strip()
        return f"{self.what}\n  {os.path.basename(self.source.file)}:{self.source.line}   {text}"


@final
class Fallbacks:
    """Those that one compiled function has met. Each is in one warning."""

    def __init__(self) -> None:
        self.known: dict[Fallback, None] = {}
        self._new: list[Fallback] = []

    def add(self, fallbacks: Iterable[Fallback]) -> None:
        for fallback in fallbacks:
            if fallback not in self.known:
                self.known[fallback] = None
                self._new.append(fallback)

    def warn(self) -> None:
        """One warning for all that were added since the last."""
        if self._new:
            new, self._new = self._new, []
            lines = ["This runs in PyTorch, and the rest stays compiled.", *map(str, new)]
            file, line, *_ = next((x.source for x in new if x.source), (__file__, 0))
            warnings.warn_explicit("\n".join(lines), FallbackWarning, file, line)
