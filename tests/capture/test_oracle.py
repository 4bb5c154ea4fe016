"""Eager and captured steps follow PyTorch."""

import numpy as np
import pytest
import torch

import treadle as td
from tests.capture.support import eager_step

OPTIMIZERS = {"SGD": {"momentum": 0.9}, "Adam": {}, "AdamW": {}}


def tiny(nn):
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize(("limit", "clips"), [(0.05, True), (100.0, False)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_eight_steps_follow_pytorch(name, limit, clips, captured):
    torch.manual_seed(0)
    theirs, ours = tiny(torch.nn), tiny(td.nn)
    ours.load_state_dict({key: td.tensor(x.numpy()) for key, x in theirs.state_dict().items()})
    oracle = getattr(torch.optim, name)(theirs.parameters(), lr=0.01, **OPTIMIZERS[name])
    optimizer = getattr(td.optim, name)(ours.parameters(), lr=0.01, **OPTIMIZERS[name])

    def loss_fn(x, y):
        return td.nn.functional.mse_loss(ours(x), y)

    train = td.capture_step(loss_fn, optimizer, max_grad_norm=limit)
    for step in range(8):
        if step == 4:
            oracle.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] = 0.003
        x, y = torch.randn(32, 8), torch.randn(32, 4)
        oracle.zero_grad()
        loss = torch.nn.functional.mse_loss(theirs(x), y)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), limit)
        oracle.step()
        assert (norm > limit) == clips

        batch = td.tensor(x.numpy()), td.tensor(y.numpy())
        got = train(*batch).values() if captured else eager_step(loss_fn(*batch), optimizer, limit)
        assert [x.item() for x in got] == pytest.approx([loss.item(), norm.item()], rel=1e-5)
        for p, q in zip(ours.parameters(), theirs.parameters(), strict=True):
            error = np.linalg.norm(p.detach().numpy() - q.detach().numpy())
            assert error <= 1e-5 * q.norm().item()
