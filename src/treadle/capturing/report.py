"""Text that is meant to be read."""

from typing import final


@final
class Report(str):
    """A string that a notebook or Python's prompt shows as lines, without quotes and escapes."""

    __slots__ = ()
    __repr__ = str.__str__
