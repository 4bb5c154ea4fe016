"""What recurrent layers compute: one step, and a scan of it over a sequence.

A step takes the projections of the input and of the hidden state, (N, gates * H) each, and the
state. It returns the new state, with the hidden state first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from treadle.backends.base import Backend
from treadle.core.composite import composite
from treadle.core.fused import Fused, shared_backend
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir.types import TensorType, type_of
from treadle.nn.functional.affine import linear
from treadle.nn.functional.common import require_dtype_of
from treadle.ops.autocast import cast_for
from treadle.ops.elementwise import where
from treadle.ops.promotion import to_dtype, widened
from treadle.scanning.body import BodyTrace
from treadle.scanning.program import Template
from treadle.scanning.steps import Scan

State = tuple[Tensor, ...]

_CACHED_STEPS = 256


def _tanh(from_input: Tensor, from_hidden: Tensor, h: Tensor) -> State:
    return ((from_input + from_hidden).tanh(),)


def _relu(from_input: Tensor, from_hidden: Tensor, h: Tensor) -> State:
    return ((from_input + from_hidden).relu(),)


def _lstm(from_input: Tensor, from_hidden: Tensor, h: Tensor, c: Tensor) -> State:
    admit, keep, candidate, emit = (from_input + from_hidden).chunk(4, -1)
    c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * c.tanh(), c


def _gru(from_input: Tensor, from_hidden: Tensor, h: Tensor) -> State:
    x_reset, x_keep, x_new = from_input.chunk(3, -1)
    h_reset, h_keep, h_new = from_hidden.chunk(3, -1)
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (candidate + (x_keep + h_keep).sigmoid() * (h - candidate),)


class Cell(NamedTuple):
    step: Callable[..., State]
    gates: int
    #: How many tensors its state has.
    states: int
    #: Whether it uses only the sum of the two projections, so that one bias can do for both.
    adds: bool


CELLS = {
    "RNN_TANH": Cell(_tanh, gates=1, states=1, adds=True),
    "RNN_RELU": Cell(_relu, gates=1, states=1, adds=True),
    "LSTM": Cell(_lstm, gates=4, states=2, adds=True),
    "GRU": Cell(_gru, gates=3, states=1, adds=False),
}


class Weights(NamedTuple):
    """Those of one direction of one layer, in the order of a state dict."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None


@composite(results=())
def _gates(*operands: Tensor, cell: Cell) -> State:
    return tuple(x.to(operands[0].dtype) for x in cell.step(*map(widened, operands)))


def _operands(
    name: str, x: Tensor, state: State, weights: Weights
) -> tuple[Tensor, State, Weights]:
    x, state, cast = cast_for("narrow", (x, state, tuple(weights)))
    require_dtype_of(name, x, weight=cast[0], state=state[0], cell=state[-1])
    return x, state, Weights(*cast)


def one_step(name: str, cell: Cell, x: Tensor, state: State, weights: Weights) -> State:
    """The state after the input `x` of (N, in)."""
    x, state, (weight_ih, weight_hh, bias_ih, bias_hh, _) = _operands(name, x, state, weights)
    projections = linear(x, weight_ih, bias_ih), linear(state[0], weight_hh, bias_hh)
    return _gates(*projections, *state, cell=cell)


def all_steps(
    name: str,
    cell: Cell,
    x: Tensor,
    inside: Tensor | None,
    state: State,
    weights: Weights,
    reverse: bool,
) -> list[Tensor]:
    """For `x` of (L, N, in): the last state, followed by the hidden states of all steps.

    Where `inside` of (L, N, 1) is false, a step leaves the state as it is.
    """
    x, state, weights = _operands(name, x, state, weights)
    # Where no tape has to see inside it, a trace gets one region, which an export keeps whole.
    run = layer if mode.trace is not None and not mode.grad else layer.function
    return list(run(x, inside, *weights, *state, name=name, cell=cell, reverse=reverse))


@Fused
def layer(
    x: Tensor, inside: Tensor | None, *rest: Any, name: str, cell: Cell, reverse: bool
) -> list[Tensor]:
    """`all_steps`, given the weights and then the state."""
    weight_ih, weight_hh, bias_ih, bias_hh, weight_hr, *state = rest
    if cell.adds and bias_ih is not None and bias_hh is not None:
        bias_ih, bias_hh = bias_ih + bias_hh, None
    # A 16-bit state would be rounded at every step, and stop following small changes.
    projected = linear(x, weight_ih, bias_ih)
    operands = [*map(widened, state), projected, inside, weight_hh, bias_hh, weight_hr]
    given = [y for y in operands if y is not None]
    counts = projected._shape[:-1]
    sizes = tuple([size for size in counts if size > 1])
    types = [None if y is None else TensorType(y._shape[-1:], y.dtype) for y in operands[:-3]]
    types += [None if y is None else type_of(y) for y in operands[-3:]]
    few = tuple([None if size > 1 else int(size) for size in counts])
    step = _recorded(cell, tuple(types), few, shared_backend(name, given), reverse, mode.grad)
    leaves = [*step.carries, *step.slices, *step.shared]
    results = step.run(*step.bind(dict(zip(leaves, given, strict=True))), sizes)
    return [to_dtype(y, x.dtype) for y in results]


@functools.lru_cache(_CACHED_STEPS)
def _recorded(
    cell: Cell, types: Any, few: Any, backend: Backend, reverse: bool, tracked: bool
) -> Scan:
    """One recording serves all lengths and batch sizes. `few` has those that are 0 or 1.

    `types` are those of one sample's state, projected input and `inside`, and of the weights.
    """
    trace, template = BodyTrace(), Template()
    length, *batch = (template.size() if size is None else size for size in few)
    *firsts, sequence, mask = (x and TensorType((*batch, *x.shape), x.dtype) for x in types[:-3])
    with trace.active(autocast=()):
        state = [trace.leaf(like, backend, tracked) for like in firsts]
        projected = trace.leaf(sequence, backend, tracked)
        inside = mask and trace.leaf(mask, backend, tracked)
        weight, bias, projection = (x and trace.leaf(x, backend, tracked) for x in types[-3:])
        from_hidden = linear(to_dtype(state[0], weight.dtype), weight, bias)
        h, *rest = cell.step(widened(projected), widened(from_hidden), *state)
        if projection is not None:
            h = widened(linear(to_dtype(h, weight.dtype), projection))
        if inside is not None:
            h, *rest = (where(inside, new, old) for new, old in zip([h, *rest], state, strict=True))
        output = to_dtype(h, weight.dtype)
    slices = [x for x in (projected, inside) if x is not None]
    shared = [x for x in (weight, bias, projection) if x is not None]
    return Scan(
        trace, length, reverse, state, slices, shared, [h, *rest], [output], template=template
    )
