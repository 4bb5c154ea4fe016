"""The race on a GPU: `python -m benchmarks.gpu [workload ...]`.

Each runner trains each workload in a process of its own. They all compile at once, and are then
timed one at a time. A step ends with reading the loss; batches lie on the device; nobody uses TF32.
"""

import argparse
import functools
import importlib
import itertools
import json
import os
import statistics
import subprocess
import sys

from benchmarks import runners
from benchmarks.runners import LEARNING_RATE, MAX_GRAD_NORM, WEIGHT_DECAY, Training, initialise
from benchmarks.timing import duration, markdown_head, markdown_row, time_steps
from benchmarks.workloads import WORKLOADS, Gpt

GPT2 = Gpt(8, layers=12, width=768, heads=12, context=1024, vocabulary=50304, tied=True)
#: Each with its dtype. bfloat16 is autocast over float32 weights.
RACES = {name: (workload, "float32") for name, workload in WORKLOADS.items()}
RACES["gpt2"] = GPT2, "bfloat16"
COMPARED_STEPS = 3
_READY = "ready"


class GpuTraining(Training):
    def __init__(self, library, workload, dtype, **options):
        self.lib = lib = importlib.import_module(library)
        if library == "torch":
            lib.backends.cudnn.allow_tf32 = False
            lib.backends.cudnn.benchmark = True
        self.workload, self.dtype = workload, dtype
        self.model = workload.model(lib).to("cuda")
        initialise(lib, self.model)
        self.optimizer = lib.optim.AdamW(
            self.model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True, **options
        )
        batches = workload.batches("float32")
        self.batches = [tuple(lib.tensor(x, device="cuda") for x in batch) for batch in batches]

    def loss_fn(self, *batch):
        if self.dtype == "float32":
            return self.workload.loss(self.lib, self.model, *batch)
        with self.lib.autocast("cuda", dtype=self.lib.bfloat16):
            return self.workload.loss(self.lib, self.model, *batch)


def captured(workload, dtype):
    training = GpuTraining("treadle", workload, dtype)
    train = training.lib.capture_step(training.loss_fn, training.optimizer, MAX_GRAD_NORM)
    return lambda *batch: train(*batch).loss.item(), training.batches


def eager(library, workload, dtype):
    training = GpuTraining(library, workload, dtype)
    return training.loop(training.loss_fn), training.batches


def torch_compiled(workload, dtype):
    training = GpuTraining("torch", workload, dtype)
    compiled = training.lib.compile(training.loss_fn, mode="reduce-overhead", dynamic=False)
    return training.loop(compiled), training.batches


def torch_graphed(workload, dtype):
    """The whole step in one CUDA graph, into whose inputs each batch is copied."""
    training = GpuTraining("torch", workload, dtype, capturable=True)
    torch, optimizer = training.lib, training.optimizer
    inputs = [x.clone() for x in training.batches[0]]

    def update():
        optimizer.zero_grad()
        loss = training.loss_fn(*inputs)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(training.model.parameters(), MAX_GRAD_NORM, foreach=True)
        optimizer.step()
        return loss.detach()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            update()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = update()
    initialise(torch, training.model)
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()

    def step(*batch):
        for target, x in zip(inputs, batch, strict=True):
            target.copy_(x)
        graph.replay()
        return loss.item()

    step.training = training  # the graph does not keep the weights and moments alive
    return step, training.batches


def jax_jitted(workload, dtype):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    from benchmarks import jax_models

    assert jax.default_backend() == "gpu"
    if dtype == "float32":
        jax.config.update("jax_default_matmul_precision", "highest")
    else:  # PyTorch and Treadle store no scores either. cuDNN takes only 16-bit floats.
        jax_models._attention = functools.partial(jax_attention, implementation="cudnn")
    return runners.jax_jitted(workload, dtype)


def jax_attention(sizes, qkv, implementation):
    import jax

    parts = qkv.reshape(sizes.batch, sizes.context, 3, sizes.heads, -1).transpose(2, 0, 1, 3, 4)
    out = jax.nn.dot_product_attention(*parts, is_causal=True, implementation=implementation)
    return out.reshape(-1, sizes.width)


PEERS = {
    "torch": functools.partial(eager, "torch"),
    "torch-compile": torch_compiled,
    "torch-graph": torch_graphed,
    "jax": jax_jitted,
}
RUNNERS = {"treadle": captured, "treadle-eager": functools.partial(eager, "treadle"), **PEERS}


def work(runner, race, seconds):
    step, batches = RUNNERS[runner](*RACES[race])
    losses = [step(*batch) for batch in batches[:COMPARED_STEPS]]
    print(_READY, flush=True)
    input()
    time_steps(step, batches, seconds / 4)
    median = statistics.median(time_steps(step, batches, seconds))
    print(json.dumps({"median": median, "losses": losses}))


def measure(names, races, seconds):
    """The result of each `(race, runner)`, or None if it failed."""
    workers = {
        (race, runner): subprocess.Popen(
            [sys.executable, "-m", __spec__.name, race, f"--seconds={seconds}", f"--work={runner}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for race in races
        for runner in names
    }
    ready = {key: f"{_READY}\n" in worker.stdout for key, worker in workers.items()}
    results = {}
    for key, worker in workers.items():
        output, _ = worker.communicate("\n" if ready[key] else None)
        results[key] = None if worker.returncode else json.loads(output.splitlines()[-1])
    return results


def report(results, names, races):
    print(markdown_head(["Workload", *names, "Best peer / treadle", "Losses differ by"]))
    for race in races:
        ran = {name: result for name in names if (result := results[race, name])}
        cells = [duration(ran[name]["median"]) if name in ran else "failed" for name in names]
        peers = [ran[name]["median"] for name in PEERS if name in ran]
        ratio = f"{min(peers) / ran['treadle']['median']:.2f}" if peers and "treadle" in ran else ""
        steps = zip(*(result["losses"] for result in ran.values()), strict=True)
        gap = max(((max(losses) - min(losses)) / max(losses) for losses in steps), default=0)
        print(markdown_row([race, *cells, ratio, f"{gap:.0e}"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", metavar="workload", help=", ".join(RACES))
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=["treadle", *PEERS])
    parser.add_argument("--seconds", type=float, default=0.4, help="of each measurement")
    parser.add_argument("--work", choices=RUNNERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.races) - set(RACES):
        parser.error(f"expected workloads out of {', '.join(RACES)}, but got {sorted(unknown)}")
    if options.work:
        return work(options.work, *options.races, options.seconds)
    races, results = options.races or list(RACES), {}
    # The five runners of GPT-2 need the GPU's memory for themselves.
    for _, together in itertools.groupby(races, WORKLOADS.__contains__):
        results |= measure(options.runners, list(together), options.seconds)
    report(results, options.runners, races)
    return not all(results.values())


if __name__ == "__main__":
    sys.exit(main())
