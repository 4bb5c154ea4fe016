import tracemalloc
from math import inf, nan

import pytest
import torch

import treadle as td
from tests.ops.harness import run_compiled


@pytest.mark.parametrize(
    "make",
    [
        lambda T: T.tensor(1.5),
        lambda T: T.tensor([1.0, -20.0]),
        lambda T: T.tensor([[0.5, -1.25], [100, 3]], dtype=T.float64),
        lambda T: T.tensor([1e-6, 1.0]),
        lambda T: T.tensor([0.5, nan, -inf]),
        lambda T: T.tensor([True, False]),
        lambda T: T.tensor([1, -200], dtype=T.int16),
        lambda T: T.tensor([0.5], dtype=T.bfloat16, requires_grad=True),
        lambda T: T.zeros(0),
        lambda T: T.zeros(0, 2, dtype=T.int64),
        lambda T: T.ones(2, 2, 2),
        lambda T: T.arange(40),
        lambda T: T.arange(2500).view(50, 50),
        lambda T: T.arange(1176).view(6, 7, 28).transpose(0, 2) % 3 == 0,
        lambda T: T.where(T.arange(2000) == 3, 1e9, 0.5),
        lambda T: T.full((2, 8), -0.5, dtype=T.bfloat16, requires_grad=True),
        lambda T: T.full((7,), 0.5, dtype=T.float64, requires_grad=True),
    ],
)
def test_tensors_print_as_in_pytorch(make):
    assert repr(make(td)) == repr(make(torch)).replace("torch", "treadle")


def test_printing_converts_only_what_it_shows():
    x = td.zeros(1, dtype=td.bfloat16).expand(4000, 4000)
    repr(x)  # which may compile
    tracemalloc.start()
    repr(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 20


def test_a_result_shows_its_history():
    assert "grad_fn=<exp backward>" in repr(td.zeros(1, requires_grad=True).exp())


def test_print_options_apply_until_they_are_reset():
    x = td.arange(11) / 3
    td.set_printoptions(precision=1, threshold=5, edgeitems=1)
    try:
        assert repr(x) == "tensor([0.0,  ..., 3.3])"
    finally:
        td.set_printoptions(profile="default")
    assert "0.3333" in repr(x)


def test_a_recorded_tensor_prints_its_type():
    printed = []
    run_compiled(lambda: printed.append(repr(td.ones(2, 3))) or [])
    assert printed == ["tensor(<recorded float32[2, 3]>)"]
