"""A GPU made of Triton's interpreter, so that programs run as they would, on NumPy's memory."""

import contextlib
import copy
import ctypes
import functools
import sys
import threading
from types import SimpleNamespace

import numpy as np
import scipy.special
import triton.language as tl
from ml_dtypes import bfloat16
from triton.runtime import interpreter

from tests.cuda import fake_cupy
from treadle.backends.base import totals
from treadle.backends.cpu import CPU
from treadle.backends.cuda import backend
from treadle.backends.cuda.cubins import cubins, define
from treadle.backends.cuda.gpu import Gpu
from treadle.ops import generator

#: The interpreter keeps its state in globals.
_one_at_a_time = threading.Lock()
_FOLDS = {"add": np.add, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}
_MATHS = {"pow": np.power, "erf": scipy.special.erf}


def _tensor(data, like, is_block=False):
    data = np.ascontiguousarray(data, like.handle.data.dtype)
    kind = tl.block_type(like.dtype, list(data.shape)) if is_block or data.ndim > 1 else like.dtype
    return tl.tensor(interpreter.TensorHandle(data, like.dtype), kind)


def _splat(kind, scalar):
    """The interpreter's own turns the result of a comparison back into its operands' dtype."""
    return interpreter.TensorHandle(np.full(kind.shape, scalar.data.reshape(())), kind.scalar)


def _to_bfloat16(x, kind):
    """The interpreter's own cuts bits off, where the GPU rounds."""
    if kind.scalar != tl.bfloat16:
        return interpreter.interpreter_builder.cast_impl(x, kind)
    return interpreter.TensorHandle(x.data.astype(bfloat16).view(np.uint16), tl.bfloat16)


def _from_bfloat16(x, kind):
    if x.dtype.scalar != tl.bfloat16:
        return interpreter.interpreter_builder.cast_impl(x, kind)
    return interpreter.TensorHandle(x.data.view(bfloat16).astype(np.float32), tl.float32)


def _bfloat16(number):
    return interpreter.TensorHandle(np.array([number], bfloat16).view(np.uint16), tl.bfloat16)


#: What replaces the methods of the interpreter's builder.
_MENDED = {
    "create_splat": _splat,
    "create_fp_trunc": _to_bfloat16,
    "create_si_to_fp": _to_bfloat16,
    "create_fp_ext": _from_bfloat16,
    "get_bf16": _bfloat16,
}


class _Libdevice:
    def __getattr__(self, name):
        function = _MATHS.get(name) or getattr(np, name)
        return lambda *xs: _tensor(function(*(x.handle.data for x in xs)), xs[0])


class _Language:
    """`tl`, but for what the interpreter gets wrong, or takes one element at a time."""

    def __getattr__(self, name):
        return getattr(tl, name)

    def reduce(self, x, axis, combine):
        return _tensor(_FOLDS[combine.__name__].reduce(x.handle.data, axis), x, axis is not None)

    def max(self, x, axis):
        return _tensor(np.fmax.reduce(x.handle.data, axis), x, True)

    def sum(self, x, axis):
        return _tensor(x.handle.data.sum(axis), x, True)

    def associative_scan(self, x, axis, combine):
        return _tensor(_FOLDS[combine.__name__].accumulate(x.handle.data, axis), x)

    def dot(self, x, y, total=None, precision=None, out_dtype=tl.float32):
        if x.dtype == tl.bfloat16:  # the interpreter would multiply their bits as integers
            x, y = (z.to(tl.uint16, bitcast=True).to(tl.uint32) << 16 for z in (x, y))
            x, y = (z.to(tl.float32, bitcast=True) for z in (x, y))
        if precision == "tf32":  # as the tensor cores do
            x, y = (z.to(tl.int32, bitcast=True) & -8192 for z in (x, y))
            x, y = (z.to(tl.float32, bitcast=True) for z in (x, y))
        return tl.dot(x, y, total, "ieee", out_dtype=out_dtype)


class _Call:
    def __init__(self, function, blocks, count):
        self.function, self.blocks, self.arguments = function, blocks, [0] * (count + 2)

    def launch(self):
        with native(), _one_at_a_time:
            self._interpret()

    def _interpret(self):
        builder, handle = interpreter.interpreter_builder, interpreter.TensorHandle
        arguments = [tl.tensor(handle(np.array([x]), tl.int64), tl.int64) for x in self.arguments]
        patches = interpreter._patch_lang(_tensor)
        patches.set_attr(tl.tensor, "__index__", lambda x: x.handle.data.item())
        for name, method in _MENDED.items():
            patches.set_attr(builder, name, method)
        try:
            builder.set_grid_dim(self.blocks, 1, 1)
            for block in reversed(range(self.blocks)):  # no block may count on an earlier one
                builder.set_grid_idx(block, 0, 0)
                with np.errstate(all="ignore"):
                    self.function(*arguments[:-2])
        finally:
            patches.restore()


class _Graph:
    def __init__(self, calls, overlapping):
        self.calls = [copy.copy(call) for call in calls]
        for call in self.calls:  # a graph keeps the arguments that its calls had when it was made
            call.arguments = [*call.arguments]

    def launch(self):
        with native():
            for call in self.calls:
                call.launch()


class _Context:
    def __init__(self, index):
        self.enter = functools.partial(setattr, fake_cupy.current, "device", index)


@contextlib.contextmanager
def native():
    """Like a foreign call, this has no lines for a trace function to stop at."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(tracer)


class Simulator(Gpu):
    """With `compiles`, each kernel is also compiled for its `chip`, which it has to fit."""

    Invocation, Context, Graph = _Call, _Context, _Graph

    def __init__(self, cupy=fake_cupy, index=0, *, compiles=False):
        super().__init__(cupy, index)
        self.compiles = compiles
        self.modules = []

    def load(self, modules):
        self.modules += modules
        distinct = [*{*modules}] if self.compiles else []
        compiled = dict(zip(distinct, cubins(distinct, self.chip), strict=True))
        assert all(cubin.image[:4] == b"\x7fELF" for cubin in compiled.values() if cubin)
        nothing = SimpleNamespace(gdc_wait=self.enter, gdc_launch_dependents=self.enter)
        names = {"jit": lambda f: f, "tl": _Language(), "libdevice": _Libdevice(), "cuda": nothing}
        return [compiled.get(module, True) and define(module, names) for module in modules]

    def upload(self, address, array):
        totals.uploads += 1
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def durations(self, calls):
        for call in calls:
            call.launch()
        return [1e-6] * len(calls)


def install(monkeypatch):
    """Make "cuda" a simulated device, on a machine with two of them that are as yet unused."""
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
    monkeypatch.setattr(fake_cupy, "current", type(fake_cupy.current)())
    monkeypatch.setattr(backend, "Gpu", Simulator)
    monkeypatch.setattr(backend, "_opened", [])
    monkeypatch.setattr(generator, "_defaults", {CPU: generator.default_generator})
