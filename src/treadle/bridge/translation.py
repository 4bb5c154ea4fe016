"""Turn a Dynamo graph into a list of calls.

A node becomes the ATen operations that it runs, if Treadle has them all. If not, it stays one call
of PyTorch's, exactly as the user wrote it.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, final

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses import FakeTensor
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.fx import GraphModule, Node, map_arg

from treadle.bridge import memory
from treadle.bridge.aten import SYMBOLIC, Recorder, Unsupported, Untranslatable, formula_of
from treadle.bridge.calls import Call, Formula, leaves, mapped, needs
from treadle.bridge.fallbacks import Fallback
from treadle.core.errors import PACKAGE
from treadle.ir.graph import Source

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, PACKAGE)
#: The functions by which a graph switches gradients and autocast.
_SETTINGS = {
    *("_set_grad_enabled", "_enter_autocast", "_exit_autocast", "set_autocast_enabled"),
    *("set_autocast_dtype", "set_autocast_cache_enabled", "clear_autocast_cache"),
    *("autocast_increment_nesting", "autocast_decrement_nesting"),
}
#: These run no ATen operation, and yet have an effect.
_ON_THE_TAPE = {"requires_grad_", "retain_grad", "register_hook", "backward", "grad"}
#: Between these, as inside `torch.vmap`, tensors are not what they seem.
_ENTERS = ("_vmap_increment_nesting", "_grad_increment_nesting", "_jvp_increment_nesting")
_LEAVES = ("_vmap_decrement_nesting", "_grad_decrement_nesting", "_jvp_decrement_nesting")
#: These change what all later operations do, in ways that the recording does not follow.
_MODES = ("inference_mode", "dual_level", "torch_function_stack", "saved_tensors_default_hooks")
_PLAIN = (bool, int, float, *SYMBOLIC)


def innermost(frames: Iterable[tuple[str, int]]) -> Source | None:
    """The last line of a stack that belongs to a model, and not to PyTorch or Treadle."""
    sources = [Source(file, int(line)) for file, line in frames]
    return next((x for x in reversed(sources) if not x.file.startswith(_LIBRARIES)), None)


def _source(node: Node) -> Source | None:
    return innermost(re.findall(r'File "(.+)", line (\d+)', node.stack_trace or ""))


def _name(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _function(module: GraphModule, node: Node) -> Callable[..., Any]:
    if not isinstance(node.target, str):
        return node.target
    if node.op == "call_method":
        return functools.partial(_method, node.target)
    return module.get_submodule(node.target)


@contextlib.contextmanager
def _settings_kept() -> Iterator[None]:
    """A graph that ends at a graph break may leave them changed."""
    on, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        torch.set_autocast_enabled("cpu", on)
        torch.set_autocast_dtype("cpu", dtype)


@final
class Translation:
    """Raises `Untranslatable` if no part of the graph can be taken out of PyTorch.

    Attributes:
        inputs: a slot or formula for each argument of the graph.
        constants: the values of the slots that are neither arguments nor results.
        outputs: what the graph returns, in slots and formulas.
        nodes: the same for each node, at the time that it ran.
    """

    def __init__(self, module: GraphModule, examples: Sequence[Any]) -> None:
        self._recorder = Recorder()
        self.calls = self._recorder.calls
        self.constants: dict[Any, Any] = {}
        self.fallbacks: list[Fallback] = []
        self.nodes: dict[Node, Any] = {}
        #: The symbols that a run knows by now.
        self._known: set[Any] = set()
        self._open_transforms = 0

        arguments = module.graph.find_nodes(op="placeholder")
        fakes = [node.meta["example_value"] for node in arguments]
        for x in examples:
            if isinstance(x, torch.Tensor) and (kind := _obstacle(x)):
                first = next((node for node in module.graph.nodes if node.stack_trace), None)
                raise Untranslatable(f"Work on {kind}", first and _source(first))
        every = leaves([node.meta.get("example_value") for node in module.graph.nodes])
        modes = (x.fake_mode for x in every if isinstance(x, FakeTensor))
        with (
            next(modes, None) or detect_fake_mode() or TracingContext.get().fake_mode,
            enable_python_dispatcher(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            _settings_kept(),
            # The recorder knows an `autograd.Function` by this, and the whole graph may be in one.
            _set_fwd_grad_enabled(True),
        ):
            values = list(map(self._supplied, fakes))
            self.inputs = self._recorder.template(values)
            for slot, node, x in zip(self.inputs, arguments, examples, strict=True):
                if isinstance(x, torch.Tensor):
                    slot.lasts = isinstance(x, torch.nn.Parameter) or "_buffers_" in node.name
            self.outputs = self._recorder.template(self._run(module, values))

    def _supplied(self, example: Any) -> Any:
        """A stand-in for a value that PyTorch supplies, of which Dynamo has an example."""

        def stand_in(x: Any) -> Any:
            if isinstance(x, torch.Tensor) and is_functorch_wrapped_tensor(x):
                x = object()
            if isinstance(x, torch.Tensor):
                if x.layout is not torch.strided or type(x) is not FakeTensor:
                    raise Untranslatable("Work on tensors that are not plain arrays", None)
                x = _like(x)
                sizes = self._recorder.declare(x).shape
            elif x is None or isinstance(x, (*_PLAIN, str, torch.dtype, torch.device)):
                sizes = (formula_of(x),)
            else:
                sizes = self._recorder.declare(x).shape
            self._known.update(n.symbols[0] for n in sizes if type(n) is Formula and n.is_symbol)
            return x

        return mapped(stand_in, example)

    def _run(self, module: GraphModule, arguments: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in module.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                break
            if node.op == "get_attr":
                values[node] = self._attribute(operator.attrgetter(node.target)(module))
            elif node.op != "placeholder":
                try:
                    values[node] = self._call(node, _function(module, node), args, kwargs)
                except Untranslatable as error:
                    raise Untranslatable(error.args[0], _source(node)) from None
            self.nodes[node] = self._recorder.template(values[node])
        return args[0]

    def _attribute(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        fake = _like(value)
        self.constants[self._recorder.declare(fake, lasts=True)] = value
        return fake

    def _call(self, node: Node, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        recorder, name = self._recorder, _name(node)
        example = node.meta.get("example_value")
        if name.endswith(_MODES):
            raise Untranslatable(f"A graph that calls {name}")
        if name == "tag_activation_checkpoint":  # Treadle decides for itself what to recompute
            return self._run(args[0], args[1:])
        if name in _SETTINGS:
            result = function(*args, **kwargs)
            context = self._supplied(result) if name == "_enter_autocast" else None
            self._in_pytorch(node, function, args, kwargs, context).stands_aside = True
            return result
        if example is not None and all(isinstance(x, _PLAIN) for x in leaves(example)):
            if self._known.issuperset(needs(recorder.template(example))):
                return example
            if name == "item" and _is_python_float(node.args[0]):
                self._in_pytorch(node, function, args, kwargs, self._supplied(example))
                self.calls.insert(0, self.calls.pop())
                return example

        start, stands_aside = len(self.calls), False
        if name in _ENTERS or self._open_transforms:
            if not self._open_transforms:
                self.fallbacks.append(Fallback("A transform of torch.func.", _source(node)))
            self._open_transforms += (name in _ENTERS) - (name in _LEAVES)
        elif any(isinstance(x, torch.Tensor) for x in leaves((args, kwargs, example))):
            try:
                return self._in_treadle(node, function, args, kwargs)
            except Unsupported as reason:
                del self.calls[start:]
                self.fallbacks.append(Fallback(f"{name}: {reason}.", _source(node)))
        else:  # an assertion about sizes, or a choice among PyTorch's kernels
            stands_aside = example is None or not any(needs(recorder.template(example)))
        result = self._supplied(example)
        if example is None and node.users:  # Dynamo keeps no example of what is not a tensor
            result = self._supplied(object())
        self._in_pytorch(node, function, args, kwargs, result).stands_aside = stands_aside
        return result

    def _in_treadle(self, node: Node, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        recorder, start = self._recorder, len(self.calls)
        if _name(node) == "autograd_function_apply":
            raise Unsupported("an autograd.Function")
        if _name(node) in _ON_THE_TAPE or isinstance(function, torch._ops.HigherOrderOperator):
            raise Unsupported("Treadle has no such function")
        recorder.source, recorder.autocast = _source(node), torch.is_autocast_enabled("cpu")
        try:
            with recorder:
                result = function(*args, **kwargs)
        except (Unsupported, Untranslatable):
            raise
        except Exception as error:  # Dynamo has run it, so it is the recording that it cannot bear
            raise Unsupported(f"it cannot be traced ({str(error).splitlines()[0]})") from None
        if result is None and len(self.calls) == start and node.meta.get("example_value") is None:
            raise Unsupported("Treadle has no such function")
        for ours, theirs in zip(
            leaves(result), leaves(node.meta.get("example_value")), strict=False
        ):
            if isinstance(ours, torch.Tensor) and ours.dtype != getattr(
                theirs, "dtype", ours.dtype
            ):
                raise Unsupported(f"Treadle would give {ours.dtype} and not {theirs.dtype}")
        wanted = needs([(call.args, call.kwargs) for call in self.calls[start:]])
        if not self._known.issuperset(x for x in wanted if type(x) is str):
            raise Untranslatable("A size that Dynamo does not pass on")
        return result

    def _in_pytorch(
        self, node: Node, function: Callable[..., Any], args: Any, kwargs: Any, result: Any
    ) -> Call:
        args, kwargs, result = self._recorder.template((args, kwargs, result))
        call = Call(function, args, kwargs, result, _source(node))
        self.calls.append(call)
        return call


def _like(x: torch.Tensor) -> torch.Tensor:
    """A fake tensor that has no history, and shares memory with no other."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def _obstacle(x: torch.Tensor) -> str | None:
    if is_functorch_wrapped_tensor(x):
        return "tensors inside a transform of torch.func"
    if type(x) not in (torch.Tensor, torch.nn.Parameter, FakeTensor):
        return f"tensors of the class {type(x).__name__}"
    # Others only keep from Treadle the operations that use them.
    return memory.obstacle(x) if x.dtype in memory.DTYPES else None


def _is_python_float(node: Any) -> bool:
    """Dynamo passes a float that has changed as a tensor, and takes it out again."""
    return node.op == "placeholder" and getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", 0)
