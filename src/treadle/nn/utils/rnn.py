"""Batches of sequences of different lengths."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from treadle.core.errors import CaptureError
from treadle.core.fused import number
from treadle.core.missing import lacking as _lacking
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import int64
from treadle.ir.primitives.control import check
from treadle.ir.primitives.creation import constant
from treadle.ir.types import ShapeError
from treadle.nn.functional.common import require_choice, require_tensors
from treadle.nn.packed import PackedSequence, within
from treadle.ops.arguments import check_tensors
from treadle.ops.creation import as_tensor
from treadle.ops.elementwise import where
from treadle.ops.joining import cat

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]

_BAD_LENGTH = "pack_padded_sequence: expected lengths from 1 to {}, but they range from {} to {}."
_UNSORTED = (
    "pack_padded_sequence: expected the lengths in decreasing order. Pass enforce_sorted=False "
    "for any order."
)
_TOO_SHORT = (
    "pad_packed_sequence: expected a total_length of at least the longest length {}, but got {}."
)
_LENGTH_UNKNOWN = (
    "pad_packed_sequence was recorded to give {} steps, as many as were packed, but the longest "
    "sequence has {}. Pass total_length, so that the shape does not depend on values."
)


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Tensors of shapes (length, ...) as one of (longest, batch, ...) or (batch, longest, ...)."""
    require_choice("pad_sequence", "padding_side", padding_side, ("right", "left"))
    sequences = list(sequences)
    if not sequences:
        raise ValueError("pad_sequence: expected at least one sequence.")
    check_tensors("pad_sequence", *sequences)
    # One gather from all steps end to end, of which the last is the padding.
    first, lengths = sequences[0], np.array([len(x) for x in sequences], np.int64)
    rows = cat([*sequences, first.new_full((1, *first.shape[1:]), padding_value)])
    steps = np.arange(lengths.max())[:, None]
    if padding_side == "left":
        steps = steps - (lengths.max() - lengths)
    starts = lengths.cumsum() - lengths
    index = np.where((steps >= 0) & (steps < lengths), starts + steps, lengths.sum())
    return rows[constant.beside(rows, array=index.T.copy() if batch_first else index)]


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False
) -> list[Tensor]:
    """The reverse of `pad_sequence`."""
    rows = padded_sequences.unbind(0 if batch_first else 1)
    return [row[:length] for row, length in zip(rows, as_tensor(lengths).tolist(), strict=True)]


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """The first `lengths[n]` steps of each sequence in (L, N, ...), or in (N, L, ...)."""
    require_tensors("pack_padded_sequence", input=input)
    given = as_tensor(lengths, dtype=int64)
    if input.ndim < 2 or given.shape != (input.shape[0 if batch_first else 1],) or 0 in given.shape:
        raise ShapeError(
            "pack_padded_sequence: expected one length for each of at least one sequence, but got "
            f"lengths of shape {list(given.shape)} for an input of shape {list(input.shape)}."
        )
    x = input.transpose(0, 1) if batch_first else input
    least, most = given.min(), given.max()
    steps = number(x.shape[0], int64)
    check((least < 1) | (most > steps), steps, least, most, error=RuntimeError, message=_BAD_LENGTH)
    if enforce_sorted:
        check((given[1:] > given[:-1]).any(), error=RuntimeError, message=_UNSORTED)

    if mode.trace is None:
        x = x[: int(most)]
    elif not isinstance(lengths, Tensor):
        x = x[: max(lengths)]
    given = given.to(x.device, copy=True)
    inside = within(given, x.shape[0], x.ndim)
    return PackedSequence._of(where(inside, x, 0), given, enforce_sorted)


def _with_steps(x: Tensor, steps: int) -> Tensor:
    """`x` cut to `steps` along dimension 0, or filled up with zeros."""
    if (missing := steps - x.shape[0]) > 0:
        return cat([x, x.new_zeros(missing, *x.shape[1:])])
    return x[:steps] if missing else x


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The sequences as (L, N, ...) or (N, L, ...), and their lengths.

    L is `total_length`, or else the longest length. A recording cannot know that, so it takes the
    number of steps that were packed, and a call in which no sequence is that long raises.
    """
    if not isinstance(sequence, PackedSequence):
        raise TypeError(
            f"pad_packed_sequence: expected a PackedSequence, but got {type(sequence).__name__}."
        )
    x, lengths = sequence._as_padded(), sequence._lengths
    longest = lengths.max()
    if total_length is not None:
        steps = number(total_length, int64)
        check(longest > steps, longest, steps, error=ValueError, message=_TOO_SHORT)
    elif mode.trace is None:
        total_length = int(longest)
    else:
        steps = number(total_length := x.shape[0], int64)
        check(longest < steps, steps, longest, error=CaptureError, message=_LENGTH_UNKNOWN)
    x = _with_steps(x, total_length)
    x = where(within(lengths, total_length, x.ndim), x, x.new_full((), padding_value))
    # A recording has one device.
    lengths = lengths.to(lengths.device if mode.trace else "cpu", copy=True)
    return x.transpose(0, 1) if batch_first else x, lengths


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Tensors of shapes (length, ...), packed."""
    lengths = [len(x) for x in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The reverse of `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))


if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
