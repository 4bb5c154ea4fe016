"""`torch.compile(model, backend="treadle")`, which PyTorch finds through an entry point."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.utils import graph_break_reasons
from torch._guards import TracingContext
from torch.fx import GraphModule

from treadle.bridge.aten import Untranslatable
from treadle.bridge.fallbacks import Fallback, Fallbacks
from treadle.bridge.graph import Graph
from treadle.bridge.translation import Translation, innermost

#: By default Dynamo leaves out these guards, and then misses a new hook, a frozen layer, a weight
#: that got other memory, or two that were tied.
_SHORTCUTS = (
    "skip_nnmodule_hook_guards",
    "skip_no_tensor_aliasing_guards_on_parameters",
    "skip_tensor_guards_with_matching_dict_tags",
)


def _configure_dynamo() -> None:
    for name in _SHORTCUTS:
        # The default, since an assignment would hold for this thread alone.
        torch._dynamo.config._config[name].default = False
    # Libraries give loggers methods that say a thing once. A graph break at every call is too high
    # a price for that: Dynamo says it after the graph, or drops it.
    once = (method for method in vars(logging.Logger).values() if hasattr(method, "cache_info"))
    torch._dynamo.config.reorderable_logging_functions.update(once)


class Backend:
    """Compiles the graphs that Dynamo hands it."""

    __name__ = "treadle"

    def __init__(self) -> None:
        self.fallbacks = Fallbacks()
        self._breaks_seen = len(graph_break_reasons)

    def _dynamo_backend_init(self) -> None:
        """Dynamo calls this before it traces anything for this back end."""
        _configure_dynamo()
        self.ignore_earlier_graph_breaks()

    def ignore_earlier_graph_breaks(self) -> None:
        self._breaks_seen = len(graph_break_reasons)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        self.fallbacks.known.clear()
        self._breaks_seen = 0

    def __call__(
        self, module: GraphModule, examples: Sequence[Any], **settings: Any
    ) -> Callable[..., Any]:
        """It has no `settings`. Libraries pass Inductor's, such as `mode`, to any back end."""
        if os.environ.get("TREADLE_CAPTURE") == "0":
            return module.forward
        self.note_graph_breaks()
        translation = self.translate(module, examples)
        self.fallbacks.warn()
        if translation is None:
            return module.forward
        return Graph(translation, self.fallbacks, is_fragment=is_fragment(module))

    def translate(self, module: GraphModule, examples: Sequence[Any]) -> Translation | None:
        try:
            translation = Translation(module, examples)
        except Untranslatable as error:
            self.fallbacks.add([Fallback(f"{error.args[0]}.", error.args[-1])])
            return None
        except Exception as error:  # nothing has run, and PyTorch can run any graph of Dynamo's
            self.fallbacks.add([Fallback(f"A graph that the bridge fails on: {error!r}.", None)])
            return None
        self.fallbacks.add(translation.fallbacks)
        return translation

    def note_graph_breaks(self) -> None:
        for reason in graph_break_reasons[self._breaks_seen :]:
            source = innermost((frame.filename, frame.lineno or 0) for frame in reason.user_stack)
            if not any(source == x.source for x in self.fallbacks.known):
                what = reason.reason.strip().partition("\n")[0].removesuffix(".")
                self.fallbacks.add([Fallback(f"A graph break: {what}.", source)])
        self._breaks_seen = len(graph_break_reasons)


def is_fragment(module: GraphModule) -> bool:
    resumes = "resume_in" in TracingContext.get().traced_code[0].co_name
    return resumes or module.compile_subgraph_reason.graph_break


treadle = Backend()
