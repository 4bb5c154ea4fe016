"""A first step that is refused leaves the optimizer without state."""

import contextlib
import math

import pytest

import treadle as td
from tests.capture.support import assert_same, eager_step, refused


def training():
    w = td.ones(3, requires_grad=True)
    return w, td.optim.Adam([w], lr=0.1)


@pytest.mark.parametrize("on_nonfinite", ["raise", "skip"])
def test_failed_steps_leave_no_state_and_need_no_new_recording(on_nonfinite):
    (w, optimizer), (twin, reference) = training(), training()
    train = td.capture_step(lambda x: (w * x).sum(), optimizer, on_nonfinite=on_nonfinite)
    with td.profiler.counters() as counts:
        for _ in range(3):
            with contextlib.suppress(td.NonFiniteError):
                train(td.full((3,), math.nan))
            assert optimizer.state_dict()["state"] == {}
        for x in td.arange(3.0), td.full((3,), math.inf), td.ones(3):
            with contextlib.suppress(td.NonFiniteError):
                train(x)
    for x in td.arange(3.0), td.ones(3):
        eager_step((twin * x).sum(), reference)
    assert_same([w, optimizer.state_dict()], [twin, reference.state_dict()])
    assert counts.traces == 1


def test_state_from_an_eager_step_after_a_failed_one_is_the_one_that_is_used():
    w, optimizer = training()
    train = td.capture_step(lambda i: w[i].sum(), optimizer)
    with pytest.raises(IndexError):
        train(td.tensor([3]))
    assert not optimizer.state
    eager_step(w.sum(), optimizer)
    train(td.tensor([0]))
    assert optimizer.state[w]["step"].item() == 2


def test_a_function_that_is_refused_after_its_step_leaves_no_state():
    w, optimizer = training()
    with refused("needs the value"):
        td.capture(lambda: eager_step(w.sum(), optimizer)[0].item())()
    assert not optimizer.state
