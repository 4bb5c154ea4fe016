"""What is known about the classes and functions that are written in C.

These lists name what is safe. Anything that they leave out is opaque, which costs only speed.
"""

from __future__ import annotations

import array
import builtins
import collections
import ctypes
import enum
import functools
import io
import mmap
import types
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.capturing.guards import effects, interpreter
from treadle.capturing.guards.objects import bases_of, members_of
from treadle.capturing.guards.origin import package_of
from treadle.capturing.guards.values import ABSENT


class Kind(enum.Enum):
    """What state an object has beside its attributes."""

    #: None.
    INSTANCE = enum.auto()
    #: None that can change.
    VALUE = enum.auto()
    #: Other objects, and always the same ones, as in a tuple or a bound method.
    HOLDER = enum.auto()
    DICT = enum.auto()
    #: A list, a deque or a set.
    COLLECTION = enum.auto()
    #: Bytes.
    BUFFER = enum.auto()
    ITERATOR = enum.auto()
    RANDOM = enum.auto()
    #: State that pure functions work on, as of a hash. It is opaque if it comes from outside.
    SCRATCH = enum.auto()
    FUNCTION = enum.auto()
    CLASS = enum.auto()
    WEAK = enum.auto()
    LOCK = enum.auto()
    CACHE = enum.auto()
    UNKNOWN = enum.auto()


def _named(module: str, names: str) -> list[str]:
    return [f"{module}.{name}" for name in names.split()]


# By name, so that no module has to be imported. The lists cover all supported versions of Python.
_KINDS = {
    **dict.fromkeys(
        [
            *("builtins.object", "builtins.module", "_thread._local", "types.SimpleNamespace"),
            *("typing.Generic", "_contextvars.Token"),
        ],
        Kind.INSTANCE,
    ),
    **dict.fromkeys(
        [
            *_named("builtins", "NoneType NotImplementedType ellipsis bool int float complex str"),
            *_named("builtins", "bytes range code sentinel traceback method_descriptor"),
            *_named("builtins", "wrapper_descriptor classmethod_descriptor getset_descriptor"),
            *_named("builtins", "member_descriptor"),
            *_named("datetime", "date time datetime timedelta timezone tzinfo IsoCalendarDate"),
            *_named("typing", "TypeVar TypeVarTuple ParamSpec TypeAliasType NoDefaultType"),
            *("decimal.Decimal", "re.Pattern", "_struct.Struct", "zoneinfo.ZoneInfo"),
            *("builtins.PyCapsule", "collections._tuplegetter", "functools._PlaceholderType"),
        ],
        Kind.VALUE,
    ),
    **dict.fromkeys(
        [
            *_named("builtins", "tuple frozenset frozendict slice mappingproxy method super"),
            *_named("builtins", "builtin_function_or_method builtin_method method-wrapper"),
            *_named("builtins", "property classmethod staticmethod dict_keys dict_values"),
            *_named("builtins", "dict_items odict_keys odict_values odict_items"),
            *_named("operator", "itemgetter attrgetter methodcaller"),
            *("functools.partial", "functools.KeyWrapper", "types.GenericAlias", "re.Match"),
            *("types.UnionType", "typing.Union", "_json.Scanner", "_json.Encoder"),
            *("string.templatelib.Template", "string.templatelib.Interpolation"),
            *("numpy.ufunc", "numpy._ArrayFunctionDispatcher"),
        ],
        Kind.HOLDER,
    ),
    **dict.fromkeys(_named("_thread", "lock RLock"), Kind.LOCK),
    "builtins.function": Kind.FUNCTION,
    "functools._lru_cache_wrapper": Kind.CACHE,
}
_BY_BASE: list[tuple[Any, Kind]] = [
    (type, Kind.CLASS),
    (dict, Kind.DICT),
    ((list, set, collections.deque), Kind.COLLECTION),
    ((np.ndarray, np.void, bytearray, memoryview, array.array, mmap.mmap), Kind.BUFFER),
    ((ctypes.Array, ctypes.Structure, ctypes.Union, ctypes._SimpleCData), Kind.BUFFER),
    ((np.generic, np.dtype), Kind.VALUE),
    ((weakref.ref, *weakref.ProxyTypes), Kind.WEAK),
    ((tuple, BaseException), Kind.HOLDER),
    ((io.StringIO, io.BytesIO), Kind.SCRATCH),
    ((io.IOBase, io.IOBase.__base__), Kind.UNKNOWN),
]

#: The packages whose C code reads and changes nothing but its arguments.
_PURE = {
    *("math", "cmath", "operator", "_operator", "itertools", "functools", "_functools"),
    *("collections", "_collections", "_heapq", "_bisect", "_struct", "_string", "_sre", "re"),
    *("_json", "_codecs", "unicodedata", "binascii", "zlib", "_statistics", "_typing", "array"),
    *("_hashlib", "_md5", "_sha1", "_sha2", "_sha3", "_blake2", "_math_integer"),
    *("numpy", "ml_dtypes", "scipy"),
}
_PURE_FUNCTIONS = {
    *_named("builtins", "abs all any ascii bin chr divmod format hash hex max min oct ord pow"),
    *_named("builtins", "repr round sorted sum compile"),
    *("sys.intern", "posix.fspath", "nt.fspath", "posix._path_normpath", "nt._path_normpath"),
    *("posix._path_splitroot_ex", "nt._path_splitroot_ex"),
}
#: Their answers come from the process, and asking has no effect.
ASKED_AGAIN = {
    *("_thread.get_ident", "posix.getpid", "nt.getpid", "posix.cpu_count", "nt.cpu_count"),
    *_named("sys", "getrecursionlimit getfilesystemencoding get_int_max_str_digits gettrace"),
    "_abc.get_cache_token",
}
#: They do nothing that a replay would miss, and do not look into their arguments.
IGNORED = {
    *_named("builtins", "id globals breakpoint"),
    *("time.sleep", "_warnings.warn", "_warnings.warn_explicit"),
    *("sys.audit", "_typing._idfunc", "_thread.allocate_lock", "_operator.is_", "_operator.is_not"),
}
_EFFECTS = {
    **dict.fromkeys(["builtins.print", "posix.write", "nt.write"], effects.OUTPUT),
    **dict.fromkeys(["builtins.input", "_io.open", "io.open", "numpy.fromfile"], effects.INPUT),
    **dict.fromkeys(["posix.urandom", "nt.urandom", "_random"], effects.RANDOM),
    **dict.fromkeys(_named("datetime", "now utcnow today"), effects.CLOCK),
    **dict.fromkeys(_named("_thread", "start_new_thread start_joinable_thread"), effects.THREAD),
    **dict.fromkeys(["posix", "nt", "resource", "select", "_socket"], effects.SYSTEM),
    **dict.fromkeys(["sqlite3", "_sqlite3", "_dbm", "_gdbm"], effects.INPUT),
    **dict.fromkeys(["numpy.tofile", "numpy.dump"], effects.OUTPUT),
    "_multiprocessing": effects.SYSTEM,
    "time": effects.CLOCK,
}
#: They read attributes by names that they are given, or call what they are given.
_REFLECTIVE = {"format", "format_map", "attrgetter", "methodcaller", "call", "__getattribute__"}
#: The methods of containers that change nothing.
READING = {
    *("__getitem__", "__contains__", "__len__", "__iter__", "__reversed__", "__repr__", "get"),
    "fromkeys",
    *("__eq__", "__ne__", "__add__", "__or__", "keys", "values", "items", "copy", "index", "count"),
}


def native_base(cls: type) -> type:
    """The class in C that gives the instances of `cls` their memory."""
    while interpreter.is_written_in_python(cls) and not _is_compiled(cls):
        cls = type.__getattribute__(cls, "__base__")
    return cls


def _is_compiled(cls: type) -> bool:
    native = (types.WrapperDescriptorType, types.MethodDescriptorType)
    return any(type(x) in native and x.__objclass__ is cls for x in members_of(cls).values())


def kind_of(cls: type) -> Kind:
    if type(cls) is not type:  # a metaclass may have its own idea of equality
        return _kind_of_native(native_base(cls))
    if (kind := _kinds.get(cls)) is None:
        kind = _kinds[cls] = _kind_of_native(native_base(cls))
    return kind


_kinds = weakref.WeakKeyDictionary[type, Kind]()


@functools.cache
def _kind_of_native(cls: type) -> Kind:
    if kind := _KINDS.get(f"{cls.__module__}.{cls.__name__}"):
        return kind
    if kind := next((kind for bases, kind in _BY_BASE if issubclass(cls, bases)), None):
        return kind
    if str(cls.__module__).startswith("numpy.random") or cls.__module__ == "_random":
        return Kind.RANDOM
    is_pure = package_of_class(cls) in _PURE
    if hasattr(cls, "__next__") and (is_pure or package_of_class(cls) == "builtins"):
        return Kind.ITERATOR
    return Kind.SCRATCH if is_pure else Kind.UNKNOWN


def package_of_class(cls: type) -> str:
    """A class in an extension that names no module passes for a built-in."""
    package, is_heap_type = package_of(cls), cls.__flags__ & 1 << 9
    poses = package == "builtins" and is_heap_type and not hasattr(builtins, cls.__name__)
    return cls.__name__ if poses else package.removeprefix("_") if package == "_ctypes" else package


@dataclass(frozen=True)
class Native:
    """A function or a method that is written in C."""

    package: str
    name: str
    #: The class that defines it, if it is a method.
    cls: type | None = None
    #: Whether it is a method of a class in Python that Cython has compiled.
    is_compiled_method: bool = False

    @functools.cached_property
    def full_name(self) -> str:
        return f"{self.package}.{self.name}"

    def __str__(self) -> str:
        if self.cls is None:
            return f"{self.full_name.removeprefix('builtins.')}()"
        return self.cls.__name__ + ("()" if self.name == "__new__" else f".{self.name}")

    @functools.cached_property
    def is_pure(self) -> bool:
        """Whether it reads and changes nothing but its arguments."""
        if self.cls is not None:
            return kind_of(self.cls) not in (Kind.UNKNOWN, Kind.CLASS, Kind.LOCK, Kind.CACHE)
        return self.package in _PURE or self.full_name in _PURE_FUNCTIONS

    @functools.cached_property
    def can_be_passed(self) -> bool:
        """Whether C code may call it unobserved, on objects whose contents are all guarded."""
        if self.cls is None and self.full_name in _ALSO_PASSED:
            return True
        if not self.is_pure or self.effect or (self.name in _REFLECTIVE and self.cls is not None):
            return False
        if self.cls is None:
            return self.name != "call" and self.package != "numpy.random"
        return kind_of(self.cls) not in (Kind.DICT, Kind.COLLECTION) or self.name in (
            *READING,
            "__new__",
        )

    @functools.cached_property
    def effect(self) -> effects.Effect | None:
        if self.cls is not None and issubclass(self.cls, io.IOBase.__base__):  # type: ignore[arg-type]
            if self.name.startswith(("read", "getvalue", "tell", "__next__", "__iter__")):
                return effects.INPUT
            return effects.OUTPUT if self.name.startswith("write") else None
        if self.full_name in _PURE_FUNCTIONS or self.name == "sched_getaffinity":
            return None
        if self.package == "numpy.random":
            return effects.RANDOM
        return _EFFECTS.get(self.full_name) or _EFFECTS.get(self.package)


_ALSO_PASSED = set(_named("builtins", "id callable len iter isinstance"))


@functools.lru_cache(1024)
def _function(module: str, name: str) -> Native:
    return Native(module.partition(".")[0], name)


@functools.lru_cache(1024)
def method(cls: type, name: str) -> Native:
    return Native(package_of_class(cls), name, cls)


def identify(function: Any) -> tuple[Native, tuple[Any, ...]] | None:
    """What a function in C is, and the object that it is bound to."""
    kind = type(function)
    if kind in _UNBOUND:
        return method(function.__objclass__, function.__name__), ()
    if kind is types.MethodWrapperType:
        return method(function.__objclass__, function.__name__), (function.__self__,)
    if issubclass(kind, types.BuiltinFunctionType):
        owner, name = function.__self__, function.__name__
        if owner is None and "." in function.__qualname__ and not function.__module__:
            cls = getattr(builtins, function.__qualname__.partition(".")[0], None)
            return (method(cls, name), ()) if isinstance(cls, type) else None
        if owner is None or issubclass(type(owner), types.ModuleType):
            module = function.__module__ or getattr(owner, "__name__", "")
            return _function(str(module), name), ()
        classes = bases_of(type(owner))
        if issubclass(type(owner), type):
            classes = (*bases_of(owner), *classes)
        definers = (x for x in classes if _defines(x, name))
        if definer := next(definers, None):
            return method(definer, name), () if name == "__new__" else (owner,)
        return Native(str(function.__module__).partition(".")[0], name), (owner,)
    if kind.__name__ in ("cython_function_or_method", "fused_cython_function"):
        module, (outer, _, name) = str(function.__module__), function.__qualname__.rpartition(".")
        if not module.startswith("numpy.random"):
            return Native(module.partition(".")[0], name, None, bool(outer)), ()
        # A method of a generator is judged by that; a function draws from the global one.
        return Native("numpy" if outer or name == "default_rng" else "numpy.random", name), ()
    return None


_UNBOUND = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)


def _defines(cls: type, name: str) -> bool:
    member = members_of(cls).get(name, ABSENT)
    if type(member) in _UNBOUND:
        return member.__objclass__ is cls
    return type(member) is types.BuiltinFunctionType and member.__self__ is cls
