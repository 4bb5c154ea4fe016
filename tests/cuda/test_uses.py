"""What is built on tensors works on "cuda" too: flow matching, mixed precision and the race."""

import dataclasses

import numpy as np
import pytest

import treadle as td
from benchmarks import gpu, runners
from treadle import flow
from treadle.testing import assert_close

pytestmark = pytest.mark.usefixtures("cuda")


def test_flow_matching_gives_what_it_gives_on_the_cpu(tmp_path):
    def results(device):
        td.manual_seed(0)
        data, noise, t = (x.to(device) for x in (td.randn(12, 20), td.randn(3, 20), td.rand(3)))
        preprocessor, keys = flow.CDCPreprocessor(d_cdc=3, device=device), [4, 2, 9]
        preprocessor.add_latents(data)
        preprocessor.compute_all(tmp_path / device, progress=False)
        cache = flow.GammaBDataset(tmp_path / device, device)
        return [
            *td.capture(flow.conditional_path)(data[keys], noise, t, cache.eigenpairs(keys)),
            flow.apply_cdc_noise_transformation(noise.cpu(), t.cpu(), 1, cache, keys, device),
            flow.sample(lambda x, t: x * t[:, None], noise, steps=2, method="rk4"),
        ]

    for got, expected in zip(results("cuda"), results("cpu"), strict=True):
        assert got.is_cuda
        assert_close(got.cpu(), expected)


def test_a_small_gpt2_in_bfloat16_races_with_the_losses_of_the_cpu(monkeypatch):
    monkeypatch.setattr("treadle.backends.cuda.attention.SHORT", 16)
    sizes = {"batch": 1, "layers": 1, "width": 8, "heads": 1, "context": 17, "vocabulary": 5}
    small, losses = dataclasses.replace(gpu.GPT2, **sizes), []
    for runner in (gpu.captured, runners.captured):
        step, batches = runner(small, "bfloat16")
        losses.append([step(*batch) for batch in batches[:2]])
    np.testing.assert_allclose(*losses, 2**-8)
