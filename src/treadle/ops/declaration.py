"""One declaration for each public operation, from which all of its forms come.

    @operation(in_place=True, aliases=("arcsin",), autocast="widen on cuda")
    def asin(input: Tensor) -> Tensor: ...

gives `treadle.asin(x, out=y)`, `x.asin()`, `x.asin_()`, the same three as `arcsin`, and their
stubs. `@function` gives no method, and `@method` no function. Underscores in front of the name are
dropped, so that a method `_split` can stand beside a function `split`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, Unpack, overload

from treadle.core.dispatch import apply_beside
from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor, not_a_tensor
from treadle.core.views import memoised
from treadle.ops import storing
from treadle.ops.autocast import AutocastClass, cast_for
from treadle.ops.memory_formats import in_format, strided

type Body = Callable[..., Any]

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


class Options(TypedDict, total=False):
    """What a declaration may say beside the signature of its body."""

    #: Other names for each of its forms.
    aliases: tuple[str, ...]
    #: Whether there is a method `name_`. "fused" updates a large floating tensor in one pass; the
    #: body must then take a tensor without dimensions wherever it takes a number. A function is
    #: used as that method, where storing a whole result would be wasteful.
    in_place: bool | Literal["fused"] | Body
    #: What autocast does to the operands. The body then runs with autocast off.
    autocast: AutocastClass
    #: Whether the body only takes views, in a way that follows from the layout of its first operand
    #: and its other arguments. They are then remembered, and `name_` reshapes the tensor itself.
    view: bool
    #: Whether it takes `memory_format=`, the order of the result's dimensions in memory.
    memory_format: bool
    #: Whether the function takes `out=`. By default it does, unless it returns views or no tensors.
    out: bool
    #: Puts a fast path, from `treadle.ops.shortcuts`, in front of each form.
    shortcut: Callable[[Body], Body]


@dataclass(frozen=True, slots=True)
class Operation:
    """A declaration and the forms that came from it; None for a form that it lacks."""

    names: tuple[str, ...]
    body: Body
    options: Options
    function: Body | None
    method: Body | None
    in_place: Body | None


OPERATIONS: list[Operation] = []


def functions_of(package: str) -> dict[str, Body]:
    """The functions that are declared in a module or a package, under all of their names."""
    return {
        name: declared.function
        for declared in OPERATIONS
        if declared.function and f"{declared.body.__module__}.".startswith(f"{package}.")
        for name in declared.names
    }


def attach(member: Any, *names: str) -> None:
    """Put on `Tensor` what is no operation, such as a property or one of Python's operators."""
    for name in names:
        setattr(Tensor, name, member)


attach(apply_beside, "_apply")


class _Declarer:
    """A decorator, with or without `Options`. It returns the function if there is one."""

    def __init__(self, *, function: bool, method: bool) -> None:
        self.gives_function, self.gives_method = function, method

    @overload
    def __call__[F: Body](self, body: F, /, **options: Unpack[Options]) -> F: ...
    @overload
    def __call__[F: Body](self, /, **options: Unpack[Options]) -> Callable[[F], F]: ...
    def __call__(self, body: Any = None, /, **options: Unpack[Options]) -> Any:
        if body is None:
            return lambda body: self(body, **options)
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"{body.__name__}: a declaration has no option {min(unknown)!r}.")
        name = body.__name__ if body.__name__.endswith("__") else body.__name__.lstrip("_")
        options.setdefault("out", self.gives_function and _returns_new_tensors(body, options))
        declared = Operation(
            (name, *options.get("aliases", ())),
            body,
            options,
            _form(name, body, options, is_method=False) if self.gives_function else None,
            _form(name, body, options, is_method=True) if self.gives_method else None,
            _in_place_form(name, body, options),
        )
        OPERATIONS.append(declared)
        if declared.method:
            attach(declared.method, *declared.names)
        if declared.in_place:
            attach(declared.in_place, *[f"{name}_" for name in declared.names])
        return declared.function or declared.method


operation: _Declarer = _Declarer(function=True, method=True)
function: _Declarer = _Declarer(function=True, method=False)
method: _Declarer = _Declarer(function=False, method=True)


def named[F: Body](body: F, name: str, doc: str) -> F:
    """Name a body that a factory has made."""
    body.__name__ = body.__qualname__ = name
    body.__doc__ = doc
    return body


def _returns_new_tensors(body: Body, options: Options) -> bool:
    plain = ("bool", "int", "float", "str", "None", "Size")
    return not options.get("view") and body.__annotations__.get("return") not in plain


def _parameters(body: Body) -> tuple[str, ...]:
    """Their names. `inspect.signature` would take longer than all the rest of a declaration."""
    code = body.__code__
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _form(name: str, body: Body, options: Options, *, is_method: bool) -> Body:
    """The function or the method. It is the body itself where there is nothing to add."""
    parameters, autocast = _parameters(body), options.get("autocast")
    keywords = set(_NUMPY_KEYWORDS) if "dim" in parameters else set()
    if options.get("memory_format"):
        keywords.add("memory_format")
    if "device" in parameters and not is_method:
        keywords.add("layout")
    if options["out"] and not is_method:
        keywords.add("out")
    takes_tensor = body.__code__.co_argcount and body.__annotations__.get(parameters[0]) == "Tensor"
    checks = bool(takes_tensor) and not is_method

    def entry(*args: Any, **kwargs: Any) -> Any:
        if checks and args and not isinstance(args[0], Tensor):
            raise not_a_tensor(name, args[0])
        if (kwargs and not keywords.isdisjoint(kwargs)) or (autocast and mode.autocast):
            return _call(name, body, autocast, keywords, args, kwargs)
        return body(*args, **kwargs) if kwargs else body(*args)

    form = functools.wraps(body)(entry) if checks or keywords or autocast else body
    if shortcut := options.get("shortcut"):
        form = functools.wraps(body)(shortcut(form))
    return memoised(form) if options.get("view") else form


def _call(
    name: str,
    body: Body,
    autocast: AutocastClass | None,
    keywords: set[str],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call `body` under autocast, or with some of the `keywords` that its declaration adds."""
    added = {key: kwargs.pop(key) for key in keywords.intersection(kwargs)}
    for theirs, ours in _NUMPY_KEYWORDS.items():
        if theirs in added:
            if ours in kwargs:
                raise TypeError(f"{name}: got one argument under two names: {[ours, theirs]}.")
            kwargs[ours] = added[theirs]
    if added.get("layout") not in (None, strided):
        raise TypeError(f"{name}: the only layout is treadle.strided, not {added['layout']!r}.")
    out = added.get("out")
    if isinstance(out, Tensor) and "dtype" in _parameters(body) and kwargs.get("dtype") is None:
        kwargs["dtype"] = out.dtype
    if autocast and mode.autocast:
        if out is None:
            args = cast_for(autocast, args)
            kwargs = {key: cast_for(autocast, x) for key, x in kwargs.items()}
        with using(autocast=()):
            result = body(*args, **kwargs)
    else:
        result = body(*args, **kwargs)
    if (memory_format := added.get("memory_format")) is not None:
        is_new = not args or result is not args[0]
        result = in_format(name, result, memory_format, is_new=is_new)
    return result if out is None else storing.store_out(name, out, result)


def _in_place_form(name: str, body: Body, options: Options) -> Body | None:
    kind = options.get("in_place")
    if not kind:
        return None
    if callable(kind):
        update = kind
    elif options.get("view"):
        update = storing.reshaping(body)
    else:
        shortcut = options.get("shortcut")
        compute = _without_autocast(body) if "autocast" in options else body
        compute = shortcut(compute) if shortcut else compute
        update = storing.updating(f"{name}_", compute, fuse=kind == "fused")
    named(update, f"{name}_", f"The in-place form of `{name}`.")
    return _renaming(f"{name}_", update) if "dim" in _parameters(body) else update


def _renaming(name: str, update: Body) -> Body:
    keywords = set(_NUMPY_KEYWORDS)

    @functools.wraps(update)
    def entry(*args: Any, **kwargs: Any) -> Any:
        return _call(name, update, None, keywords, args, kwargs) if kwargs else update(*args)

    return entry


def _without_autocast(body: Body) -> Body:
    """What is updated in place keeps its dtype."""

    def compute(*args: Any, **kwargs: Any) -> Any:
        if not mode.autocast:
            return body(*args, **kwargs)
        with using(autocast=()):
            return body(*args, **kwargs)

    return compute
