"""The one cache of compiled graphs, and the one way to run them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, final

from treadle.backends.base import Backend, Executable
from treadle.backends.ranges import Ranged
from treadle.core.mode import mode
from treadle.core.storage import Storage
from treadle.core.tensor import Tensor, require_writable
from treadle.ir.graph import Graph
from treadle.ir.lengths import text
from treadle.ir.subgraphs import fingerprint
from treadle.ir.symbolic import Symbols
from treadle.ir.types import Array

_compiled = weakref.WeakValueDictionary[Hashable, Executable]()


def program_for(graph: Graph, backend: Backend) -> Executable:
    """`graph`, compiled. Equal graphs share a program for as long as somebody holds it.

    If it has symbols, `.at(sizes)` of that is what runs.
    """
    # A profile credits kernels to lines, so the same work on other lines is another program.
    lines = tuple([node.source for node in graph.nodes])
    key = (backend.compile, fingerprint(graph), graph.symbols and _stated(graph.symbols), lines)
    program = _compiled.get(key)
    if program is None:
        program = Ranged(graph, backend) if graph.symbols else backend.compile(graph)
        _compiled[key] = program
    return program


def _stated(symbols: Symbols) -> Hashable:
    """Equal for the symbols of two traces if they mean the same, under the same conditions."""
    return (
        symbols.matches_exact,
        tuple([(x.function, x.low, x.high, *map(text, x.operands)) for x in symbols.atoms]),
        tuple([(size.text, bounds) for size, bounds in symbols.bounded.items()]),
        tuple([size.text for size in symbols.nonzero]),
        tuple([size.text for size in symbols.assumed]),
    )


@final
class Unstored(list[Array]):
    """The outputs of a run that stored none of its writes."""


def launch(
    program: Executable,
    arrays: tuple[Array, ...],
    written: Sequence[Storage] = (),
    on_failure: Callable[[Exception], None] | None = None,
) -> list[Array]:
    """Run `program` on `arrays` as a transaction, and give its outputs.

    `written` are the storages that it writes to, whose memory no other input may reach. If a check
    fails, nothing is stored and its error is raised, or else handed to `on_failure`.
    """
    # Beforehand, so that no Ctrl-C can leave a write that no version shows.
    for storage in written:
        storage.version += 1
    outputs, failure = program.run(arrays)
    if failure is None:
        return outputs
    for storage in written:
        storage.version -= 1
    if on_failure is None:
        raise failure
    on_failure(failure)
    return Unstored(outputs)


def storages_to_write(operands: Sequence[Any], positions: Sequence[int]) -> list[Storage] | None:
    """Announce writes to the operands at `positions`. None if they might change other operands."""
    storages = []
    for x in operands:
        if isinstance(x, Tensor):
            storages.append(x._storage)
    has_repeats = len(storages) > 1 and len(set(storages)) < len(storages)
    written = []
    for position in positions:
        x = operands[position]
        if has_repeats and storages.count(x._storage) > 1:
            return None
        if x._chain or x._storage.lent:
            require_writable(x)
            # Only the memory that NumPy lends can overlap that of another storage.
            if x._storage.lent and sum(storage.lent for storage in storages) > 1:
                return None
        written.append(x._storage)
    if mode.keeper is not None:
        for position in positions:
            mode.keeper.before_write(operands[position])
    return written
