"""`weight_norm` and `spectral_norm`."""

import copy
import pickle

import pytest

import treadle as td
from tests.nn.twins import assert_calls_agree, randn, to_treadle, twins
from tests.ops.harness import assert_same
from treadle import nn

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

each_norm = pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])


def normed(norm, **options):
    return lambda nn: getattr(nn.utils, norm)(nn.ConvTranspose1d(2, 3, 2), **options)


@pytest.mark.parametrize(
    "build",
    [
        normed("weight_norm"),
        normed("weight_norm", dim=None),
        normed("weight_norm", name="bias"),
        normed("spectral_norm"),
        normed("spectral_norm", dim=0, n_power_iterations=2),
    ],
)
def test_a_normed_layer_follows_pytorch_through_training_and_evaluation(build):
    ours, theirs = twins(build)
    for training in True, True, False:
        assert_calls_agree(ours.train(training), theirs.train(training), randn(2, 2, 4))


@each_norm
def test_captured_steps_that_call_a_layer_twice_train_as_eager_ones(norm):
    eager = normed(norm)(nn).double()
    captured, x = copy.deepcopy(eager), to_treadle(randn(2, 2, 4)).detach()

    def loss_of(model):
        return (model(x) * model(-x)).mean()

    train = td.capture_step(lambda: loss_of(captured), td.optim.SGD(captured.parameters(), 0.1))
    optimizer = td.optim.SGD(eager.parameters(), 0.1)
    for _ in range(3):
        optimizer.step(grads=td.gradients(loss_of(eager)))
        train()
    assert "recorded once" in train.explain()
    got, expected = ([m.weight, *m.state_dict().values()] for m in (captured, eager))
    assert_same(got, expected)


@each_norm
def test_removing_a_norm_from_a_copy_keeps_the_outputs(norm):
    original, x = normed(norm)(nn).eval(), td.randn(2, 2, 4)
    layer = getattr(nn.utils, f"remove_{norm}")(pickle.loads(pickle.dumps(original)))
    assert sorted(layer.state_dict()) == ["bias", "weight"]
    assert_same([layer(x)], [original(x)])
    with pytest.raises(ValueError, match="has no such norm"):
        getattr(nn.utils, f"remove_{norm}")(layer)


@each_norm
def test_a_normed_weight_takes_neither_a_second_norm_nor_a_value(norm):
    layer = normed(norm)(nn)
    with pytest.raises(RuntimeError, match="has a norm already"):
        nn.utils.weight_norm(layer)
    with pytest.raises(AttributeError, match="computed from other parameters"):
        layer.weight = td.zeros(2, 3, 2)


def test_initialising_a_weight_after_its_spectral_norm_reaches_the_parameter():
    layer = normed("spectral_norm")(nn)
    layer.weight.data.fill_(2)
    assert (layer.weight_orig == 2).all()
