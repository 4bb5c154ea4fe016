"""Rules for the calls that look up state of the interpreter, or of a class in C."""

from __future__ import annotations

import abc
import sys
from collections.abc import Mapping
from typing import Any

from treadle.capturing.guards import (
    contents,
    interpreter,
    natives,
    objects,
)
from treadle.capturing.guards.attributes import COMPUTED
from treadle.capturing.guards.dependencies import Dependencies, parts_of
from treadle.capturing.guards.natives import Kind, Native
from treadle.capturing.guards.places import ContextValue, Variable
from treadle.capturing.guards.values import ABSENT, is_plain, same

type Arguments = tuple[Any, ...]
type Keywords = Mapping[str, Any]

#: A guard may call these again, whatever class in C they belong to.
_LOOKUPS = ("__getattr__", "__getitem__", "__contains__", "__len__")


def test_class(deps: Dependencies, value: Any, classes: Any) -> None:
    """`isinstance` or `issubclass`. A metaclass in Python is observed, as is a `__class__`."""
    deps.class_of(value)
    if issubclass(type(value), type):
        deps.methods(value)
    elif deps.kind(type(value)) is Kind.WEAK:
        deps.class_of(contents.target_of(deps, value))
    for cls in classes if type(classes) is tuple else (classes,):
        deps.class_of(cls)


def abstract_class(deps: Dependencies, cls: Any, value: Any) -> None:
    deps.ask(abc.get_cache_token, label="which classes are registered with abstract ones")
    test_class(deps, value, cls)


def define_class(deps: Dependencies, body: Any, *_: Any) -> None:
    deps.own_classes.add(body.__qualname__)


def unknown(deps: Dependencies, native: Native, args: Arguments, kwargs: Keywords) -> Any:
    """C code of which nothing is known. If it only looks something up, a guard can do so again."""
    owner = args[0] if args else None
    is_lookup = native.name in _LOOKUPS or (native.name == "get" and issubclass(type(owner), dict))
    if is_lookup and owner in deps and not kwargs and is_plain(args[1:]):
        method = objects.on_class(type(owner), native.name)
        found = natives.identify(method)
        if found and found[0] == native and same(_outcome(*args, method), _outcome(*args, method)):
            name = args[1] if native.name == "__getattr__" else None
            label = deps.label(owner) + (f".{name}" if name else f"{list(args[1:2]) or ''}")
            value = deps.ask(_outcome, *args, method, label=label)
            deps.add(value, label)
            return COMPUTED if type(value) is type else value
    if native.is_pure or (native.is_compiled_method and deps.kind(type(owner)) is not Kind.UNKNOWN):
        deps.give_up(f"calls {native}")
    else:
        contents.meet_unknown(deps, native.package, f"calls {native}")
    return COMPUTED


def _outcome(*call: Any) -> Any:
    """The result of a method, which comes last, or the class of the error that it raises."""
    try:
        return call[-1](*call[:-1])
    except (LookupError, AttributeError) as error:
        return type(error)


def local_variables(deps: Dependencies) -> Any:
    assert deps.frame is not None
    variables = interpreter.variables_of(deps.frame)
    code = deps.frame.f_code
    cells = interpreter.function_at(variables).__closure__ or ()
    for name, cell in zip(code.co_freevars, cells, strict=True):
        if cell in deps:
            deps.read(Variable(cell), name)
    return COMPUTED


def context_variable(deps: Dependencies, variable: Any, name: str) -> None:
    if variable in deps:
        place, label = ContextValue(variable), f"{deps.label(variable)}.get()"
        deps.read(place, label)
        for default in parts_of(variable):
            deps.add(default, label)
        if name != "get":
            deps.may_write(place, label)


def use_lock(deps: Dependencies, lock: Any, name: str, args: Arguments) -> Any:
    """A replay need not wait for a lock: it has read all that it needs when it starts."""
    if name in ("acquire", "release") and all(x is True or x == -1 for x in args):
        step = 1 if name == "acquire" else -1
        deps.held_locks[id(lock)] = deps.held_locks.get(id(lock), 0) + step
    elif name not in ("__enter__", "__exit__") and lock in deps:
        return ABSENT
    return COMPUTED


def cache_key(args: Arguments, kwargs: Keywords, mark: object, is_typed: bool) -> Any:
    """That of `functools.lru_cache`. A wrong one would be a miss, which is never reused."""
    key: Any = (*args, mark, *(x for item in kwargs.items() for x in item)) if kwargs else args
    if is_typed:
        key = (*key, *map(type, args), *map(type, kwargs.values()))
    elif len(key) == 1 and type(key[0]) in (int, str):
        key = key[0]
    return key


def handled_error(deps: Dependencies) -> Any:
    """`sys.exception()` gives the caller's error, unless the function is handling its own."""
    if sys.exception() is deps.callers_error:
        deps.add(deps.ask(sys.exception, label="the exception"), "the exception")
    return COMPUTED
