"""Layers against PyTorch's. Their functions have records in tests/ops/records."""

import inspect
import math

import pytest
import torch

import treadle as td
import treadle.nn.functional as F
from tests.nn.twins import assert_calls_agree, layer, randn, to_treadle, twins
from tests.ops.harness import assert_same, run_compiled
from treadle import nn

LAYERS = [
    ("Linear", (4, 3), {}, (2, 5, 4)),
    ("Linear", (4, 3), {"bias": False}, (2, 4)),
    ("Identity", (1, 2), {}, (3,)),
    ("Flatten", (), {}, (2, 3, 4)),
    ("Unflatten", (1, (2, 3)), {}, (2, 6)),
    ("LeakyReLU", (0.2,), {}, (3, 5)),
    ("PReLU", (5, 0.1), {}, (3, 5)),
    ("GLU", (0,), {}, (4, 5)),
    ("ELU", (0.5,), {}, (3, 5)),
    ("Hardtanh", (-0.5, 0.2), {}, (3, 5)),
    ("GELU", ("tanh",), {}, (3, 5)),
    ("Softplus", (2, 1), {}, (3, 5)),
    ("Softmax", (0,), {}, (3, 5)),
    ("LogSoftmax", (-1,), {}, (3, 5)),
    *[
        (name, (), {}, (3, 5))
        for name in ("ReLU", "ReLU6", "SELU", "SiLU", "Mish", "Tanh", "Sigmoid", "LogSigmoid")
    ],
    ("LayerNorm", (5,), {}, (3, 5)),
    ("LayerNorm", ((3, 5), 0.1), {"bias": False}, (2, 3, 5)),
    ("RMSNorm", (5,), {}, (3, 5)),
    ("GroupNorm", (2, 6), {}, (2, 6, 3, 2)),
    ("InstanceNorm2d", (3,), {}, (3, 2, 4)),
    ("AdaptiveMaxPool2d", ((2, 3),), {}, (2, 3, 5, 4)),
    ("Upsample", (), {"scale_factor": 2, "mode": "linear"}, (1, 2, 3)),
]


@pytest.mark.parametrize(("name", "args", "kwargs", "shape"), LAYERS, ids=[c[0] for c in LAYERS])
def test_layers_match_pytorch(name, args, kwargs, shape):
    assert_calls_agree(*twins(layer(name, *args, **kwargs)), randn(*shape))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (layer("BatchNorm1d", 3), (5, 3)),
        (layer("BatchNorm1d", 3, momentum=None, affine=False), (5, 3, 2)),
        (layer("BatchNorm1d", 3, track_running_stats=False), (5, 3)),
        (layer("BatchNorm2d", 3, momentum=0.3), (2, 3, 4, 2)),
        (layer("InstanceNorm2d", 3, affine=True, track_running_stats=True), (2, 3, 4, 2)),
    ],
)
def test_running_statistics_follow_pytorch_through_training_and_evaluation(build, shape):
    ours, theirs = twins(build)
    for step, training in enumerate([True, True, False]):
        assert_calls_agree(ours.train(training), theirs.train(training), randn(*shape) + step)


CLASSES, CLASS_WEIGHTS = torch.tensor([0, 2, 4]), [1.0, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("name", "options", "target"),
    [
        ("MSELoss", {"reduction": "sum"}, None),
        ("L1Loss", {}, None),
        ("SmoothL1Loss", {"beta": 0.3}, None),
        ("HuberLoss", {"delta": 0.3}, None),
        ("KLDivLoss", {"reduction": "batchmean", "log_target": True}, None),
        ("BCELoss", {"weight": CLASS_WEIGHTS}, None),
        ("BCEWithLogitsLoss", {"pos_weight": CLASS_WEIGHTS}, None),
        ("NLLLoss", {"ignore_index": 2, "reduction": "none"}, CLASSES),
        ("CrossEntropyLoss", {"weight": CLASS_WEIGHTS, "label_smoothing": 0.1}, CLASSES),
    ],
)
def test_loss_modules_pass_their_options_on(name, options, target):
    def build(nn):
        tensor = td.tensor if nn is td.nn else torch.tensor
        return getattr(nn, name)(
            **{k: tensor(v) if type(v) is list else v for k, v in options.items()}
        )

    x = randn(3, 5).sigmoid()
    assert_calls_agree(*twins(build), x, x.detach() ** 2 if target is None else target)


@pytest.mark.parametrize("options", [{"padding_idx": 1}, {"scale_grad_by_freq": True}])
def test_embedding_adds_up_the_gradients_of_repeated_rows(options):
    indices = torch.tensor([[2, 2, 1], [0, 2, 1]])
    assert_calls_agree(*twins(layer("Embedding", 4, 3, **options)), indices)


def test_embedding_shrinks_only_the_rows_that_it_reads():
    ours, theirs = twins(layer("Embedding", 4, 3, max_norm=0.5))
    indices = torch.tensor([2, 0, 2])
    assert_same([ours(to_treadle(indices)), ours.weight], [theirs(indices), theirs.weight])


def test_pretrained_embeddings_are_frozen_and_new_padding_is_zero():
    table = nn.Embedding.from_pretrained(td.eye(3))
    assert not table.weight.requires_grad
    assert table(td.tensor([2])).tolist() == [[0, 0, 1]]
    assert nn.Embedding(4, 2, padding_idx=-1).weight[3].tolist() == [0, 0]


def test_layer_norm_survives_a_large_mean():
    out = nn.LayerNorm(3)(td.tensor([9000.0, 9001, 9002]))
    assert out.tolist() == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)


def test_a_bfloat16_bias_gradient_is_summed_in_float32():
    linear = nn.Linear(2, 3).bfloat16()
    linear(td.ones(4096, 2, dtype=td.bfloat16)).sum().backward()
    assert linear.bias.grad.tolist() == [4096] * 3


def test_cross_entropy_with_every_target_ignored_leaves_the_weights_finite():
    linear = nn.Linear(2, 3)
    optimizer = td.optim.Adam(linear.parameters())
    before = linear.weight.detach().clone()
    F.cross_entropy(linear(td.ones(4, 2)), td.full((4,), -100)).backward()
    optimizer.step()
    assert not linear.weight.grad.any()
    assert td.equal(linear.weight, before)


def test_a_target_that_broadcasts_is_warned_of():
    with pytest.warns(UserWarning, match=r"mse_loss.*\[4, 1\].*\[4\].*\[4, 4\]") as caught:
        F.mse_loss(td.zeros(4, 1), td.zeros(4))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: F.binary_cross_entropy_with_logits(x, x, pos_weight=td.ones(3, 1)),
            RuntimeError,
            r"pos_weight of shape \[3, 1\] does not fit \[3\]",
        ),
        (lambda x: F.cross_entropy(x, td.tensor(0), [1, 2, 3]), TypeError, "tensor as weight"),
        (lambda x: F.mse_loss(x, x, weight=[1, 2, 3]), TypeError, "tensor as weight"),
        (lambda x: F.one_hot(x.long(), -3), RuntimeError, "one_hot.*got -3"),
        (lambda x: F.one_hot(x.long()[:0]), RuntimeError, "one_hot.*0 indices"),
        (lambda x: nn.utils.rnn.pad_sequence([x.tolist()]), TypeError, "pad_sequence.*list"),
    ],
)
def test_arguments_that_do_not_fit_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(td.ones(3))


@pytest.mark.parametrize(
    "build",
    [layer("ReLU"), layer("SiLU", True), layer("Embedding", 3, 2, 0, 1.0, scale_grad_by_freq=True)],
)
def test_only_unusual_settings_are_printed(build):
    assert repr(build(nn)) == repr(build(torch.nn))


def test_an_evaluation_can_be_differentiated_after_a_training_call():
    norm, x = nn.BatchNorm1d(1), td.tensor([[1.0], [5.0]], requires_grad=True)
    out = norm.eval()(x).sum()
    norm.train()(x)
    out.backward()
    assert x.grad.flatten().tolist() == pytest.approx([1, 1], abs=1e-4)


def test_a_refused_batch_is_not_counted():
    norm = nn.BatchNorm2d(3)
    with pytest.raises(ValueError, match=r"BatchNorm2d.*4 dimensions.*\[2, 3\]"):
        norm(td.zeros(2, 3))
    with pytest.raises(RuntimeError, match="4 channels"):
        norm(td.zeros(2, 4, 2, 2))
    assert norm.num_batches_tracked == 0


def test_dropout_keeps_the_mean_and_passes_gradients_through_its_mask():
    td.manual_seed(0)
    x, dropout = td.ones(100, 100, requires_grad=True), nn.Dropout(0.2)
    out = dropout(x)
    out.sum().backward()
    assert out.unique().tolist() == [0, 1.25]
    assert out.mean().item() == pytest.approx(1, abs=4 * 0.5 / math.sqrt(x.numel()))
    assert td.equal(x.grad, out)
    assert not td.equal(dropout(x), out)
    assert dropout.eval()(x) is x
    assert not F.dropout(x, 1.0).any()


def test_dropout_draws_the_same_masks_compiled():
    def two_masks():
        return [F.dropout(td.ones(7, 9)), F.dropout2d(td.ones(4, 6, 2, 3))]

    td.manual_seed(1)
    eager = two_masks()
    td.manual_seed(1)
    assert_same(run_compiled(two_masks), eager)
    channels = eager[1].flatten(2)
    assert td.equal(channels.amax(2), channels.amin(2))
    assert channels.unique().tolist() == [0, 2]


def test_constructors_have_the_arguments_and_defaults_of_pytorch():
    deprecated = ("min_value", "max_value")

    def arguments(cls):
        found = [
            (p.name, None if callable(p.default) else p.default)
            for p in inspect.signature(cls.__init__).parameters.values()
            if p.name not in deprecated
        ]
        if cls.__module__ == "treadle.nn.lazy" and ("args", None) in found:
            own = found.index(("args", None))  # it passes the rest on, after the width of the input
            return found[:own] + arguments(cls.cls_to_become)[own + 1 :]
        return found

    layers = [c for c in vars(nn).values() if isinstance(c, type) and issubclass(c, nn.Module)]
    only_for_isinstance = {nn.LazyModuleMixin, nn.RNNBase, nn.RNNCellBase}
    for cls in set(layers) - only_for_isinstance:
        theirs = arguments(getattr(torch.nn, cls.__name__))
        if not any(name.endswith("args") for name, _ in theirs):
            assert arguments(cls) == theirs, cls.__name__


def test_a_bag_of_embeddings_passes_its_options_on():
    build = layer("EmbeddingBag", 5, 3, mode="sum", include_last_offset=True, padding_idx=-1)
    indices, offsets = torch.tensor([4, 0, 2, 2]), torch.tensor([0, 1, 4])
    assert_calls_agree(*twins(build), indices, offsets, randn(4))


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_a_target_that_cannot_be_aligned_costs_infinity_or_nothing(zero_infinity):
    ours, theirs = twins(layer("CTCLoss", 2, "none", zero_infinity))
    batch = [randn(2, 2, 3).log_softmax(-1), torch.tensor([[1, 1], [0, 1]]), (2, 2), (2, 2)]
    assert_same([ours(*to_treadle(batch))], [theirs(*batch)])


def test_a_loss_that_is_given_its_operands_as_settings_says_to_make_it_first():
    with pytest.raises(TypeError, match=r"CrossEntropyLoss\(\)\(input, target\)"):
        nn.CrossEntropyLoss(td.zeros(2, 3), td.zeros(2).long())


def test_bags_and_the_ctc_loss_have_second_derivatives():
    td.manual_seed(0)
    x, labels = td.randn(4, 3, dtype=td.float64, requires_grad=True), td.tensor([1, 2])
    for function in (
        lambda x: F.ctc_loss(x, labels, [4], [2]),
        lambda x: F.embedding_bag(labels[None], x),
    ):
        assert td.autograd.gradcheck(function, x) and td.autograd.gradgradcheck(function, x)
