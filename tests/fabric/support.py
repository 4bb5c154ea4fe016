"""A small training problem, and a way to run a script as two ranks on this machine."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import treadle as td
import treadle.nn.functional as F
from treadle import nn
from treadle.utils.data import DataLoader, TensorDataset

ROOT = Path(__file__).parents[2]
MPIEXEC = [Path(sysconfig.get_path("scripts"), "mpiexec"), "-n", "2", sys.executable]


def run(*command):
    path = os.pathsep.join(map(str, [ROOT, Path(td.__file__).parents[1]]))
    environment = os.environ | {"UCX_NET_DEVICES": "lo", "PYTHONPATH": path}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=90)
        finally:
            process.terminate()  # mpiexec passes this on to its ranks
    return process.returncode, output


def network(seed=0, dropout=0.0):
    """Its parameters have odd sizes, which two ranks cannot share evenly."""
    td.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Dropout(dropout), nn.Linear(5, 1))


def adam(model):
    return td.optim.AdamW(model.parameters(), lr=0.05)


def samples(count=32):
    generator = td.Generator().manual_seed(1)
    x = td.randn(count, 3, generator=generator)
    return x, 3 * x.sum(1, keepdim=True)


def loader(batch_size):
    return DataLoader(TensorDataset(*samples()), batch_size, shuffle=True)


def weights(model):
    return td.cat([p.detach().flatten() for p in model.parameters()])


class Run:
    """Training with dropout and a schedule, which can stop and be resumed after any step."""

    def __init__(self, fabric, seed, batch_size=4, dropout=0.25):
        model = network(seed, dropout)
        self.fabric = fabric
        self.model, self.optimizer = fabric.setup(model, adam(model))
        td.manual_seed(seed + fabric.global_rank)
        self.state = {
            "model": self.model,
            "optimizer": self.optimizer,
            "schedule": td.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9),
            "loader": fabric.setup_dataloaders(loader(batch_size)),
            "epoch": 0,
            "step": 0,
        }
        self.train = td.capture_step(self.loss, self.optimizer, max_grad_norm=1.0)
        self.batches = []

    def loss(self, x, y):
        return F.mse_loss(self.model(x), y)

    def until(self, last):
        state = self.state
        while True:
            for x, y in state["loader"]:
                self.train(x, y)
                self.batches.append(x.tolist())
                state["schedule"].step()
                state["step"] += 1
                if state["step"] == last:
                    return self
            state["epoch"] += 1
