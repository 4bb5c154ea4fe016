"""Follow the paths of the code that runs through the objects that exist, and collect facts.

Each function is examined just before its first instruction, so every fact is taken before the
function could have changed it. A path from a global, a closure or a parameter is followed exactly,
until its object escapes.
"""

from __future__ import annotations

import collections
import gc
import importlib
import re
import sys
from types import CodeType, FrameType, FunctionType
from typing import Any, final

import numpy as np

from treadle.capturing.guards import effects, extensions, objects
from treadle.capturing.guards.bytecode import Reads, Use, reads_of
from treadle.capturing.guards.contents import CONTAINERS, follow_contents
from treadle.capturing.guards.escapes import Escapes
from treadle.capturing.guards.facts import Instance, Members, Runs, Stays
from treadle.capturing.guards.origin import is_library_class
from treadle.capturing.guards.places import Item, Place, Variable
from treadle.capturing.guards.walk import ANYTHING, NOTHING, At, Walk
from treadle.core.storage import Storage
from treadle.core.tensor import Tensor
from treadle.core.watched import Watched
from treadle.ir.graph import Source

_CALLED = Use(escapes=True, called=True)
#: What may be an attribute in a format string, as `size` is in "{0.size}".
_FIELD = re.compile(r"\.([^\W\d]\w*)")


@final
class Reach:
    """The objects from outside a function that it may have looked at, and the facts about them."""

    def __init__(self) -> None:
        self._walk = Walk()
        self._escapes = Escapes(self._walk)
        self.ledger = self._walk.ledger
        #: The memory of the tensors that were reached.
        self.storages: set[Storage] = set()
        #: Whether an iterator with hidden state is in reach.
        self.has_iterator = False
        #: Whether some code may ask `type(x) is float`, which no stand-in can answer.
        self.tests_types = False
        self._functions: dict[int, list[FunctionType]] = collections.defaultdict(list)
        self._cells: dict[str, list[Place]] = collections.defaultdict(list)
        self._ran: dict[int, CodeType] = {}
        self._defined: set[CodeType] = set()
        self._imports: set[str] = set()
        for name in ("__call__", "forward"):
            self._escapes.mention(name, _CALLED)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._walk.reached

    @property
    def objection(self) -> tuple[effects.Effect, Source] | None:
        return self._walk.objection

    def add(self, value: object, label: str, source: Source | None = None) -> None:
        """Start from `value`, of which anything may be read."""
        self._walk.push(value, ANYTHING, At(label, source))
        self._finish()

    def enter(self, frame: FrameType) -> None:
        """Follow the paths of a function that is about to run."""
        code, walk = frame.f_code, self._walk
        reads = reads_of(code)
        if walk.first("globals", id(reads), id(frame.f_globals)):
            for name, use in reads.globals.items():
                walk.place(Item(frame.f_globals, name), use, At(name, use.source))
        if id(code) not in self._ran:
            self._first_run(code, reads)
        arguments, parameters = frame.f_locals, _parameters(code)
        for name, use in reads.variables.items():
            if name not in parameters:
                continue
            value = arguments.get(name)
            if value in self:
                walk.push(value, use, walk.reached[id(value)][1].then("", use))
            elif not isinstance(value, Tensor):
                self._escapes.loosen(use)
        self._finish()

    def follow_imports(self) -> None:
        """Let the modules escape that are imported inside functions, as far as they are loaded."""
        for name in self._imports:
            if name.partition(".")[0] == "numpy":
                importlib.import_module("numpy.random")  # which would load too late to be seen
            for loaded, module in list(sys.modules.items()):
                if loaded == name.partition(".")[0] or f".{loaded}".endswith(f".{name}"):
                    self._walk.push(module, ANYTHING, At(loaded))
        self._finish()

    def follow_format(self, template: str) -> None:
        """`template.format` is about to be called, and may read attributes that no code names."""
        for name in _FIELD.findall(template):
            self._escapes.mention(name, ANYTHING)
        self._escapes.format()
        self._finish()

    def reflect(self) -> None:
        """From now on, every attribute of an escaped object counts."""
        self._escapes.reflect()
        self._finish()

    def renew(self, members: Members) -> None:
        """Accept what was added to a container."""
        self.ledger.remove((Members, id(members.container)))
        at = At(members.label, members.source, members.polled)
        follow_contents(self._walk, members.container, at)
        self._finish()

    # Objects.

    def _finish(self) -> None:
        for value, use, at in self._walk.pending():
            self._by_kind(value, use, at)
            if type(value) is not FunctionType or use.attributes or vars(value):
                self._by_use(value, use, at)

    def _by_kind(self, value: Any, use: Use, at: At) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._tensor(value, at)
        elif kind is FunctionType:
            self._function(value, at)
        elif objects.is_opaque_iterator(kind):
            self.has_iterator = True
            self._walk.object_to(effects.ITERATOR, use.source)
        elif (use.escapes or use.items or use.measured) and (package := extensions.hiding(value)):
            self._walk.meet_extension(package, at.source if callable(value) else use.source)

    def _by_use(self, value: Any, use: Use, at: At) -> None:
        kind, paths = type(value), self._escapes.paths
        watched = issubclass(kind, Watched)
        if (use.attributes or use.escapes) and (watched or not is_library_class(kind)):
            self.ledger.note((type, id(value)), lambda: Instance(value, at.label, not watched))
        for name, inner in use.attributes.items():
            paths.attribute(value, name, inner, at)
        for key, inner in use.items.items():
            paths.item(value, key, inner, at)
        has_length = issubclass(kind, (*CONTAINERS, np.ndarray))
        if use.measured and has_length:
            self._walk.probe(value, len, at)
        if use.escapes or watched or (use.measured and not has_length):
            self._escapes.add(value, at)

    def _tensor(self, x: Tensor, at: At) -> None:
        if x._array is not None:
            fact = self.ledger.note((Tensor, id(x)), lambda: Stays(x, at.label, at.source))
            self.storages.add(x._storage)
            for hook in fact.hooks:
                self._walk.push(hook, ANYTHING, At("a hook"))

    # Functions.

    def _function(self, function: FunctionType, at: At) -> None:
        if not self._walk.first("function", id(function)):
            return
        if not objects.is_read(function):  # a decorator's wrapper, perhaps
            for cell in function.__closure__ or ():
                self._walk.push(Variable(cell).read(), ANYTHING, at)
            return
        self._functions[id(function.__code__)].append(function)
        if id(function.__code__) in self._ran:
            self._open(function)

    def _open(self, function: FunctionType) -> None:
        """Follow the closure and the defaults of a function whose code runs."""
        code, walk = function.__code__, self._walk
        self.ledger.note((Runs, id(function)), lambda: Runs(function))
        variables = reads_of(code).variables
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name in variables and name != "__class__":
                self._cells[name].append(place := Variable(cell))
                walk.place(place, variables[name], At(name, variables[name].source))
        for value in function.__defaults__ or ():
            walk.push(value, NOTHING, At(f"a default of {function.__name__}"))
        for name in function.__kwdefaults__ or ():
            walk.place(Item(function.__kwdefaults__, name), ANYTHING, At(name))

    def _first_run(self, code: CodeType, reads: Reads) -> None:
        escapes = self._escapes
        self._ran[id(code)] = code
        for function in self._functions[id(code)]:
            self._open(function)
        escapes.mention(code.co_name, _CALLED)
        escapes.loosen(reads.loose)
        for name, use in reads.variables.items():
            if use.stored or name not in (*_parameters(code), *code.co_freevars):
                escapes.loosen(use)
        self.tests_types |= reads.globals.keys() >= {"type", "float"}
        self._imports |= reads.imports
        self.follow_imports()
        if reads.formats:
            escapes.format()
        if reads.reflects:
            escapes.reflect()
        self._finish()
        self._find_closure(code, reads)
        self._defined.update(reads.nested)

    def _find_closure(self, code: CodeType, reads: Reads) -> None:
        """A frame does not know its function, and only that has the cells."""
        if code in self._defined:
            # The uses of its maker cover these, but the ledger should show who needs them.
            for name in set(code.co_freevars) & reads.variables.keys():
                use = reads.variables[name]
                for cell in self._cells[name]:
                    self._walk.place(cell, use, At(name, use.source))
        elif set(code.co_freevars) - {"__class__"} and not self._functions[id(code)]:
            for holder in gc.get_referrers(code):
                if isinstance(holder, FunctionType):
                    self.add(holder, code.co_name)


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
