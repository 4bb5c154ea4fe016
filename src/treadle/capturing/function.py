"""`capture`: choose a recording for each call, or make one."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from treadle.backends.base import totals
from treadle.capturing import trees
from treadle.capturing.draft import Subject, draft, settings
from treadle.capturing.facts import ABSENT, Fact, Holds, Stays, is_plain, own_attributes
from treadle.capturing.recorder import tracing
from treadle.capturing.recording import AUDIT, MISS, NotReplayed, Recording, Replay
from treadle.capturing.report import Report
from treadle.core.errors import CaptureError, user_source
from treadle.core.mode import mode
from treadle.ops.exchange import from_numpy

MAX_RECORDINGS = 64
#: So many new recordings for one reason bring a warning.
_TOO_MANY = 12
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
        self._reasons: collections.deque[str] = collections.deque(maxlen=MAX_RECORDINGS)
        self._causes: collections.Counter[str] = collections.Counter()
        self._traces = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._latest(args, kwargs)
        return self._choose(args, kwargs) if type(result) is NotReplayed else result

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if mode.trace is not None or mode.keeper is not None:
            return self._run_eagerly(args, kwargs)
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
            return self._run_eagerly(args, kwargs)
        return self._record(args, kwargs)

    def _promote(self, recording: Recording) -> None:
        others = [other for other in self._recordings if other is not recording]
        self._recordings = (recording, *others[: MAX_RECORDINGS - 1])
        self._latest = recording.replay

    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def as_tensor(x: Any) -> Any:
            if not isinstance(x, np.ndarray):
                return x
            return from_numpy(x).to(self._subject.array_backend().device)

        args, kwargs = trees.mapped(as_tensor, (args, kwargs))
        return self._subject.run(*args, **kwargs)

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with tracing:
            # Another thread may have recorded this call meanwhile, and a new thread's mode only
            # compares equal once it is filled in.
            settings()
            for recording in self._recordings:
                if type(result := recording.replay(args, kwargs)) is not NotReplayed:
                    self._promote(recording)
                    return result
            broken = {r: [fact for fact in r.facts if not fact.holds()] for r in self._recordings}
            for fact in itertools.chain(*broken.values()):
                self._subject.learn(fact)
            traced = draft(self._subject, args, kwargs)
            totals.traces += 1
            recording = Recording(traced, self._on_failure)
            self._recordings = tuple(r for r in broken if not any(map(_is_final, broken[r])))
            if traced.changed:
                self._note_reason({f.label: f"{f.change()} in the call" for f in traced.changed})
            else:
                self._promote(recording)
                self._note_reason(_causes(recording, broken))
            result = recording.replay(args, kwargs)
        if type(result) is NotReplayed:
            raise CaptureError.at(
                f"Something that {self.__name__} reads was changed while it was being recorded.",
                "Keep other threads from changing it during the call, or pass it as an argument.",
            )
        return result

    def _note_reason(self, causes: dict[str, str]) -> None:
        cause, reason = next(iter(causes.items()))
        self._traces += 1
        self._reasons.append(f"{self._traces}: {reason}")
        self._causes[cause] += 1
        if self._causes[cause] == _TOO_MANY:
            source = user_source() or ("<unknown>", 0)
            message = (
                f"{self.__name__} has been recorded {_TOO_MANY} times for one reason, which is "
                f"slow. This time, {reason}. Pad inputs to a few shapes, and pass what changes "
                "as a tensor or a float."
            )
            warnings.warn_explicit(message, RuntimeWarning, *source)

    def _audit(self, recording: Recording, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Trace again, in case the function reads something that no guard can see."""
        with tracing:
            totals.audits += 1
            missed = recording.missed_a_change()
            if recording.agrees_with(draft(recording.subject, args, kwargs)):
                recording.audited()
                return
            self._recordings = tuple(r for r in self._recordings if r is not recording)
            self._latest = _no_recording
            if not missed and not all(fact.holds() for fact in recording.facts):
                return  # another thread was quicker
        raise CaptureError.at(
            f"{self.__name__} now does something else than when it was recorded, though nothing "
            "changed that a guard can see. Recent calls may have replayed a stale value.",
            "It reads hidden state, such as that inside a C extension. Pass that in as an "
            "argument.",
        )

    def explain(self) -> str:
        """The reason for each new recording, and the kernels and arena of those that are kept."""
        if not self._traces:
            return Report(f"{self.__name__} has not been recorded yet.")
        times = "once" if self._traces == 1 else f"{self._traces} times"
        lines = [f"{self.__name__} was recorded {times}:"]
        lines += [f"  {reason}" for reason in self._reasons]
        for recording in self._recordings:
            arguments = ", ".join(f"{k}: {x}" for k, x in recording.signature.words.items())
            polled = sum(fact.polled for fact in recording.facts)
            lines.append(f"\n{self.__name__}({arguments})")
            lines.append(f"{polled} guards polled at each call, {recording.audits} audits")
            lines.append(recording.executable.describe())
        return Report("\n".join(lines))

    def free(self) -> None:
        """Release the recordings. The next call records again."""
        self._recordings, self._latest = (), _no_recording
        self._subject.lifted.clear()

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
    return (
        isinstance(fact, Holds)
        and not fact.polled
        and fact.value is not ABSENT
        and not is_plain(fact.value)
    )


def _causes(new: Recording, broken: dict[Recording, list[Fact]]) -> dict[str, str]:
    """Why `new` was needed, by the older recording that came closest."""
    if not broken:
        return {"": "there was no recording"}
    closest = min((_differences(old, new, facts) for old, facts in broken.items()), key=len)
    return closest or {"inputs": "the inputs are passed, laid out or shared in another way"}


def _differences(old: Recording, new: Recording, broken: list[Fact]) -> dict[str, str]:
    """What kept `old` from serving the call of `new`: a sentence for each cause."""
    causes = new.signature.differences(old.signature)
    for name, value in new.settings.items():
        if old.settings.get(name) != value:
            causes[name] = f"the {name} mode changed to {value}"
    return causes | {fact.label: fact.change() for fact in broken}


def capture(function: Callable[..., Any]) -> Captured:
    """Compile `function`, which may be a module, or a method under this as its decorator.

    A call gives what `function` would have given, with the same effects on tensors, gradients
    and random state, or raises `CaptureError`. Tensors, NumPy arrays and floats among the
    arguments are inputs of the program; any other value selects a recording.
    """
    return Captured(function)
