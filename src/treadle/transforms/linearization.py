"""A function at one point, and the products of its Jacobian with vectors from either side.

Both come from the one tape. A backward pass is linear in its seeds, so the gradient of that pass
with respect to them is its transpose: the forward derivative. No operation needs a second rule. In
a compiled program nothing uses the first pass's own results, and only the transpose is left.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, final

from treadle.autograd.function import Function
from treadle.capturing import trees
from treadle.core.engine import backpropagate
from treadle.core.errors import user_source
from treadle.core.mode import mode, using
from treadle.core.storage import Storage
from treadle.core.tape import Keeper, Node, Saved, anomaly, edge_of, with_history
from treadle.core.tensor import Tensor
from treadle.core.trace import Trace
from treadle.ir.graph import Source
from treadle.ir.op import Needs
from treadle.ir.primitives.creation import zeros
from treadle.ir.primitives.pointwise import copy
from treadle.ir.types import DTypeError
from treadle.transforms.nests import rebuilt, tensors_in


@final
class _Origin(Node):
    """Where the variables of a derivative begin. Gradients from further out pass through it."""

    __slots__ = ()

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        """Become the history of `tensors`, which nothing else holds."""
        super().__init__([edge_of(x) for x in tensors], tensors)

    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        return grads

    def history(self, tensors: Iterable[Tensor]) -> list[Node]:
        """The nodes from this one on that `tensors` come from, the oldest first."""
        nodes: dict[int, Node] = {}
        pending = [edge_of(x) for x in tensors]
        while pending:
            if isinstance(edge := pending.pop(), tuple):
                node = edge[0]
                if node.number >= self.number and node.number not in nodes:
                    nodes[node.number] = node
                    pending.extend(node.edges)
        return [nodes[number] for number in sorted(nodes)]

    def lead_out(self, tensors: Sequence[Tensor]) -> list[bool]:
        """For each of `tensors`, whether it depends on something outside that needs a gradient."""
        open_nodes: set[Node] = set()

        def leads_out(edge: Any) -> bool:
            if not isinstance(edge, tuple):
                return edge is not None
            if edge[0] is self:
                return self.needs[edge[1]]
            return edge[0].number < self.number or edge[0] in open_nodes

        for node in self.history(tensors):
            if any(map(leads_out, node.edges)):
                open_nodes.add(node)
        return [leads_out(edge_of(x)) for x in tensors]


@final
class _Watch(Keeper):
    """Sees that the tape has all that a forward derivative has, and watches for random draws."""

    def __init__(self, refuses_draws: str | None) -> None:
        self.outer = outer = mode.keeper
        self.refuses_draws = refuses_draws
        #: By the trace that saved them and by their storage. An outer watch sees them too.
        self.saved: dict[tuple[Trace | None, Storage], list[Saved]]
        self.saved = outer.saved if isinstance(outer, _Watch) else {}
        #: What the user's code has read under `no_grad`, where tangents would go on.
        self.unrecorded: list[tuple[Tensor, Source | None]] = []

    @property
    def trace(self) -> Trace | None:  # type: ignore[override]
        """Unlike other keepers, it follows into a vmap or a scan."""
        return mode.trace

    def on_save(self, saved: Saved) -> None:
        assert saved.tensor is not None
        self.saved.setdefault((mode.trace, saved.tensor._storage), []).append(saved)

    def on_write(self, target: Tensor) -> None:
        """Forward mode saves nothing, so a function may overwrite anything."""
        for saved in self.saved.pop((mode.trace, target._storage), ()):
            kept = copy(saved.tensor)
            saved.hold(kept, kept._version)

    def after_read(self, operands: Sequence[Any]) -> None:
        if mode.paused and not mode.grad and not _is_in_a_function():
            tracked = (x for x in operands if isinstance(x, Tensor) and x.requires_grad)
            self.unrecorded += [(with_history(x, edge_of(x)), user_source()) for x in tracked]
        super().after_read(operands)

    def before_draw(self, name: str) -> None:
        if self.refuses_draws:
            raise RuntimeError(
                f"{self.refuses_draws}: {name} draws random numbers, which randomness='error' "
                "refuses. Pass randomness='same', or 'different' for other numbers in each column."
            )
        super().before_draw(name)


def _is_in_a_function() -> bool:
    """Whether an `autograd.Function` is running, whose own rule covers all that it does."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not Linearization.__init__.__code__:
        if frame.f_code is Function.apply.__code__:
            return True
        frame = frame.f_back
    return False


@final
class Linearization:
    """`function(*primals)`, kept on the tape.

    Its results have a history only as far as something outside of it needs their gradients.

    Args:
        for_batches: whether its products may be taken under `vmap`, or forward. Captured functions
            then run as plain ones, since their replays can be part of no trace.
    """

    #: It holds only tensors and their tape, so a recording that is handed it needs no guards.
    _read_when_called = ()

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        primals: Sequence[Any],
        has_aux: bool,
        *,
        for_batches: bool = True,
        refuses_draws: bool = False,
    ) -> None:
        self.name = name
        self.inputs = tensors_in(name, "the arguments to differentiate", tuple(primals))
        for x in self.inputs:
            if not x.dtype.is_inexact:
                raise DTypeError(f"{name}: expected floating arguments, but got {x.dtype.name}.")
        variables = [copy(x) for x in self.inputs]
        self._origin = _Origin(variables)
        # The function may write to its variables, and so give them another history.
        self._variables = [with_history(x, x._edge) for x in variables]
        self._watch = _Watch(name if refuses_draws else None)
        with using(grad=True, paused=False, keeper=self._watch if for_batches else mode.keeper):
            result = function(*rebuilt(tuple(primals), variables))
        self._watch.saved = {}
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise RuntimeError(
                f"{name}: with has_aux=True, expected the function to return a tuple (output, "
                f"aux), but got {type(result).__name__}."
            )
        self._result: Any = result[0] if has_aux else result
        self._aux: Any = result[1] if has_aux else None
        self.outputs = tensors_in(name, "the result of the function", self._result)
        if not self.outputs:
            raise RuntimeError(f"{name}: expected the function to return a tensor, but got none.")

    @property
    def result(self) -> Any:
        return self._released(self._result)

    @property
    def aux(self) -> Any:
        return self._released(self._aux)

    def _released(self, nest: Any) -> Any:
        tracked = [x for x in trees.leaves(nest) if isinstance(x, Tensor) and x.requires_grad]
        kept = self._origin.lead_out(tracked) if mode.grad else [False] * len(tracked)
        closed = {x for x, is_kept in zip(tracked, kept, strict=True) if not is_kept}
        return trees.mapped(
            lambda x: x._alias() if isinstance(x, Tensor) and x in closed else x, nest
        )

    @functools.cached_property
    def _leads_out(self) -> bool:
        return any(self._origin.lead_out(self.outputs))

    def pull(
        self, cotangents: Sequence[Tensor | None], create_graph: bool | None = None
    ) -> list[Tensor]:
        """For each input, the product of `cotangents` with the Jacobians of the outputs."""
        return self._products(self.outputs, cotangents, self._variables, create_graph)

    def push(self, tangents: Sequence[Tensor | None], strict: bool = False) -> list[Tensor]:
        """For each output, the product of its Jacobians with the `tangents` of the inputs."""
        seeds, grads = self.transpose
        return self._products(grads, tangents, seeds, None, strict)

    @functools.cached_property
    def transpose(self) -> tuple[list[Tensor], list[Tensor | None]]:
        """A backward pass from seeds that are variables, and its gradients."""
        self._refuse_unrecorded()
        seeds = [zeros(y, y) for y in self.outputs]
        _Origin(seeds)
        pairs = [pair for pair in zip(self.outputs, seeds, strict=True) if pair[0].requires_grad]
        with using(transposing=True):
            found = backpropagate(pairs, self._variables, retain_graph=True, create_graph=True)
        return seeds, [found.get(x) for x in self._variables]

    def _refuse_unrecorded(self) -> None:
        for x, source in self._watch.unrecorded:
            # The history of what a vmap or a scan has traced begins at its own inputs.
            if self._origin in (nodes := self._origin.history([x])) or (
                x._array is None and _starts_anew(nodes)
            ):
                line = f" ({source.file}:{source.line})" if source else ""
                raise RuntimeError(
                    f"{self.name}: the function computes from its arguments under no_grad{line}, "
                    "where a forward derivative cannot follow. Leave it out, or .detach() the "
                    "operands to stop the derivative. Around the whole call, no_grad is fine."
                )

    def _products(
        self,
        ends: Sequence[Tensor | None],
        vectors: Sequence[Tensor | None],
        starts: Sequence[Tensor],
        create_graph: bool | None,
        strict: bool = False,
    ) -> list[Tensor]:
        given = zip(ends, vectors, strict=True)
        pairs = [(y, v) for y, v in given if y is not None and v is not None and y.requires_grad]
        if create_graph is None:
            create_graph = mode.grad
        create_graph &= self._leads_out or any(v.requires_grad for _, v in pairs)
        found = backpropagate(
            pairs,
            wanted := [x for x in starts if x.requires_grad],
            retain_graph=True,
            create_graph=create_graph,
            refuse_nan=anomaly.enabled and anomaly.check_nan,
        )
        if strict and len(found) < len(wanted):
            raise RuntimeError(
                f"{self.name}: a result does not depend on the arguments. Pass strict=False to get "
                "zeros."
            )
        products: list[Tensor] = self._released(
            [found[x] if x in found else zeros(x, x) for x in starts]
        )
        return products


def _starts_anew(nodes: Sequence[Node]) -> bool:
    edges = (edge for node in nodes for edge in node.edges)
    return any(isinstance(edge, Tensor) and edge._array is None for edge in edges)
