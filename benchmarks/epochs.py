"""An epoch of a workload by `train.epoch`, beside the loop over its batches and JAX's scan.

All three shuffle, take AdamW steps with clipping, and give each step's loss as a NumPy array.
"""

import argparse
import functools
import sys

import jax
import numpy as np
import optax

import treadle as td
from benchmarks.jax_models import Net, twin_of
from benchmarks.runners import LEARNING_RATE, MAX_GRAD_NORM, WEIGHT_DECAY, Training
from benchmarks.timing import duration, markdown_head, markdown_row, medians
from benchmarks.workloads import WORKLOADS, Mlp


def samples(workload, steps):
    rng = np.random.default_rng(0)
    columns = map(np.concatenate, zip(*(workload.sample(rng) for _ in range(steps)), strict=True))
    return [x.astype(np.float32) if x.dtype.kind == "f" else x for x in columns]


def _captured(workload, data):
    training = Training(td, workload, "float32")
    train = td.capture_step(training.loss_fn, training.optimizer, max_grad_norm=MAX_GRAD_NORM)
    return train, list(map(td.tensor, data))


def treadle_epoch(workload, data):
    train, tensors = _captured(workload, data)
    return lambda shuffle: train.epoch(
        *tensors, batch_size=workload.batch, shuffle=shuffle
    ).loss.numpy()


def treadle_loop(workload, data):
    train, (x, y) = _captured(workload, data)

    def epoch(shuffle):
        order = td.randperm(len(x)) if shuffle else td.arange(len(x))
        return np.array([train(x[i], y[i]).loss.item() for i in order.split(workload.batch)])

    return epoch


def jax_scan(workload, data, order_on_host):
    """XLA sorts slowly on a CPU, so it is also timed with an order that NumPy draws."""
    loss_of, count = functools.partial(twin_of(workload), workload), len(data[0])
    optimizer = optax.chain(
        optax.clip_by_global_norm(MAX_GRAD_NORM),
        optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY),
    )
    weights, _ = Net.initial(loss_of, [x[: workload.batch] for x in data], "float32", "float32")
    state, arrays = (weights, optimizer.init(weights)), jax.device_put(data)
    rng, permutation = np.random.default_rng(0), jax.jit(jax.random.permutation, static_argnums=1)

    def step(state, batch):
        weights, moments = state
        loss, grads = jax.value_and_grad(lambda w: loss_of(Net(w, {}, "float32"), *batch))(weights)
        changes, moments = optimizer.update(grads, moments, weights)
        return (optax.apply_updates(weights, changes), moments), loss

    @functools.partial(jax.jit, donate_argnums=0)
    def scanned(state, arrays, order):
        return jax.lax.scan(step, state, [x[order.reshape(-1, workload.batch)] for x in arrays])

    def epoch(shuffle):
        nonlocal state
        if not shuffle:
            order = np.arange(count)
        elif order_on_host:
            order = rng.permutation(count)
        else:
            order = permutation(jax.random.key(rng.integers(1 << 31)), count)
        state, losses = scanned(state, arrays, order)
        return np.asarray(losses)

    return epoch


CONTENDERS = {
    "epoch": treadle_epoch,
    "loop": treadle_loop,
    "jax": functools.partial(jax_scan, order_on_host=False),
    "jax, NumPy's order": functools.partial(jax_scan, order_on_host=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mlps = [name for name, workload in WORKLOADS.items() if isinstance(workload, Mlp)]
    parser.add_argument("name", nargs="?", default="tiny", choices=mlps)
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 1000, 10000])
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    workload = WORKLOADS[args.name]

    print(markdown_head(["Steps", *CONTENDERS, "Best JAX / epoch"]))
    for steps in args.steps:
        data = samples(workload, steps)
        epochs = {name: make(workload, data) for name, make in CONTENDERS.items()}
        ours, *others = (epoch(False)[:20] for epoch in epochs.values())
        if not all(np.allclose(losses, ours, rtol=1e-3) for losses in others):
            sys.exit("The first losses differ, so the contenders do not train the same model.")
        runs = {name: functools.partial(epoch, True) for name, epoch in epochs.items()}
        medians(runs, 1)
        times = medians(runs, args.rounds)
        best = min(seconds for name, seconds in times.items() if name.startswith("jax"))
        cells = [f"{steps:,}", *map(duration, times.values()), f"{best / times['epoch']:.1f}"]
        print(markdown_row(cells), flush=True)


if __name__ == "__main__":
    main()
