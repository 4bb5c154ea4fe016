import os

os.environ["DDE_BACKEND"] = "pytorch"

import deepxde as dde
import numpy as np
import torch
from seeded import initialized, report


def poisson(x, y):
    second = dde.grad.hessian(y, x)
    second = second[0] if isinstance(second, tuple) else second  # forward mode adds its function
    return -second - np.pi**2 * torch.sin(np.pi * x)


line = dde.geometry.Interval(-1, 1)
ends = dde.icbc.DirichletBC(line, lambda x: 0, lambda x, on_boundary: on_boundary)
data = dde.data.PDE(line, poisson, ends, 16, 2, train_distribution="uniform")
for autodiff in ("reverse", "forward"):
    dde.config.set_default_autodiff(autodiff)
    model = dde.Model(data, initialized(dde.nn.FNN([1, 8, 8, 1], "tanh", "Glorot uniform")))
    model.compile("adam", lr=0.01)
    history, _ = model.train(iterations=5, display_every=1, verbose=0)
    report(autodiff, np.sum(history.loss_train, 1))
    report(f"{autodiff} residual", model.predict(line.uniform_points(3), operator=poisson).ravel())
    model.compile("L-BFGS")
    history, _ = model.train(verbose=0)
    assert history.loss_train[-1].sum() < 0.1  # its last digits follow the rounding of each step
