"""Exported layers and functions give Treadle's results, at other sizes than the example's."""

import math

import numpy as np
import pytest

import treadle as td
import treadle.nn.functional as F
from tests.onnx.support import RUNTIME, export_and_check, operators
from treadle import nn


def arguments(shape):
    """An example and two more, with other sizes in the place of each name."""
    td.manual_seed(1)
    sizes = [{"n": 2, "h": 8, "w": 12}, {"n": 5, "h": 11, "w": 6}, {"n": 1, "h": 6, "w": 7}]
    return [(td.randn([found.get(size, size) for size in shape]),) for found in sizes]


def check(model, shape, **options):
    axes = [size if isinstance(size, str) else None for size in shape]
    return export_and_check(model, *arguments(shape), axes=axes, **options)


ROWS, SEQUENCES, IMAGES = ("n", 6), ("n", "h", 8), ("n", 4, "h", "w")
ENCODER = {"dim_feedforward": 16, "batch_first": True, "activation": "gelu"}
LAYERS = [
    (lambda: nn.Linear(6, 3), ROWS, "Gemm"),
    (lambda: nn.Linear(8, 3, bias=False), SEQUENCES, "MatMul"),
    (lambda: nn.Conv1d(4, 6, 4, padding="same", groups=2), IMAGES[:3], "Conv"),
    (lambda: nn.Conv2d(4, 3, 3, (2, 1), (1, 2), (1, 2)), IMAGES, "Conv"),
    (lambda: nn.Conv2d(4, 3, 3, padding=(1, 2), padding_mode="reflect"), IMAGES, "Conv Pad"),
    (lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, (1, 0)), IMAGES, "ConvTranspose"),
    (lambda: nn.BatchNorm2d(4), IMAGES, "BatchNormalization"),
    (lambda: nn.InstanceNorm2d(4), IMAGES, "InstanceNormalization"),
    (lambda: nn.GroupNorm(2, 4), IMAGES, "GroupNormalization"),
    (lambda: nn.LayerNorm(8), SEQUENCES, "LayerNormalization"),
    (lambda: nn.LayerNorm((2, 3), elementwise_affine=False), ("n", 2, 3), "LayerNormalization"),
    (lambda: nn.RMSNorm(8), SEQUENCES, "RMSNormalization"),
    (lambda: nn.MaxPool2d(3, 2, 1), IMAGES, "MaxPool"),
    (lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), IMAGES, "AveragePool"),
    (lambda: nn.AdaptiveAvgPool2d(1), IMAGES, ""),
    (lambda: nn.AdaptiveAvgPool2d(3), ("n", 2, 7, 8), ""),
    (lambda: nn.Upsample(scale_factor=2), IMAGES, ""),
    (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGES, "Resize"),
    (lambda: nn.Upsample((7, 9), mode="bicubic"), ("n", 2, 5, 5), ""),
    (lambda: nn.PixelShuffle(2), IMAGES, ""),
    (lambda: nn.TransformerEncoderLayer(8, 2, **ENCODER), SEQUENCES, "Attention Gelu"),
    (lambda: nn.LSTM(8, 5, 2, batch_first=True, bidirectional=True), SEQUENCES, "LSTM"),
    (lambda: nn.GRU(8, 5, bidirectional=True), SEQUENCES, "GRU"),
    (lambda: nn.GRU(6, 5, bias=False), ROWS, "GRU"),
    (lambda: nn.RNN(8, 5), SEQUENCES, "RNN"),
    (lambda: nn.LSTM(8, 5, proj_size=3, bidirectional=True), SEQUENCES, "Scan"),
    (lambda: nn.GRUCell(6, 5), ROWS, "Gemm"),
]


def trained(make):
    """With no weight or statistic at its first value."""
    td.manual_seed(0)
    layer = make().eval()
    for x in layer.state_dict().values():
        if x.is_floating_point():
            x += 0.2 * td.rand_like(x)
    return layer


@pytest.mark.parametrize(
    ("make", "shape", "expected"), LAYERS, ids=[repr(x[0]())[:24] for x in LAYERS]
)
def test_layers_come_out_as_onnx_s_own_operators(make, shape, expected):
    assert operators(check(trained(make), shape)) >= set(expected.split())


def test_an_older_opset_gets_expansions_in_place_of_newer_operators():
    layer = trained(lambda: nn.TransformerEncoderLayer(8, 2, **ENCODER))
    proto = check(layer, SEQUENCES, opset_version=18)
    assert proto.opset_import[0].version == 18
    assert not operators(proto) & {"Attention", "Gelu"}


def attend(x, mask=None, **options):
    return F.scaled_dot_product_attention(x, x[..., 1:, :] * 2, x[..., 1:, :3], mask, **options)


@pytest.mark.parametrize("shape", [SEQUENCES, ("n", 2, "h", 8)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: attend(x, is_causal=True),
        lambda x: attend(x, x[..., 1:, 0].unsqueeze(-2), scale=0.3),
        lambda x: attend(x, x[..., :1] > 0),
        lambda x: attend(x, x[..., 1:, 0].unsqueeze(-2) > 0, is_causal=True),
    ],
)
def test_attention_takes_masks_and_gives_zeros_where_all_is_masked(function, shape):
    assert "Attention" in operators(check(function, shape))


def written(x):
    y = x.clone()
    y[:, 1::2] = 3
    y[-1] += x[0]
    return y.mul_(2)


def routed(x):
    (rows,) = td.where(x[:, 0] > 0)
    return td.zeros_like(x).index_add_(0, rows, x[rows] * 2), x[x > 0.5]


def whole(x):
    return (x * 5).long()


ACTIVATIONS = "relu relu6 elu selu gelu silu mish softplus leaky_relu hardswish hardsigmoid glu"
UNARY = "abs neg sign floor ceil round trunc frac exp expm1 sin cos tan atan tanh erf sigmoid asinh"
FUNCTIONS = {
    "activations": lambda x: [getattr(F, name)(x * 3) for name in ACTIVATIONS.split()],
    "unary": lambda x: [getattr(td, name)(x) for name in UNARY.split()],
    "small": lambda x: [f(x * 1e-9) * 1e9 for f in (td.log1p, td.expm1)],
    "binary": lambda x: [f(x, x.flip(1)) for f in (td.atan2, td.remainder, td.fmod, td.maximum)],
    "powers": lambda x: (x**3, x.abs() ** x, x.abs().rsqrt(), x.abs().log2(), x // 0.3),
    "integers": lambda x: (whole(x) // -3, whole(x) % 3, -whole(x), whole(x) & 6, whole(x) / 2),
    "shifts": lambda x: (whole(x) >> 1, whole(x) << 3, whole(x).int() >> 70, 2 ** whole(x).int()),
    "booleans": lambda x: ((x > 0) ^ (x < 1), (x > 0).any(1), (x > 0).sum(), (x > 0) < (x > 1)),
    "choices": lambda x: (td.where(x > 0, x > 1, x < -1), x.masked_fill(x < 0, 9), x.clamp(0, 1)),
    "reductions": lambda x: (x.mean(), x.var(1), x.amax(0), x.prod(1), x.logsumexp(0), x.max(1)),
    "softmax": lambda x: (x.softmax(0), x.log_softmax(-1), F.normalize(x)),
    "running": lambda x: (x.cumsum(0), x.cumprod(1), x.cummax(0)),
    "orders": lambda x: (x.sort(1), x.topk(2), x.sort(0, descending=True), x.argmin(0)),
    "few of many": lambda x: (x[:, :1] * td.arange(1000.0)).sin().topk(5).values,
    "slices": lambda x: (x[::2, 1:-1], x.flip(0), x[-1, None], x[:, 4:2], x.chunk(3, 1), x.t()),
    "joins": lambda x: (td.cat([x, x]), td.stack([x, -x], 1), x.repeat(2, 2), x.roll(2, 1)),
    "windows": lambda x: (x.unfold(1, 3, 2), F.pad(x, (2, -1, 1, 0), value=4), x.tril()),
    "indices": lambda x: (
        x[:, [-1, 2]],
        x[td.arange(len(x)), x.argmax(1)],
        x.gather(1, x.argsort()),
    ),
    "scatters": lambda x: (x.scatter_add(1, (x > 0).long(), x), F.one_hot(x.argmax(1), 6)),
    "products": lambda x: (x @ x.t(), x @ x[0], td.einsum("ai,aj->aij", x, x), (x.t() @ x).trace()),
    "sizes": lambda x: (x / len(x), x.new_ones(2 * x.size(0) + 1), x.view(int(x.shape[0]), 2, -1)),
    "floats of sizes": lambda x: (x / math.sqrt(len(x)), x * len(x) ** -0.5, x + 1 / len(x)),
    "rounded sizes": lambda x: x[: math.ceil(len(x) / 2)],
    "NumPy": lambda x: x + td.from_numpy(np.arange(6, dtype=np.float32)),
    "derivatives": td.vmap(td.func.grad(lambda x: x.softmax(0)[0])),
    "losses": lambda x: (F.cross_entropy(x, x.argmin(1)), F.mse_loss(x, x * 2)),
    "scan": lambda x: td.scan(lambda c, y: ((c + y).tanh() * x[0], c.sum()), x[0], x, reverse=True),
    "unchanged": lambda x: (x, x, td.ones(2)),
    "writes": written,
    "lengths that depend on values": routed,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_follow_from_primitives(name):
    check(FUNCTIONS[name], ROWS)


@pytest.mark.skipif(bool(RUNTIME), reason="ONNX Runtime lacks many kernels for float64")
def test_float64_keeps_its_precision():
    layer = trained(lambda: nn.TransformerEncoderLayer(8, 2, 16)).double()
    export_and_check(layer, (td.randn(3, 2, 8).double(),), (td.randn(4, 2, 8).double(),))
