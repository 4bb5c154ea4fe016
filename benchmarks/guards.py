"""What the guards add to each call of a captured step, and to its trace.

python -m benchmarks.guards [workload ...]
"""

import contextlib
import sys
import time
from unittest import mock

import treadle
from benchmarks.runners import MAX_GRAD_NORM, Training
from benchmarks.timing import duration, markdown_head, markdown_row
from benchmarks.workloads import WORKLOADS
from treadle import nn
from treadle.capturing.guards.observer import Observer
from treadle.capturing.replay import audits
from treadle.capturing.replay.recording import AUDIT
from treadle.capturing.tracing import call


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def many_small_layers():
    """The worst case: 200 modules, and little work in each."""
    model = nn.Sequential(*(Block(64) for _ in range(50)))
    optimizer = treadle.optim.AdamW(model.parameters())
    return lambda x: model(x).square().mean(), optimizer, (treadle.randn(32, 64),)


def parts_of(name):
    if name == "blocks":
        return many_small_layers()
    training = Training(treadle, WORKLOADS[name], "float32")
    return training.loss_fn, training.optimizer, training.batches[0]


def best(function, seconds=0.5):
    """The shortest time of a call, in rounds of about a millisecond."""
    count, times, end = 1, [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(count):
            function()
        times.append((time.perf_counter() - start) / count)
        count = max(1, int(1e-3 / times[-1]))
    return min(times)


@contextlib.contextmanager
def without_guards():
    with (
        mock.patch.object(Observer, "run", lambda self, function: function()),
        mock.patch.object(Observer, "expect"),
        mock.patch.object(call, "hand_over"),
    ):
        yield


def measure(name):
    loss, optimizer, batch = parts_of(name)
    step = treadle.capture_step(loss, optimizer, max_grad_norm=MAX_GRAD_NORM)
    step(*batch)
    whole = best(lambda: step(*batch))

    def trace():
        call.trace_call(step._subject, batch, {})

    traced = best(trace)
    with without_guards():
        bare = best(trace)
    # A replay that is due for an audit returns as soon as all of its guards have passed.
    (recording,) = step._recordings
    recording._names["left"], replay, keywords = 0, recording.replay, {}
    with mock.patch.object(audits, "_next", 0.0):
        assert replay(batch, keywords) is AUDIT
        guards = best(lambda: replay(batch, keywords)) - best(lambda: audits.is_due(), 0.1)
    shares = f"{guards / whole:.1%}", duration(traced), f"{traced / bare:.2f}x"
    return name, duration(whole), duration(guards), *shares


def main():
    print(markdown_head(["step", "call", "guards", "share", "trace", "against one with no guards"]))
    for name in sys.argv[1:] or [*WORKLOADS, "blocks"]:
        print(markdown_row(measure(name)), flush=True)


if __name__ == "__main__":
    main()
