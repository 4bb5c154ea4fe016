"""Train one model through the bridge and a copy of it in plain PyTorch, side by side."""

import copy
import functools

import torch
from torch import nn

import treadle as td


def eager_step(loss_fn, optimizer):
    def step(*batch):
        optimizer.zero_grad()
        loss = loss_fn(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def captured(model, loss, optimizer):
    step = td.capture_step(lambda *batch: loss(model, *batch), optimizer)
    return lambda *batch: step(*batch).loss


def compiled(model, loss, optimizer):
    return eager_step(functools.partial(loss, torch.compile(model, backend="treadle")), optimizer)


ENTRIES = [captured, compiled]
sgd = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9)


class Twins:
    def __init__(self, entry, model, loss, optimizer=sgd):
        self.models = model, copy.deepcopy(model)
        self.optimizers = [optimizer(x.parameters()) for x in self.models]
        self.ours = entry(model, loss, self.optimizers[0])
        self.theirs = eager_step(functools.partial(loss, self.models[1]), self.optimizers[1])

    def change(self, change):
        for model in self.models:
            torch.manual_seed(1)
            change(model)

    def step(self, *batch, **tolerances):
        """Both take a step, and have to agree on the loss and on all of their state."""
        tolerances = {"rtol": 1e-4, "atol": 1e-5} | tolerances
        torch.testing.assert_close(self.ours(*batch), self.theirs(*batch), **tolerances)
        torch.testing.assert_close(*(x.state_dict() for x in self.models), **tolerances)
        torch.testing.assert_close(
            *(x.state_dict()["state"] for x in self.optimizers), **tolerances
        )


def small_model():
    return nn.Sequential(
        nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.ReLU(True), nn.Linear(6, 2)
    )


def batch(rows=5):
    return torch.randn(rows, 4), torch.randn(rows, 2)


def squared_error(model, x, y):
    return (model(x) - y).square().mean()
