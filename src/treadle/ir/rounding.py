"""Whole-number division that rounds up."""


def ceil_div(count: int, size: int) -> int:
    """How many blocks of `size` cover `count`."""
    return (count + (size - 1)) // size


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
