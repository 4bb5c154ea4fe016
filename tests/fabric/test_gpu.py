"""Fabric on one GPU."""

import pytest

import treadle as td
from tests.fabric.support import Run, weights
from treadle.testing import assert_close

pytestmark = pytest.mark.skipif(not td.cuda.is_available(), reason="there is no GPU")


def test_training_on_the_gpu_follows_the_cpu():
    on_gpu, on_cpu = (Run(td.Fabric(kind), 0, dropout=0.0).until(3) for kind in ("gpu", "cpu"))
    assert on_gpu.model.device.type == weights(on_gpu.model).device.type == "cuda"
    assert_close(weights(on_gpu.model).cpu(), weights(on_cpu.model))


def test_a_run_with_loss_scaling_resumes_on_the_gpu(tmp_path):
    def start(seed):
        return Run(td.Fabric("gpu", precision="16-mixed"), seed)

    whole, first = start(0).until(10), start(0).until(6)
    first.fabric.save(tmp_path / "last", first.state)
    second = start(1)
    second.fabric.load(tmp_path / "last", second.state)
    assert weights(second.until(10).model).equal(weights(whole.model))
