"""Trade time for memory: run a function twice, in place of keeping what its gradient needs."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, final

from treadle.capturing.trees import mapped
from treadle.core.missing import lacking as _lacking
from treadle.core.mode import Mode, mode, using
from treadle.core.mutation import write
from treadle.core.storage import Storage
from treadle.core.tape import Keeper, Saved, edge_of, next_number, with_history
from treadle.core.tensor import Tensor, make
from treadle.core.trace import through
from treadle.ir.dtypes import DType
from treadle.ir.primitives.control import opaque
from treadle.ir.primitives.pointwise import copy
from treadle.ir.types import TensorType, type_of

__all__ = ["CheckpointError", "checkpoint", "checkpoint_sequential"]


class CheckpointError(RuntimeError):
    """A checkpointed function did something else when it ran again."""


def checkpoint[T](
    function: Callable[..., T],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> T:
    """`function(*args, **kwargs)`, keeping only the arguments; the backward pass runs it again.

    The second run finds random state and buffers as the first did, and leaves no mark on them. So
    gradients, buffers and later random numbers are those of a plain call. `use_reentrant` and
    `preserve_rng_state` choose among PyTorch's implementations; there is one here, and it is exact.
    """
    if not mode.grad:
        return function(*args, **kwargs)
    segment = _Segment(function, args, kwargs)
    with using(keeper=segment):
        result = function(*args, **kwargs)
    segment.close()
    return result


def checkpoint_sequential(
    functions: Any, segments: int, input: Any, use_reentrant: bool | None = None, **options: Any
) -> Any:
    """Run `functions` in turn, as `segments` parts of which all but the last are checkpointed."""
    functions = list(functions)
    if not 1 <= segments <= len(functions):
        raise ValueError(
            f"checkpoint_sequential: expected 1 to {len(functions)} segments, but got {segments}."
        )

    def run(start: int, stop: int | None, x: Any) -> Any:
        for function in functions[start:stop]:
            x = function(x)
        return x

    size = len(functions) // segments
    last = size * (segments - 1)
    for start in range(0, last, size):
        input = checkpoint(run, start, start + size, input, **options)
    return run(last, None, input)


@final
class _Argument:
    def __init__(self, x: Tensor) -> None:
        self.saved, self.edge = Saved(x), edge_of(x)


class _Evicted(NamedTuple):
    saved: weakref.ref[Saved]
    storage: weakref.ref[Storage]
    type: TensorType


class _Collector(Keeper):
    """Lists what the tape saves, and refuses to read what has changed since the first run."""

    def __init__(self, name: str, versions: dict[Storage, int]) -> None:
        super().__init__()
        self.name, self.versions = name, versions
        self.saved: list[Saved] = []

    def on_save(self, saved: Saved) -> None:
        self.saved.append(saved)

    def on_read(self, operand: Tensor) -> None:
        if self.versions.get(operand._storage, operand._version) != operand._version:
            raise CheckpointError(
                f"{self.name} must run again for the backward pass, but a tensor of "
                f"{type_of(operand)} that it reads has since been modified by an inplace "
                "operation. Pass it a .clone() as an argument."
            )


@final
class _Segment(Keeper):
    """One checkpointed call. Its history is the ordinary one, with the saved tensors taken out."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        super().__init__()
        self.function = function
        self.name = f"checkpoint({getattr(function, '__name__', type(function).__name__)})"
        self.settings = {name: getattr(mode, name) for name in Mode.__annotations__}
        del self.settings["trace"], self.settings["keeper"]
        self.first_node = next_number()
        self.kept: dict[Tensor, _Argument] = {}
        self.arguments = mapped(self._keep, (args, kwargs))
        self.evicted: list[_Evicted] = []
        #: What the function writes to, with the values that it had before.
        self.before = weakref.WeakKeyDictionary[Storage, Tensor]()
        self.versions = weakref.WeakKeyDictionary[Storage, int]()

    def _keep(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if x not in self.kept:
            self.kept[x] = _Argument(x)
        return self.kept[x]

    def on_save(self, saved: Saved) -> None:
        x = saved.tensor
        assert x is not None
        self.evicted.append(_Evicted(weakref.ref(saved), weakref.ref(x._storage), type_of(x)))

    def on_read(self, operand: Tensor) -> None:
        self.versions.setdefault(operand._storage, operand._version)

    def on_write(self, target: Tensor) -> None:
        base = target if target._base is None else target._base[0]
        made_here = base._edge is not None and base._edge[0].number > self.first_node
        if not made_here and target._storage not in self.before:
            with using(grad=False):
                self.before[target._storage] = copy(_whole(target._storage, target._storage_dtype))

    def close(self) -> None:
        """Evict only now, since the function may run a backward pass of its own."""
        for entry in self.evicted:
            if (saved := entry.saved()) is not None:
                saved.evict(self._restore)
        for x, argument in self.kept.items():
            if x._storage in self.before:
                with using(grad=False):
                    old = through(x._chain, self.before[x._storage])
                argument.saved.hold(old, old._version)
        self.kept, self.outer = {}, None

    def _restore(self, _: Saved) -> None:
        """Give back all that was evicted."""
        again = self._run_again()
        types = [saved.tensor is not None and type_of(saved.tensor) for saved in again]
        if types != [entry.type for entry in self.evicted]:
            raise CheckpointError(
                f"{self.name} saved other tensors when it ran again for the backward pass. It "
                "must do the same both times: change no mode or setting that it reads in between."
            )
        for entry, new in zip(self.evicted, again, strict=True):
            if (saved := entry.saved()) is not None and new.tensor is not None:
                # A weight is the same memory in both runs, so it must be unchanged since the first.
                from_outside = new.tensor._storage is entry.storage()
                saved.hold(new.tensor, saved.version if from_outside else new.version)

    def _run_again(self) -> list[Saved]:
        # One for each storage, so that arguments which share memory still do.
        hidden = functools.cache(lambda storage, dtype: opaque(_whole(storage, dtype)))

        @functools.cache
        def stand_in(argument: _Argument) -> Tensor:
            x, edge = argument.saved.unpack(self.name), argument.edge
            if mode.trace is None:
                return with_history(x, edge)
            if isinstance(edge, Tensor):
                return opaque(edge)
            return with_history(through(x._chain, hidden(x._storage, x._storage_dtype)), edge)

        with using(keeper=None, grad=True):
            args, kwargs = mapped(
                lambda x: stand_in(x) if type(x) is _Argument else x, self.arguments
            )
            unwritten = {s: version for s, version in self.versions.items() if s not in self.before}
            collector = _Collector(self.name, unwritten)
            with _rewound(dict(self.before)), using(**self.settings, keeper=collector):
                self.function(*args, **kwargs)
        return collector.saved


@contextmanager
def _rewound(before: dict[Storage, Tensor]) -> Iterator[None]:
    """Give some storages earlier values for a block, and leave no sign that they were written."""
    trace = mode.trace
    wholes = {storage: _whole(storage, old.dtype) for storage, old in before.items()}
    versions = {storage: whole._version for storage, whole in wholes.items()}
    with using(grad=False):
        now = {storage: copy(whole) for storage, whole in wholes.items()}
    try:
        with using(grad=False):
            for storage, old in before.items():
                write(wholes[storage], old if trace is None else opaque(old))
        yield
    finally:
        for storage, whole in wholes.items():
            write(whole, now[storage])
            if trace is None:
                storage.version = versions[storage]
            else:
                trace.writes[storage] += versions[storage] - trace.version_of(storage)


def _whole(storage: Storage, dtype: DType) -> Tensor:
    return make(storage, storage.array, storage.shape, dtype)


if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
