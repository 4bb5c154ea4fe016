"""Connectionist temporal classification: a loss for sequences whose alignment is unknown.

A target of S labels has 2S + 1 states: its labels, with a blank before, between and after them. An
alignment stays in its state or goes to the next, and may skip a blank between two different labels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import int64
from treadle.ir.lengths import smaller
from treadle.ir.primitives.control import check
from treadle.ir.primitives.selection import along, check_range
from treadle.ir.types import ShapeError
from treadle.nn.functional.common import (
    require_choice,
    require_floating,
    require_integers,
    require_rank,
    require_shape,
    rounded_up,
)
from treadle.nn.functional.losses import REDUCTIONS
from treadle.nn.functional.resizing import pad
from treadle.ops.creation import arange, as_tensor
from treadle.ops.declaration import function
from treadle.ops.elementwise import where
from treadle.ops.joining import stack
from treadle.ops.promotion import widened
from treadle.scanning import scan

#: Stands for the logarithm of zero, whose gradients would be NaN.
_IMPOSSIBLE = -1e30


def _lengths(name: str, given: Tensor | Sequence[int], log_probs: Tensor, most: int) -> Tensor:
    lengths = as_tensor(given, device=log_probs.device).flatten()
    require_integers("ctc_loss", name, lengths)
    require_shape("ctc_loss", log_probs.shape[1:2], **{f"list of {name}": lengths})
    low, high = lengths.min(), lengths.max()
    message = f"ctc_loss: expected {name} from 0 to {{}}, but got some from {{}} to {{}}."
    limit = low.new_full((), most, dtype=int64)
    check((low < 0) | (high > most), limit, low, high, error=RuntimeError, message=message)
    return lengths.to(int64)


def _labels(targets: Tensor, lengths: Tensor, steps: int, blank: int) -> Tensor:
    """The targets as rows (N, S), filled up with blanks. No more than `steps` can be aligned."""
    longest = rounded_up(int(lengths.max())) if mode.trace is None else targets.shape[-1]
    places = arange(smaller(longest, steps), device=targets.device)
    if targets.ndim == 2:
        starts = arange(targets.shape[0], device=targets.device) * targets.shape[1]
    else:
        starts, total = lengths.cumsum(0) - lengths, lengths.sum()
        message = "ctc_loss: expected target_lengths that sum to {}, but got {}."
        size = total.new_full((), targets.shape[0])
        check(total != size, size, total, error=RuntimeError, message=message)
    inside = places < lengths[:, None]
    return where(inside, targets.flatten()[where(inside, starts[:, None] + places, 0)], blank)


def _shifted(scores: Tensor, by: int) -> Tensor:
    return pad(scores, (by, 0), value=_IMPOSSIBLE)[:, :-by]


def _log_likelihoods(
    log_probs: Tensor, labels: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int
) -> Tensor:
    """The logarithm of the total probability of all alignments, for each sequence."""
    steps, device = log_probs.shape[0], log_probs.device
    pairs = stack([labels, labels.new_full(labels.shape, blank)], -1)
    states = pad(pairs.flatten(1), (1, 0), value=blank)
    may_skip = states != pad(states, (2, 0), value=blank)[:, :-2]
    emissions = log_probs.gather(2, states.expand(steps, -1, -1)).clamp(min=_IMPOSSIBLE)
    running = arange(steps, device=device)[:, None, None] < input_lengths[:, None]

    def advance(scores: Tensor, step: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        emission, is_running = step
        skipping = where(may_skip, _shifted(scores, 2), _IMPOSSIBLE)
        arriving = scores.logaddexp(_shifted(scores, 1)).logaddexp(skipping)
        return where(is_running, arriving + emission, scores), None

    numbers = arange(states.shape[1], device=device)
    start = where(numbers == 0, log_probs.new_zeros(states.shape), _IMPOSSIBLE)
    scores, _ = scan(advance, start, (emissions, running))
    last = 2 * target_lengths[:, None]
    return where((numbers == last) | (numbers == last - 1), scores, _IMPOSSIBLE).logsumexp(1)


@function(autocast="widen")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability of each target, summed over all of its alignments with the input.

    Args:
        log_probs: (T, N, C), or (T, C) for one sequence.
        targets: padded rows (N, S), or all targets one after another.
        reduction: "mean" first divides each loss by the length of its target.
        zero_infinity: a target that is too long for its input costs zero, and not infinity.
    """
    require_floating("ctc_loss", log_probs=log_probs)
    require_integers("ctc_loss", "targets", targets)
    require_rank("ctc_loss", log_probs, 2, 3)
    require_choice("ctc_loss", "reduction", reduction, REDUCTIONS)
    x = widened(log_probs if log_probs.ndim == 3 else log_probs[:, None])
    steps, batch, classes = x.shape
    if not x.numel() or targets.ndim not in (1, 2) or targets.shape[:-1] not in ((), (batch,)):
        raise ShapeError(
            "ctc_loss: expected log_probs [T, N, C] that are not empty, and targets [N, S] or "
            f"[total], but got {list(log_probs.shape)} and {list(targets.shape)}."
        )
    if not 0 <= blank < classes:
        raise RuntimeError(f"ctc_loss: expected a blank out of {classes} classes, but got {blank}.")
    targets = targets.to(x.device, int64)
    if log_probs.ndim == 2:
        targets = targets.reshape(1, targets.numel())
    input_lengths = _lengths("input_lengths", input_lengths, x, steps)
    target_lengths = _lengths("target_lengths", target_lengths, x, targets.shape[-1])
    labels = _labels(targets, target_lengths, steps, blank)
    check_range(x.shape, [labels], along(2, "ctc_loss"))

    losses = -_log_likelihoods(x, labels, input_lengths, target_lengths, blank)
    losses = where(losses > -_IMPOSSIBLE / 2, 0.0 if zero_infinity else math.inf, losses)
    if reduction == "none":
        return losses.reshape(log_probs.shape[1:-1]).to(log_probs.dtype)
    total = losses.sum() if reduction == "sum" else (losses / target_lengths.clamp(min=1)).mean()
    return total.to(log_probs.dtype)
