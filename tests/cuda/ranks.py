"""What each of two ranks runs on its GPU: `ranks.py simulated|real FOLDER`."""

import sys
from pathlib import Path

import pytest

import treadle as td
import treadle.nn.functional as F
from tests.cuda import simulator
from tests.fabric.support import adam, samples, weights
from treadle import nn
from treadle.testing import assert_close


def without_nccl_all_ranks_say_so(fabric):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules["cupy.cuda.nccl"], "available", fabric.is_global_zero)
        with pytest.raises(RuntimeError, match="pip install nvidia-nccl-cu13"):
            fabric.all_reduce(td.ones(1, device="cuda"))


def tensors_are_exchanged_and_arrive_on_the_gpu_of_each_rank(fabric):
    rank = fabric.global_rank
    assert fabric.device == td.device("cuda", fabric.local_rank)
    x = td.tensor([[1, 2], [3, 4]], device="cuda").T * (1 - 3 * rank)
    expected = {"sum": [[-1, -3], [-2, -4]], "max": [[1, 3], [2, 4]], "min": [[-2, -6], [-4, -8]]}
    for operation, values in expected.items():
        for dtype in (td.int32, td.float16, td.float64):
            assert fabric.all_reduce(x.to(dtype), reduce_op=operation).tolist() == values
    assert fabric.all_reduce(x[:0]).shape == (0, 2)
    assert fabric.all_gather(x > 0, sync_grads=True).flatten(1).tolist() == [
        [True] * 4,
        [False] * 4,
    ]
    ragged, layer = fabric.all_gather(x[: 1 + rank]), fabric.broadcast(nn.Linear(1, 1).cuda(), 1)
    assert {y.device for y in (*ragged, layer.weight)} == {fabric.device}
    assert isinstance(layer.weight, nn.Parameter)
    with pytest.raises(RuntimeError, match=r"(?s)out of step.*on a GPU"):
        fabric.all_reduce(x.cpu() if rank else x)


def start(accelerator, strategy):
    fabric = td.Fabric(accelerator, strategy=strategy)
    td.manual_seed(fabric.global_rank)
    model = nn.Linear(3, 1)
    model, optimizer = fabric.setup(model, adam(model))
    batch = fabric.to_device([x[fabric.global_rank :: 2].clone() for x in samples(8)])
    step = td.capture_step(lambda x, y: F.mse_loss(model(x), y), optimizer, max_grad_norm=1.0)
    return fabric, model, optimizer, step, batch


def training_follows_the_cpu_and_resumes_there(strategy, folder):
    trained = []
    for accelerator in ("cpu", "gpu"):
        fabric, model, optimizer, step, (x, y) = start(accelerator, strategy)
        fabric.backward(F.mse_loss(model(x), y))
        optimizer.step()
        step(x, y)
        with pytest.raises(td.NonFiniteError):
            step(x, y / (1 - fabric.global_rank))
        fabric.save(folder / strategy, {"model": model, "optimizer": optimizer})
        with td.profiler.counters() as counts:
            step(x, y).loss.item()
        trained.append(weights(model).cpu())
    assert_close(*trained)
    assert (counts.uploads, counts.downloads) == (1, 1)
    assert counts.launches == {"ddp": 2, "sharded": 3}[strategy]

    fabric, model, optimizer, step, batch = start("cpu", strategy)
    fabric.load(folder / strategy, {"model": model, "optimizer": optimizer})
    step(*batch)
    assert_close(weights(model), trained[1])


def main(kind, folder):
    if kind == "simulated":
        simulator.install(pytest.MonkeyPatch())
    fabric = td.Fabric("gpu", devices=2)
    fabric.launch()
    if kind == "simulated":
        from tests.cuda import fake_nccl  # Importing it joins the job.

        sys.modules["cupy.cuda.nccl"] = fake_nccl
        without_nccl_all_ranks_say_so(fabric)
    tensors_are_exchanged_and_arrive_on_the_gpu_of_each_rank(fabric)
    for strategy in ("ddp", "sharded"):
        training_follows_the_cpu_and_resumes_there(strategy, Path(folder))
    print(f"Rank {fabric.global_rank} has passed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
