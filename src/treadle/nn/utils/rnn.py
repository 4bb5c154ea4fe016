"""Batches of sequences of different lengths."""

from __future__ import annotations

from collections.abc import Iterable

from treadle.core.tensor import Tensor
from treadle.nn.functional.common import require_choice
from treadle.ops.joining import cat, stack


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
    longest = max(map(len, sequences))

    def padded(x: Tensor) -> Tensor:
        padding = x.new_full((longest - len(x), *x.shape[1:]), padding_value)
        return cat([x, padding] if padding_side == "right" else [padding, x])

    return stack([padded(x) for x in sequences], 0 if batch_first else 1)
