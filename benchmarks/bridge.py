"""A training step of library models: eager PyTorch, Inductor, and both entries of the bridge.

    python -m benchmarks.bridge [MODEL ...] [--no-inductor] [--batch N] [--threads 2]

A step is forward, backward and PyTorch's fused AdamW, in float32. Each runner has a process of its
own and empty caches, so its first call includes all compiling. The libraries are imported before.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

from benchmarks.timing import duration, markdown_head, markdown_row, time_steps

MODELS = ("bert", "llama_lora", "vit", "convnext", "resnet", "mobilenet", "mixer", "ode")
RUNNERS = ("eager", "inductor", "back end", "capture_step")
#: The ratios to report, as the slower runner and the faster, each with its target.
RATIOS = {("eager", "capture_step"): 4, ("inductor", "capture_step"): 3, ("eager", "back end"): 2}


def make_step(runner, job, optimizer):
    import torch

    import treadle as td

    if runner == "capture_step":
        captured = td.capture_step(functools.partial(job.loss, job.model), optimizer)
        return lambda *batch: captured(*batch).loss
    model = job.model
    if runner != "eager":
        model = torch.compile(model, backend="treadle" if runner == "back end" else runner)

    def step(*batch):
        optimizer.zero_grad()
        loss = job.loss(model, *batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def measure(name, runner, options):
    """The seconds of the first call and of a later one, and the first loss."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TREADLE_CACHE_DIR=f"{cache}/a", TORCHINDUCTOR_CACHE_DIR=f"{cache}/b")
        import torch

        from benchmarks.bridge_models import JOBS

        warnings.simplefilter("ignore")
        torch.set_num_threads(options.threads)
        torch.manual_seed(0)
        job = JOBS[name]()
        batches = [job.batch(options.batch) if options.batch else job.batch() for _ in range(4)]
        trained = [p for p in job.model.parameters() if p.requires_grad]
        step = make_step(runner, job, torch.optim.AdamW(trained, lr=1e-4, fused=True))
        start = time.perf_counter()
        loss = step(*batches[0]).item()
        first = time.perf_counter() - start
        step(*batches[1])
        return first, statistics.median(time_steps(step, batches, options.seconds)), loss


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", choices=MODELS, help="by default, all")
    parser.add_argument("--no-inductor", action="store_true", help="its compiles take minutes")
    parser.add_argument("--batch", type=int, help="rows in a batch, in place of each model's own")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1, help="of steps, for each runner")
    options = parser.parse_args(arguments)
    runners = [x for x in RUNNERS if not (options.no_inductor and x == "inductor")]
    ratios = {pair: [] for pair in RATIOS if pair[0] in runners}
    titles = [f"{slower} / {faster}" for slower, faster in ratios]
    print(markdown_head(["Model", *runners, *titles, f"First call: {', '.join(runners[1:])}"]))

    # A server that has imported the libraries, and has started no thread, forks each runner.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "peft", "timm", "benchmarks.bridge_models"])
    for name in options.models or MODELS:
        first, step, loss = {}, {}, {}
        for runner in runners:
            with ProcessPoolExecutor(1, context) as pool:
                run = pool.submit(measure, name, runner, options)
                first[runner], step[runner], loss[runner] = run.result()
        # Dropout draws other masks in each, so this only catches gross errors.
        if max(loss.values()) > 1.1 * min(loss.values()):
            raise SystemExit(f"The runners disagree on the first loss of {name}: {loss}")
        for (slower, faster), found in ratios.items():
            found.append(step[slower] / step[faster])
        cells = [name, *map(duration, step.values()), *(f"{x[-1]:.1f}" for x in ratios.values())]
        firsts = ", ".join(duration(first[runner]) for runner in runners[1:])
        print(markdown_row([*cells, firsts]), flush=True)
    means = [f"{statistics.geometric_mean(x):.2f} (target {RATIOS[k]})" for k, x in ratios.items()]
    print(markdown_row(["Geometric mean", *[""] * len(runners), *means, ""]))


if __name__ == "__main__":
    main()
