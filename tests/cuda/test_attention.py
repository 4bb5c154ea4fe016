"""Attention over more than 128 queries and keys stores no scores, and gives what the CPU gives."""

import math

import numpy as np
import pytest

import treadle as td
import treadle.nn.functional as F
from treadle import nn
from treadle.backends.cuda.backend import open_gpu
from treadle.backends.cuda.program import CudaExecutable
from treadle.core import fused

pytestmark = pytest.mark.usefixtures("cuda")
#: The error that is allowed, relative to the largest element of the exact result.
TOLERANCES = {td.float64: 1e-13, td.float32: 2e-6, td.float16: 2e-3, td.bfloat16: 1.6e-2}


@pytest.fixture
def programs(monkeypatch):
    """Those that are made in this test."""
    made = []

    def program(*arguments):
        made.append(CudaExecutable(*arguments))
        return made[-1]

    fused._compile.cache_clear()
    monkeypatch.setattr("treadle.backends.cuda.backend.CudaExecutable", program)
    return made


@pytest.fixture
def _early(monkeypatch):
    """Sweeps from 17 queries and keys on, since all that is around them is slow to interpret."""
    monkeypatch.setattr("treadle.backends.cuda.attention.SHORT", 16)


def sweeps(programs):
    lines = (line.split() for program in programs for line in program.describe().splitlines())
    return [words[1].partition("[")[0] for words in lines if words[0] == "attention"]


def operands(batch=(1,), queries=131, keys=150, width=16, values=16, dtype=td.float32):
    td.manual_seed(0)
    shapes = (queries, width), (keys, width), (keys, values), (queries, values)
    return [td.randn(*batch, *shape).to(dtype) for shape in shapes]


def results(tensors, device, dtype, mask=None, **options):
    """The output, and the gradients of the queries, the keys and the values."""
    *inputs, grad = (x.to(device, dtype) for x in tensors)
    inputs = [x.detach().requires_grad_() for x in inputs]
    td.manual_seed(1)
    out = F.scaled_dot_product_attention(
        *inputs, mask if mask is None else mask.to(device), **options
    )
    return [x.detach().cpu().double().numpy() for x in (out, *td.autograd.grad(out, inputs, grad))]


def assert_as_on_the_cpu(tensors, **options):
    dtype = tensors[0].dtype
    got, exact = (
        results(tensors, "cuda", dtype, **options),
        results(tensors, "cpu", td.float64, **options),
    )
    for x, y in zip(got, exact, strict=True):
        np.testing.assert_allclose(x, y, 0, TOLERANCES[dtype] * np.abs(y).max(), equal_nan=False)


@pytest.mark.parametrize(
    ("dtype", "queries", "keys"),
    [
        (td.float64, 129, 129),
        (td.float32, 131, 200),
        (td.float16, 260, 131),
        (td.bfloat16, 131, 260),
    ],
    ids=str,
)
def test_causal_attention_with_odd_lengths_and_widths(dtype, queries, keys, programs):
    assert_as_on_the_cpu(operands((), queries, keys, 20, 7, dtype), is_causal=True)
    assert sweeps(programs) == ["forward", "query_grad", "key_grads"]


def test_a_boolean_mask_may_hide_whole_tiles_and_whole_rows():
    tensors, mask = operands(), td.rand(131, 150) < 0.7
    mask[:70, :128], mask[5], mask[:, 140] = False, False, False
    assert_as_on_the_cpu(tensors, mask=mask, scale=-0.3)


def test_a_float_mask_for_each_sequence_with_shared_heads():
    query, key, value, grad = operands((2, 2), 129, 129, dtype=td.float16)
    mask = td.randn(2, 1, 1, 129) * 3
    mask[0, ..., 100:], mask[1, ..., :3] = -math.inf, -1e9
    assert_as_on_the_cpu([query, key[:, :1], value[:, :1], grad], mask=mask, enable_gqa=True)


def test_dropout_drops_the_weights_that_the_cpu_drops():
    assert_as_on_the_cpu(operands((2,), dtype=td.float16), dropout_p=0.3, is_causal=True)


@pytest.mark.usefixtures("_early")
def test_float64_with_a_narrow_mask_takes_stored_scores(programs):
    assert_as_on_the_cpu(operands((), 17, 17, dtype=td.float64), mask=td.arange(17) > 2)
    assert not sweeps(programs)


def test_nan_reaches_only_the_queries_that_see_it():
    query, key, value, _ = (x.cuda() for x in operands(()))
    key[100, 0] = math.nan
    out = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    assert out.isnan().any(1).tolist() == [i >= 100 for i in range(131)]


@pytest.mark.usefixtures("_early")
def test_a_learned_mask_and_a_second_derivative_take_stored_scores(programs):
    def derivatives(device):
        query, key, value, _ = (x.to(device) for x in operands((), 17, 17, 4, 4, td.float64))
        mask = query[:, 0].clone().requires_grad_()
        loss = F.scaled_dot_product_attention(query.requires_grad_(), key, value, mask).sum()
        (grad,) = td.autograd.grad(loss, query, create_graph=True)
        return td.autograd.grad(loss + grad.square().sum(), [query, mask])

    for got, expected in zip(derivatives("cuda"), derivatives("cpu"), strict=True):
        np.testing.assert_allclose(got.cpu(), expected, 1e-10, 1e-12)
    assert sweeps(programs) == ["forward"]


@pytest.mark.usefixtures("_early")
def test_a_captured_step_with_sweeps_is_one_launch(programs):
    def losses(device):
        td.manual_seed(0)
        layer, x = nn.MultiheadAttention(8, 2, batch_first=True), td.randn(1, 18, 8).to(device)
        optimizer = td.optim.SGD(layer.to(device).parameters(), 1.0)
        step = td.capture_step(
            lambda x: layer(x, x, x, need_weights=False)[0].square().mean(), optimizer
        )
        first = step(x).loss.item()
        with td.profiler.counters() as counts:
            second = step(x).loss.item()
        assert counts.launches == 1
        return first, second

    np.testing.assert_allclose(losses("cuda"), losses("cpu"), 1e-5)
    assert sorted(sweeps(programs)) == ["forward", "key_grads", "query_grad"]


def test_memory_is_linear_in_the_length(programs, monkeypatch):
    monkeypatch.setattr(
        CudaExecutable,
        "run",
        lambda self, _: ([open_gpu().empty(x.shape, x.dtype) for x in self.plan.outputs], None),
    )
    query = td.empty(4, 30_000, 64, device="cuda", requires_grad=True)
    out = F.scaled_dot_product_attention(query, query, query, dropout_p=0.1, is_causal=True)
    td.autograd.grad(out, query, out)
    assert max(program.plan.arena_bytes for program in programs) < 2 * 4 * query.numel()


@pytest.mark.parametrize("cuda", ["simulated"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(td.bfloat16, {"dropout_p": 0.1}), (td.float32, {"mask": td.ones(150, dtype=td.bool)})],
    ids=["bfloat16", "float32"],
)
def test_the_sweeps_compile_for_the_h100(dtype, options, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    open_gpu().gpu.compiles = True
    assert_as_on_the_cpu(operands(dtype=dtype), is_causal=True, **options)


@pytest.mark.parametrize("cuda", ["real"], indirect=True)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("row_bytes", [128, 256, 512])
def test_each_size_of_tile_gives_the_same_bits_twice(row_bytes, dtype, causal):
    width = row_bytes // dtype.itemsize
    tensors = operands((2, 3), 1024, 1024, width, width, dtype)
    assert_as_on_the_cpu(tensors, is_causal=causal)
    np.testing.assert_array_equal(
        *(results(tensors, "cuda", dtype, is_causal=causal) for _ in "ab")
    )
