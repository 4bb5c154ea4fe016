"""Random shapes and strides, on memory that shows every stray access.

Each operand, result and arena touches a page that may not be read, and starts out as NaN. To try
more cases, raise `SEEDS`.
"""

import ctypes
import math
import mmap
import random
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import treadle as td
from tests.graphs import graph_of
from treadle.backends.cpu import CPU, program
from treadle.core import fused
from treadle.ir.interpreter import interpret
from treadle.ir.primitives.products import matmul

SEEDS = 8
SIZES = 2, 3, 5, 15, 16, 17, 33, 64, 65, 80, 129, 256, 257


def forbid(address, size):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.byref(ctypes.c_ulong())
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, before)
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def fenced_bytes(count, at_front):
    pages = -(-count // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in memory[: mmap.PAGESIZE], memory[-mmap.PAGESIZE :]:
        forbid(ctypes.c_void_p(page.ctypes.data), len(page))
    start = mmap.PAGESIZE if at_front else len(memory) - mmap.PAGESIZE - count
    memory[start : start + count] = 0xFF
    return memory[start : start + count]


def fenced_copy(x, at_front):
    spans = [step * (size - 1) for step, size in zip(x.strides, x.shape, strict=True)]
    memory = fenced_bytes(sum(map(abs, spans)) + x.itemsize, at_front)
    copy = np.ndarray(x.shape, x.dtype, memory, -sum(n for n in spans if n < 0), x.strides)
    copy[...] = x
    return copy


@pytest.fixture(params=range(SEEDS))
def rng(request, monkeypatch, each_isa):
    """A seeded generator. Meanwhile, programs that write to no input run on fenced memory."""
    at_front, run, threads = request.param % 4 == 3, program.CpuExecutable.run, td.get_num_threads()

    def run_fenced(self, inputs):
        program._spare_arenas.clear()
        return run(self, tuple(fenced_copy(x, at_front) for x in inputs))

    def empty(shape, dtype):
        return np.ndarray(shape, dtype, fenced_bytes(math.prod(shape) * dtype.itemsize, at_front))

    monkeypatch.setattr(program.CpuExecutable, "run", run_fenced)
    monkeypatch.setattr(program, "lasting_empty", empty)
    monkeypatch.setattr(program, "_allocator", lambda s, like: lambda: empty(s, like.dtype.numpy))
    forget_programs()
    yield random.Random(request.param)
    forget_programs()
    td.set_num_threads(threads)


def forget_programs():
    """They have their instruction set and their allocators built in."""
    fused._compile.cache_clear()
    fused._variants.cache_clear()
    program._spare_arenas.clear()


def laid_out(rng, x):
    """`x` as it is, transposed, flipped or with gaps, or else one slice of it expanded."""
    if not x.ndim:
        return x
    axis = rng.randrange(x.ndim)
    match rng.randrange(7):
        case 0:
            return x.swapaxes(axis, -1).copy().swapaxes(axis, -1)
        case 1:
            return np.flip(x, axis)
        case 2:
            return np.concatenate([x, x], axis)[tuple(map(slice, x.shape))]
        case 3:
            strides = (*x.strides[:axis], 0, *x.strides[axis + 1 :])
            return np.lib.stride_tricks.as_strided(x, x.shape, strides)
    return x


def on_one_thread_and_on_three(compute):
    found = []
    for threads in 1, 3:
        td.set_num_threads(threads)
        found.append(compute())
    assert [x.tobytes() for x in found[0]] == [x.tobytes() for x in found[1]]
    return found[0]


def test_products_of_whole_numbers_are_exact(rng):
    numbers = np.random.default_rng(0)
    for dtype in np.float32, np.float32, np.float64, ml_dtypes.bfloat16:
        sizes = {label: rng.choice(SIZES) for label in "mnk"}
        sizes |= {label: rng.choice([1, 1, 2, 5]) for label in "bpq"}
        terms = ["".join(rng.sample(term, len(term))) for term in ("bpmqk", "bqkn", "bpmn")]
        spec = "{},{}->{}".format(*terms)
        shapes = ([sizes[label] for label in term] for term in terms[:2])
        inputs = tuple(laid_out(rng, numbers.integers(-2, 3, s).astype(dtype)) for s in shapes)
        graph = graph_of(lambda x, y, spec=spec: matmul(x, y, spec=spec), *inputs)
        compiled = CPU.compile(graph)
        (got,) = on_one_thread_and_on_three(lambda p=compiled, x=inputs: p.run(x)[0])
        assert np.array_equal(got, interpret(np, graph, inputs)[0]), (spec, sizes)


def linear(rng, size):
    rows, inner, columns = size(), size(), size()
    bias = rng.choice([(columns,), (rows, columns), (rows, 1)])
    return "linear", [(rows, inner), (columns, inner), bias], {}


def attention(rng, size):
    queries, keys, width = size(), size(), rng.choice([3, 16, 17])
    shapes = [(2, queries, width), (2, keys, width), (2, keys, min(size(), 33))]
    mask = rng.choice([[], [], [(queries, keys)], [(2, 1, keys)]])
    return "scaled_dot_product_attention", shapes + mask, {"is_causal": not mask}


def softmax(rng, size):
    return "log_softmax", [(min(size(), 17), size(), size())], {"dim": rng.randrange(3)}


def convolution(rng, size):
    """Winograd's form, or one filter for each channel."""
    channels = rng.choice([20, 32, 41])
    filters, groups = rng.choice([(32, 1), (43, 1), (channels, channels)])
    shapes = [(3, channels, rng.randint(9, 14), 11), (filters, channels // groups, 3, 3)]
    return "conv2d", shapes, {"padding": rng.randrange(4), "groups": groups}


@pytest.mark.parametrize("case", [linear, attention, softmax, convolution])
def test_eager_values_and_gradients_agree_with_pytorch(rng, case, monkeypatch):
    monkeypatch.setattr("treadle.backends.precision.matmul.precision", "high")
    few = rng.sample(SIZES, 2)  # so that lengths often equal each other, or a width
    name, shapes, options = case(rng, lambda: rng.choice(few))
    numbers, dtype = np.random.default_rng(0), rng.choice([np.float32, np.float64])
    arrays = [laid_out(rng, numbers.normal(size=shape).astype(dtype)) for shape in shapes]

    def results(lib, arrays):
        operands = [lib.from_numpy(x).requires_grad_() for x in arrays]
        out = getattr(lib.nn.functional, name)(*operands, **options)
        seed = np.random.default_rng(1).normal(size=out.shape).astype(arrays[0].dtype)
        grads = lib.autograd.grad(out, operands, lib.from_numpy(seed))
        return [x.detach().numpy() for x in (out, *grads)]

    ours = on_one_thread_and_on_three(lambda: results(td, arrays))
    theirs = results(torch, [np.array(x, np.float64, order="C") for x in arrays])
    tolerance = 1e-4 if dtype is np.float32 else 1e-11
    for got, want in zip(ours, theirs, strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * max(1, np.abs(want).max()))
