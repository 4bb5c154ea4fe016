"""Describe an operation once, as an `OpCase`; test_records.py makes all of its tests from that.

Each module in records/ has a list `CASES`. The same record runs in Treadle and in PyTorch.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

import treadle as td
from treadle.core.mode import using
from treadle.core.tensor import wrap
from treadle.core.trace import Trace

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
ALL = (*FLOATS, *INTEGERS, "bool")

#: (rtol, atol). All other dtypes must be equal.
TOLERANCES = {
    "float64": (1e-9, 1e-10),
    "float32": (2e-5, 2e-6),
    "float16": (4e-3, 2e-3),
    "bfloat16": (3e-2, 2e-2),
}


def _devices():
    try:
        td.zeros(1, device="cuda")
    except RuntimeError:
        return ["cpu"]
    return ["cpu", "cuda"]


DEVICES = _devices()


class X:
    """A tensor argument of `shape`, uniform in `[low, high)`; or `X(values=[...])`.

    It takes the dtype under test unless it has its own. Floating ones get gradients if `grad`.
    """

    def __init__(self, *shape, low=-4, high=4, dtype=None, values=None, grad=True):
        self.shape = shape if values is None else np.shape(values)
        self.low, self.high, self.dtype, self.values, self.grad = low, high, dtype, values, grad

    def __repr__(self):
        return f"X({list(self.shape) if self.values is None else self.values}, {self.dtype})"

    def resized(self, shape):
        return X(*shape, low=self.low, high=self.high, dtype=self.dtype, grad=self.grad)

    def draw(self, rng, dtype):
        if self.values is not None:
            return np.asarray(self.values)
        if dtype in FLOATS:
            return rng.uniform(self.low, self.high, self.shape)
        if dtype == "bool":
            return rng.integers(self.low > 0, 2, self.shape)
        low = max(int(np.ceil(self.low)), 0 if dtype == "uint8" else -np.inf)
        return rng.integers(low, max(int(np.ceil(self.high)), low + 1), self.shape)


class DType(str):
    """A dtype argument, by name: `Sample(X(3), dtype=DType("float64"))`."""


class Sample:
    """The arguments of one call. `X` may also stand inside lists and tuples."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs

    def __repr__(self):
        return f"Sample({self.args}, {self.kwargs})"

    def map(self, kind, function):
        def visit(value):
            if isinstance(value, kind):
                return function(value)
            return type(value)(map(visit, value)) if type(value) in (list, tuple) else value

        return Sample(*visit(self.args), **{k: visit(v) for k, v in self.kwargs.items()})


@dataclass(frozen=True)
class Bad:
    """A call that must raise `error`, with a message in which the pattern `match` is found."""

    sample: Sample
    error: type
    match: str
    dtype: str = "float32"


@dataclass(frozen=True)
class OpCase:
    """One operation.

    Args:
        name: `library.name` (dots allowed), or else the method; "name:label" tells records apart.
        samples: all run in float32 and float64. The first also runs in the other `dtypes`, and
            without elements.
        call: `(library, *args, **kwargs)`, in place of looking up `name`.
        oracle: `(*args, **kwargs)` on PyTorch tensors, if `call` is not right for PyTorch.
        dtypes: those to try. Whatever PyTorch accepts, Treadle must.
        order: how many times it can be differentiated.
        compiles: False if the shape of its result depends on values.
        sized: `(n)`, a sample of about `n * n` elements, for the tests of large operands and the
            benchmark; False for none. By default the first sample with its last two sizes `n`.
        empty: whether the first sample makes sense with its first dimension emptied.
    """

    name: str
    samples: Sequence[Sample]
    call: Callable | None = None
    oracle: Callable | None = None
    dtypes: Sequence[str] = ALL
    order: int = 2
    compiles: bool = True
    sized: Callable | bool | None = None
    empty: bool = True
    bad: Sequence[Bad] = ()

    def function(self, library):
        if library is torch and self.oracle:
            return self.oracle
        if self.call:
            return functools.partial(self.call, library)
        path = self.name.split(":")[0].split(".")
        owner = library if hasattr(td, path[0]) else library.Tensor
        return functools.reduce(getattr, path, owner)

    def in_place(self):
        """The record of the method `name_`, on a copy of the first argument, if there is one."""
        name = self.name.split(":")[0] + "_"
        if self.call or self.oracle or not hasattr(td.Tensor, name):
            return None
        if not hasattr(torch.Tensor, name):
            return None

        def call(library, x, *args, **kwargs):
            x = x.clone()
            assert getattr(x, name)(*args, **kwargs) is x
            return x

        return replace(self, call=call)

    def sample_of_size(self, n):
        if self.sized is not None:
            return self.sized(n)
        return self.samples[0].map(X, lambda x: x.resized(x.shape[:-2] + (n, n)[: len(x.shape)]))

    def empty_sample(self):
        def emptied(x):
            return x.resized((0, *x.shape[1:])) if len(x.shape) > 1 else x

        return self.samples[0].map(X, emptied)


def all_cases():
    paths = sorted((Path(__file__).parent / "records").glob("[!_]*.py"))
    modules = [importlib.import_module(f"tests.ops.records.{path.stem}") for path in paths]
    return [case for module in modules for case in module.CASES]


def dtype_name(x):
    return str(x.dtype).split(".")[1]


def _with_gaps(x):
    """The same values, with the dimensions reversed in memory and a gap after each element."""
    order = list(range(x.ndim))[::-1]
    return x.new_zeros((*x.shape[::-1], 2)).select(-1, 1).permute(order).copy_(x)


class Call:
    """A sample made of the tensors of `library`. Every call of it draws the same values."""

    def __init__(self, case, sample, library, dtype, device="cpu", *, grad=False, strided=False):
        self.library = library
        self.function = case.function(library)
        self.device = device if library is td else "cpu"
        self.rng = np.random.default_rng(0)
        self.tensors = []

        def make(x):
            tensor = self.make(x, x.dtype or dtype)
            tensor = _with_gaps(tensor) if strided else tensor
            self.tensors.append(
                tensor.requires_grad_(grad and x.grad and tensor.is_floating_point())
            )
            return tensor

        self.sample = sample.map(DType, lambda name: getattr(library, name)).map(X, make)
        self.leaves = [x for x in self.tensors if x.requires_grad]

    def make(self, x, dtype):
        values = torch.tensor(x.draw(self.rng, dtype)).to(getattr(torch, dtype))
        if self.library is torch:
            return values
        exact = values.double() if values.is_floating_point() else values
        return td.tensor(exact.numpy(), dtype=getattr(td, dtype), device=self.device)

    def outputs(self):
        result = self.function(*self.sample.args, **self.sample.kwargs)
        return list(result) if isinstance(result, tuple | list) else [result]

    def directions(self, tensors):
        """A random tensor like each floating one of `tensors`, and None for the others."""
        return [
            self.make(X(*x.shape, low=-1, high=1), dtype_name(x)) if _is_floating(x) else None
            for x in tensors
        ]

    def pull_back(self, outputs, seeds, inputs, create_graph=False):
        """The gradients of `inputs`, with zeros for those that none reaches."""
        pairs = zip(outputs, seeds, strict=True)
        pairs = [(y, seed) for y, seed in pairs if seed is not None and y.requires_grad]
        grads = [None] * len(inputs)
        if pairs and inputs:
            outputs, seeds = zip(*pairs, strict=True)
            grads = self.library.autograd.grad(
                outputs, inputs, seeds, create_graph=create_graph, allow_unused=True
            )
        pairs = zip(inputs, grads, strict=True)
        return [self.library.zeros_like(x) if grad is None else grad for x, grad in pairs]

    def derivatives(self, order):
        """The outputs, then their gradients up to `order` along random directions."""
        results = outputs = self.outputs()
        inputs = self.leaves
        for remaining in reversed(range(order)):
            seeds = self.directions(outputs)
            outputs = self.pull_back(outputs, _tracked(seeds, remaining), inputs, remaining > 0)
            inputs = inputs + [seed for seed in seeds if seed is not None]
            results = results + outputs
        return results

    def compiled(self, order):
        """As `derivatives` up to first order, but from one compiled program."""
        state = self.rng.bit_generator.state
        seeds = self.directions(self.outputs())
        self.rng.bit_generator.state = state

        def program():
            outputs = self.outputs()
            return outputs + (self.pull_back(outputs, seeds, self.leaves) if order else [])

        return run_compiled(program)


def _tracked(seeds, gradients):
    return [None if seed is None else seed.requires_grad_(bool(gradients)) for seed in seeds]


def _is_floating(x):
    return hasattr(x, "dtype") and x.is_floating_point()


def run_compiled(program):
    """The tensors that `program()` returns, computed by recording it and compiling the graph."""
    trace = Trace("the test")
    with using(trace=trace):
        outputs = program()
        graph = trace.finish(outputs)
    graph.validate()
    if not outputs:
        return []
    backend = outputs[0]._storage.backend
    arrays, failure = backend.compile(graph).run(tuple(s.array for s in trace.inputs))
    if failure is not None:
        raise failure
    return [wrap(array, backend) for array in arrays]


def _numpy(x):
    return (x.double() if x.is_floating_point() else x).numpy(force=True)


def assert_same(got, expected, note="", *, like=None, summed=False):
    """Compare lists of results, of either library, in shape, dtype and values.

    The tolerance is that of the coarser of a result's dtype and `like`. With `summed` its absolute
    part grows with the largest element, as the rounding of long sums does.
    """
    assert len(got) == len(expected), note
    for i, (x, y) in enumerate(zip(got, expected, strict=True)):
        where = f"result {i} of {note}"
        if not hasattr(y, "dtype"):
            assert x == y, where
            continue
        assert (tuple(x.shape), dtype_name(x)) == (tuple(y.shape), dtype_name(y)), where
        if not y.is_floating_point():
            np.testing.assert_array_equal(_numpy(x), _numpy(y), where)
            continue
        rtol, atol = max(TOLERANCES[dtype_name(y)], TOLERANCES.get(like, (0, 0)))
        x, y = _numpy(x), _numpy(y)
        if summed:
            atol *= np.abs(y[np.isfinite(y)]).max(initial=1)
        np.testing.assert_allclose(x, y, rtol, atol, err_msg=where)
