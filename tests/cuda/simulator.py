"""A GPU made of Triton's interpreter, so that programs run as they would, on NumPy's memory."""

import ctypes
import threading
from types import SimpleNamespace

import numpy as np
import scipy.special
import triton.language as tl
from triton.runtime import interpreter

from treadle.backends.cpu.arrays import aligned_empty
from treadle.backends.cuda.cubins import Chip, cubins, define
from treadle.backends.cuda.gpu import Gpu, reach

H100 = Chip(90, 227 * 1024)
_FOLDS = {"add": np.add, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}
_MATHS = {"pow": np.power, "erf": scipy.special.erf}


class OnDevice(np.ndarray):
    """What stands for a CuPy array."""

    def get(self):
        return np.array(self)


def _tensor(data, like, is_block=False):
    data = np.ascontiguousarray(data, like.handle.data.dtype)
    kind = tl.block_type(like.dtype, list(data.shape)) if is_block or data.ndim > 1 else like.dtype
    return tl.tensor(interpreter.TensorHandle(data, like.dtype), kind)


def _splat(kind, scalar):
    """The interpreter's own turns the result of a comparison back into its operands' dtype."""
    return interpreter.TensorHandle(np.full(kind.shape, scalar.data.reshape(())), kind.scalar)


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

    def associative_scan(self, x, axis, combine):
        return _tensor(_FOLDS[combine.__name__].accumulate(x.handle.data, axis), x)

    def dot(self, x, y, total=None, precision=None, out_dtype=tl.float32):
        if x.dtype == tl.bfloat16:  # the interpreter would multiply their bits as integers
            x, y = (z.to(tl.uint16, bitcast=True).to(tl.uint32) << 16 for z in (x, y))
            x, y = (z.to(tl.float32, bitcast=True) for z in (x, y))
        return tl.dot(x, y, total, "ieee", out_dtype=out_dtype)


class _Call:
    def __init__(self, function, blocks, count):
        self.function, self.blocks, self.arguments = function, blocks, [0] * (count + 2)

    def launch(self):
        builder, handle = interpreter.interpreter_builder, interpreter.TensorHandle
        arguments = [tl.tensor(handle(np.array([x]), tl.int64), tl.int64) for x in self.arguments]
        patches = interpreter._patch_lang(_tensor)
        patches.set_attr(builder, "create_splat", _splat)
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
        self.calls = calls

    def launch(self):
        for call in self.calls:
            call.launch()


class Simulator(Gpu):
    """With `compiles`, each kernel is also compiled for the H100."""

    Call, Graph = _Call, _Graph
    xp, chip, overlaps = np, H100, True

    def __init__(self, *, compiles=False):
        self.compiles = compiles
        self.lock = threading.RLock()
        self.modules = []

    def enter(self):
        pass

    synchronize = enter

    def empty(self, shape, dtype):
        array = aligned_empty(shape, dtype).view(OnDevice)
        array.reshape(-1).view(np.uint8)[...] = 0xFF  # NaN, so that what is never written shows
        return array

    def pinned(self, nbytes):
        return aligned_empty((nbytes,), np.dtype(np.uint8))

    @staticmethod
    def addresses(arrays):
        return [0 if type(x) is np.ndarray else x.ctypes.data for x in arrays]

    def load(self, modules):
        self.modules += modules
        if self.compiles:
            assert all(cubin.image[:4] == b"\x7fELF" for cubin in cubins([*{*modules}], self.chip))
        nothing = SimpleNamespace(gdc_wait=self.enter, gdc_launch_dependents=self.enter)
        names = {"jit": lambda f: f, "tl": _Language(), "libdevice": _Libdevice(), "cuda": nothing}
        return [define(module, names) for module in modules]

    def view(self, address, layout, dtype):
        low, high = (end * dtype.itemsize for end in reach(layout))
        memory = (ctypes.c_char * (high - low + dtype.itemsize)).from_address(address + low)
        strides = [stride * dtype.itemsize for stride in layout.strides]
        first = layout.offset * dtype.itemsize - low
        return OnDevice(layout.shape, dtype.numpy, memory, first, strides)

    def upload(self, address, array):
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def durations(self, calls):
        _Graph(calls, ()).launch()
        return [1e-6] * len(calls)
