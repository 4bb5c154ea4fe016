"""L-BFGS and its line search."""

import math

import pytest
import torch

import treadle as td
from tests.nn.twins import to_treadle


class Valley:
    """Rosenbrock's function in four dimensions, split over two parameters."""

    def __init__(self, library, start=([-1.2, 1.0, 0.3], [-0.5]), **options):
        self.library, self.losses = library, []
        self.parts = [library.tensor(x, dtype=library.float64, requires_grad=True) for x in start]
        self.optimizer = library.optim.LBFGS(self.parts, **options)

    def loss_and_gradients(self):
        self.optimizer.zero_grad()
        x = self.library.cat(self.parts)
        loss = (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
        loss.backward()
        return loss.detach()

    def closure(self):
        loss = self.loss_and_gradients()
        self.losses.append(loss.item())
        return loss

    def run(self, steps):
        self.losses = []
        return [self.optimizer.step(self.closure).item() for _ in range(steps)] + self.losses


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.3, "max_iter": 6},
        {"line_search_fn": "strong_wolfe", "max_iter": 8},
        {"line_search_fn": "strong_wolfe", "max_iter": 6, "history_size": 3, "lr": 30},
        {"line_search_fn": "strong_wolfe", "max_iter": 4, "max_eval": 30, "lr": 0.001},
    ],
)
def test_every_evaluation_follows_pytorch(options):
    assert Valley(td, **options).run(3) == pytest.approx(Valley(torch, **options).run(3), rel=1e-6)


def test_the_line_search_finds_the_minimum():
    valley = Valley(td, ([2.0, 0.0, 0.3], [-0.5]), line_search_fn="strong_wolfe", max_iter=200)
    valley.run(1)
    assert td.cat(valley.parts).tolist() == pytest.approx([1] * 4, abs=1e-4)


@pytest.mark.parametrize("source", [td, torch], ids=["ours", "theirs"])
def test_a_run_resumes_from_its_state_dict(source):
    first = Valley(source, line_search_fn="strong_wolfe", max_iter=5)
    first.run(1)
    second = Valley(td, [part.tolist() for part in first.parts])
    second.optimizer.load_state_dict(to_treadle(first.optimizer.state_dict()))
    assert second.run(1) == pytest.approx(first.run(1), rel=0 if source is td else 1e-8, abs=0)


def test_the_line_search_backs_off_from_a_loss_that_is_not_finite():
    x = td.tensor([3.0], dtype=td.float64, requires_grad=True)
    optimizer = td.optim.LBFGS([x], lr=20, max_eval=200, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = (x - x.log()).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert math.isclose(x.item(), 1, abs_tol=1e-3)


def test_a_closure_that_raises_leaves_the_parameters_at_the_last_good_point():
    valley = Valley(td, line_search_fn="strong_wolfe")

    def closure():
        if valley.losses:
            raise KeyboardInterrupt
        return valley.closure()

    with pytest.raises(KeyboardInterrupt):
        valley.optimizer.step(closure)
    assert td.cat(valley.parts).tolist() == [-1.2, 1.0, 0.3, -0.5]
    assert valley.run(1) == Valley(td, line_search_fn="strong_wolfe").run(1)
