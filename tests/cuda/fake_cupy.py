"""What stands for the module `cupy`: NumPy, behind arrays that are as strict as CuPy's.

They do not turn into NumPy's arrays unasked, no operation mixes the two kinds, a result is never a
scalar, and each thread has a current device.
"""

import ctypes
import functools
import operator
import threading
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np

from treadle.backends.cpu.arrays import aligned_empty

DEVICES = 2
MEMORY = 1 << 34
#: These take data from the host.
_UPLOADING = (np.array, np.asarray, np.ascontiguousarray)


class _Current(threading.local):
    device = 0


current = _Current()


class Array:
    __array_priority__ = 100

    def __init__(self, host):
        self.host, self.device = host, Device(current.device)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.host.ctypes.data)

    def get(self):
        return np.array(self.host, order="C")

    def __getattr__(self, name):
        if name.startswith("__") or name in ("ctypes", "host"):
            raise AttributeError(name)
        found = getattr(self.host, name)
        return _on_device(found) if callable(found) else _wrapped(found)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return _on_device(getattr(ufunc, method))(*args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        return _on_device(function)(*args, **kwargs)

    def __getitem__(self, key):
        key = _unwrapped(key if isinstance(key, tuple) else (key,), from_host=True)
        # With an ellipsis, NumPy too gives a view of a single element.
        return Array(self.host[key if any(part is ... for part in key) else (*key, ...)])

    def __setitem__(self, key, value):
        self.host[_unwrapped(key, from_host=True)] = _unwrapped(value)


def _wrapped(x):
    if isinstance(x, np.ndarray | np.generic):
        return Array(np.asarray(x))
    return type(x)(map(_wrapped, x)) if type(x) in (tuple, list) else x


def _unwrapped(x, *, from_host=False):
    if type(x) in (tuple, list):
        return type(x)(_unwrapped(y, from_host=from_host) for y in x)
    if isinstance(x, np.ndarray) and not from_host:
        raise TypeError(f"Unsupported type {type(x)}")
    if not isinstance(x, Array):
        return x
    if x.device.id != current.device:
        raise ValueError(f"The array is on {x.device.id}, but the thread on {current.device}.")
    return x.host


def _on_device(function):
    def call(*args, **kwargs):
        uploads = function in _UPLOADING
        given = _unwrapped([args, list(kwargs.values())], from_host=uploads)
        result = function(*given[0], **dict(zip(kwargs, given[1], strict=True)))
        return _wrapped(result.copy() if uploads and result is args[0] else result)

    return call


def _define_operators():
    arithmetic = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
    for name in [*arithmetic, "and", "or", "xor", "lshift", "rshift"]:
        for prefix in ("", "r", "i"):
            special = f"__{prefix}{name}__"
            setattr(Array, special, _on_device(getattr(np.ndarray, special)))
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert"):
        setattr(Array, f"__{name}__", _on_device(getattr(operator, name)))
    for convert in (bool, int, float, len):
        setattr(Array, f"__{convert.__name__}__", _on_device(convert))


_define_operators()


def ndarray(shape, dtype, memptr=None, strides=None):
    if memptr is not None:
        memory, offset = memptr
        return Array(np.ndarray(shape, dtype, memory, offset, strides))
    if np.prod(shape, dtype=float) * np.dtype(dtype).itemsize > MEMORY:
        raise MemoryError("Out of memory allocating")
    array = aligned_empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[...] = 0xFF  # NaN, so that what is never written shows
    return Array(array)


@functools.cache  # ctypes forgets its types, and each new one is a cycle to collect
def _bytes(count):
    return ctypes.c_char * count


def memory_at(address, nbytes):
    return _bytes(nbytes).from_address(address)


class Device:
    compute_capability = "90"
    attributes = MappingProxyType({"MaxSharedMemoryPerBlockOptin": 227 * 1024})

    def __init__(self, device):
        self.id, self.pci_bus_id = device, f"0000:{device:02x}:00.0"


cuda = SimpleNamespace(
    Device=Device,
    UnownedMemory=lambda ptr, size, owner, device_id: memory_at(ptr, size),
    MemoryPointer=lambda mem, offset: (mem, offset),
    alloc_pinned_memory=lambda size: aligned_empty((size,), np.dtype(np.uint8)),
    runtime=SimpleNamespace(deviceSynchronize=lambda: None, getDeviceCount=lambda: DEVICES),
)


def _with_folds(ufunc):
    function = _on_device(ufunc)
    function.reduce, function.accumulate = map(_on_device, (ufunc.reduce, ufunc.accumulate))
    return function


#: No other function of CuPy's has these methods.
add, multiply = map(_with_folds, (np.add, np.multiply))


def argpartition(x, kth):
    """CuPy's compares with `<` alone."""
    assert not np.isnan(x.host).any(), "the order of NaN is not defined"
    return _on_device(np.argpartition)(x, kth)


def __getattr__(name):
    found = getattr(np, name)
    plain = isinstance(found, type | ModuleType) or not callable(found)
    return found if plain else _on_device(found)
