"""Recurrent layers, and their cells.

Weights stack those of the gates in the order that the formulas name them. All parameters start
uniform within `1 / sqrt(hidden_size)` of zero. A state that is not given starts at zero.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType
from treadle.ir.types import Shape, ShapeError
from treadle.nn import functional as F
from treadle.nn import init
from treadle.nn.functional.common import require_choice, require_rank, require_tensors
from treadle.nn.functional.dropouts import require_probability
from treadle.nn.functional.recurrence import CELLS, State, Weights, all_steps, one_step
from treadle.nn.module import Module
from treadle.nn.packed import PackedSequence, within
from treadle.nn.parameter import empty_parameter
from treadle.ops.arguments import as_int
from treadle.ops.joining import cat, stack


class _Recurrent(Module):
    #: The kind of cell, as a key of `CELLS`. Subclasses set it before they call `__init__`.
    mode: str

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        self.input_size = self._count("input_size", input_size)
        self.hidden_size = self._count("hidden_size", hidden_size)
        self.bias = bias

    def _count(self, name: str, value: int) -> int:
        value = as_int(type(self).__name__, value)
        if value < 1:
            raise ValueError(f"{type(self).__name__}: expected a positive {name}, but got {value}.")
        return value

    def _add_weights(self, suffix: str, inputs: int, projected: int, **options: Any) -> None:
        rows = CELLS[self.mode].gates * self.hidden_size
        shapes: dict[str, Shape] = {
            "weight_ih": (rows, inputs),
            "weight_hh": (rows, projected or self.hidden_size),
        }
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if projected:
            shapes["weight_hr"] = (projected, self.hidden_size)
        for name, shape in shapes.items():
            setattr(self, name + suffix, empty_parameter(*shape, **options))

    def reset_parameters(self) -> None:
        """Draw the weights anew, as the constructor does."""
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _weights(self, suffix: str, projects: bool = False) -> Weights:
        present = True, True, self.bias, self.bias, projects
        names = zip(Weights._fields, present, strict=True)
        weights: list[Any] = [getattr(self, name + suffix) if has else None for name, has in names]
        return Weights(*weights)

    def _require_input(self, input: Tensor, rank: int) -> None:
        """`rank` is that of an input with a batch."""
        name = type(self).__name__
        require_tensors(name, input=input)
        require_rank(name, input, rank - 1, rank)
        if input._shape[-1] != self.input_size:
            raise ShapeError(
                f"{name}: expected an input whose last dimension is {self.input_size}, but got "
                f"shape {list(input._shape)}."
            )

    def _first_state(self, input: Tensor, hx: Any, shapes: Sequence[Shape]) -> State:
        name = type(self).__name__
        if hx is None:
            return tuple([input.new_zeros(shape) for shape in shapes])
        state = (hx,) if len(shapes) == 1 or not isinstance(hx, tuple | list) else tuple(hx)
        if len(state) != len(shapes) or not all(isinstance(x, Tensor) for x in state):
            expected = "a tensor" if len(shapes) == 1 else "a pair of tensors (h, c)"
            raise TypeError(f"{name}: expected {expected} as the state, not {type(hx).__name__}.")
        for x, shape in zip(state, shapes, strict=True):
            if x._shape != shape:
                raise ShapeError(
                    f"{name}: for an input of shape {list(input._shape)}, expected a state of "
                    f"shape {list(shape)}, but got {list(x._shape)}."
                )
        return state

    def _describe(self, **usual: Any) -> str:
        return ", ".join([str(self.input_size), str(self.hidden_size), *self._unusual(**usual)])


def _mode_of(name: str, nonlinearity: str) -> str:
    require_choice(name, "nonlinearity", nonlinearity, ("tanh", "relu"))
    return f"RNN_{nonlinearity.upper()}"


def _unpacked(state: Sequence[Tensor]) -> Any:
    return state[0] if len(state) == 1 else tuple(state)


class RNNCellBase(_Recurrent):
    """One step, from an input of (N, input_size) and a state of (N, hidden_size), or without N."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", self.input_size, 0, device=device, dtype=dtype)
        if not bias:
            self.register_parameter("bias_ih", None)
            self.register_parameter("bias_hh", None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        self._require_input(input, 2)
        cell = CELLS[self.mode]
        state = self._first_state(input, hx, [(*input._shape[:-1], self.hidden_size)] * cell.states)
        return _unpacked(one_step(type(self).__name__, cell, input, state, self._weights("")))

    def extra_repr(self) -> str:
        return self._describe(bias=True)


class RNNCell(RNNCellBase):
    """One step of `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self.mode = _mode_of("RNNCell", nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.nonlinearity = nonlinearity

    def extra_repr(self) -> str:
        return self._describe(bias=True, nonlinearity="tanh").replace("'", "")


class LSTMCell(RNNCellBase):
    """One step of `LSTM`. The state is a pair (h, c)."""

    mode = "LSTM"


class GRUCell(RNNCellBase):
    """One step of `GRU`."""

    mode = "GRU"


class RNNBase(_Recurrent):
    """Layers of one kind of cell, each of which reads the hidden states of the one before."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        name = type(self).__name__
        require_probability(name, dropout)
        if not 0 <= proj_size < (hidden_size if self.mode == "LSTM" else 1):
            raise ValueError(
                f"{name}: expected a proj_size of 0, or for an LSTM one below the hidden_size "
                f"{hidden_size}, but got {proj_size}."
            )
        self.num_layers = self._count("num_layers", num_layers)
        self.batch_first = batch_first
        self.dropout = float(dropout)
        self.bidirectional = bidirectional
        self.proj_size = proj_size
        if dropout and num_layers == 1:
            message = f"{name}: dropout applies between layers, so with one layer it has no effect."
            warnings.warn(message, stacklevel=2)
        inputs = self.input_size
        for layer in range(self.num_layers):
            for suffix in self._suffixes(layer):
                self._add_weights(suffix, inputs, proj_size, device=device, dtype=dtype)
            inputs = (proj_size or self.hidden_size) * len(self._suffixes(layer))
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        """How the names of a layer's parameters end, for each direction."""
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each direction of each layer."""
        suffixes = (s for layer in range(self.num_layers) for s in self._suffixes(layer))
        groups = (self._weights(suffix, self.proj_size > 0) for suffix in suffixes)
        return [[x for x in weights if x is not None] for weights in groups]

    def flatten_parameters(self) -> None:
        """PyTorch packs weights for cuDNN here. Treadle's kernels read them where they are."""

    def forward[Sequences: (Tensor, PackedSequence)](
        self, input: Sequences, hx: Any = None
    ) -> tuple[Sequences, Any]:
        """The hidden states of all steps, and the last state.

        The input is (L, N, input_size), (N, L, input_size) if `batch_first`, or (L, input_size). A
        state is (num_layers * directions, N, hidden_size), or without N. A call returns the last
        layer's hidden states, arranged like the input with the directions side by side, and the
        last state. `dropout` applies between layers. For a `PackedSequence` the hidden states are
        packed too, and each sequence's last state is that at its own end.
        """
        if isinstance(input, PackedSequence):
            x = input._as_padded()
            require_rank(type(self).__name__, x, 3)
            self._require_input(x, 3)
            inside = within(input._lengths, x._shape[0], 3)
            out, last = self._layers(x, self._states(x, x, hx), inside)
            return input._holding(out), _unpacked(last)
        self._require_input(input, 3)
        swaps = self.batch_first and len(input._shape) == 3
        x = input.transpose(0, 1) if swaps else input
        if not x._shape[0]:
            raise ShapeError(
                f"{type(self).__name__}: expected at least one step, but got an input of shape "
                f"{list(input._shape)}."
            )
        out, last = self._layers(x, self._states(input, x, hx))
        return out.transpose(0, 1) if swaps else out, _unpacked(last)

    def _states(self, input: Tensor, x: Tensor, hx: Any) -> State:
        """The first states of all layers. `x` is `input` with its steps first."""
        leading = (self.num_layers * len(self._suffixes(0)), *x._shape[1:-1])
        sizes = (self.proj_size or self.hidden_size, self.hidden_size)[: CELLS[self.mode].states]
        return self._first_state(input, hx, [(*leading, size) for size in sizes])

    def _layers(
        self, x: Tensor, first: State, inside: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        name, cell = type(self).__name__, CELLS[self.mode]
        states = zip(*(part.unbind() for part in first), strict=True)
        lasts = []
        for layer in range(self.num_layers):
            if layer:
                x = F.dropout(x, self.dropout, self.training)
            directions = []
            for reverse, suffix in enumerate(self._suffixes(layer)):
                weights = self._weights(suffix, self.proj_size > 0)
                state = next(states)
                *last, hidden = all_steps(name, cell, x, inside, state, weights, bool(reverse))
                lasts.append(last)
                directions.append(hidden)
            x = cat(directions, -1) if self.bidirectional else directions[0]
        return x, [stack(parts) for parts in zip(*lasts, strict=True)]

    def extra_repr(self) -> str:
        return self._describe(
            proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0, bidirectional=False
        )


class RNN(RNNBase):
    """`h = tanh(W_ih x + b_ih + W_hh h + b_hh)`, or with relu. The rest is as for `LSTM`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.mode = _mode_of("RNN", nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity


class LSTM(RNNBase):
    """Long short-term memory. The state is a pair (h, c).

    ```text
    i, f, g, o = W_ih x + b_ih + W_hh h + b_hh
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    h = sigmoid(o) * tanh(c)                        times W_hr, if there is a `proj_size`
    ```
    """

    mode = "LSTM"


class GRU(RNNBase):
    """Gated recurrent units.

    ```text
    r_x, z_x, n_x = W_ih x + b_ih
    r_h, z_h, n_h = W_hh h + b_hh
    z = sigmoid(z_x + z_h)
    h = z * h + (1 - z) * tanh(n_x + sigmoid(r_x + r_h) * n_h)
    ```
    """

    mode = "GRU"
