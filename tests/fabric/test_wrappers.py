"""Fabric in one process: precision, and the wrappers of modules, optimizers and loaders."""

import copy
import sys
from collections import UserDict, namedtuple
from unittest.mock import Mock

import pytest

import treadle as td
import treadle.nn.functional as F
from tests.fabric.support import adam, loader, network, run, samples, weights
from treadle import nn
from treadle.fabric import Strategy
from treadle.testing import assert_close
from treadle.utils.data import DataLoader, SequentialSampler


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.layer.dtype, self.layer.device = td.float32, "cpu"
        self.width = 3

    def forward(self, batch, count):
        x = batch["x"][0]
        return {"y": self.layer(x), "count": count, "dtypes": (x.dtype, self.layer(x).dtype)}

    def generate(self, x):
        return self.layer(x) + td.zeros(3)


@pytest.mark.parametrize(
    ("precision", "computed", "stored"),
    [
        (32, td.float32, td.float32),
        ("32-true", td.float32, td.float32),
        (64, td.float64, td.float64),
        ("bf16", td.bfloat16, td.float32),
        ("bf16-true", td.bfloat16, td.bfloat16),
        (16, td.float16, td.float32),
    ],
)
def test_forward_casts_floats_in_and_out(precision, computed, stored):
    fabric = td.Fabric("cpu", precision=precision)
    model, x = fabric.setup(Probe()), td.ones(2, 3, dtype=td.float64)
    out = model({"x": [x]}, count=td.tensor(1))
    assert out["dtypes"] == (computed, computed)
    assert (out["y"].dtype, out["count"].dtype) == (td.float32, td.int64)
    assert model.layer.weight.dtype is model.dtype is stored
    assert model.generate(x).equal(out["y"])
    with fabric.init_module():
        layer = nn.Linear(3, 1)
    with fabric.autocast():
        assert (layer.weight.dtype, layer(td.ones(3)).dtype) == (stored, computed)
    assert td.get_default_dtype() is td.float32


def test_the_module_wrapper_reaches_the_original():
    class Wrapping(Strategy):
        def setup_module(self, module):
            return nn.Sequential(module, nn.ReLU())

    original = network()
    original.width = 3
    model = td.Fabric("cpu", strategy=Wrapping()).setup(original)
    x, _ = samples()
    assert model.module is original and model[0] is original[0] and len(model) == 4
    assert model(x).equal(original(x).relu())
    assert list(model.state_dict()) == list(dict(model.named_parameters()))
    assert list(model.state_dict()) == list(original.state_dict())
    model.load_state_dict(network(seed=1).state_dict())
    assert weights(original).equal(weights(network(seed=1)))
    model.width += 1
    assert original.width == 4
    assert model.eval() is model and not (model.training or original[2].training)
    with pytest.raises(AttributeError, match="missing"):
        _ = model.missing
    twin = copy.deepcopy(model)
    assert twin(x).equal(model(x)) and twin[0].weight is not model[0].weight


def test_to_updates_device_and_dtype_where_they_are_exposed():
    model = td.Fabric("cpu").setup(Probe())
    assert model.to(td.float64) is model
    assert model.dtype is model.layer.dtype is model.layer.weight.dtype is td.float64
    assert model.device == model.layer.device == td.device("cpu")


def test_the_optimizer_wrapper_goes_through_the_strategy():
    strategy, original = Strategy(), adam(network())
    strategy.optimizer_step, strategy.get_optimizer_state = Mock(), Mock()
    optimizer = td.Fabric("cpu", strategy=strategy).setup_optimizers(original)
    assert isinstance(optimizer, td.optim.AdamW) and optimizer.optimizer is original
    assert optimizer.param_groups is original.param_groups
    assert optimizer.step() is strategy.optimizer_step.return_value
    strategy.optimizer_step.assert_called_once_with(original)
    strategy.model = Mock(spec=["step"])
    optimizer.step(print)
    strategy.optimizer_step.assert_called_with(strategy.model, closure=print)
    assert optimizer.state_dict() is strategy.get_optimizer_state.return_value


def test_a_wrapped_step_is_one_launch_and_follows_changes():
    def train(fabric):
        model = network(dropout=0.5)
        optimizer = adam(model)
        if fabric:
            model, optimizer = fabric.setup(model, optimizer)
        step = td.capture_step(lambda x, y: F.mse_loss(model(x), y), optimizer, 1.0)
        batch, start = samples(), copy.deepcopy(optimizer.state_dict())
        step(*batch)
        optimizer.param_groups[0]["lr"] = 0.2
        with td.profiler.counters() as counts:
            step(*batch)
        assert (counts.launches, counts.traces) == (1, 0)
        for change in (
            model.eval,
            lambda: optimizer.load_state_dict(start),
            lambda: setattr(model, "1", nn.ReLU()),
        ):
            change()
            step(*batch)
        return weights(model)

    assert train(td.Fabric("cpu")).equal(train(None))


@pytest.mark.parametrize("precision", ["64-true", "bf16-true", "bf16-mixed", "16-mixed"])
def test_captured_steps_equal_eager_ones(precision):
    def train(how):
        fabric, model = td.Fabric("cpu", precision=precision), network()
        model, optimizer = fabric.setup(model, td.optim.SGD(model.parameters(), 0.1, 0.9))

        def eager(x, y):
            optimizer.zero_grad()
            fabric.backward(F.mse_loss(model(x), y))
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()

        step = td.capture_step(lambda x, y: F.mse_loss(model(x), y), optimizer, 1.0)
        step = {"eager": eager, "capture": td.capture(eager), "step": step}[how]
        for _ in range(8):
            step(*samples())
        scaler = fabric._precision.scaler
        return weights(model).bfloat16() if "16" in precision else weights(model), (
            scaler and scaler.get_scale()
        )

    expected, scale = train("eager")
    assert not expected.equal(weights(network()).to(expected.dtype))
    assert scale is None or scale < 2**16
    for how in ("step", "capture"):
        found, found_scale = train(how)
        assert_close(found, expected)
        assert found_scale == scale


def test_loss_scaling_keeps_small_gradients_and_leaves_true_ones():
    fabric = td.Fabric("cpu", precision="16-mixed")
    model = fabric.setup(nn.Linear(3, 1))
    for _ in range(2):
        fabric.backward(model(td.ones(3)).sum() * 2.0**-30)
    assert model.weight.grad.tolist() == [[2.0**-29] * 3]


def test_loss_scaling_hides_no_fault():
    fabric, model = td.Fabric("cpu", precision="16-mixed"), network()
    model, optimizer = fabric.setup(model, adam(model))
    x, y = samples()
    with pytest.raises(td.NonFiniteError):
        td.capture_step(lambda y: F.mse_loss(model(x), y), optimizer)(y * float("nan"))
    fabric.backward(F.mse_loss(model(x), y) * 1e6)
    fabric.clip_gradients(model, optimizer, clip_val=1.0)
    optimizer.step()
    assert weights(model).equal(weights(network()))


def test_the_loader_wrapper_has_the_same_items():
    Pair = namedtuple("Pair", "x name")
    items = [{"pair": Pair(td.tensor(i), "a")} for i in range(3)]
    fabric = td.Fabric("cpu")
    nested, shuffled = fabric.setup_dataloaders(DataLoader(items, None), loader(8))
    assert list(nested) == items and (len(shuffled), shuffled.batch_size) == (4, 8)
    td.manual_seed(0)
    expected = list(loader(8))
    td.manual_seed(0)
    assert_close(list(shuffled), expected)


def test_set_epoch_is_called_at_the_first_fetch():
    sampler = SequentialSampler(range(4))
    sampler.set_epoch = (epochs := []).append
    batches = td.Fabric("cpu").setup_dataloaders(DataLoader(range(4), sampler=sampler))
    assert batches.sampler is sampler
    for epoch in range(3):
        started = iter(batches)
        assert epochs == list(range(epoch))
        next(started), next(started)
    assert epochs == [0, 1, 2]


def test_one_process_is_a_whole_job():
    class Job(td.Fabric):
        def run(self, x):
            self.call("on_start", 1, name="a")
            return self.all_gather(x).shape, self.all_reduce(x).tolist(), self.broadcast("a")

    callback = Mock(spec=["on_start"])
    assert Job("cpu", callbacks=[object(), callback]).run(td.ones(2)) == ((1, 2), [1, 1], "a")
    callback.on_start.assert_called_once_with(1, name="a")


def test_one_process_loads_no_mpi():
    program = "import sys, treadle; treadle.Fabric().barrier(); print('mpi4py' in sys.modules)"
    assert run(sys.executable, "-c", program) == (0, "False\n")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "8"}, ValueError, "precision to be one of"),
        ({"accelerator": "tpu"}, ValueError, "accelerator"),
        ({"strategy": "fsdp"}, ValueError, "'sharded'"),
        ({"devices": 0}, ValueError, "devices"),
        ({"num_nodes": 2}, RuntimeError, "mpiexec or srun"),
        ({"devices": 2, "strategy": Strategy()}, ValueError, "drift apart"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        td.Fabric(**options)


def test_misuse_is_refused():
    fabric, model = td.Fabric("cpu", strategy="sharded"), network()
    with pytest.raises(RuntimeError, match="launch"):
        td.Fabric("cpu", devices=2).setup(model)
    with pytest.raises(ValueError, match="already"):
        fabric.setup(fabric.setup(model))
    with pytest.raises(TypeError, match="Use 'ddp'"):
        fabric.setup_optimizers(td.optim.LBFGS(model.parameters()))
    with pytest.raises(ValueError, match="either"):
        fabric.clip_gradients(model, adam(model))
    with pytest.raises(ValueError, match="one number"):
        fabric.log("loss", td.ones(2))
    with pytest.raises(td.CaptureError, match=r"fabric\.print"):
        td.capture(lambda: fabric.print("hello"))()


def test_launch_takes_its_function_by_keyword():
    fabric = td.Fabric("cpu")
    assert fabric.launch(function=lambda fabric, rate: rate, rate=3) == 3
    with pytest.raises(TypeError, match="no function"):
        fabric.launch(fn=print)


def test_floats_in_a_user_dict_are_cast_in_a_copy():
    batch = UserDict(x=td.ones(1, dtype=td.float64), ids=td.tensor([1]))
    result = td.Fabric("cpu").setup(nn.Identity())(batch)
    assert (type(result), result["x"].dtype, batch["x"].dtype) == (UserDict, td.float32, td.float64)
    assert result["ids"] is batch["ids"]


def test_to_device_takes_modules_and_nested_tensors():
    fabric, module, x = td.Fabric(), Probe(), td.arange(3.0)
    assert fabric.to_device(module) is module
    moved = fabric.to_device({"pair": (x, [x, "label"]), "count": 2})
    assert (moved["count"], moved["pair"][1][1]) == (2, "label")
    assert moved["pair"][0].device == fabric.device
    assert_close(moved["pair"][1][0], x)
