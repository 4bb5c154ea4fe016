"""On a GPU, one recording serves many sizes too, each by a plan of its own."""

import numpy as np
import pytest

import treadle as td

pytestmark = pytest.mark.usefixtures("cuda")


def test_a_recording_with_symbols_gives_what_the_cpu_gives():
    def gradient(x, table):
        y = (x + table[: len(x)]).tanh()[1:] * td.arange(len(x) - 1, device=x.device)[:, None]
        return td.autograd.grad(y.sum() / x.shape[0], table)[0]

    captured, table = td.capture(gradient), td.randn(8, 3, requires_grad=True)
    on_gpu = table.detach().cuda().requires_grad_()
    with td.profiler.counters() as counts:
        for size in 3, 5, 4, 5:
            x = td.randn(size, 3)
            got = captured(x.cuda(), on_gpu).cpu()
            np.testing.assert_allclose(got, gradient(x, table), 1e-5, 1e-6)
    assert counts.traces == 2


def test_a_shape_that_depends_on_values_is_refused():
    with pytest.raises(td.CaptureError, match="depends on values"):
        td.capture(lambda x: x[x > 0])(td.ones(3).cuda())
