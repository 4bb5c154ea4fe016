"""Train plain and geometry-aware (CDC) flow matching on a few points of the unit circle.

A generated point counts as a copy if its nearest training point is less than a third as far away
as the second nearest. Points of the true circle can do that by chance, so they are scored too.
"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

import treadle as td
import treadle.nn.functional as F
from treadle import flow, nn

BATCH, GENERATED = 256, 2000


class Velocity(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Linear(3, width), nn.SiLU()),
            *(nn.Linear(width, width), nn.SiLU()),
            *(nn.Linear(width, width), nn.SiLU()),
            nn.Linear(width, 2),
        )

    def forward(self, x, t):
        return self.layers(td.cat([x, t[:, None]], 1))


def circle(count):
    angles = 2 * math.pi * td.rand(count)
    return td.stack([angles.cos(), angles.sin()], 1)


def geometry_of(data, gamma):
    preprocessor = flow.CDCPreprocessor(k_neighbors=4, k_bandwidth=2, d_cdc=1, gamma=gamma)
    preprocessor.add_latents(data)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "geometry.safetensors")
        preprocessor.compute_all(path, progress=False)
        with flow.GammaBDataset(path) as cache:
            return cache.eigenpairs(range(len(data)))  # These are few enough to keep in memory.


def train_and_generate(data, eigenpairs, steps, seed):
    td.manual_seed(seed)
    model = Velocity()
    optimizer = td.optim.Adam(model.parameters(), lr=5e-3)
    schedule = td.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def loss_fn():
        rows, t = td.randint(len(data), (BATCH,)), td.rand(BATCH)
        chosen = None if eigenpairs is None else (eigenpairs.V[rows], eigenpairs.L[rows])
        x_t, target = flow.conditional_path(data[rows], td.randn(BATCH, 2), t, chosen)
        return F.mse_loss(model(x_t, t), target)

    train = td.capture_step(loss_fn, optimizer)
    for _ in range(steps):
        train()
        schedule.step()
    return flow.sample(model, td.randn(GENERATED, 2), steps=50, method="midpoint")


def scores(points, data):
    """The percentage of copies, and the mean distance to the circle."""
    nearest, second = td.cdist(points, data).topk(2, largest=False).values.unbind(1)
    copies = (nearest < second / 3).float().mean()
    return 100 * float(copies), float((points.norm(dim=1) - 1).abs().mean())


def spread(values, digits):
    return f"{statistics.mean(values):.{digits}f} ± {statistics.pstdev(values):.{digits}f}"


def plot(generated, data, path):
    figure = Figure(figsize=(4 * len(generated), 4), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(generated)), generated, strict=True):
        axes.plot(*generated[name].T.numpy(), ".", markersize=2, alpha=0.4)
        axes.plot(*data.T.numpy(), "kx")
        axes.set(title=name, xlim=(-1.4, 1.4), ylim=(-1.4, 1.4), aspect="equal")
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Compare plain and CDC flow matching.")
    parser.add_argument("--points", type=int, default=12, help="in the training set")
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--gamma", type=float, default=1.0)
    parser.add_argument("--plot", type=Path, default="flow_matching.png")
    args = parser.parse_args(arguments)
    if args.points < 5 or args.steps < 1 or args.seeds < 1:
        parser.error("it takes at least 5 points, 1 step and 1 seed")

    results = []
    for seed in range(args.seeds):
        td.manual_seed(seed)
        data = circle(args.points)
        generated = {
            "true circle": circle(GENERATED),
            "plain": train_and_generate(data, None, args.steps, seed),
            "CDC": train_and_generate(data, geometry_of(data, args.gamma), args.steps, seed),
        }
        results.append({name: scores(points, data) for name, points in generated.items()})
        copies = ", ".join(f"{name} {x[0]:.1f}%" for name, x in results[-1].items())
        print(f"seed {seed}, copies: {copies}")
    for name in generated:
        copies, distances = zip(*(result[name] for result in results), strict=True)
        print(f"{name:12} copies {spread(copies, 1)}%  distance {spread(distances, 4)}")
    plot(generated, data, args.plot)
    print(f"The plot of the last seed is in {args.plot}")


if __name__ == "__main__":
    main()
