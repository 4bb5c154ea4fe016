"""Numbers that are the same in PyTorch and in Treadle, whose generators differ."""

import json

import numpy as np
import torch

rng = np.random.default_rng(0)


def normal(*shape):
    return torch.tensor(rng.standard_normal(shape, dtype=np.float32))


def initialized(model):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.copy_(normal(*weight.shape) / weight[0].numel() ** 0.5)
            else:
                weight.copy_(1 + 0.1 * normal(*weight.shape))
    return model


def losses(model, loss, steps=3, lr=0.01):
    optimizer, found = torch.optim.SGD(model.parameters(), lr), []
    for _ in range(steps):
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        found.append(value.item())
    return found


def report(name, values):
    print(json.dumps([name, [float(value) for value in values]]))
