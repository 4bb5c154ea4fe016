"""`capture`: choose a recording for each call, or make one."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any

from treadle.backends.base import Executable, totals
from treadle.capturing.guards.facts import Attributes, Fact, Holds, Members, Stays
from treadle.capturing.guards.objects import own_attributes
from treadle.capturing.guards.values import ABSENT, is_plain
from treadle.capturing.reasons import Reasons, causes_of
from treadle.capturing.replay import audits
from treadle.capturing.replay.recording import AUDIT, MISS, NotReplayed, Recording, Replay
from treadle.capturing.report import Report
from treadle.capturing.tracing.call import Subject, settings, trace_call
from treadle.capturing.tracing.recorder import tracing
from treadle.core.errors import CaptureError
from treadle.core.mode import mode

MAX_RECORDINGS = 64
_METHODS = "_captured_methods"


def _no_recording(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return MISS


class Captured:
    """A function that is recorded at its first call, and replayed for as long as that is right."""

    #: What a recording that calls it depends on.
    _read_when_called: tuple[str, ...] = ("__wrapped__",)

    def __init__(
        self,
        function: Callable[..., Any],
        run: Callable[..., Any] | None = None,
        roots: Mapping[str, object] | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"capture: expected a function or a module, but got {function!r}.")
        functools.update_wrapper(self, function, updated=())
        self.__name__: str = getattr(function, "__name__", type(function).__name__)
        self._subject = Subject(self.__name__, run or function, function, roots or {})
        self._on_failure: Callable[[Exception], None] | None = None
        self._latest: Replay = _no_recording
        #: The most recently used first. It is replaced, never changed, so threads may read it.
        self._recordings: tuple[Recording, ...] = ()
        #: A recording that has only failed so far, and whose new state is withdrawn.
        self._waiting: Recording | None = None
        #: The facts of the latest trace that served one call only, which may show what changes.
        self._unguarded: list[Fact] = []
        #: The programs of the latest such traces, which the next one probably needs again.
        self._spare_programs: dict[Executable, None] = {}
        self._reasons = Reasons(self.__name__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._latest(args, kwargs)
        return self._choose(args, kwargs) if type(result) is NotReplayed else result

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if mode.trace is not None or mode.keeper is not None:
            return self._subject.run_eagerly(args, kwargs)
        settings()  # a new thread's mode only compares equal once it is filled in
        for recording in (recordings := self._recordings):
            result = recording.replay(args, kwargs)
            if result is AUDIT:
                self._audit(recording, args, kwargs)
                result = recording.replay(args, kwargs)
            if type(result) is not NotReplayed:
                if self._recordings is recordings:
                    self._promote(recording)
                return result
        if os.environ.get("TREADLE_CAPTURE") == "0":
            return self._subject.run_eagerly(args, kwargs)
        return self._record(args, kwargs)

    def _promote(self, recording: Recording) -> None:
        others = [other for other in self._recordings if other is not recording]
        self._keep((recording, *others[: MAX_RECORDINGS - 1]))

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with tracing:
            # Another thread may have recorded this call meanwhile.
            for recording in self._recordings:
                recording.put_off_audit()
                if type(result := recording.replay_any_sizes(args, kwargs)) is not NotReplayed:
                    self._promote(recording)
                    return result
            if (waiting := self._waiting) is not None:
                waiting.new_state.put_back()
                if type(result := self._first_replay(waiting, args, kwargs)) is not NotReplayed:
                    return result
            result = self._first_replay(self._new_recording(args, kwargs), args, kwargs)
            if type(result) is NotReplayed:  # a signal handler or another thread changed something
                recording = self._new_recording(args, kwargs, for_one_call=True)
                result = self._first_replay(recording, args, kwargs)
        if type(result) is NotReplayed:
            raise CaptureError.at(
                f"Something that {self.__name__} reads was changed while it was being recorded.",
                "Keep other threads from changing it during the call, or pass it as an argument.",
            )
        return result

    def _new_recording(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], for_one_call: bool = False
    ) -> Recording:
        broken = {r: r.broken_facts() for r in self._recordings}
        for fact in itertools.chain(*broken.values(), self._unguarded):
            self._subject.learn(fact)
        with audits.paid_for():
            traced = trace_call(self._subject, args, kwargs)
        totals.traces += 1
        if for_one_call:
            traced.changed.setdefault("its state", "something that it reads changed")
        opaque = traced.opaque
        try:
            on_death = functools.partial(_drop_dead_recordings, weakref.ref(self))
            recording = Recording(traced, self._on_failure, on_death)
            if recording.is_reusable:
                self._reasons.add(causes_of(recording, broken))
            else:
                self._reasons.add_unguarded(opaque, traced.changed)
                self._spare(recording)
        except BaseException:
            traced.recorder.new_state.withdraw()
            raise
        for other in self._recordings:
            if other.signature.shapes != recording.signature.shapes:
                recording.leave_to(other)
        self._unguarded = [] if recording.is_reusable else list(filter(_is_number, recording.facts))
        self._keep(r for r in self._recordings if not any(map(_is_final, broken.get(r, ()))))
        return recording

    def _spare(self, recording: Recording) -> None:
        """Hold on to the program of a recording that goes, for the next trace to find."""
        latest = dict.fromkeys([recording.executable, *self._spare_programs])
        self._spare_programs = dict.fromkeys(itertools.islice(latest, MAX_RECORDINGS))

    def _keep(self, recordings: Iterable[Recording]) -> None:
        self._recordings = tuple(recordings)
        self._latest = self._recordings[0].replay if self._recordings else _no_recording

    def _first_replay(
        self, recording: Recording, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Replay, and keep the state that the trace made only if that stores its writes."""
        failures, result, self._waiting = recording.failures, None, None
        try:
            result = recording.replay_any_sizes(args, kwargs)
        finally:
            if type(result) is NotReplayed:
                recording.new_state.withdraw()
            elif recording.new_state and recording.failures > failures:
                recording.new_state.withdraw()
                self._waiting = recording if recording.is_reusable else None
            elif recording.is_reusable:
                self._promote(recording)
        return result

    def _audit(self, recording: Recording, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Trace again, as a check on the guards themselves."""
        with tracing, audits.paid_for():
            totals.audits += 1
            recording.audits += 1
            recording.put_off_audit()
            missed = recording.watched.missed_a_change()
            if recording.agrees_with(trace_call(recording.subject, args, kwargs)):
                return
            self._keep(r for r in self._recordings if r is not recording)
            if not missed and recording.broken_facts():
                return  # another thread or a signal handler was quicker
        raise CaptureError.at(
            f"{self.__name__} now does something else than when it was recorded, though nothing "
            "changed that a guard can see. Recent calls may have replayed a stale value.",
            "This is a fault in Treadle, unless one of its own modules was patched meanwhile. "
            "The next call records again.",
        )

    def explain(self) -> str:
        """The reason for each new recording, and the kernels and arena of those that are kept."""
        lines = [str(self._reasons)]
        for recording in self._recordings:
            words = recording.signature.words | recording.signature.general
            arguments = ", ".join(f"{k}: {x}" for k, x in words.items())
            polled = len(recording.polled)
            lines.append(f"\n{self.__name__}({arguments})")
            lines.append(f"{polled} guards polled at each call, {recording.audits} audits")
            lines.append(recording.executable.describe())
        return Report("\n".join(lines))

    def free(self) -> None:
        """Release the recordings. The next call records again."""
        self._recordings, self._latest, self._waiting = (), _no_recording, None
        self._unguarded, self._spare_programs = [], {}
        self._subject.lifted.clear()
        self._subject.history, self._subject.why_exact = {}, ""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method it has recordings for each instance, which go when the instance goes."""
        if instance is None or not isinstance(self._subject.function, FunctionType):
            return self
        method = MethodType(self._subject.function, instance)
        attributes = own_attributes(instance)
        if mode.trace is not None:
            return method
        if attributes is None:
            return MethodType(self, instance)
        methods = attributes.get(_METHODS)
        if methods is None or methods.instance is not instance:
            methods = attributes[_METHODS] = _Methods(instance)
        if self not in methods.bound:
            methods.bound[self] = Captured(method)
        return methods.bound[self]

    def __reduce__(self) -> Any:
        """A copy captures a copy of the function. A decorated function is found by its name."""
        function = self._subject.function
        if type(self) is Captured and _is_found_by_name(self):
            return self.__qualname__  # type: ignore[attr-defined]
        return Captured, (function,)

    def __repr__(self) -> str:
        return f"<captured {self.__name__}>"


def _drop_dead_recordings(reference: Callable[[], Captured | None], _: object) -> None:
    if (captured := reference()) is not None:
        for recording in captured._recordings:
            if not recording.is_alive:
                captured._spare(recording)
                captured._reasons.has_lost_one = True
        captured._keep(r for r in captured._recordings if r.is_alive)
        if captured._waiting is not None and not captured._waiting.is_alive:
            captured._waiting = None


def _is_number(fact: Fact) -> bool:
    return isinstance(fact, Holds) and isinstance(fact.value, float)


def _is_found_by_name(captured: Captured) -> bool:
    module = sys.modules.get(captured.__module__)
    return getattr(module, getattr(captured, "__qualname__", ""), None) is captured


class _Methods:
    """The captured methods of one instance. A copy of the instance starts without any."""

    _read_when_called = ()

    def __init__(self, instance: object = None) -> None:
        self.instance = instance
        self.bound: dict[Captured, Captured] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()


def _is_final(fact: Fact) -> bool:
    """Whether the change has replaced state, whose memory an old recording should not hold."""
    if isinstance(fact, Stays):
        return fact.moved()
    if isinstance(fact, Members):
        return not fact.polled and not all(is_plain(old) for _, old, _ in fact.replaced())
    if isinstance(fact, Attributes):
        return not is_plain(tuple(fact.values.get(name) for name in fact.changed()))
    return (
        isinstance(fact, Holds)
        and not fact.polled
        and fact.value is not ABSENT
        and not is_plain(fact.value)
    )


def capture(function: Callable[..., Any]) -> Captured:
    """Compile `function`, which may be a module, or a method under this as its decorator.

    A call gives what `function` would have given, with the same effects on tensors, gradients
    and random state, or raises `CaptureError`. Tensors, NumPy arrays and floats among the
    arguments are inputs of the program; any other value selects a recording. Once a dimension
    has had a second size, one recording serves all of its sizes.
    """
    return Captured(function)
