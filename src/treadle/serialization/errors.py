"""Why a file cannot be read. Each reason is a predicate, to which `naming` adds the subject."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

#: A reason may quote the file, in which one name can take megabytes.
_LONGEST_REASON = 600


class LoadError(RuntimeError):
    """A file cannot be loaded. The message says whether it is truncated, damaged or foreign."""


def damaged(problem: str) -> LoadError:
    return LoadError(f"is damaged: {problem}.")


def truncated(where: str) -> LoadError:
    return LoadError(f"is truncated: it ends {where}.")


@contextmanager
def naming(operation: str, file: object) -> Iterator[None]:
    """Begin the message of a `LoadError` from this block with the operation and the file."""
    try:
        yield
    except LoadError as error:
        reason = str(error)
        if len(reason) > _LONGEST_REASON:
            reason = f"{reason[: _LONGEST_REASON // 2]}...{reason[-_LONGEST_REASON // 2 :]}"
        raise LoadError(f"{operation}: {file} {reason}") from error.__cause__
