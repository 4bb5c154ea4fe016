"""`scan`: a loop whose body is recorded once, however many steps it has."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from treadle.capturing import trees
from treadle.core.mode import mode, using
from treadle.core.mutation import write
from treadle.core.tensor import Tensor
from treadle.ir.primitives.pointwise import copy
from treadle.ir.primitives.scan import slice_type
from treadle.ir.types import DTypeError, ShapeError, type_of
from treadle.ops.arguments import as_int
from treadle.scanning.body import BodyTrace
from treadle.scanning.program import Template
from treadle.scanning.steps import Scan


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    reverse: bool = False,
    *,
    length: int | None = None,
) -> tuple[Any, Any]:
    """The last carry and the stacked outputs of this loop, as one compiled program:

        carry = init
        for t in range(length):             # backward if `reverse`
            carry, ys[t] = fn(carry, xs[t])

    `init`, `xs` and the outputs are tensors or None, nested in tuples, lists, dicts or dataclasses.
    A carry keeps its shapes and dtypes. `length` is needed only if `xs` has no tensors.

    `fn` is called once, on copies that have no values, as under `capture`. It may use any tensor
    from outside, draw random numbers and update buffers. Gradients of any order reach `init`, `xs`
    and the tensors from outside.
    """
    firsts, sequences = _tensors("init", init), _tensors("xs", xs)
    length = _length(sequences, length)
    trace = BodyTrace()
    with trace.active():
        carries = [trace.leaf(x, x._storage.backend, mode.grad) for x in firsts]
        slices = [
            trace.leaf(slice_type(x), x._storage.backend, mode.grad and x.requires_grad)
            for x in sequences
        ]
        result = fn(_nested(init, map(copy, carries)), _nested(xs, map(copy, slices)))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                "scan: expected the function to return a pair (carry, output), but got "
                f"{_describe(result)}."
            )
        # Copies, so that a tensor from outside that is returned as it is has a history in here.
        updated = [copy(x) for x in _next_carries("carry", init, result[0])]
        outputs = [copy(x) for x in _tensors("the output", result[1])]

    # The loop reads only their memory, but a trace around it has to see their history.
    for x in list(trace.tracked) if mode.trace is not None else ():
        copy(x)

    # What the step writes to outside is carried too, and stored after the loop.
    state = [whole for storage, whole in trace.outside.items() if storage in trace.writes]
    for whole in state:
        storage = whole._storage
        carries.append(trace.tensor(trace.inputs[storage], storage.backend))
        updated.append(trace.tensor(trace.values[storage], storage.backend))
    effects = [node for node in trace.graph.nodes if node.has_effect]
    # Eager scans of all lengths share their programs. In a trace, that is up to its own symbols.
    template = Template() if mode.trace is None and length > 1 else None
    steps, sizes = (template.size(), (length,)) if template else (length, ())
    parts = carries, slices, (), updated, outputs, (), effects
    step = Scan(trace, steps, bool(reverse), *parts, template)

    given = [*firsts, *map(copy, state), *sequences]
    results = step.run(*step.bind(dict(zip([*carries, *slices], given, strict=True))), sizes)
    with using(grad=False):
        for whole, last in zip(state, results[len(firsts) :], strict=False):
            write(whole, last)
    return _nested(init, iter(results)), _nested(result[1], iter(results[len(carries) :]))


def _tensors(name: str, tree: Any) -> list[Tensor]:
    leaves = [x for x in trees.leaves(tree) if x is not None]
    for x in leaves:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"scan: expected {name} to hold only tensors and None, but got {_describe(x)}."
            )
    return leaves


def _nested(like: Any, tensors: Iterator[Tensor]) -> Any:
    """New containers shaped as `like`, with the next of `tensors` in place of its own."""
    if parts := trees.split(like):
        return parts[0].build(*[_nested(child, tensors) for child in parts[1]])
    return None if like is None else next(tensors)


def _next_carries(path: str, old: Any, new: Any) -> list[Tensor]:
    """The tensors of `new` in the order of those of `old`, which it must be like."""
    old_parts, new_parts = trees.split(old), trees.split(new)
    if old_parts and new_parts and set(old_parts[0].keys) == set(new_parts[0].keys):
        branch, children = old_parts
        by_key = dict(zip(new_parts[0].keys, new_parts[1], strict=True))
        pairs = zip(branch.keys, children, strict=True)
        return [x for k, y in pairs for x in _next_carries(path + branch.step(k), y, by_key[k])]
    if old is None and new is None:
        return []
    are_tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
    if are_tensors and type_of(old) == type_of(new):
        return [new]
    error = ShapeError if are_tensors and old._shape != new._shape else DTypeError
    raise error(
        f"scan: expected {path} to stay {_describe(old)}, as in init, but the function returned "
        f"{_describe(new)}."
    )


def _describe(x: Any) -> str:
    if isinstance(x, Tensor):
        return str(type_of(x))
    if parts := trees.split(x):
        branch = parts[0]
        contents = len(branch.keys) if branch.is_sequence else list(branch.keys)
        return f"a {type(x).__name__} of {contents}"
    return "None" if x is None else type(x).__name__


def _length(sequences: Sequence[Tensor], length: int | None) -> int:
    lengths = [x._shape[0] if x._shape else -1 for x in sequences]
    if length is not None:
        lengths.append(as_int("scan", length))
    if not lengths or lengths[0] < 0 or any(other != lengths[0] for other in lengths):
        raise ShapeError(
            "scan: expected one number of steps, from dimension 0 of each tensor in xs or from "
            f"length, but got shapes {[list(x._shape) for x in sequences]} and length={length}."
        )
    return lengths[0]
