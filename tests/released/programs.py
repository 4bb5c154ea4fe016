"""What users store, and how they go on from it. README.md says how this wrote the files.

Only the public interface is used, so that one program runs on every release.
"""

import json
import math
import random
import sys
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np

import treadle as td
import treadle.nn.functional as F
from treadle import nn, optim
from treadle.optim import lr_scheduler as schedules
from treadle.utils.data import DataLoader, TensorDataset

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
#: The arguments of `Fabric` for each kind of checkpoint.
LAYOUTS = {
    "single": {"precision": "16-mixed"},
    "ddp": {"strategy": "ddp"},
    "sharded": {"strategy": "sharded"},
}


def values():
    """A value of each kind that can be saved."""
    weight, numbers = nn.Parameter(td.tensor([[1.0, 2.0], [3.0, 4.0]])), td.tensor([[0, 1, 100]])
    return {
        "dtypes": {name: numbers.to(getattr(td, name)) for name in DTYPES},
        "shapes": [td.tensor(1.5, requires_grad=True), td.zeros(0, 3)],
        "tied": [weight, weight, weight.detach().T],
        "plain": [None, True, 2**100, -0.0, 0.1, math.inf, math.nan, "ü\ud800", b"\0\xff"],
        (1, "key"): (OrderedDict(b=1, a=()), Counter({30: 1}), {7}, frozenset({"x"})),
        "kinds": [td.Size([2, 3]), td.bfloat16, td.device("cuda:1")],
        "scalars": [np.float32(0.1), np.uint64(2**63), np.True_],
        "arrays": [np.array([[1, 2]], kind) for kind in ("u2", "u4", "u8", "U1", "c8", "M8[D]")],
    }


class Training:
    """Epochs of six steps on one rank or three on two, with dropout, statistics and a schedule."""

    def __init__(self, seed, fabric=None):
        td.manual_seed(seed)
        # Generators whose words are small take less room in a file.
        words = [(seed + i) % 10 for i in range(624)]
        random.setstate((3, (*words, 7), None))
        np.random.set_state(("MT19937", np.array(words, np.uint32), 7))
        x = td.arange(72.0).view(24, 3).sin()
        layers = nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.Dropout(0.25), nn.Linear(3, 1)
        model = nn.Sequential(*layers)
        optimizer = optim.AdamW(model.parameters(), lr=0.05)
        loader = DataLoader(TensorDataset(x, x[:, :1] ** 2, td.arange(24)), 4, shuffle=True)
        if fabric:
            model, optimizer = fabric.setup(model, optimizer)
            loader = fabric.setup_dataloaders(loader)
            td.manual_seed(seed + fabric.global_rank)
        schedule = schedules.CosineAnnealingLR(optimizer, 20)
        self.state = {"model": model, "opt": optimizer, "schedule": schedule, "loader": loader}
        self._step = td.capture_step(lambda x, y: F.mse_loss(model(x), y), optimizer)

    def save(self, path):
        states = {name: part.state_dict() for name, part in self.state.items()}
        td.save(states | {"random": td.get_rng_state()}, path)

    def load(self, path):
        states = td.load(path)
        td.set_rng_state(states.pop("random"))
        for name, state in states.items():
            self.state[name].load_state_dict(state)

    def train(self, steps):
        """The samples and losses of the steps, and the model after them."""
        batches, losses = [], []
        while True:
            for x, y, indices in self.state["loader"]:
                losses.append(self._step(x, y).loss.item())
                batches.append(indices.tolist())
                self.state["schedule"].step()
                if len(losses) == steps:
                    model = [x.flatten().float() for x in self.state["model"].state_dict().values()]
                    return {"batches": batches, "losses": losses, "model": td.cat(model).tolist()}


def host_draws():
    return {"python": random.random(), "numpy": np.random.rand()}


#: Between them, every optimizer and every scheduler.
OPTIMIZERS = {
    "SGD": ({"momentum": 0.9}, lambda o: schedules.OneCycleLR(o, 0.1, total_steps=20)),
    "Adam": ({"amsgrad": True}, lambda o: schedules.MultiStepLR(o, [2, 5], 0.5)),
    "AdamW": ({}, lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2)),
    "RAdam": ({}, lambda o: schedules.LambdaLR(o, lambda step: 1 / (1 + step))),
    "Adagrad": ({}, lambda o: schedules.StepLR(o, 2, 0.5)),
    "Adadelta": ({}, lambda o: schedules.ReduceLROnPlateau(o, "max", patience=3)),
    "RMSprop": (
        {"momentum": 0.5, "centered": True},
        lambda o: schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.ConstantLR(o)], [4]),
    ),
    "LBFGS": ({"max_iter": 2}, lambda o: schedules.ExponentialLR(o, 0.9)),
}


class Descent:
    def __init__(self, name):
        self.point = nn.ParameterList([td.tensor([1.0, -0.5], dtype=td.float64)])
        options, schedule = OPTIMIZERS[name]
        self.optimizer = getattr(optim, name)(self.point.parameters(), lr=0.1, **options)
        self.schedule = schedule(self.optimizer)
        self.parts = [self.point, self.optimizer, self.schedule]

    def loss(self):
        self.optimizer.zero_grad()
        (loss := (self.point[0] ** 4).sum()).backward()
        return loss

    def descend(self, steps):
        for _ in range(steps):
            loss = self.optimizer.step(self.loss).item()
            is_watching = isinstance(self.schedule, schedules.ReduceLROnPlateau)
            self.schedule.step(*[loss] * is_watching)
        return [*self.point[0].tolist(), self.optimizer.param_groups[0]["lr"]]


def preprocessor():
    """Two groups of samples, of which one is too small to have a geometry."""
    made = td.flow.CDCPreprocessor(k_neighbors=4, k_bandwidth=2, d_cdc=2, gamma=0.5)
    made.add_latents(np.arange(24.0).reshape(6, 2, 2) ** 3 % 17, [f"é/{i}.png" for i in range(6)])
    made.add_latents(np.eye(2, 3, dtype=np.float32))
    return made


def geometry(path):
    with td.flow.GammaBDataset(path) as cache:
        V, L = cache.eigenpairs([f"é/{i}.png" for i in range(6)])
    return {"V": V.flatten().tolist(), "L": L.flatten().tolist()}


# Writing. Beside each file goes a record of what the unbroken program did next.


def _record(path, facts):
    path.write_text(json.dumps(facts) + "\n")


def _write_plain_files(folder):
    td.save(values(), folder / "values.safetensors")

    run = Training(seed=0)
    run.train(8)
    run.save(folder / "training.safetensors")
    # The run that saved has left its pass by `return`, so a second one shows the unbroken course.
    _record(folder / "training.json", _after(8, Training(seed=0).train(14)))

    states, ends = {}, {}
    for name in OPTIMIZERS:
        (descent := Descent(name)).descend(3)
        states[name] = [part.state_dict() for part in descent.parts]
        ends[name] = Descent(name).descend(8)
    td.save(states, folder / "optimizers.safetensors")
    _record(folder / "optimizers.json", ends)

    preprocessor().compute_all(folder / "geometry.safetensors", progress=False)
    _record(folder / "geometry.json", geometry(folder / "geometry.safetensors"))


def _write_checkpoint(folder, layout):
    def start():
        fabric = td.Fabric("cpu", **LAYOUTS[layout])
        return fabric, Training(seed=0, fabric=fabric)

    fabric, run = start()
    run.train(8)
    fabric.save(folder / f"{layout}.safetensors", run.state | {"step": 8})
    course = host_draws() | _after(8, start()[1].train(14))
    courses = [fabric.broadcast(course, rank) for rank in range(fabric.world_size)]
    if fabric.is_global_zero:
        _record(folder / f"{layout}.json", courses)


def _after(steps, course):
    return course | {name: course[name][steps:] for name in ("batches", "losses")}


if __name__ == "__main__":
    if len(sys.argv) == 2:
        _write_plain_files(Path(sys.argv[1]))
    else:
        _write_checkpoint(Path(sys.argv[1]), sys.argv[2])
