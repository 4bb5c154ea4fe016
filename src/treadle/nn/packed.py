"""`PackedSequence`: sequences of different lengths, as recurrent layers take them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, final

from treadle.core.errors import CaptureError
from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import float32, float64
from treadle.ir.types import ShapeError
from treadle.nn.functional.common import require_tensors
from treadle.ops.creation import arange
from treadle.ops.elementwise import where


class _Fields(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


def within(lengths: Tensor, steps: int, rank: int = 2) -> Tensor:
    """Whether each step is inside each sequence: (steps, N), with ones up to `rank` dimensions."""
    inside = arange(steps, device=lengths.device)[:, None] < lengths
    return inside.reshape(*inside.shape, *[1] * (rank - 2))


@final
@dataclass(init=False, repr=False, eq=False)
class PackedSequence:
    """N sequences. `nn.utils.rnn.pack_padded_sequence` makes one.

    It reads like PyTorch's named tuple: `data` has the first step of every sequence, longest
    sequence first, then the second, and so on, and `batch_sizes` has how many there are of each.
    The shapes of those two depend on the lengths, so they are made only if somebody asks. Layers
    use the padded form, and so one recording or compiled loop serves all lengths.
    """

    #: (N,), in the order of the batch.
    _lengths: Tensor
    #: Whether that order is promised to be longest first.
    _is_sorted: bool
    #: (steps, N, ...), with any finite values beyond the lengths. None once `_packed` is made.
    _padded: Tensor | None
    _packed: _Fields | None

    _fields = _Fields._fields

    def __init__(
        self,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> None:
        require_tensors("PackedSequence", data=data, batch_sizes=batch_sizes)
        sizes = batch_sizes.tolist() if batch_sizes.ndim == 1 else []
        if not sizes or sizes != sorted(sizes, reverse=True) or (sum(sizes),) != data.shape[:1]:
            raise ShapeError(
                "PackedSequence: expected batch_sizes that never grow and add up to the length of "
                f"the data, but got {batch_sizes.tolist()} for shape {list(data.shape)}."
            )
        if unsorted_indices is None and sorted_indices is not None:
            unsorted_indices = sorted_indices.argsort()
        lengths = within(batch_sizes.to(data.device), sizes[0]).sum(1)
        self._lengths = lengths if unsorted_indices is None else lengths[unsorted_indices]
        self._is_sorted = unsorted_indices is None
        self._padded = None
        self._packed = _Fields(data, batch_sizes, sorted_indices, unsorted_indices)

    @classmethod
    def _of(cls, padded: Tensor, lengths: Tensor, is_sorted: bool) -> PackedSequence:
        self = cls.__new__(cls)
        self._lengths, self._is_sorted = lengths, is_sorted
        self._padded, self._packed = padded, None
        return self

    def _holding(self, padded: Tensor) -> PackedSequence:
        """Other sequences of the same lengths."""
        return self._of(padded, self._lengths.to(padded.device), self._is_sorted)

    def _as_padded(self) -> Tensor:
        if self._packed is None:
            assert self._padded is not None
            return self._padded
        data, batch_sizes, _, unsorted = self._packed
        sizes, steps = batch_sizes.to(data.device), len(batch_sizes)
        ranks = arange(len(self._lengths), device=data.device) if unsorted is None else unsorted
        rows = (sizes.cumsum(0) - sizes)[:, None] + ranks
        padded = data[where(within(self._lengths, steps), rows, 0)]
        return where(within(self._lengths, steps, padded.ndim), padded, 0)

    def _as_packed(self) -> _Fields:
        if self._packed is None:
            if mode.trace is not None:
                raise CaptureError.at(
                    "The shapes of a PackedSequence's data and batch_sizes depend on values, but "
                    f"{mode.trace.name} is being recorded.",
                    "Work on the result of pad_packed_sequence, with a mask.",
                )
            with using(grad=True):  # it has a history if it had one when it was packed
                self._packed = self._pack()
            self._padded = None  # from now on `data` can be written to
        return self._packed

    def _pack(self) -> _Fields:
        order = self._lengths.argsort(descending=True)
        inside = within(self._lengths[order], int(self._lengths.max()))
        data, sizes = self._as_padded()[: len(inside), order][inside], inside.sum(1).cpu()
        if self._is_sorted:
            return _Fields(data, sizes, None, None)
        return _Fields(data, sizes, order, order.argsort())

    @property
    def data(self) -> Tensor:
        """The steps of all sequences, without padding."""
        return self._as_packed().data

    @property
    def batch_sizes(self) -> Tensor:
        """How many sequences have each step."""
        return self._as_packed().batch_sizes

    @property
    def sorted_indices(self) -> Tensor | None:
        """Where each sequence, longest first, is in the batch. None if they came in that order."""
        return self._as_packed().sorted_indices

    @property
    def unsorted_indices(self) -> Tensor | None:
        """The inverse of `sorted_indices`."""
        return self._as_packed().unsorted_indices

    def __iter__(self) -> Iterator[Any]:
        return iter(self._as_packed())

    def __getitem__(self, index: int | slice) -> Any:
        return self._as_packed()[index]

    def __len__(self) -> int:
        return len(self._fields)

    def _replace(self, **fields: Any) -> PackedSequence:
        return PackedSequence(*self._as_packed()._replace(**fields))

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        """The same sequences, converted as by `Tensor.to`."""
        return self._holding(self._as_padded().to(*args, **kwargs))

    def cpu(self) -> PackedSequence:
        """`to("cpu")`"""
        return self.to("cpu")

    def cuda(self) -> PackedSequence:
        """`to("cuda")`"""
        return self.to("cuda")

    def float(self) -> PackedSequence:
        """`to(float32)`"""
        return self.to(float32)

    def double(self) -> PackedSequence:
        """`to(float64)`"""
        return self.to(float64)

    def __repr__(self) -> str:
        if mode.trace is not None:
            return f"PackedSequence({self._as_padded()!r})"
        return f"PackedSequence({repr(self._as_packed()).partition('(')[2]}"
