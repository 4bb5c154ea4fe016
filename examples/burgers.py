"""Solve Burgers' equation with a physics-informed net: first Adam, then L-BFGS.

    u_t + u u_x = nu u_xx        for 0 < x < 1 and 0 < t < 1

The net sees the equation, and the solution at t = 0 and at both ends. The solution inside is known
in closed form, and is used only to measure the error.
"""

import argparse
import math
from pathlib import Path

from matplotlib.figure import Figure

import treadle as td
import treadle.nn.functional as F
from treadle import nn

NU = 0.05


def exact(points):
    x, t = points.unbind(-1)
    decay = td.exp(-NU * math.pi**2 * t)
    return 2 * NU * math.pi * decay * td.sin(math.pi * x) / (1.1 + decay * td.cos(math.pi * x))


def derivatives(u, points):
    """The derivatives of `u` by x and by t, which can be differentiated again."""
    return td.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(-1)


def build_model():
    return nn.Sequential(
        nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1), nn.Flatten(-2)
    )


def residual(model, points):
    points = points.detach().requires_grad_()
    u = model(points)
    u_x, u_t = derivatives(u, points)
    u_xx, _ = derivatives(u_x, points)
    return u_t + u * u_x - NU * u_xx


def edge_points(count):
    along, zeros = td.linspace(0, 1, count), td.zeros(count)
    sides = [(along, zeros), (zeros, along), (zeros + 1, along)]
    return td.cat([td.stack(side, -1) for side in sides])


def plot(grid, predicted, path):
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for points, u in zip(grid[::25], predicted[::25], strict=True):
        axes.plot(points[:, 0].numpy(), u.numpy(), label=f"t = {points[0, 1]:.2f}")
        axes.plot(points[::4, 0].numpy(), exact(points[::4]).numpy(), "k.", markersize=3)
    axes.set(xlabel="x", ylabel="u", title="The net (lines) and the exact solution (dots)")
    axes.legend()
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Solve Burgers' equation with a neural net.")
    parser.add_argument("--adam", type=int, default=2000, help="steps")
    parser.add_argument("--lbfgs", type=int, default=1000, help="iterations")
    parser.add_argument("--plot", type=Path, default="burgers.png")
    args = parser.parse_args(arguments)

    td.manual_seed(0)
    model = build_model()
    inside, edge = td.rand(1024, 2), edge_points(64)
    ticks = td.linspace(0, 1, 101)
    grid = td.stack(td.meshgrid(ticks, ticks, indexing="xy"), -1)

    def loss_fn():
        return residual(model, inside).square().mean() + F.mse_loss(model(edge), exact(edge))

    def report(stage):
        error = (model(grid) - exact(grid)).norm() / exact(grid).norm()
        print(f"after {stage:6}  loss {loss_fn():.2e}  relative error {error:.2e}")

    train = td.capture_step(loss_fn, td.optim.Adam(model.parameters(), lr=5e-3))
    for _ in range(args.adam):
        train()
    report("Adam")

    optimizer = td.optim.LBFGS(
        model.parameters(), max_iter=args.lbfgs, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    @td.capture
    def closure():
        optimizer.zero_grad()
        loss = loss_fn()
        loss.backward()
        return loss

    optimizer.step(closure)
    report("L-BFGS")
    plot(grid, model(grid).detach(), args.plot)
    print(f"The plot is in {args.plot}")


if __name__ == "__main__":
    main()
