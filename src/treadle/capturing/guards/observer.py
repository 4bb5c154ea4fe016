"""Watch the Python code that runs during a trace, in the tracing thread alone."""

from __future__ import annotations

import gc
import importlib.util
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, final

from treadle import system
from treadle.capturing.guards import calls, containers, contents, instructions, interpreter
from treadle.capturing.guards.bytecode import Instruction, instructions_of
from treadle.capturing.guards.dependencies import ATOMS, Dependencies
from treadle.capturing.guards.facts import Runs
from treadle.capturing.guards.handover import Reader, hand_over
from treadle.capturing.guards.interpreter import peek
from treadle.capturing.guards.origin import Origin, origin_of
from treadle.capturing.guards.stand_ins import Swap
from treadle.core import epoch
from treadle.core.engine import backpropagate
from treadle.core.errors import CaptureError
from treadle.core.mode import mode

_monitoring = sys.monitoring
_EVENTS = _monitoring.events
_BACKWARD, _BUMP = backpropagate.__code__, epoch.bump.__code__

#: The functions of the import system that find or load a module by the name in their first
#: argument, and those that they call.
_IMPORTING = ("_gcd_import", "_find_and_load")
_HELPING = ("_handle_fromlist", "_lock_unlock_module", "parent", "cb", "_call_with_frames_removed")


@final
class _Frame:
    """A frame that is observed."""

    __slots__ = ("code", "instructions", "is_returned_to", "iterates")

    def __init__(self, code: CodeType, instructions: dict[int, Instruction]) -> None:
        self.code = code
        self.instructions = instructions
        #: Whether what Python code returns goes straight to this frame's stack.
        self.is_returned_to = False
        #: Whether the frame will loop over that.
        self.iterates = False


@final
class Observer:
    """Shows each instruction to its handler, before it runs.

    Args:
        is_tracing: whether code counts only inside a trace, which Treadle steps out of at times.
    """

    def __init__(self, dependencies: Dependencies, is_tracing: bool = True) -> None:
        self.dependencies = dependencies
        self.is_tracing = is_tracing
        #: Whether a backward pass ran.
        self.differentiated = False
        #: Whether another thread changed some object of Treadle's meanwhile.
        self.disturbed = False
        #: The frame and offset of an instruction that has just loaded a value with a stand-in.
        self._loaded: tuple[int, int, Swap] | None = None
        #: By the id of their code, which is slow to hash.
        self._listings: dict[int, dict[int, Instruction]] = {}
        self._frames: dict[int, _Frame] = {}
        #: The functions that were made in the call or have been guarded, by their ids.
        self._functions: dict[int, FunctionType] = {}
        #: The frame, such as an import, in which nothing is observed, and the trace that waits.
        self._aside: tuple[FrameType, Any] | None = None

    def expect(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Treadle is about to make this call, which no instruction will show."""
        calls.call(self.dependencies, function, tuple(args), kwargs)
        self.dependencies.stand_ins.place_met()

    def run(self, function: Callable[[], Any]) -> Any:
        deps = self.dependencies
        if not (interpreter.is_readable and _hub.enter(self)):
            deps.give_up("runs where Python's monitoring cannot be used")
            return function()
        try:
            # Inside a debugger's prompt, Python would report no events.
            return sys.call_tracing(function, ())
        finally:
            _hub.leave()
            deps.frame = deps.callers_error = deps.substitute = deps.on_tensor_attribute = None
            deps.journal.close()
            for swap in [*deps.stand_ins.met, *([self._loaded[2]] if self._loaded else ())]:
                deps.stand_ins.miss(swap)
            self._frames.clear()
            self._functions.clear()
            if any(deps.held_locks.values()):
                deps.give_up("leaves a lock acquired or released")

    def start(self, frame: FrameType, origin: Origin) -> None:
        """A function is about to run its first instruction."""
        self._frames.pop(id(frame), None)
        if self._aside is not None:
            return
        code, deps = frame.f_code, self.dependencies
        caller = self._state_of(frame.f_back)
        if origin is Origin.WARNING and code.co_qualname.startswith("deprecated."):
            origin = Origin.INSTALLED  # the wrapper of a function that has to be observed
        if origin is Origin.IMPORT or origin is Origin.WARNING:
            self._step_aside(frame, origin, caller is not None)
            return
        if self.is_tracing and mode.trace is None:
            return
        variables = interpreter.variables_of(frame)
        function = interpreter.function_at(variables)
        if origin is Origin.STANDARD and caller is None:
            first = peek(variables) if code.co_argcount else None
            if not (
                id(function) in deps.handed or id(first) in deps.handed or id(code) in deps.handed
            ):
                return
        if id(code) not in self._listings:
            self._listings[id(code)] = instructions_of(code)
            _hub.instrument(code, _EVENTS.INSTRUCTION)
        self._frames[id(frame)] = _Frame(code, self._listings[id(code)])
        if id(function) not in self._functions:
            self._functions[id(function)] = function
            deps.frame = frame
            self._guard_function(function)
            deps.stand_ins.place_met()

    def _state_of(self, frame: FrameType | None) -> _Frame | None:
        state = self._frames.get(id(frame))
        # A frame that has ended may have left its id to one of Treadle's.
        return state if state and frame and state.code is frame.f_code else None

    def _guard_function(self, function: FunctionType) -> None:
        deps, name = self.dependencies, function.__name__
        deps.ledger.add(Runs(function, is_weak=function in deps))
        deps.add(function.__globals__, "globals()")
        cells = function.__closure__ or ()
        for variable, cell in zip(function.__code__.co_freevars, cells, strict=True):
            deps.add(cell, variable)
        deps.add(function.__defaults__, f"a default of {name}")
        if function.__kwdefaults__:
            deps.add(function.__kwdefaults__, f"the defaults of {name}")
            contents.list_contents(deps, function.__kwdefaults__)

    def _step_aside(self, frame: FrameType, origin: Origin, is_called: bool) -> None:
        deps, name = self.dependencies, frame.f_code.co_name
        self._aside = (frame, mode.trace)
        _hub.instrument(frame.f_code, _EVENTS.PY_RETURN | _EVENTS.PY_YIELD)
        if origin is Origin.IMPORT:
            if is_called:
                deps.frame = frame.f_back
                if name in _IMPORTING:
                    instructions.import_module(deps, _imported_name(frame))
                elif name not in _HELPING:
                    deps.give_up("asks the import system")
            mode.trace = None  # the tensors that a module makes are real

    def end(self, frame: FrameType) -> None:
        if self._aside is not None and self._aside[0] is frame:
            mode.trace, self._aside = self._aside[1], None

    def step(self, frame: FrameType, offset: int) -> bool:
        """An instruction is about to run. False if it never needs looking at."""
        state = self._frames.get(id(frame))
        if state is None or state.code is not frame.f_code:
            return True
        op, deps = state.instructions[offset], self.dependencies
        is_inert = op.name in instructions.INERT
        if self._loaded is not None:
            self._deliver(frame, op)
        if is_inert and not op.has_new_function:
            return bool(deps.stand_ins.swaps)
        if deps.journal.open:
            deps.journal.close()
        top = interpreter.variables_of(frame) + op.top
        if op.has_new_function:
            function = peek(top - 1)
            self._functions[id(function)] = function
        if not is_inert:
            deps.frame = frame
            deps.runs_unobserved = deps.iterates = deps.calls_python = False
            if op.name in instructions.RETURNS:
                self._return(frame, op, peek(top - 1))
            else:
                handler = instructions.HANDLERS.get(op.name, instructions.unknown)
                result = handler(deps, frame, op, top)
                if deps.stand_ins.met:
                    self._expect_load(frame, offset, result)
                state.is_returned_to, state.iterates = not deps.runs_unobserved, deps.iterates
            if deps.hooked:
                hand_over(deps, (), Reader.TREADLE)
        return True

    def _expect_load(self, frame: FrameType, offset: int, result: object) -> None:
        deps = self.dependencies
        met = deps.stand_ins.met
        is_plain = not (deps.runs_unobserved or deps.calls_python or deps.iterates)
        if is_plain and len(met) == 1 and result is met[0].value:
            self._loaded = (id(frame), offset, met.pop())
        deps.stand_ins.place_met()

    def _deliver(self, frame: FrameType, op: Instruction) -> None:
        assert self._loaded is not None
        (where, offset, swap), self._loaded = self._loaded, None
        top = interpreter.variables_of(frame) + op.top
        if (where, offset) == (id(frame), op.follows) and peek(top - 1) is swap.value:
            interpreter.replace(top - 1, swap.stand_in)
        else:
            self.dependencies.stand_ins.miss(swap)

    def _return(self, frame: FrameType, op: Instruction, value: Any) -> None:
        if id(type(value)) in ATOMS:
            return
        deps, caller = self.dependencies, self._state_of(frame.f_back)
        if caller is None:
            hand_over(deps, [value], Reader.TREADLE)
        elif not caller.is_returned_to:
            hand_over(deps, [value], Reader.C)
        elif caller.iterates and frame.f_code.co_name == "__iter__" and op.name != "YIELD_VALUE":
            containers.advance(deps, value)


def _imported_name(frame: FrameType) -> str:
    given = frame.f_locals
    if level := given.get("level"):
        return importlib.util.resolve_name("." * level + given["name"], given["package"])
    return given["name"]


@final
class _Hub:
    """Python's monitoring is global. This hands its events to the observer of each thread."""

    def __init__(self) -> None:
        self.observers: dict[int, Observer] = {}
        self._outer: dict[int, list[Observer | None]] = {}
        self._instrumented: dict[int, CodeType] = {}
        self._tool: int | None = None
        self._collects = False
        self._lock = threading.Lock()

    def enter(self, observer: Observer) -> bool:
        thread = threading.get_ident()
        with self._lock:
            if not self.observers and not self._switch_on():
                return False
            self._outer.setdefault(thread, []).append(self.observers.get(thread))
            self.observers[thread] = observer
        return True

    def leave(self) -> None:
        thread = threading.get_ident()
        with self._lock:
            if outer := self._outer[thread].pop():
                self.observers[thread] = outer
            else:
                del self.observers[thread], self._outer[thread]
            if not self.observers:
                self._switch_off()

    def after_fork(self) -> None:
        """Only the forking thread lives on in the child."""
        self._lock, thread = threading.Lock(), threading.get_ident()
        if others := self.observers.keys() - {thread}:
            for other in others:
                del self.observers[other], self._outer[other]
            if not self.observers:
                self._switch_off()

    def _switch_on(self) -> bool:
        if self._tool is None:
            # The others are for debuggers, coverage, profilers and optimizers.
            self._tool = next((i for i in (4, 3, 5, 2) if _monitoring.get_tool(i) is None), None)
            if self._tool is None:
                return False
            _monitoring.use_tool_id(self._tool, "treadle")
            for event, callback in _CALLBACKS.items():
                _monitoring.register_callback(self._tool, event, callback)
        _monitoring.set_events(self._tool, _EVENTS.PY_START | _EVENTS.PY_UNWIND)
        # The collector would run the finalizers of unrelated objects in the middle of the trace.
        self._collects = gc.isenabled()
        gc.disable()
        return True

    def _switch_off(self) -> None:
        assert self._tool is not None
        _monitoring.set_events(self._tool, 0)
        while self._instrumented:
            _monitoring.set_local_events(self._tool, self._instrumented.popitem()[1], 0)
        if self._collects:
            gc.enable()

    def instrument(self, code: CodeType, events: int) -> None:
        if id(code) not in self._instrumented:
            assert self._tool is not None
            self._instrumented[id(code)] = code
            _monitoring.set_local_events(self._tool, code, events)


def _failed(observer: Observer, error: Exception) -> None:
    """A refusal is meant for the user. Any other error means that a rule did not fit."""
    if type(error) is CaptureError:
        raise error
    observer.dependencies.give_up(f"does something that the guards cannot follow ({error!r})")


def _is_for_a_transform(frame: Any) -> bool:
    """The backward passes of `func.grad` and its kin end at their own arguments."""
    while frame is not None and origin_of(frame.f_code, frame.f_globals) is Origin.TREADLE:
        if frame.f_globals["__name__"] == "treadle.transforms.linearization":
            return True
        frame = frame.f_back
    return False


def _on_start(code: CodeType, offset: int) -> Any:
    frame, observer = sys._getframe(1), _observers.get(_thread_id())
    if code is _BUMP:
        for other in list(_observers.values()):
            other.disturbed |= other is not observer
        return None
    origin = origin_of(code, frame.f_globals)
    if origin is Origin.TREADLE or origin is Origin.TUPLE:
        if code is not _BACKWARD:
            return _monitoring.DISABLE
        if observer is not None and not _is_for_a_transform(frame):
            observer.differentiated = True
    elif observer is not None:
        try:
            observer.start(frame, origin)
        except Exception as error:
            _failed(observer, error)
    return None


def _on_instruction(code: CodeType, offset: int) -> Any:
    if (observer := _observers.get(_thread_id())) is not None:
        try:
            if not observer.step(sys._getframe(1), offset):
                return _monitoring.DISABLE
        except Exception as error:
            _failed(observer, error)
    return None


def _on_end(code: CodeType, offset: int, value: object) -> None:
    if (observer := _observers.get(_thread_id())) is not None:
        observer.end(sys._getframe(1))


_CALLBACKS: dict[int, Callable[..., Any]] = {
    _EVENTS.PY_START: _on_start,
    _EVENTS.INSTRUCTION: _on_instruction,
    _EVENTS.PY_RETURN: _on_end,
    _EVENTS.PY_YIELD: _on_end,
    _EVENTS.PY_UNWIND: _on_end,
}
_hub = _Hub()
_observers, _thread_id = _hub.observers, threading.get_ident
system.register_at_fork(after_in_child=_hub.after_fork)


def is_observed() -> bool:
    """Whether the caller runs inside a trace or a trial."""
    return threading.get_ident() in _observers
