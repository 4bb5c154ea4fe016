"""Kernels fit each card that they are compiled for, and still give the right values.

CI compiles the two cases that are too large for an RTX card. With TREADLE_ALL_CARDS=1 the greediest
kernels are compiled for each generation.
"""

import ctypes
import os

import numpy as np
import pytest

pytest.importorskip("triton", reason="Triton, which is only built for Linux, is not installed")

import treadle as td
import treadle.nn.functional as F
from tests.cuda import fake_cupy, simulator
from treadle.backends.cuda import driver
from treadle.backends.cuda.backend import open_gpu
from treadle.backends.cuda.cubins import Chip
from treadle.backends.cuda.gpu import Gpu

CARDS = {
    "sm_75": Chip(75, 65_536),  # T4, RTX 20
    "sm_86": Chip(86, 101_376),  # RTX 30
    "sm_89": Chip(89, 101_376),  # RTX 40
    "sm_90": Chip(90, 232_448),  # H100
    "sm_120": Chip(120, 101_376),  # RTX 50
}
HEADS = [(td.float32, 128), (td.bfloat16, 256), (td.float16, 128), (td.float64, 64)]
TOLERANCES = {td.float64: 1e-13, td.float32: 2e-6, td.float16: 2e-3, td.bfloat16: 1.6e-2}
ALL = bool(os.environ.get("TREADLE_ALL_CARDS"))


@pytest.fixture
def compile_for(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    simulator.install(monkeypatch)

    def choose(chip):
        gpu = open_gpu().gpu
        gpu.chip, gpu.compiles, gpu.overlaps = chip, True, chip.capability >= 90
        return gpu

    return choose


def assert_as_on_the_cpu(function, dtype, *shapes):
    td.manual_seed(0)
    tensors = [td.randn(shape).to(dtype) for shape in shapes]

    def results(device, dtype):
        inputs = [x.to(device, dtype).detach().requires_grad_() for x in tensors]
        out = function(*inputs)
        return [x.detach().cpu().double() for x in (out, *td.autograd.grad(out, inputs, out))]

    for x, y in zip(results("cuda", dtype), results("cpu", td.float64), strict=True):
        assert (x - y).abs().max() <= TOLERANCES[dtype] * y.abs().max()


@pytest.mark.parametrize("card", CARDS if ALL else ["sm_86"])
@pytest.mark.parametrize(("dtype", "width"), HEADS if ALL else HEADS[:2], ids=str)
def test_attention_with_the_widest_heads_fits(card, dtype, width, compile_for):
    compile_for(CARDS[card])
    assert_as_on_the_cpu(F.scaled_dot_product_attention, dtype, *[(1, 130, width)] * 3)


@pytest.mark.parametrize("card", CARDS if ALL else ["sm_75"])
@pytest.mark.parametrize("dtype", TOLERANCES if ALL else [td.float16], ids=str)
def test_products_with_the_largest_tiles_fit(card, dtype, compile_for, monkeypatch):
    monkeypatch.setattr("treadle.backends.cuda.tiling.ENOUGH", 1)
    compile_for(CARDS[card])
    assert_as_on_the_cpu(td.matmul, dtype, (128, 256), (256, 128))


def test_a_kernel_that_cannot_fit_is_an_error(compile_for):
    compile_for(Chip(86, 16))
    with pytest.raises(MemoryError, match="too little shared memory"):
        td.ones(16, 16, device="cuda").half() @ td.ones(16, 16, device="cuda").half()


def test_a_card_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(fake_cupy.Device, "compute_capability", "61")
    with pytest.raises(RuntimeError, match=r"capability 7\.5 or more.*has 6\.1"):
        simulator.Simulator()


def test_tf32_rounds_its_factors(cuda):
    x = td.rand(32, 256) + 1
    td.set_float32_matmul_precision("high")
    try:
        ratio = (x.cuda() @ x.cuda().T).cpu() / (x.double() @ x.double().T)
    finally:
        td.set_float32_matmul_precision("highest")
    assert 0 < abs(ratio.mean() - 1) < 5e-5  # cut off, the factors would give 7e-4 too little


@pytest.mark.parametrize("dtype", [td.float32, td.float64], ids=str)
@pytest.mark.parametrize("largest", [False, True])
def test_topk_takes_nan_for_the_greatest(cuda, dtype, largest):
    x = td.randn(4, 1000, dtype=dtype)
    x[:, ::50] = td.nan
    ours, expected = (y.topk(30, largest=largest).values.cpu() for y in (x.cuda(), x))
    np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("pinned", [False, True])
def test_an_upload_has_read_pinned_memory_when_it_returns(pinned, monkeypatch):
    events, gpu = [], simulator.Simulator()
    monkeypatch.setattr(driver, "api", lambda name: lambda *_: events.append(name))
    monkeypatch.setattr(driver, "is_pinned", lambda address: pinned)
    monkeypatch.setattr(gpu, "synchronize", lambda: events.append("wait"))
    Gpu.upload(gpu, ctypes.addressof(ctypes.c_int()), np.zeros(3))
    assert events == ["cuMemcpyHtoDAsync_v2", "wait"][: 1 + pinned]
