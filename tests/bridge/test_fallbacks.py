"""What Treadle cannot take runs in PyTorch with one warning, and the rest stays compiled."""

import warnings

import pytest
import torch
from torch import nn, optim
from torch.autograd import forward_ad
from torch.nn import attention

import treadle as td
from tests.bridge.support import ENTRIES, Twins, batch, captured, squared_error
from treadle.bridge import FallbackWarning


def train(twins, *data):
    """The one warning of two steps, and how many programs the second launched."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        twins.step(*data or batch())
        with td.profiler.counters() as counts:
            twins.step(*data or batch())
    (warning,) = (x for x in caught if x.category is FallbackWarning)
    return str(warning.message), counts.launches


@torch.library.custom_op("tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)
halve.register_autograd(lambda ctx, grad: grad / 2)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


@torch.compiler.allow_in_graph
def hidden_function(x):
    return Reversed.apply(x)


def hooked(x):
    y = x.sin()
    x.register_hook(torch.neg)
    return x + y


def by_value(x):
    if x.sum() > 1e9:
        return x * 2
    return x


def in_a_loop(x):
    for _ in range(2):
        x = x * float(x.detach().abs().max() > 0)
    return x


def busy(x):
    """Enough work for a program."""
    for _ in range(4):
        x = x.sin() + x
    return x / 4


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 4), middle, nn.Linear(4, 2)

    def forward(self, x):
        return busy(self.last(self.middle(busy(self.first(x)))))


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    ("middle", "words"),
    [
        (lambda x: halve(x), ["tests.halve", "halve(x)"]),
        (lambda x: Reversed.apply(x), ["autograd.Function", "Reversed.apply(x)"]),
        (lambda x: hidden_function(x), ["autograd.Function", "hidden_function(x)"]),
        (lambda x: x[1:].as_strided((5, 4), (1, 2)), ["as_strided"]),
        (lambda x: torch.vmap(torch.vmap(torch.func.grad(torch.sin)))(x), ["torch.func"]),
        (hooked, ["hook"]),
        (by_value, ["graph break", "if x.sum() > 1e9"]),
        (in_a_loop, ["graph break", "float(x"]),
    ],
)
def test_the_warning_names_the_operation_and_its_line(entry, middle, words):
    message, launches = train(Twins(entry, Around(middle), squared_error))
    assert all(word in message for word in [*words, "test_fallbacks.py:"]), message
    assert launches >= 4


class Signed(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p -= 0.01 * p.grad.sign()


def with_a_hook(parameters):
    optimizer = optim.SGD(parameters, 0.1)
    weight = optimizer.param_groups[0]["params"][0]
    optimizer.register_step_pre_hook(lambda *_: weight.grad.neg_() is None or None)
    return optimizer


@pytest.mark.parametrize(("optimizer", "words"), [(Signed, "Signed"), (with_a_hook, "has hooks")])
def test_an_update_that_treadle_does_not_know_is_pytorchs(optimizer, words):
    message, launches = train(Twins(captured, nn.Linear(4, 2), squared_error, optimizer))
    assert words in message and launches == 2


def test_sparse_gradients_reach_their_optimizer():
    model, loss = nn.Embedding(9, 2, sparse=True), lambda model, x: model(x).square().sum()
    twins = Twins(captured, model, loss, lambda parameters: optim.SparseAdam(list(parameters)))
    assert "sparse" in train(twins, torch.tensor([1, 1, 4]))[0]


def test_a_hook_that_is_put_on_a_weight_later_is_called():
    twins = Twins(captured, nn.Linear(4, 2), squared_error)
    twins.step(*batch())
    twins.change(lambda model: model.weight.register_hook(torch.neg))
    assert "a weight has a hook" in train(twins)[0]


def test_a_weight_that_gets_other_memory_in_each_forward_pass_is_trained():
    def loss(model, x, y):
        model.weight.data = torch.renorm(model.weight.data, 2, 0, 0.3)
        return squared_error(model, x, y)

    twins = Twins(captured, nn.Linear(4, 2), loss)
    with pytest.warns(FallbackWarning):
        for _ in range(4):
            twins.step(*batch())


def test_a_history_from_before_the_step_is_followed():
    twins = Twins(captured, nn.Linear(4, 4), lambda model, x: model(x).square().mean())
    x = torch.randn(3, 4)
    with pytest.warns(FallbackWarning, match="history"):
        twins.ours(twins.models[0](x))
    twins.theirs(twins.models[1](x))
    torch.testing.assert_close(*(model.state_dict() for model in twins.models))


def test_tensors_on_another_device_stay_with_pytorch():
    model = torch.compile(nn.Linear(4, 2, device="meta"), backend="treadle")
    with pytest.warns(FallbackWarning, match="tensors on meta"):
        assert model(torch.ones(3, 4, device="meta")).is_meta


def test_tangents_pass_through_a_compiled_function():
    function, x = torch.compile(lambda x: x.sin(), backend="treadle"), torch.arange(3.0)
    function(x)
    with pytest.warns(FallbackWarning, match="Forward-mode"), forward_ad.dual_level():
        found = forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones(3))))
    torch.testing.assert_close(found.tangent, x.cos())


def test_a_step_that_breaks_only_to_set_itself_up_becomes_one_program():
    def loss(model, x, y):
        if not hasattr(model, "scale"):
            model.scale = float(y.abs().max())
        return squared_error(model, x, y) / model.scale

    assert train(Twins(captured, nn.Linear(4, 2), loss))[1] == 1


def test_a_choice_of_kernels_and_a_note_to_log_once_break_nothing():
    import transformers

    logger = transformers.logging.get_logger("tests")

    def loss(model, x, y):
        logger.warning_once("only once")
        with attention.sdpa_kernel(attention.SDPBackend.MATH):
            mixed = nn.functional.scaled_dot_product_attention(x[None], x[None], x[None])
        return squared_error(model, mixed[0], y)

    twins = Twins(captured, nn.Linear(4, 2), loss)
    twins.ours(*batch())
    with td.profiler.counters() as counts:
        twins.ours(*batch())
    assert counts.launches == 1
