"""Compare a captured run with the eager run of the same program. Nothing here needs PyTorch."""

import contextlib
import gc
import inspect
import math
import os
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import treadle as td
from treadle import nn


def plain(value):
    """`value` with arrays for its tensors, copied now."""
    if isinstance(value, td.Tensor):
        return np.array(value.detach().clone().numpy())
    if hasattr(value, "items"):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return value


def assert_same(got, expected, tolerance=1e-5):
    got, expected = plain(got), plain(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        got, expected = list(got.values()), list(expected.values())
    if isinstance(expected, list):
        assert len(got) == len(expected)
        for x, y in zip(got, expected, strict=True):
            assert_same(x, y, tolerance)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_allclose(got, expected, tolerance, tolerance / 10, strict=True)
    else:
        assert got == expected


def follows_eager(program, traces=None):
    """`program(capture)` yields the same with `td.capture` as with no capture at all."""
    runs = []
    for capture in (lambda function: function, td.capture):
        td.manual_seed(0)
        with td.profiler.counters() as counts:
            runs.append([plain(value) for value in program(capture)] + [td.get_rng_state()])
    assert len(runs[0]) > 1
    assert_same(runs[1], runs[0])
    assert traces is None or counts.traces == traces


def mlp(*middle):
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 2))


def eager_step(loss, optimizer, limit=None):
    """What `capture_step` does with a loss, in the ordinary way. Returns the loss and the norm."""
    optimizer.zero_grad()
    loss.backward()
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    norm = nn.utils.clip_grad_norm_(parameters, limit or float("inf"))
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach(), norm


@contextlib.contextmanager
def refused(words, line=None):
    """Expect a CaptureError with these words, which shows the caller's line that holds `line`."""
    file = os.path.basename(inspect.stack(0)[2].filename)
    with pytest.raises(td.CaptureError, match=words) as caught:
        yield
    if line is not None:
        shown = str(caught.value).splitlines()[1]
        assert shown.strip().startswith(f"{file}:") and line in shown, shown


def without_audits():
    """They come by the clock, and one is a whole trace."""
    return mock.patch("treadle.capturing.replay.audits._next", math.inf)


def bytes_kept_by(call, times):
    """By how much the host's memory grows, not counting two bounded caches of Python's own.

    One holds the names that C code has looked up. The other holds up to 2,000 freed tuples of each
    length.
    """

    def repeat(count):
        """How many objects in cycles are found after so many calls."""
        for _ in range(count):
            call()
        sys._clear_internal_caches()
        return gc.collect()

    tracemalloc.start()
    try:
        with without_audits():
            # What earlier tests have left comes free bit by bit, and the next call notices that.
            # A GPU also holds on to the scalars of its latest call.
            for _ in range(20):
                if not repeat(10):
                    break
            repeat(10)
            before = tracemalloc.get_traced_memory()[0]
            assert not repeat(times), "the calls left cycles behind"
            return tracemalloc.get_traced_memory()[0] - before
    finally:
        tracemalloc.stop()
