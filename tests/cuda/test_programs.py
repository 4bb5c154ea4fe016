"""The GPU's programs give what the CPU's give, in Triton's interpreter and on a GPU if any.

The simulated kernels are also compiled for the H100, though of the op table's only some.
"""

import numpy as np
import pytest

pytest.importorskip("triton", reason="Triton, which is only built for Linux, is not installed")

import treadle as td
from benchmarks import runners, workloads
from tests.cuda.simulator import Simulator
from tests.cuda.transplant import compile_for
from tests.graphs import arrays, checked, graph_of
from tests.ops.harness import Call, all_cases, assert_same
from treadle.backends.cpu import CPU
from treadle.backends.cuda.backend import open_gpu
from treadle.backends.cuda.launches import Launch
from treadle.core import fused
from treadle.ir import dtypes
from treadle.ir.primitives import pointwise as ops
from treadle.ir.primitives.control import check
from treadle.ir.primitives.indexing import gather, scatter, scatter_add
from treadle.ir.primitives.products import matmul
from treadle.ir.primitives.reductions import cumsum, reduce_max, reduce_sum
from treadle.ir.primitives.views import reshape

SMALL_WORKLOADS = {
    "tiny": workloads.WORKLOADS["tiny"],
    "mlp": workloads.Mlp(batch=70, widths=(90, 40, 10), classify=True),
    "wide": workloads.Mlp(batch=17, widths=(1600, 20)),
    "cnn": workloads.Cnn(batch=3, side=6, channels=(1, 5)),
    "gpt": workloads.Gpt(batch=2, layers=1, width=16, heads=2, context=9, vocabulary=11),
    "lstm": workloads.Lstm(batch=3, steps=3, inputs=5, hidden=7),
    "pinn": workloads.Pinn(batch=70, widths=(2, 20, 1)),
}


@pytest.fixture(params=["simulated", "real"])
def gpu(request, monkeypatch, tmp_path):
    if request.param == "real" and not td.cuda.is_available():
        pytest.skip("there is no GPU")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return open_gpu().gpu if request.param == "real" else Simulator(compiles=True)


@pytest.fixture
def move(gpu, monkeypatch):
    """From its call on, what is compiled for the CPU runs on `gpu`."""

    def start():
        fused._compile.cache_clear()
        monkeypatch.setitem(vars(CPU), "compile_real", compile_for(gpu))
        monkeypatch.setitem(vars(CPU), "takes_lengths", False)

    yield start
    fused._compile.cache_clear()


def launches(plan):
    return sum(isinstance(step, Launch) for step in plan.steps)


@pytest.mark.parametrize("name", SMALL_WORKLOADS)
def test_each_workload_trains_as_on_the_cpu(name, move):
    step, batches = runners.captured(SMALL_WORKLOADS[name], "float32")
    expected = [step(*batch) for batch in batches[:2]]
    step, batches = runners.captured(SMALL_WORKLOADS[name], "float32")
    move()
    np.testing.assert_allclose([step(*batch) for batch in batches[:2]], expected, 1e-5)


def sampled_cases():
    """Every third case and the windowed ones, each with whether it is compiled for the H100 too."""
    windowed = ("conv_transpose2d", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d")
    for number, case in enumerate(case for case in all_cases() if case.compiles):
        is_windowed = case.name.endswith(windowed)
        if is_windowed or number % 3 == 0:
            yield pytest.param(case, is_windowed or number % 24 == 0, id=case.name)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("case", "compiles"), list(sampled_cases()))
def test_a_sample_of_the_op_table(case, compiles, gpu, move):
    order, sample = min(case.order, 1), case.samples[0]
    eager, traced = (Call(case, sample, td, case.dtypes[0], grad=order > 0) for _ in "ab")
    expected = eager.derivatives(order)
    if isinstance(gpu, Simulator):
        gpu.compiles = compiles
    move()
    assert_same(traced.compiled(order), expected, sample)


@pytest.mark.parametrize(
    ("spec", "left", "right"),
    [
        ("mk,nk->mn", (33, 300), (19, 300)),
        ("km,kn->mn", (1700, 5), (1700, 18)),
        ("mbk,nkb->nbm", (20, 3, 3), (17, 3, 3)),
        ("kbm,mkn->bn", (3, 20, 30), (30, 3, 17)),
    ],
)
def test_products_with_ragged_edges_and_several_axes(spec, left, right, move):
    move()
    checked(lambda x, y: ops.tanh(matmul(x, y, spec=spec) * 0.01), left, right)


@pytest.mark.parametrize("dtype", [dtypes.bfloat16, dtypes.float16, dtypes.float64], ids=str)
def test_products_of_other_dtypes(dtype, move):
    def product(x, y):
        return matmul(x, y, spec="mk,kn->mn")

    move()
    tolerance = 1e-13 if dtype is dtypes.float64 else 2**-7
    checked(product, (40, 70), (70, 24), dtype=dtype.numpy, tolerance=tolerance)


@pytest.mark.parametrize("shape", [(3, 17), (2, 20_001), (9001, 3)], ids=str)
def test_folds_along_each_axis(shape, move):
    def function(x):
        sums = [reduce_sum(x * x, axes=axes) for axes in [(0,), (1,), (0, 1)]]
        return *sums, reduce_max(x, axes=(0,)), cumsum(x, axis=shape.index(max(shape)))

    move()
    checked(function, shape)


@pytest.mark.parametrize("index_shape", [(3, 1), (60, 1), (60, 5)], ids=str)
def test_repeated_positions_are_taken_in_order(index_shape, move):
    def function(x, index, source):
        both = [op(x, index, source, axis=0) for op in (scatter, scatter_add)]
        return *both, gather(x, index, axis=0)

    index = np.random.default_rng(0).integers(9, size=index_shape)
    move()
    checked(function, (9, 5), index, (index_shape[0], 5), tolerance=0)


def test_strided_reversed_and_unaligned_operands(move):
    x, y = arrays((40, 65), (70, 41))
    move()
    checked(lambda x, y: x * y, x[::-1, 1:], y[3:67, 1:].T)


def test_a_softmax_is_one_launch(move):
    def softmax(x):
        powers = ops.exp(x - reduce_max(x, axes=(1,)))
        return powers / reduce_sum(powers, axes=(1,))

    move()
    assert launches(checked(softmax, (50, 100))) == 1


def test_independent_updates_share_a_launch(move):
    move()
    assert launches(checked(lambda *xs: [x * 2.0 for x in xs], (3000,), (70,), (5, 900))) == 1


@pytest.mark.parametrize("limit", [0.0, 1e9])
def test_a_failed_check_stops_all_writes(limit, move):
    def function(x, count):
        total = reshape(reduce_sum(x * x, axes=(0,)), shape=())
        check(total > limit, error=ValueError, message="")
        x.graph.writes = {x: x + 1.0, count: count + 1.0}
        return total

    inputs = arrays((3000,), ())
    before = [x.copy() for x in inputs]
    move()
    (total,), failure = CPU.compile(graph_of(function, *inputs)).run(inputs)
    np.testing.assert_allclose(total, (before[0] ** 2).sum(), 1e-5)
    assert isinstance(failure, ValueError) == (not limit)
    for x, old in zip(inputs, before, strict=True):
        np.testing.assert_array_equal(x, old + bool(limit))
