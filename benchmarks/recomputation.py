"""Peak memory and time of one forward and backward pass of a deep GELU MLP, with recomputation.

    python -m benchmarks.recomputation [--layers 24] [--width 256] [--batch 8192]

Each way runs in a process of its own. Memory is the growth of that process's peak resident size
over what it had with the model, the input and a pass on a small batch behind it. An eager way is
compared with the plain eager pass, and a captured one with the plain captured pass.
"""

import argparse
import functools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import treadle as td
from benchmarks.timing import peak_bytes
from treadle import nn
from treadle.utils.checkpoint import checkpoint

LAYERS_A_SEGMENT = 3


def plain(model, x):
    return model(x)


def balanced(model, x):
    with td.autograd.checkpointing("balanced"):
        return model(x)


def segments(model, x):
    for start in range(0, len(model), LAYERS_A_SEGMENT):
        x = checkpoint(model[start : start + LAYERS_A_SEGMENT], x)
    return x


#: Each way, and the share of the plain pass's memory, in the same mode, that it aims to save.
WAYS = {plain: None, balanced: 1 / 3, segments: 2 / 3}


def measure(way, captured, layers, width, batch):
    """The bytes and the seconds of a pass, and the norm of its gradients."""
    td.manual_seed(0)
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(layers))
    )
    x = td.randn(batch, width)

    def gradients(x):
        return td.autograd.grad(way(model, x).square().mean(), list(model.parameters()))

    step = td.capture(gradients) if captured else gradients
    step(x[:64])
    before = peak_bytes()
    step(x)
    grown = peak_bytes() - before
    start = time.perf_counter()
    grads = step(x)
    seconds = time.perf_counter() - start
    return grown, seconds, float(td.stack([g.norm() for g in grads]).norm())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in ("layers", 24), ("width", 256), ("batch", 8192):
        parser.add_argument(f"--{name}", type=int, default=default)
    run = functools.partial(measure, **vars(parser.parse_args()))

    print(f"{'':20}{'peak MB':>8}{'saved':>7}{'target':>8}{'ms':>7}{'gradient norm':>15}")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for captured in False, True:
            whole = None
            for way, target in WAYS.items():
                grown, seconds, norm = pool.submit(run, way, captured).result()
                whole = whole or grown or 1
                name = f"{'captured' if captured else 'eager'} {way.__name__}"
                print(
                    f"{name:20}{grown / 1e6:8.0f}{1 - grown / whole:7.0%}"
                    f"{f'{target:.0%}' if target else '':>8}{seconds * 1e3:7.0f}{norm:15.6g}"
                )


if __name__ == "__main__":
    main()
