"""`autocast` and `GradScaler`."""

import math
import threading

import pytest
import torch

import treadle as td
import treadle.nn.functional as F
from tests.nn.twins import to_treadle
from tests.ops.harness import assert_same, dtype_name
from treadle import nn
from treadle.backends.base import totals
from treadle.ops import autocast as lists
from treadle.utils.checkpoint import checkpoint

#: Calls on a float32 and a 16-bit matrix.
CALLS = {
    "matmul": lambda lib, x, half: x @ half,
    "mm": lambda lib, x, half: x.mm(x),
    "bmm": lambda lib, x, half: x[None].bmm(half[None]),
    "mv": lambda lib, x, half: x.mv(x[0]),
    "addmm": lambda lib, x, half: x.addmm(x, mat2=half),
    "baddbmm": lambda lib, x, half: lib.baddbmm(x, x[None], half[None]),
    "einsum": lambda lib, x, half: lib.einsum("ij,kj->ik", x, half),
    "outer einsum": lambda lib, x, half: lib.einsum("i,j->ij", x[0], x[1]),
    "linear": lambda lib, x, half: lib.linear(half, x, x[0]),
    "conv": lambda lib, x, half: lib.conv1d(half, x[..., None], x[0]),
    "conv_transpose": lambda lib, x, half: lib.conv_transpose1d(x, x[..., None]),
    "attention": lambda lib, x, half: lib.scaled_dot_product_attention(x, half, x, x),
    "float64": lambda lib, x, half: x.double() @ x.double(),
    "add": lambda lib, x, half: x + half,
    "cat": lambda lib, x, half: lib.cat([x, half]),
    "exp": lambda lib, x, half: half.exp(),
    "sum": lambda lib, x, half: half.sum(0),
    "prod": lambda lib, x, half: half.prod(0),
    "trace": lambda lib, x, half: half.trace(),
    "cdist": lambda lib, x, half: lib.cdist(x, half + 1),
    "inv": lambda lib, x, half: lib.linalg.inv(half + 4 * lib.eye(4, dtype=half.dtype)),
    "softmax": lambda lib, x, half: half.softmax(1),
    "layer_norm": lambda lib, x, half: lib.layer_norm(half, (4,), x[0], x[1]),
    "batch_norm": lambda lib, x, half: lib.batch_norm(half, None, None, x[0], x[1], True),
    "mse_loss": lambda lib, x, half: lib.mse_loss(half, half * 2),
    "cross_entropy": lambda lib, x, half: lib.cross_entropy(half, lib.arange(4)),
    "bce": lambda lib, x, half: lib.binary_cross_entropy_with_logits(half, x.detach().sigmoid()),
}


class Library:
    """The names of a library and of its `nn.functional` together."""

    def __init__(self, library):
        self.library = library

    def __getattr__(self, name):
        functions = self.library.nn.functional
        return getattr(functions if name in vars(functions) else self.library, name)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", CALLS)
def test_dtypes_values_and_gradients_match_pytorch(name, dtype):
    def results(library, x):
        with library.autocast("cpu", getattr(library, dtype)):
            out = CALLS[name](Library(library), x, x.T.to(getattr(library, dtype)))
        return [out, *library.autograd.grad(out.float().square().sum(), x)]

    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert_same(results(td, to_treadle(x)), results(torch, x), like=dtype, summed=True)


def test_every_operation_in_the_lists_for_a_gpu_has_the_hook(monkeypatch):
    monkeypatch.setitem(lists._WIDENED, "cpu", lists._WIDENED["cuda"])
    x = td.full((1, 2, 2), 0.5, dtype=td.bfloat16)
    arguments = {"pow": (2,), "cdist": (x,), "cosine_similarity": (x,), "interpolate": (3,)}
    arguments |= {"layer_norm": ((2,),), "rms_norm": ((2,),), "group_norm": (1,)}
    arguments |= dict.fromkeys(["softmax", "log_softmax", "cumsum", "cumprod", "logsumexp"], (1,))
    losses = ["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "cross_entropy"]
    losses += ["binary_cross_entropy", "binary_cross_entropy_with_logits"]
    arguments |= dict.fromkeys(losses, (x,)) | {"nll_loss": (td.tensor([[0, 1]]),)}
    arguments["ctc_loss"] = td.tensor([[1], [1]]), (1, 1), (1, 1)
    others = "exp expm1 log log1p log2 log10 reciprocal rsqrt acos asin cosh sinh tan softplus"
    for name in [*arguments, *others.split(), "sum", "prod", "norm", "dot"]:
        operands = (x[0, 0], x[0, 0]) if name == "dot" else (x, *arguments.get(name, ()))
        options = {"reduction": "sum"} if name == "kl_div" else {}
        with td.autocast("cpu"):
            assert getattr(Library(td), name)(*operands, **options).dtype is td.float32, name


@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU", "GRUCell", "TransformerEncoderLayer"])
def test_layers_come_close_to_their_float32_results(name):
    td.manual_seed(0)
    module, x = getattr(nn, name)(8, 4).eval(), td.randn(5, 8)

    def results():
        out = module(x)
        out = (out[0] if isinstance(out, tuple) else out).float()
        return [out, *td.autograd.grad(out.sin().sum(), list(module.parameters()))]

    with td.autocast("cpu"):
        narrow = results()
    exact = results()
    assert_same(narrow[:1], exact[:1], like="bfloat16")
    assert not td.equal(narrow[0], exact[0])
    got, expected = (td.cat([grad.flatten() for grad in xs[1:]]) for xs in (narrow, exact))
    assert (got - expected).norm() < 0.05 * expected.norm()


def test_products_sum_in_float32():
    convolution, x = nn.Conv1d(1, 2, 1), td.ones(4096, 1, 1)
    with td.autocast("cpu"):
        assert (x[:, 0].T @ x[:, 0]).item() == 4096
        convolution(x).sum().backward()
    assert convolution.bias.grad.tolist() == convolution.weight.grad.ravel().tolist() == [4096] * 2


def test_no_grad_then_training_in_one_block_is_the_same_as_in_two():
    def train(outer):
        td.manual_seed(0)
        model, x = nn.Linear(3, 2), td.randn(4, 3)
        optimizer = td.optim.SGD(model.parameters(), lr=0.1)
        with td.autocast("cpu", enabled=outer):
            for _ in range(2):
                with td.autocast("cpu"), td.no_grad():
                    model(x)
                with td.autocast("cpu"):
                    loss = model(x).square().sum()
                loss.backward()
                optimizer.step()
        return model.weight.tolist(), model.weight.grad.tolist()

    assert train(outer=True) == train(outer=False)


def test_the_setting_nests_and_belongs_to_a_device_and_a_thread():
    x, elsewhere = td.ones(2, 2), []
    with td.autocast("cpu", td.float16):
        with td.autocast("cpu", enabled=False), td.autocast("cuda"):
            assert (x @ x).dtype is td.float32
            assert td.is_autocast_enabled() and not td.is_autocast_enabled("cpu")
        assert td.autocast("cpu")(lambda: x @ x)().dtype is td.float16
        thread = threading.Thread(target=lambda: elsewhere.append((x @ x).dtype))
        thread.start()
        thread.join()
    assert elsewhere == [(x @ x).dtype] == [td.float32]
    with pytest.warns(UserWarning, match="turned off"), td.autocast("cpu", td.float32):
        assert not td.is_autocast_enabled("cpu")


def test_a_captured_function_follows_the_setting_around_it_and_inside_it():
    model, x = nn.Linear(2, 2), td.ones(1, 2)
    settings = {"block": td.autocast("cpu", td.float16)}

    @td.capture
    def both(x):
        with settings["block"]:
            inside = model(x)
        return model(x), inside

    assert list(map(dtype_name, both(x))) == ["float32", "float16"]
    with td.autocast("cpu"):
        assert list(map(dtype_name, both(x))) == ["bfloat16", "float16"]
    settings["block"] = td.autocast("cpu", enabled=False)
    assert list(map(dtype_name, both(x))) == ["float32", "float32"]


def test_a_checkpoint_runs_again_with_the_setting_that_it_had():
    td.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), td.randn(4, 3)
    with td.autocast("cpu"):
        losses = model(x).sum(), checkpoint(model, x).sum()
    plain, again = (td.autograd.grad(loss, model[0].weight)[0] for loss in losses)
    assert td.equal(plain, again)


def scaled_training(library, optimizer, wrap):
    """Scales, weights and gradient norms over steps of which some overflow."""
    w = library.tensor([1.0, -2.0], requires_grad=True)
    options = {"momentum": 0.9} if optimizer == "SGD" else {}
    optimizer = getattr(library.optim, optimizer)([w], lr=0.1, **options)
    scaler = library.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2)

    @wrap
    def step(x):
        optimizer.zero_grad()
        scaler.scale((w * x).square().sum()).backward()
        scaler.unscale_(optimizer)
        norm = library.nn.utils.clip_grad_norm_([w], 5.0)
        scaler.step(optimizer)
        scaler.update()
        return norm

    history = []
    for x in [math.inf, 1.0, 2.0, 1.0, math.nan, 0.5, 3.0]:
        norm = step(library.tensor(x))
        history += [scaler.get_scale(), w.detach().clone(), norm]
    return [*history, scaler.state_dict()]


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
@pytest.mark.parametrize("captured", [False, True])
def test_the_scaler_skips_and_adjusts_as_pytorchs_does(optimizer, captured):
    traces = totals.traces
    got = scaled_training(td, optimizer, td.capture if captured else lambda f: f)
    assert_same(got, scaled_training(torch, optimizer, lambda f: f))
    assert totals.traces - traces == captured


def test_scaling_rescues_float16_gradients_that_would_underflow():
    def gradient(scaler):
        w = td.ones(2, 2, requires_grad=True)
        with td.autocast("cpu", td.float16):
            loss = F.linear(td.ones(1, 2), w).float().sum() * 2.0**-30
        scaler.scale(loss).backward()
        scaler.step(td.optim.SGD([w], lr=0.1))
        scaler.update()
        return w.grad[0, 0].item()

    assert gradient(td.amp.GradScaler("cpu", enabled=False)) == 0
    assert gradient(td.amp.GradScaler("cpu")) == 2.0**-30


def test_a_loaded_state_reaches_a_captured_function():
    scaler, other = td.amp.GradScaler("cpu"), td.amp.GradScaler("cpu", 4.0, growth_interval=1)
    w = td.ones((), requires_grad=True)
    optimizer = td.optim.SGD([w], lr=0.0)

    @td.capture
    def step():
        optimizer.zero_grad()
        scaler.scale(w * 1).backward()
        scaler.step(optimizer)
        scaler.update()

    step()
    step()
    scaler.load_state_dict(other.state_dict())
    step()
    assert scaler.get_scale() == 8
    scaler.update(3.0)
    with pytest.raises(RuntimeError, match="missing"):
        scaler.load_state_dict({})
    assert scaler.get_scale() == 3


def test_calls_out_of_order_are_refused():
    w = td.ones((), requires_grad=True)
    scaler, optimizer = td.amp.GradScaler("cpu"), td.optim.SGD([w], lr=1.0)
    with pytest.raises(RuntimeError, match="has a gradient"):
        scaler.step(optimizer)
    with pytest.raises(RuntimeError, match=r"expected a step\(\)"):
        scaler.update()
    scaler.scale(w * 1).backward()
    with pytest.raises(td.CaptureError):
        td.capture(lambda: scaler.step(optimizer))()
    scaler.step(optimizer)
    for again in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match=r"since the last update\(\)"):
            again(optimizer)
    assert w.item() == 0


def test_gradients_that_the_scaler_has_not_unscaled_are_refused():
    w, scaler = td.ones((), requires_grad=True), td.amp.GradScaler("cpu")
    w.grad = td.zeros(())
    with pytest.raises(RuntimeError, match="grads="):
        scaler.step(td.optim.SGD([w], lr=1.0), grads=td.gradients(scaler.scale(w)))
    assert w.item() == 1


@pytest.mark.parametrize("enabled", [True, False])
def test_the_scaler_tells_its_settings_as_pytorchs_does(enabled):
    ours, theirs = (lib.amp.GradScaler("cpu", 8.0, 3.0, 0.25, 7, enabled) for lib in (td, torch))
    growth = ["get_growth_factor", "get_backoff_factor", "get_growth_interval"] * enabled
    for name in "is_enabled", "get_scale", *growth:
        assert getattr(ours, name)() == getattr(theirs, name)(), name
