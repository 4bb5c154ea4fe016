"""Every optimizer in PyTorch's own OptimizerInfo table, with each of the settings there.

The tests take the last setting of each. `python -m tests.optim.test_table` takes all.
"""

import sys

import numpy as np
import pytest
import torch
from torch.testing._internal.common_optimizers import optim_db

import treadle as td

STEPS = 8
#: Muon iterates in bfloat16, where the order of a sum moves the last digit.
TOLERANCE = {"Muon": 0.03}


def converted(lib, value):
    if isinstance(value, tuple):
        return tuple(converted(lib, x) for x in value)
    return lib.tensor(value.numpy()) if isinstance(value, torch.Tensor) else value


class Run:
    """A small regression. Its first weight is an embedding, of which each step uses two rows."""

    def __init__(self, lib, info, settings, captured=False):
        rng = np.random.default_rng(0)
        shapes = [(5, 4), (4, 6), (1, 6) if info.name == "Muon" else (6,)]
        self.weights = [lib.tensor(rng.normal(size=shape)).requires_grad_() for shape in shapes]
        self.lib, self.info, self.sign = lib, info, -1 if settings.get("maximize") else 1
        settings = {key: converted(lib, value) for key, value in settings.items()}
        self.optimizer = getattr(lib.optim, info.name)(self.weights, **settings)
        self.train = self.eager_step
        if captured and info.step_requires_closure:
            self.backward = td.capture(self.backward)
        elif captured:
            self.train = td.capture_step(self.loss, self.optimizer)

    def loss(self, rows):
        table, matrix, bias = self.weights
        misses = (table[rows] @ matrix + bias).sin() - 0.5
        return self.sign * (misses.square().sum() + matrix.square().mean())

    def backward(self, rows):
        self.optimizer.zero_grad()
        (loss := self.loss(rows)).backward()
        if self.lib is torch and self.info.only_supports_sparse_grads:
            for p in self.weights:
                p.grad = p.grad.to_sparse(1)
        return loss.detach()

    def eager_step(self, rows):
        self.optimizer.step(lambda: self.backward(rows))

    def moves(self, steps):
        """How far each weight has gone."""
        before = np.concatenate([p.detach().numpy().ravel() for p in self.weights])
        for step in steps:
            self.train(
                self.lib.tensor([0, 1] if self.info.step_requires_closure else [step % 5, 2])
            )
        return np.concatenate([p.detach().numpy().ravel() for p in self.weights]) - before


def check(info, settings, tmp_path):
    if info.step_requires_closure:  # Many iterations would amplify rounding.
        settings = {"max_iter": 2} | settings
    theirs = Run(torch, info, settings)
    first = theirs.moves(range(STEPS))
    torch.save([theirs.weights, theirs.optimizer.state_dict()], tmp_path / "saved")
    second = theirs.moves(range(STEPS, STEPS + 2))
    for captured in False, True:
        ours = Run(td, info, settings, captured)
        found = ours.moves(range(STEPS))
        weights, state = td.load(tmp_path / "saved")
        if info.name != "LBFGS":
            own = ours.optimizer.state_dict()["state"]
            assert all(own[i].keys() >= kept.keys() for i, kept in state["state"].items())
        with td.no_grad():
            for p, saved in zip(ours.weights, weights, strict=True):
                p.copy_(saved)
        ours.optimizer.load_state_dict(state)
        for got, expected in (found, first), (ours.moves(range(STEPS, STEPS + 2)), second):
            error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
            assert error < TOLERANCE.get(info.name, 1e-5), f"{error=:.2g}, {captured=}"


def cases(info):
    return [sample.kwargs for sample in info.optim_inputs_func(device="cpu", dtype=torch.float64)]


@pytest.mark.parametrize("info", optim_db, ids=lambda info: info.name)
def test_an_optimizer_follows_pytorch_and_goes_on_from_its_state(info, tmp_path):
    check(info, cases(info)[-1], tmp_path)


@pytest.mark.parametrize("captured", [False, True])
def test_a_rate_that_is_a_tensor_is_read_at_every_step(captured):
    w, rate = td.zeros((), requires_grad=True), td.tensor(1.0)
    optimizer = td.optim.SGD([w], lr=rate)
    train = td.capture_step(lambda: -w, optimizer)
    group, found = optimizer.param_groups[0], []
    for change in [
        rate.fill_,
        rate.fill_,
        lambda x: group.update(lr=td.tensor(x)),
        *[lambda x: group.update(lr=x)] * 2,
    ]:
        change(10.0 ** len(found))
        train() if captured else optimizer.step(grads={w: td.tensor(-1.0)})
        found.append(w.item())
    assert found == [1, 11, 111, 1111, 11111]


@pytest.mark.parametrize(
    ("name", "settings", "complaint"),
    [
        ("Muon", {}, r"matrices.*shape \[2\]"),
        ("Rprop", {"etas": (1.2, 0.5)}, "etas"),
        ("Adafactor", {"d": 0.5}, r"d in \[1, inf\)"),
        ("NAdam", {"betas": (1.0, 0.5)}, "betas"),
    ],
)
def test_settings_that_make_no_sense_are_refused(name, settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        getattr(td.optim, name)([td.zeros(2)], **settings)


if __name__ == "__main__":
    import tempfile
    from pathlib import Path

    chosen = [x for x in optim_db if x.name in (sys.argv[1:] or [x.name])]
    everything, failures = [(info, settings) for info in chosen for settings in cases(info)], 0
    with tempfile.TemporaryDirectory() as folder:
        for info, settings in everything:
            try:
                check(info, settings, Path(folder))
            except Exception as error:
                failures += 1
                print(info.name, settings, repr(error)[:300])
    print(f"{len(everything) - failures} of {len(everything)} settings pass.")
    sys.exit(failures > 0)
