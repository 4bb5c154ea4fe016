"""What Fabric costs in one process, and how two ranks compare with PyTorch's DDP on Gloo.

    python -m benchmarks.fabric wrappers
    python -m benchmarks.fabric ranks [WORKLOAD...]

Each rank has the workload's whole batch and half of the cores.
"""

import os
import sys
import tempfile

import treadle as td
from benchmarks.runners import MAX_GRAD_NORM, Training
from benchmarks.timing import duration, medians
from benchmarks.workloads import WORKLOADS


def captured(workload, fabric=None):
    """A step without arguments, and its optimizer."""
    training = Training(td, workload, "float32")
    model, optimizer, batch = training.model, training.optimizer, training.batches[0]
    if fabric is not None:
        model, optimizer = fabric.setup(model, optimizer)
    train = td.capture_step(lambda *xs: workload.loss(td, model, *xs), optimizer, MAX_GRAD_NORM)
    return lambda: train(*batch).loss.item(), optimizer


def torch_ddp(torch, workload):
    training = Training(torch, workload, "float32")
    model = torch.nn.parallel.DistributedDataParallel(training.model, gradient_as_bucket_view=True)
    step = training.loop(lambda *batch: workload.loss(torch, model, *batch))
    return lambda: step(*training.batches[0])


def step_times(steps, calls, rounds):
    """The median time of a call of each step, from rounds of `calls` calls in a row."""
    runs = {name: lambda step=step: [step() for _ in range(calls)] for name, step in steps.items()}
    medians(runs, 1)
    return {name: time / calls for name, time in medians(runs, rounds).items()}


def state_bytes(optimizer):
    tensors = (x for state in optimizer.state.values() for x in state.values())
    return sum(x.numel() * x.element_size() for x in tensors)


def wrappers():
    for name, calls in (("tiny", 200), ("mlp", 10)):
        workload = WORKLOADS[name]
        steps = {"plain": captured(workload)[0], "wrapped": captured(workload, td.Fabric("cpu"))[0]}
        times = step_times(steps, calls, rounds=101)
        print(name, *(f"{label} {duration(time)}" for label, time in times.items()), sep="   ")


def ranks(*names):
    fabric = td.Fabric("cpu", devices=2)
    fabric.launch()
    import torch

    torch.set_num_threads(td.get_num_threads())
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{fabric.broadcast(folder)}/store"
        torch.distributed.init_process_group("gloo", store, world_size=2, rank=fabric.global_rank)
        for name in names or ("mlp", "gpt"):
            race(fabric, torch, name)
        torch.distributed.destroy_process_group()
        fabric.barrier()


def race(fabric, torch, name):
    workload = WORKLOADS[name]
    steps, optimizers = {"torch DDP": torch_ddp(torch, workload)}, {}
    steps["no exchange"], _ = captured(workload)
    for strategy in ("ddp", "sharded"):
        steps[strategy], optimizers[strategy] = captured(workload, td.Fabric("cpu", 2, strategy))
    times = step_times(steps, calls=max(2, round(4e9 / workload.flops())), rounds=9)
    for label, time in times.items():
        line = f"{name:5} {label:12} {duration(time):>9} {times['torch DDP'] / time:5.2f}x"
        if label in optimizers:
            line += f"   optimizer state {state_bytes(optimizers[label]) / 1e6:.2f} MB a rank"
        fabric.print(line)


def main():
    match sys.argv[1:]:
        case ["wrappers"]:
            wrappers()
        case ["ranks", *names] if set(names) <= set(WORKLOADS):
            ranks(*names)
        case _:
            sys.exit(f"{__doc__}\nThe workloads are {', '.join(WORKLOADS)}.")


if __name__ == "__main__":
    main()
