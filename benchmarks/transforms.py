"""Jobs that are written with transforms, beside `torch.func` and JAX.

    python -m benchmarks.transforms [JOB ...] [--compile] [--seconds 1]

Each library runs in a process of its own, on the same numbers, and the results are compared. A time
is the median of one call. `--compile` adds `torch.compile`, which is slow to start.
"""

import argparse
import itertools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.timing import duration, markdown_head, markdown_row, time_steps

TARGET = 2
RATE = 0.01


def mlp_weights(rng, widths, stack=()):
    return [
        (rng.standard_normal((*stack, *shape)) / np.sqrt(fan_in)).astype(np.float32)
        for fan_in, fan_out in itertools.pairwise(widths)
        for shape in ((fan_out, fan_in), (fan_out,))
    ]


def normal(rng, *shape):
    return rng.standard_normal(shape, dtype=np.float32)


def mlp(T, weights, x, activation):
    for i in range(0, len(weights), 2):
        x = T.linear(activation(x) if i else x, *weights[i : i + 2])
    return x


# A job gives a function, its weights and its data. If it trains, that function is the loss of a
# step of SGD. Each is written once, over a `Library`.


def ensemble(T, rng):
    """64 MLPs of 16-64-64-1 on one batch of 64."""

    def loss(weights, x, y):
        predictions = T.vmap(lambda own: mlp(T, own, x, T.relu))(weights)
        return ((predictions - y) ** 2).mean((1, 2)).sum()

    return loss, mlp_weights(rng, (16, 64, 64, 1), (64,)), (normal(rng, 64, 16), normal(rng, 64, 1))


def per_sample(T, rng):
    """The mean of the clipped gradients of 64 images of 28 x 28, in a CNN of 16 and 32 filters."""

    def loss(weights, image, target):
        x = image[None]
        for i in (0, 2):
            x = T.max_pool(T.relu(T.conv(x, *weights[i : i + 2])))
        logits = mlp(T, weights[4:], x.reshape(-1), T.relu)
        return -(T.log_softmax(logits) * target).sum()

    def clipped(weights, images, targets):
        grads = T.vmap(T.grad(loss), (None, 0, 0))(weights, images, targets)
        norms = sum((g.reshape(len(g), -1) ** 2).sum(1) for g in grads) ** 0.5
        factors = 1 / T.clip_below(norms, 1.0) / len(norms)
        return [(factors @ g.reshape(len(g), -1)).reshape(g.shape[1:]) for g in grads]

    filters = [normal(rng, 16, 1, 3, 3) / 3, normal(rng, 16) / 3]
    filters += [normal(rng, 32, 16, 3, 3) / 12, normal(rng, 32) / 12]
    targets = np.eye(10, dtype=np.float32)[rng.integers(10, size=64)]
    weights = filters + mlp_weights(rng, (32 * 7 * 7, 32, 10))
    return clipped, weights, (normal(rng, 64, 1, 28, 28), targets)


def laplacian(T, rng):
    """Of a tanh MLP of 10-64-64-64-1 at 256 points, by two forward derivatives on each axis."""

    def at_points(weights, points, axes):
        def curvature(x, axis):
            def slope(x):
                return T.jvp(lambda x: mlp(T, weights, x, T.tanh)[0], (x,), (axis,))[1]

            return T.jvp(slope, (x,), (axis,))[1]

        return [T.vmap(lambda x: T.vmap(curvature, (None, 0))(x, axes).sum())(points)]

    _, weights, (points,) = hessian_trace(T, rng)
    return at_points, weights, (points, np.eye(10, dtype=np.float32))


def hessian_trace(T, rng):
    """The same Laplacian, as the trace of the whole Hessian."""

    def at_points(weights, points):
        hessian = T.hessian(lambda x: mlp(T, weights, x, T.tanh)[0])
        return [T.vmap(lambda x: hessian(x).trace())(points)]

    return at_points, mlp_weights(rng, (10, 64, 64, 64, 1)), (normal(rng, 256, 10),)


def meanflow(T, rng):
    """A SiLU MLP of 4-128-128-128-2 learns the mean velocity of 256 points."""

    def loss(weights, x, noise, r, t):
        def velocity(z, r, t):
            return mlp(T, weights, T.concatenate([z, r, t], 1), T.silu)

        z, v = (1 - t) * x + t * noise, noise - x
        u, slope = T.jvp(velocity, (z, r, t), (v, r * 0, t * 0 + 1))
        return ((u - T.detach(v - (t - r) * slope)) ** 2).mean()

    r, t = np.sort(rng.random((2, 256, 1), dtype=np.float32), 0)
    data = normal(rng, 256, 2), normal(rng, 256, 2), r, t
    return loss, mlp_weights(rng, (4, 128, 128, 128, 2)), data


JOBS = {job.__name__: job for job in (ensemble, per_sample, laplacian, hessian_trace, meanflow)}
TRAINING = (ensemble, meanflow)


class Library:
    """Treadle or PyTorch, under the names that the jobs use."""

    def __init__(self, T, compiled):
        F = T.nn.functional
        self.T, self.compiled = T, compiled
        self.vmap, self.grad, self.jvp, self.hessian = (
            T.vmap,
            T.func.grad,
            T.func.jvp,
            T.func.hessian,
        )
        self.linear, self.relu, self.silu, self.tanh = F.linear, F.relu, F.silu, T.tanh
        self.concatenate, self.detach, self.clip_below = T.cat, T.detach, T.clamp_min
        self.conv = lambda x, weight, bias: F.conv2d(x, weight, bias, padding=1)
        self.max_pool = lambda x: F.max_pool2d(x, 2)
        self.log_softmax = lambda x: x.log_softmax(-1)

    def prepare(self, function, weights, data, trains):
        T = self.T
        weights = [T.tensor(x, requires_grad=trains) for x in weights]
        data = [T.tensor(x) for x in data]
        if not trains:
            run = self.compiled(function)
            return lambda: run(weights, *data)
        optimizer = T.optim.SGD(weights, RATE)
        if T.__name__ == "treadle":
            captured = T.capture_step(lambda *data: function(weights, *data), optimizer)
            return lambda: [captured(*data).loss]
        loss_of = self.compiled(function)

        def step():
            optimizer.zero_grad()
            (loss := loss_of(weights, *data)).backward()
            optimizer.step()
            return [loss.detach()]

        return step


class Jax:
    def __init__(self):
        import jax

        self.jax, jnp, lax = jax, jax.numpy, jax.lax
        self.vmap, self.grad, self.jvp, self.hessian = jax.vmap, jax.grad, jax.jvp, jax.hessian
        self.relu, self.silu, self.tanh = jax.nn.relu, jax.nn.silu, jnp.tanh
        self.concatenate, self.detach = jnp.concatenate, lax.stop_gradient
        self.clip_below, self.log_softmax = jnp.maximum, jax.nn.log_softmax
        self.linear = lambda x, weight, bias: x @ weight.T + bias
        self.conv = lambda x, w, bias: lax.conv(x, w, (1, 1), "SAME") + bias[:, None, None]
        # A little quicker on a CPU than `reduce_window`.
        self.max_pool = lambda x: x.reshape(*x.shape[:2], x.shape[2] // 2, 2, -1, 2).max((3, 5))

    def prepare(self, function, weights, data, trains):
        jax = self.jax
        weights, data = jax.device_put((weights, data))
        if not trains:
            run = jax.jit(function)
            return lambda: jax.block_until_ready(run(weights, *data))

        def update(weights, *data):
            loss, grads = jax.value_and_grad(function)(weights, *data)
            return loss, [w - RATE * g for w, g in zip(weights, grads, strict=True)]

        run = jax.jit(update, donate_argnums=0)

        def step():
            loss, weights[:] = run(weights, *data)
            return [loss.block_until_ready()]

        return step


def library(runner):
    if runner == "JAX":
        return Jax()
    if runner == "Treadle":
        import treadle

        return Library(treadle, treadle.capture)
    import torch

    return Library(torch, torch.compile if runner == "torch.compile" else lambda f: f)


def measure(runner, names, seconds):
    """For each job its time and the results of its third call, or why it did not run."""
    T, found = library(runner), {}
    for name in names:
        job = JOBS[name]
        call = T.prepare(*job(T, np.random.default_rng(0)), trains=job in TRAINING)
        try:
            results = [call() for _ in range(3)][-1]
        except Exception as error:
            if runner != "torch.compile":
                raise
            print(f"{runner} cannot run {name}: {type(error).__name__}")
            continue
        numbers = np.concatenate([np.asarray(x).ravel() for x in results])
        found[name] = statistics.median(time_steps(call, [()], seconds)), numbers
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", choices=list(JOBS))
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("--seconds", type=float, default=1, help="to time each job for")
    options = parser.parse_args()
    names = options.jobs or list(JOBS)
    runners = ["Treadle", "torch.func", *["torch.compile"] * options.compile, "JAX"]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        found = [pool.submit(measure, x, names, options.seconds).result() for x in runners]

    print(markdown_head(["Job", *runners, f"Best peer / Treadle (target {TARGET})"]))
    for name in names:
        own, expected = found[0][name]
        peers = [results[name] for results in found[1:] if name in results]
        for _, numbers in peers:
            np.testing.assert_allclose(numbers, expected, 0, 2e-3 * np.abs(expected).max())
        times = [duration(x[name][0]) if name in x else "fails" for x in found]
        print(markdown_row([name, *times, f"{min(time for time, _ in peers) / own:.1f}"]))


if __name__ == "__main__":
    main()
