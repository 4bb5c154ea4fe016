"""`capture_step` for a PyTorch optimizer, model and batch.

Dynamo traces the user's function, followed by a call that marks the loss. If that gives one graph,
and Treadle has all of its operations, the graph's callable runs the whole step as one program.
Otherwise the forward pass runs as under `torch.compile`, and only the update is captured.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, final

import numpy as np
import torch
from torch._dynamo import error_on_graph_break
from torch._dynamo.exc import Unsupported, UserError
from torch.fx import GraphModule
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from treadle.bridge import gradients, graph, memory, threads, updates
from treadle.bridge.backend import Backend, is_fragment
from treadle.bridge.calls import Call, Slot, Values, filled
from treadle.bridge.fallbacks import Fallback
from treadle.bridge.optimizers import mirror_of
from treadle.bridge.plans import KnownGradients, WholeForward
from treadle.bridge.segment import Segment
from treadle.bridge.snapshots import Snapshot, traced_modules
from treadle.capturing import trees
from treadle.capturing.function import MAX_RECORDINGS
from treadle.capturing.report import Report
from treadle.capturing.step import training
from treadle.capturing.step.result import StepResult
from treadle.core.errors import CaptureError, NonFiniteError, user_source
from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor

_numbers = itertools.count()


@torch.compiler.allow_in_graph
def _mark_loss(loss: torch.Tensor) -> torch.Tensor:
    return loss.clone()


@torch.compiler.allow_in_graph
def _snapshot(x: torch.Tensor) -> torch.Tensor:
    return x.detach().clone()


def _marking(function: Callable[..., Any]) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        named = dict(result.items()) if isinstance(result, Mapping) else {"loss": result}
        loss = named.pop("loss", None)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or "grad_norm" in named:
            return result  # for the error
        named = tree_map_only(torch.Tensor, _snapshot, named)
        return {"loss": _mark_loss(loss), **named}

    # Dynamo keeps its graphs, and its notes on which sizes change, by the code and its name.
    forward.__code__ = forward.__code__.replace(co_name=f"forward_{next(_numbers)}")
    return forward


@dataclass
class _Request:
    """The call of a step that is under way."""

    step: TorchStep
    updates: bool
    #: PyTorch's, before the call.
    random_state: torch.Tensor
    #: Whether Dynamo has given one graph.
    is_whole: bool = False
    #: Whether the graph has run the whole step, and with what norm of the gradients.
    is_done: bool = False
    grad_norm: torch.Tensor | None = None
    snapshot: Snapshot = field(default_factory=Snapshot)


class _Skipped(Exception):
    """Leaves Dynamo's frame before that stores the tensors of a refused step in Python's state."""


#: Dynamo keeps its back ends for good, so they find the step here and do not hold it.
_request = contextvars.ContextVar[_Request]("request")


@final
class _StepBackend(Backend):
    def __call__(
        self, module: GraphModule, examples: Sequence[Any], **settings: Any
    ) -> Callable[..., Any]:
        self.note_graph_breaks()
        _request.get().step._watch(traced_modules())
        marks = module.graph.find_nodes(op="call_function", target=_mark_loss)
        if marks and marks[0].args[0].op == "placeholder":  # all that is left after a graph break
            return module.forward
        translation = self.translate(module, examples)
        if translation is None:
            return module.forward
        forward = graph.Graph(translation, self.fallbacks, is_fragment=is_fragment(module))
        if not marks:
            return forward
        loss, undivided = translation.nodes[marks[0]], None
        if not translation.fallbacks:
            undivided = graph.Graph(translation, self.fallbacks, on_pytorchs_tape=False)
        returned = module.graph.output_node().all_input_nodes
        keeps_tensors = not all(node in marks or node.target is _snapshot for node in returned)

        def whole(*arguments: Any) -> Any:
            request = _request.get()
            request.is_whole = True
            if undivided is None or request.is_done:
                return forward(*arguments)
            skipped = request.step.skipped
            outputs = request.step._run_whole(request, undivided, loss, arguments)
            if keeps_tensors and request.step.skipped != skipped:
                raise _Skipped
            return forward(*arguments) if outputs is None else outputs

        return whole


@final
class TorchStep:
    """What `capture_step` returns for a PyTorch optimizer. It has the members of `CapturedStep`."""

    def __init__(
        self,
        function: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float | None,
        on_nonfinite: str,
        fixed_shapes: bool,
    ) -> None:
        if not callable(function):
            raise TypeError(f"capture_step: expected a function or a module, but got {function!r}.")
        if training.needs_closure(optimizer):
            raise TypeError(
                f"capture_step: {type(optimizer).__name__} evaluates the loss itself, through a "
                'closure. Let that call a model from torch.compile(model, backend="treadle").'
            )
        self.__wrapped__ = function
        self.__name__: str = getattr(function, "__name__", type(function).__name__)
        self._optimizer = optimizer
        self._mirror = mirror_of(optimizer)
        self._generation = 0

        def run_plan(plan: Callable[..., Any], *inputs: Any) -> Any:
            return plan(*inputs)

        run_plan.__name__ = self.__name__
        self._step = training.CapturedStep(
            run_plan, self._mirror, max_grad_norm, on_nonfinite, fixed_shapes=False
        )
        self._shapes: dict[str, tuple[int, ...]] | None = {} if fixed_shapes else None
        self._plans: dict[Any, Callable[..., Any]] = {}
        self._backend = _StepBackend()
        self._source = user_source()
        self._forward = self._compiled()
        self._dry_forward: Callable[..., Any] | None = None
        #: How many calls have met a graph break.
        self._broken_calls = 0
        #: The modules that Dynamo has met.
        self._modules = weakref.WeakSet[torch.nn.Module]()
        #: Whether the last call ran in pieces, which change modules before a step can be refused.
        self._has_pieces = False

    def _watch(self, modules: Sequence[torch.nn.Module]) -> None:
        self._modules.update(modules)
        _request.get().snapshot.add(modules)

    def _compiled(self) -> Callable[..., Any]:
        return torch.compile(
            _marking(self.__wrapped__),
            backend=self._backend,
            recompile_limit=MAX_RECORDINGS,
            isolate_recompiles=True,
        )

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._optimizer

    @property
    def skipped(self) -> int:
        return self._step.skipped

    @skipped.setter
    def skipped(self, count: int) -> None:
        self._step.skipped = count

    @property
    def max_grad_norm(self) -> float | None:
        return self._step.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float) -> None:
        self._step.max_grad_norm = limit

    def __call__(self, /, *args: Any, **kwargs: Any) -> StepResult:
        return self._run(args, kwargs, updates=True)

    def accumulate(self, /, *args: Any, **kwargs: Any) -> StepResult:
        return self._run(args, kwargs, updates=False)

    @torch.compiler.disable
    def _run(self, args: Any, kwargs: Any, *, updates: bool) -> StepResult:
        if mode.trace is not None:
            raise CaptureError.at(
                f"A step of PyTorch's model cannot be part of the recording of {mode.trace.name}.",
                "Call it outside the captured function.",
            )
        args, kwargs = trees.mapped(_as_tensor, (args, kwargs))
        shapes = None if self._shapes is None else self._checked_shapes(args, kwargs)
        with self._mirror.lock:
            self._follow_optimizer()
            earlier: list[tuple[torch.Tensor, torch.Tensor]] = []
            request = _Request(self, updates, torch.get_rng_state())
            if self._has_pieces:
                request.snapshot.add(self._modules)
            skipped, failed = self.skipped, False
            tokens = _request.set(request), graph.journal.set(earlier)
            try:
                with torch.enable_grad():
                    result = self._forward_and_update(request, args, kwargs)
                failed = self.skipped != skipped
            except BaseException:
                failed = not self._mirror.has_stepped  # Ctrl-C may come after the update
                raise
            finally:
                _request.reset(tokens[0])
                graph.journal.reset(tokens[1])
                self._has_pieces = not request.is_done
                if failed:
                    torch.set_rng_state(request.random_state)
                    for x, values in reversed(earlier):
                        x.detach().copy_(values)
                    request.snapshot.restore()
        if self._shapes is not None and shapes is not None:
            self._shapes |= shapes
        return result

    def _checked_shapes(self, args: Any, kwargs: Any) -> dict[str, tuple[int, ...]]:
        named = {f"#{i}": x for i, x in enumerate(args)} | kwargs
        shapes = {
            name + keystr(path): tuple(x.shape)
            for name, value in named.items()
            for path, x in tree_flatten_with_path(_as_dict(value))[0]
            if isinstance(x, torch.Tensor)
        }
        for name, shape in (self._shapes or {}).items():
            if shapes.get(name, shape) != shape:
                raise CaptureError.at(
                    f"The shapes are fixed for {self.__name__}: expected argument {name} of shape "
                    f"{list(shape)}, but got {list(shapes[name])}.",
                    "Drop or pad the odd batch, or make the step without fixed_shapes=True.",
                )
        return shapes

    def _follow_optimizer(self, *, after_forward: bool = False) -> None:
        self._mirror.follow(after_forward=after_forward)
        if self._generation != self._mirror.generation:
            self._generation = self._mirror.generation
            self._step.free()
            self._plans.clear()

    def _fall_back(self, what: str) -> None:
        self._backend.fallbacks.add([Fallback(f"{what}.", self._source)])

    def _forward_and_update(self, request: _Request, args: Any, kwargs: Any) -> StepResult:
        fallbacks = self._backend.fallbacks
        if os.environ.get("TREADLE_CAPTURE") == "0":
            result = _marking(self.__wrapped__)(*args, **kwargs)
        else:
            self._backend.ignore_earlier_graph_breaks()
            try:
                result = self._traced_forward(args, kwargs)
            except _Skipped:
                result = self._forward_without_effects(request, args, kwargs)
            self._broken_calls += not request.is_whole
            if not request.is_whole:
                self._backend.note_graph_breaks()
                if not fallbacks.known and isinstance(result, Mapping) and "loss" in result:
                    self._fall_back(f"Parts of {self.__name__}, which Dynamo has not traced whole")
        loss, others = training.loss_and_others(self.__name__, result, torch.Tensor)
        if not request.is_done:
            self._follow_optimizer(after_forward=True)
            if self._mirror.obstacle:
                self._fall_back(self._mirror.obstacle)
            fallbacks.warn()
            request.grad_norm = self._update(loss, request.updates)
        return StepResult(loss.detach(), request.grad_norm, others, None)

    def _traced_forward(self, args: Any, kwargs: Any) -> Any:
        """A first call may break where it sets a model up. So the second tries for one graph."""
        if self._broken_calls == 1:
            self._broken_calls += 1
            forward = self._compiled()
            # A break raises while Dynamo traces, which is before anything has run.
            with contextlib.suppress(Unsupported, UserError), error_on_graph_break(True):
                result = forward(*args, **kwargs)
                self._forward = forward
                return result
        return self._forward(*args, **kwargs)

    def _forward_without_effects(self, request: _Request, args: Any, kwargs: Any) -> Any:
        """The results of a skipped step, which only Dynamo's frame can put together."""
        torch.set_rng_state(request.random_state)
        self._dry_forward = self._dry_forward or self._compiled()
        with torch._dynamo.config.patch(replay_side_effects=False):
            return self._dry_forward(*args, **kwargs)

    def _run_whole(
        self, request: _Request, forward: graph.Graph, loss: Slot, arguments: Sequence[Any]
    ) -> Any:
        """Run the whole step and give what the graph returns, or None if that cannot be done."""
        values = forward.start(arguments)
        (segment,) = (part for part in forward.parts if not isinstance(part, Call))
        if self._mirror.obstacle or self._is_in_the_way(segment, values):
            return None
        for part in forward.parts:
            if isinstance(part, Call):
                graph.run_in_pytorch(part, values)
            else:
                self._launch(request, part, loss, values)
        return filled(forward.outputs, values)

    def _is_in_the_way(self, segment: Segment, values: Values) -> bool:
        trained = [x for slot in segment.inputs if (x := values[slot]).requires_grad]
        if any(x.grad_fn is not None for x in trained):
            self._fall_back("The backward pass, since an input has a history from before the step")
        elif any(x._backward_hooks or x._post_accumulate_grad_hooks for x in trained):
            self._fall_back("The backward pass, since a weight has a hook")
        elif graph.writes_overlap(segment, values, and_update=True):
            self._fall_back("The backward pass, since an input overlaps a tensor that is written")
        else:
            return False
        return True

    def _launch(self, request: _Request, segment: Segment, loss: Slot, values: Values) -> None:
        known, weights, arguments = self._mirror.weights, [], []
        for slot in segment.inputs:
            x = values[slot]
            weights.append(weight := known.get(id(x)) if x.requires_grad else None)
            if weight is None:
                arguments.append(graph.shared(slot, x, False))
        key = (segment, *map(id, weights))
        if key not in self._plans:
            self._plans[key] = WholeForward(segment, weights, loss, self._source)
        arguments += graph.other_arguments(segment, values)
        result = self._call_step(self._plans[key], arguments, request.updates)
        torch.autograd.graph.increment_version([values[x] for x in segment.written_inputs])
        found = gradients.converted(result["results"], segment.permutations)
        values.update(zip(segment.results, found, strict=True))
        if segment.views:
            graph.replay_in_pytorch(segment.views, values)
        request.is_done, request.grad_norm = True, _norm_of(result)

    def _call_step(self, plan: Any, arguments: Sequence[Any], updates: bool) -> StepResult:
        threads.take_cores()
        with using(grad=True, autocast=()):
            return (self._step if updates else self._step.accumulate)(plan, *arguments)

    def _update(self, loss: torch.Tensor, is_last: bool) -> torch.Tensor | None:
        """Differentiate in PyTorch, and go on in Treadle if it can. Returns the norm."""
        grads = updates.gradients_of(loss, self._optimizer)
        if not grads:
            raise training.reaches_nothing(self.__name__)
        if self._mirror.obstacle is None:
            weights = [self._mirror.weights[id(p)] for p in grads]
            key = tuple(map(id, weights))
            if key not in self._plans:
                self._plans[key] = KnownGradients(weights)
            arguments = [memory.from_torch(x.to_dense()) for x in (loss.cpu(), *grads.values())]
            return _norm_of(self._call_step(self._plans[key], arguments, is_last))
        theirs = self._mirror.updates
        grads = theirs.average(grads) if is_last else theirs.with_batch(grads)
        norm = updates.total_norm(grads)
        if not norm.isfinite():
            message = training.NON_FINITE if is_last else training.NOT_GATHERED
            self._step._failed(NonFiniteError(message.format(norm.item(), loss.item())))
        elif is_last:
            theirs.apply(grads, norm, self.max_grad_norm)
        else:
            theirs.keep(grads)
        return norm if is_last else None

    def explain(self) -> str:
        """What runs in PyTorch and why, and the recordings of the rest."""
        lines = [f"In PyTorch: {fallback}" for fallback in self._backend.fallbacks.known]
        return Report("\n".join([*lines, self._step.explain()]))

    def free(self) -> None:
        """Release the recordings. The next call records again."""
        with self._mirror.lock:
            self._step.free()
            self._plans.clear()
            self._forward, self._broken_calls = self._compiled(), 0
            self._dry_forward = None

    __reduce__ = training.CapturedStep.__reduce__

    def __repr__(self) -> str:
        return f"<captured {self.__name__}>"


def _as_tensor(x: Any) -> Any:
    if isinstance(x, Tensor):  # as from Treadle's DataLoader
        return torch.from_dlpack(x)
    if type(x) is not np.ndarray:
        return x
    return memory.from_array(x.copy() if min(x.strides, default=0) < 0 else x)


def _as_dict(x: Any) -> Any:
    """A tokenizer's batch is a mapping, but no dict."""
    return dict(x) if isinstance(x, Mapping) else x


def _norm_of(result: StepResult) -> torch.Tensor | None:
    return None if result.grad_norm is None else memory.to_torch(result.grad_norm)
