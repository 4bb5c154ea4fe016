"""What a notebook shows."""

import subprocess
import sys

import torch
from IPython.core.formatters import DisplayFormatter

import treadle as td
from treadle import nn, static


def shown(value):
    """There is only plain text, so nothing that a user wrote is ever read as HTML."""
    formats, _ = DisplayFormatter().format(value)
    assert list(formats) == ["text/plain"]
    return formats["text/plain"]


def test_a_tensor_shows_as_it_prints():
    x = td.tensor([[0.5, td.nan], [1, 2]], requires_grad=True)
    assert shown(x) == "tensor([[0.5000,    nan],\n        [1.0000, 2.0000]], requires_grad=True)"


def test_repeated_modules_show_once_as_in_pytorch():
    def model(nn):
        blocks = [nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Tanh()) for _ in range(12)]
        return nn.ModuleDict({"<b>": nn.ModuleList([nn.Tanh(), *blocks, nn.Tanh(), nn.Tanh()])})

    assert shown(model(nn)) == repr(model(torch.nn))


def test_an_explanation_and_a_profile_show_as_lines():
    model = nn.Linear(2, 2)
    step = td.capture_step(lambda x: model(x).sum(), td.optim.SGD(model.parameters(), lr=0.1))
    assert shown(step.explain()) == "<lambda> has not been recorded yet."
    with td.profiler.profile() as profile:
        step(td.ones(3, 2))
    assert shown(step.explain()).startswith("<lambda> was recorded once:\n")
    assert shown(profile) == shown(profile.table()) == profile.table()
    assert len(profile.table().splitlines()) > 1


def test_a_static_program_shows_its_listing():
    with static.program_guard(program := static.Program()):
        static.data("<x>", [2]).exp()
    assert shown(program).startswith("program:\n  feed <x>: float32[2]\n")


def test_names_are_completed_before_they_are_loaded():
    program = "import treadle; print(*dir(treadle))"
    names = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"nn", "static", "Fabric", "save"} <= set(names)
