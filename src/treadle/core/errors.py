"""Errors that point at the user's own line."""

from __future__ import annotations

import linecache
import os
import sys
import warnings
from types import FrameType

from treadle.core import scopes
from treadle.core.mode import mode
from treadle.ir.graph import Source

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def user_frame() -> FrameType | None:
    """The innermost frame on the stack that is not Treadle's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return frame


def user_source() -> Source | None:
    frame, scope = user_frame(), scopes.current()
    return frame and Source(frame.f_code.co_filename, frame.f_lineno, scope.path, scope.phase)


def warn_user(message: str, source: Source | None = None) -> None:
    """A `RuntimeWarning` at `source`, by default the user's line that is running."""
    source = source or user_source() or Source("<unknown>", 0)
    warnings.warn_explicit(message, RuntimeWarning, source.file, source.line)


class CaptureError(RuntimeError):
    """A function does something that a replay of its recording could not do again."""

    @classmethod
    def at(cls, problem: str, advice: str, source: Source | None = None) -> CaptureError:
        """The error for `problem` at `source`, by default the line that is running."""
        lines = [problem, advice]
        if source := source or user_source():
            text = linecache.getline(source.file, source.line).strip()
            lines.insert(1, f"  {os.path.basename(source.file)}:{source.line}   {text}")
        error = cls("\n".join(lines))
        if mode.trace is not None:
            mode.trace.refusals.append(error)
        return error


class NonFiniteError(FloatingPointError):
    """A gradient was infinite or NaN, so the update was not applied."""
