"""Time ordinary programs beside PyTorch, through each of Treadle's interfaces.

python -m benchmarks.programs [NAME...] [--seconds S]
"""

import argparse
import functools
import itertools
import time

import torch

import treadle as td
from benchmarks.programs_models import PROGRAMS
from benchmarks.runners import MAX_GRAD_NORM, Training, captured, eager
from benchmarks.timing import duration, markdown_head, markdown_row, medians
from treadle import static


def static_program(program, dtype):
    training, main = Training(td, program, dtype), static.Program()
    names = [f"x{i}" for i in range(len(training.batches[0]))]
    with static.program_guard(main):
        feeds = zip(names, training.batches[0], strict=True)
        loss = training.loss_fn(*(static.data(name, x.shape, x.dtype) for name, x in feeds))
        static.minimize(training.optimizer, loss, max_grad_norm=MAX_GRAD_NORM)
    executor = static.Executor()

    def step(*batch):
        return executor.run(main, dict(zip(names, batch, strict=True)), [loss])[0].item()

    return step, program.batches(dtype)


def _set_up(program, dtype):
    training, fabric = Training(td, program, dtype), td.Fabric("cpu")
    return fabric, *fabric.setup(training.model, training.optimizer), training.batches


def fabric_eager(program, dtype):
    fabric, model, optimizer, batches = _set_up(program, dtype)

    def step(*batch):
        optimizer.zero_grad()
        loss = program.loss(td, model, *batch)
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=MAX_GRAD_NORM)
        optimizer.step()
        return loss.item()

    return step, batches


def fabric_captured(program, dtype):
    _, model, optimizer, batches = _set_up(program, dtype)
    train = td.capture_step(lambda *xs: program.loss(td, model, *xs), optimizer, MAX_GRAD_NORM)
    return lambda *batch: train(*batch).loss.item(), batches


#: Each gives `(step, batches)`, like a runner.
INTERFACES = {
    "PyTorch": functools.partial(eager, "torch"),
    "eager": functools.partial(eager, "treadle"),
    "captured": captured,
    "static": static_program,
    "Fabric, eager": fabric_eager,
    "Fabric, captured": fabric_captured,
}


def _run(step, batches, calls):
    for batch in itertools.islice(itertools.cycle(batches), calls):
        step(*batch)


def race(program, seconds, rounds=7):
    """The time of a step through each interface. They take turns, a run of steps at a time."""
    steps = {name: make(program, "float32") for name, make in INTERFACES.items()}
    for step, batches in steps.values():
        _run(step, batches, 2)
    start = time.perf_counter()
    _run(*steps["PyTorch"], 2)
    calls = max(2, round(2 * seconds / rounds / (time.perf_counter() - start)))
    runs = {name: functools.partial(_run, *pair, calls) for name, pair in steps.items()}
    return {name: total / calls for name, total in medians(runs, rounds).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROGRAMS))
    parser.add_argument("--seconds", type=float, default=1.5, help="of PyTorch's steps, each")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"expected some of {list(PROGRAMS)}, but got {sorted(unknown)}")
    torch.set_flush_denormal(True)
    torch.set_num_threads(td.get_num_threads())
    print(markdown_head(["Program", *INTERFACES]))
    for name in options.names or PROGRAMS:
        peer, *ours = race(PROGRAMS[name], options.seconds).values()
        cells = [f"{duration(step)} ({peer / step:.1f}x)" for step in ours]
        print(markdown_row([f"`{name}`", duration(peer), *cells]), flush=True)


if __name__ == "__main__":
    main()
