"""Whatever changes between two steps takes effect, through both entries."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td
from tests.bridge.support import ENTRIES, Twins, batch, small_model, squared_error

pytestmark = pytest.mark.parametrize("entry", ENTRIES)


def load_other_weights(model, assign=False):
    model.load_state_dict({k: x + 1 for k, x in model.state_dict().items()}, assign=assign)


def give_other_memory(model):
    model[0].weight.data = torch.randn(4, 6).t()


def replace_a_layer(model):
    model[2] = nn.Sigmoid()


def test_each_change_to_the_model_takes_effect(entry):
    twins = Twins(entry, small_model(), squared_error)
    twins.step(*batch())
    for change in (
        nn.Module.eval,
        lambda model: model[0].requires_grad_(False),
        lambda model: model.requires_grad_(True).train(),
        load_other_weights,
        give_other_memory,
        replace_a_layer,
        lambda model: model[0].register_forward_hook(lambda module, args, out: out.sin()),
    ):
        twins.change(change)
        twins.step(*batch())


def test_a_model_that_changes_its_dtype_goes_on_training(entry):
    twins = Twins(entry, small_model(), squared_error, lambda p: torch.optim.SGD(p, 0.1))
    twins.step(*batch())
    twins.change(nn.Module.double)
    twins.step(*(x.double() for x in batch()))


class Scaled(nn.Linear):
    settings = types.SimpleNamespace(scale=1.0, power=1)

    def forward(self, x):
        return super().forward(x * self.settings.scale) ** self.settings.power


def test_python_values_take_effect_and_a_changing_float_needs_no_new_recording(entry):
    twins = Twins(entry, Scaled(4, 2), squared_error)
    for Scaled.settings.power in (2, 1):
        for Scaled.settings.scale in (0.5, 0.25, 0.75):
            twins.step(*batch())
    with td.profiler.counters() as counts:
        Scaled.settings.scale = 0.125
        twins.step(*batch())
    assert counts.traces == 0


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh())[:, :2]


def test_tied_weights_stay_tied_until_they_are_untied(entry):
    twins = Twins(entry, Tied(), squared_error)
    twins.step(*batch())
    twins.step(*batch())
    assert twins.models[0].first.weight is twins.models[0].second.weight
    twins.change(lambda x: setattr(x.second, "weight", nn.Parameter(torch.randn(4, 4))))
    for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
        optimizer.add_param_group({"params": [model.second.weight], "lr": 0.2})
    twins.step(*batch())


def test_a_checkpoint_of_model_and_optimizer_resumes_exactly(entry):
    twins = Twins(entry, small_model(), squared_error, torch.optim.AdamW)
    parts, data = (twins.models[0], twins.optimizers[0]), batch()
    twins.ours(*data)
    saved = copy.deepcopy([part.state_dict() for part in parts])
    unbroken = [twins.ours(*data) for _ in range(3)]
    for part, state in zip(parts, saved, strict=True):
        part.load_state_dict(state)
    assert [twins.ours(*data) for _ in range(3)] == unbroken


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 8), nn.Embedding(16, 8)
        self.mix = nn.Linear(8, 24)

    def forward(self, ids):
        rows, length = ids.shape
        x = self.words(ids) + self.places(torch.arange(length))
        parts = (y.view(rows, length, 2, 4).transpose(1, 2) for y in self.mix(x).chunk(3, -1))
        x = F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2)
        return F.cross_entropy(x[:, :-1].flatten(0, 1), ids[:, 1:].flatten() % 8)


def test_new_shapes_take_effect_and_soon_share_a_recording(entry):
    twins = Twins(entry, Text(), lambda model, ids: model(ids))
    for shape in (3, 5), (4, 7), (5, 6):
        twins.step(torch.randint(9, shape))
    with td.profiler.counters() as counts:
        for shape in (6, 9), (3, 11), (7, 4):
            twins.step(torch.randint(9, shape))
    assert counts.traces == 0


def test_autocast_rounds_where_pytorch_does(entry):
    class Mixed(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                exact = x @ self.weight.t()
            return super().forward(x) + torch.einsum("ni,ji->nj", x, self.weight) - 2 * exact

    model = Mixed(4, 2, bias=False)
    nn.init.ones_(model.weight)
    twins = Twins(entry, model, lambda model, x: model(x).mean(), lambda p: torch.optim.SGD(p, 0))
    x = torch.full((4, 4), 1 + 2**-10)  # which is 1 in bfloat16
    assert twins.ours(x) == 0
    with torch.autocast("cpu"):
        assert twins.ours(x) == twins.theirs(x) == -8 * 2**-10


def test_training_under_autocast_follows_pytorch(entry):
    twins = Twins(entry, small_model(), torch.autocast("cpu")(squared_error))
    for _ in range(2):
        twins.step(*batch(64), rtol=0.02, atol=0.02)


def test_dropout_follows_the_seed_and_leaves_treadles_generator_alone(entry):
    model = nn.Sequential(nn.Linear(4, 200), nn.Dropout(0.25))
    nn.init.zeros_(model[0].weight), nn.init.ones_(model[0].bias)
    step = entry(model, lambda model, x: model(x).mean(), torch.optim.SGD(model.parameters(), 0))
    x, state, runs = torch.ones(50, 4), td.get_rng_state(), []
    for seed in 1, 2, 1:
        torch.manual_seed(seed)
        runs.append([step(x).item() for _ in range(3)])
    assert runs[0] == runs[2] != runs[1] and len(set(runs[0])) == 3
    assert runs[0] == pytest.approx([1] * 3, abs=0.03)
    assert td.equal(td.get_rng_state(), state)
