"""`vmap`: a function of one sample, applied to a batch at once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

from treadle.capturing import trees
from treadle.core.fused import shared_backend
from treadle.core.mode import mode, using
from treadle.core.mutation import write
from treadle.core.tape import edge_of
from treadle.core.tensor import Tensor
from treadle.core.traced import TracedFunction
from treadle.ir.batching import Output, varying_outputs
from treadle.ir.graph import Value
from treadle.ir.primitives.batches import moved
from treadle.ir.primitives.creation import iota
from treadle.ir.primitives.pointwise import copy
from treadle.ir.primitives.scan import slice_type
from treadle.ir.primitives.views import concat
from treadle.ir.subgraphs import dependents
from treadle.ir.types import ShapeError
from treadle.transforms.batch import SampleTrace, run
from treadle.transforms.nests import matched, named_after, outline, rebuilt

type Randomness = Literal["error", "different", "same"]


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """The function that gives `stack([func(x) for x in xs])`, with no loop over `xs`.

    `func` is called once in each call, on tensors that have no values. It may use any tensor from
    outside, and gradients of any order reach those too. Keyword arguments are not mapped.

    Args:
        in_dims: the dimension of the batch in the arguments, or None for one that all samples
            share: one for all, or nested as the arguments are.
        out_dims: where the batch goes in the results. None is for one that depends on no sample.
        randomness: whether a random draw raises, differs among the samples or is the same for all.
        chunk_size: take so many samples at a time, to bound memory. The results are the same.
    """
    check_settings("vmap", randomness, chunk_size)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, stacks = list(trees.leaves(args)), _stacks(args, in_dims)
        call = _Call(list(stacks.values()), randomness)
        given = dict(zip(stacks, call.arguments, strict=True))
        with call.trace.active():
            result = func(*rebuilt(args, (given.get(i, x) for i, x in enumerate(leaves))), **kwargs)
            places = _places(result, out_dims)
        outputs = iter(call.finish([p for p in places if isinstance(p[0], Tensor)], chunk_size))
        return rebuilt(result, (next(outputs) if isinstance(x, Tensor) else x for x, _ in places))

    return named_after("vmap", func, mapped)


def check_settings(name: str, randomness: str = "error", chunk_size: int | None = None) -> None:
    if randomness not in ("error", "different", "same"):
        raise RuntimeError(
            f"{name}: expected randomness 'error', 'different' or 'same', but got {randomness!r}."
        )
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise ValueError(f"{name}: expected None or a chunk_size above 0, but got {chunk_size!r}.")


def _dimension(role: str, dim: Any, x: Any, added: int = 0) -> int:
    if not isinstance(dim, int):
        raise ValueError(f"vmap: expected {role} to hold integers and None, but got {dim!r}.")
    if not isinstance(x, Tensor):
        raise ValueError(
            f"vmap: {role} has {dim} for a {type(x).__name__}, but only tensors can be mapped. "
            "Give None for it."
        )
    rank = len(x._shape) + added
    if not -rank <= dim < rank:
        raise (IndexError if added else ValueError)(
            f"vmap: {role} has {dim} for a tensor whose batch has {rank} dimensions."
        )
    return dim % rank


def _stacks(args: tuple[Any, ...], in_dims: Any) -> dict[int, Tensor]:
    """The mapped leaves of `args` by their numbers, each with its batch first."""
    if (dims := matched(args, in_dims, spread=True)) is None:
        raise ValueError(
            f"vmap: expected in_dims to be nested as the arguments, {outline(args)}, but got "
            f"{in_dims}."
        )
    stacks = {
        i: moved(x, _dimension("in_dims", dim, x), 0)
        for i, (x, dim) in enumerate(zip(trees.leaves(args), dims, strict=True))
        if dim is not None
    }
    sizes = [x._shape[0] for x in stacks.values()]
    if not sizes:
        raise ValueError("vmap: expected at least one tensor to map over, but got none.")
    if any(size != sizes[0] for size in sizes):
        raise ShapeError(f"vmap: expected one size in the mapped dimensions, but got {sizes}.")
    return stacks


def _places(result: Any, out_dims: Any) -> list[tuple[Any, int | None]]:
    """Each leaf of `result`, with the dimension that its batch goes to."""
    is_wrapped = isinstance(result, Tensor) and isinstance(out_dims, tuple)
    if (dims := matched((result,) if is_wrapped else result, out_dims, spread=True)) is None:
        raise ValueError(
            f"vmap: expected out_dims to be nested as the results, {outline(result)}, but got "
            f"{out_dims}."
        )
    return [
        (x, None if dim is None else _dimension("out_dims", dim, x, added=1))
        for x, dim in zip(trees.leaves(result), dims, strict=True)
    ]


class _Call:
    """One call: the stand-ins for a sample of `stacks`, and then all that the batch does."""

    def __init__(self, stacks: Sequence[Tensor], randomness: str) -> None:
        self.stacks = stacks
        self.trace = trace = SampleTrace(randomness, shared_backend("vmap", stacks))
        with trace.active():
            self.leaves = [
                trace.sample(slice_type(x), x._storage.backend, mode.grad and x.requires_grad)
                for x in stacks
            ]
            #: Copies, since a leaf that needs a gradient could not be written to.
            self.arguments: list[Tensor] = [copy(x) for x in self.leaves]
        self._histories = [x._edge for x in self.arguments]

    def finish(
        self, places: Sequence[tuple[Tensor, int | None]], chunk_size: int | None
    ) -> list[Tensor]:
        """The batches of some tensors of the trace. What the function wrote is stored too."""
        trace = self.trace
        written = [i for i, x in enumerate(self.arguments) if x._storage in trace.writes]
        state = [whole for storage, whole in trace.outside.items() if storage in trace.writes]
        with trace.active():
            # Copies, so that a tensor from outside that is returned as it is has a history in here.
            ends = [copy(x) for x, _ in places] + [self._as_written(i) for i in written]
            ends += [copy(x) for x in state]
        values = [trace.read(x) for x in ends]
        kinds = [Output.STACKED] * (len(places) + len(written)) + [Output.SHARED] * len(state)
        single = [i for i, (_, dim) in enumerate(places) if dim is None]
        self._refuse_batches(values, single, range(len(ends) - len(state), len(ends)))
        targets = [self.stacks[i] for i in written] + state
        self._refuse_overlaps(targets)

        # The batch reads only their memory, but a trace around it has to see their history.
        for x in list(trace.tracked) if mode.trace is not None else ():
            copy(x)
        # A backward pass needs the values that are about to be overwritten.
        stacks = [copy(x) if i in written else x for i, x in enumerate(self.stacks)]
        old = {trace.inputs[whole._storage]: copy(whole) for whole in state}
        results = self._run(ends, values, kinds, stacks, old, chunk_size)
        for target, new in zip(targets, results[len(places) :], strict=True):
            with using(grad=new.requires_grad):
                write(target, new)
        pairs = zip(results, places, strict=False)
        return [x[0] if dim is None else moved(x, 0, dim) for x, (_, dim) in pairs]

    def _as_written(self, i: int) -> Tensor:
        """An argument that was written to, without its history if that happened off the tape."""
        x = self.arguments[i]
        result: Tensor = copy(x._alias() if x._edge is self._histories[i] else x)
        return result

    def _refuse_batches(self, values: Sequence[Value], single: list[int], state: range) -> None:
        """The `values` at these positions must depend on no sample."""
        trace, suspects = self.trace, [values[i] for i in (*single, *state)]
        # The quick test takes all results of a scan to depend on all of its operands.
        if not suspects or dependents(trace.graph, trace.varying).isdisjoint(suspects):
            return
        part = TracedFunction(trace, suspects)
        found = varying_outputs(part.graph, [x in trace.varying for x in part.inputs])
        varying = set(itertools.compress(suspects, found))
        for i in single:
            if values[i] in varying:
                raise ValueError(f"vmap: out_dims has None for result {i}, which has a batch.")
        if any(values[i] in varying for i in state):
            raise RuntimeError(
                "vmap: an inplace operation gives values of each sample to a tensor that all "
                "samples share. Map that tensor too, or return the values. A batch norm that "
                "trains needs mapped buffers, or track_running_stats=False."
            )

    def _refuse_overlaps(self, targets: Sequence[Tensor]) -> None:
        """The trace has taken each argument for memory of its own."""
        others = [*self.stacks, *self.trace.outside.values()]
        for x in targets:
            if sum(x._storage is y._storage for y in others) > 1:
                raise RuntimeError(
                    "vmap: an inplace operation writes to memory that the function reaches in two "
                    "ways, at least one of them as a mapped argument. Pass a .clone()."
                )

    def _run(
        self,
        ends: Sequence[Tensor],
        values: Sequence[Value],
        kinds: Sequence[Output],
        stacks: Sequence[Tensor],
        shared: dict[Value, Tensor],
        chunk_size: int | None,
    ) -> list[Tensor]:
        trace, tracked = self.trace, [x.requires_grad for x in ends]
        results = [x for x in ends if x.requires_grad]
        sources = [x for x in (*self.leaves, *trace.reached_from(results)) if x.requires_grad]
        effects = [node for node in trace.graph.nodes if node.has_effect]
        function = TracedFunction(trace, values, effects=effects, results=results, sources=sources)

        def on(stacks: Sequence[Tensor]) -> list[Tensor]:
            given = dict(zip([trace.number, *self.leaves], stacks, strict=True))
            edges = trace.origins() | {leaf: edge_of(x) for leaf, x in given.items()}
            operands = shared | {trace.inputs[leaf._storage]: x for leaf, x in given.items()}
            return run(function, kinds, tracked, operands, [edges[x] for x in sources])

        size = stacks[0]._shape[0]
        stacks = [iota.beside(stacks[0], size=size), *stacks]
        if chunk_size is None or size <= chunk_size:
            return on(stacks)
        chunks = map(on, zip(*(x.split(chunk_size) for x in stacks), strict=True))
        return [
            concat(*parts, axis=0) if kind is Output.STACKED else parts[0]
            for kind, *parts in zip(kinds, *chunks, strict=True)
        ]
