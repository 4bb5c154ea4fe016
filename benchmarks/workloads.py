"""The models of the race, their data and their cost.

Each model is written once, against `lib`, which is either `treadle` or `torch`. Its twin for JAX is
in `jax_models`. Everybody starts from `initial_weight`, so the losses can be compared.
"""

import math
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

VISCOSITY = 0.01 / math.pi


def initial_weight(name, shape):
    """The float32 values of the parameter that has this state-dict key and shape in PyTorch."""
    if len(shape) == 1 and name.endswith("weight"):
        return np.ones(shape, np.float32)  # the scale of a normalisation
    bound = 0.05 if len(shape) == 1 else math.prod(shape[1:]) ** -0.5
    values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
    values -= 0.5
    values *= 2 * bound
    return values


def _near(rng, size, step=1):
    """A multiple of `step` between 0.4 and 1.5 times `size`."""
    return step * max(1, round(size * rng.uniform(0.4, 1.5) / step))


def _odd_batch(rng, size):
    return _near(rng, size) | 1


def _dense(lib, widths, activation):
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [lib.nn.Linear(inputs, outputs), activation()]
    return lib.nn.Sequential(*layers[:-1])


def _weights_in(widths):
    return sum(inputs * outputs for inputs, outputs in pairwise(widths))


class Workload(ABC):
    """A model, a loss and data. The fields of each subclass are its sizes."""

    #: The losses of this many first steps show whether all runners train the same model.
    compared_steps = 4

    @abstractmethod
    def model(self, lib):
        """A new `lib.nn.Module`."""

    @abstractmethod
    def sample(self, rng):
        """One batch: a tuple of float64 and int64 arrays."""

    @abstractmethod
    def flops(self):
        """The floating-point operations in the matrix products of one training step."""

    @abstractmethod
    def resized(self, rng):
        """The same model with sizes that nobody tuned for."""

    def loss(self, lib, model, x, y):
        functional = lib.nn.functional
        criterion = functional.cross_entropy if y.dtype == lib.int64 else functional.mse_loss
        return criterion(model(x), y)

    def batches(self, float_type, count=4):
        rng = np.random.default_rng(0)
        return [
            tuple(x.astype(float_type) if x.dtype.kind == "f" else x for x in self.sample(rng))
            for _ in range(count)
        ]


@dataclass(frozen=True)
class Mlp(Workload):
    batch: int
    widths: tuple[int, ...]
    classify: bool = False

    def model(self, lib):
        return _dense(lib, self.widths, lib.nn.ReLU)

    def sample(self, rng):
        x = rng.normal(size=(self.batch, self.widths[0]))
        if self.classify:
            return x, rng.integers(self.widths[-1], size=self.batch)
        return x, rng.normal(size=(self.batch, self.widths[-1]))

    def flops(self):
        # Three products for each layer, but the first needs no gradient for its input.
        return 2 * self.batch * (3 * _weights_in(self.widths) - _weights_in(self.widths[:2]))

    def resized(self, rng):
        widths = tuple(_near(rng, width) for width in self.widths)
        return replace(self, batch=_odd_batch(rng, self.batch), widths=widths)


@dataclass(frozen=True)
class Cnn(Workload):
    batch: int
    side: int
    channels: tuple[int, ...]
    classes: int = 10

    @property
    def features(self):
        blocks = len(self.channels) - 1
        return self.channels[-1] * (self.side >> blocks) ** 2

    def model(self, lib):
        nn, layers = lib.nn, []
        for inputs, outputs in pairwise(self.channels):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(self.features, self.classes))

    def sample(self, rng):
        images = rng.normal(size=(self.batch, self.channels[0], self.side, self.side))
        return images, rng.integers(self.classes, size=self.batch)

    def flops(self):
        blocks = [
            9 * inputs * outputs * (self.side >> depth) ** 2
            for depth, (inputs, outputs) in enumerate(pairwise(self.channels))
        ]
        return 2 * self.batch * (3 * (sum(blocks) + self.features * self.classes) - blocks[0])

    def resized(self, rng):
        channels = (self.channels[0], *(_near(rng, count) for count in self.channels[1:]))
        return Cnn(_odd_batch(rng, self.batch), _near(rng, self.side), channels)


@dataclass(frozen=True)
class ResNet(Workload):
    """A 7x7 stem and a max-pool, then two residual blocks for each of `channels`."""

    batch: int
    side: int
    channels: tuple[int, ...]
    classes: int

    # Adam's first steps follow the signs of the gradients, which magnifies rounding. By the third,
    # any two frameworks are about 1e-3 apart in float32, though they agree in float64.
    compared_steps = 2

    def blocks(self):
        """The input channels, output channels and stride of each block."""
        inputs = self.channels[0]
        for stage, outputs in enumerate(self.channels):
            yield inputs, outputs, 2 if stage else 1
            yield outputs, outputs, 1
            inputs = outputs

    def model(self, lib):
        nn = lib.nn

        def unit(inputs, outputs, size, stride):
            convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs))

        class Block(nn.Module):
            def __init__(self, inputs, outputs, stride):
                super().__init__()
                self.first = unit(inputs, outputs, 3, stride)
                self.second = unit(outputs, outputs, 3, 1)
                self.shortcut = unit(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

            def forward(self, x):
                return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()

        return nn.Sequential(
            unit(3, self.channels[0], 7, 2),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
            nn.Sequential(*(Block(*sizes) for sizes in self.blocks())),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(self.channels[-1], self.classes),
        )

    def sample(self, rng):
        images = rng.normal(size=(self.batch, 3, self.side, self.side))
        return images, rng.integers(self.classes, size=self.batch)

    def flops(self):
        stem = 49 * 3 * self.channels[0] * math.ceil(self.side / 2) ** 2
        side, rest = math.ceil(self.side / 4), self.channels[-1] * self.classes
        for inputs, outputs, stride in self.blocks():
            side = math.ceil(side / stride)
            shortcut = inputs if stride > 1 else 0
            rest += (9 * inputs + 9 * outputs + shortcut) * outputs * side**2
        return 2 * self.batch * (2 * stem + 3 * rest)

    def resized(self, rng):
        channels = tuple(_near(rng, count) for count in self.channels)
        return ResNet(_odd_batch(rng, self.batch), _near(rng, self.side), channels, self.classes)


@dataclass(frozen=True)
class Gpt(Workload):
    batch: int
    layers: int
    width: int
    heads: int
    context: int
    vocabulary: int
    #: Whether the logits come from the table of tokens, as in GPT-2, or from a layer of their own.
    tied: bool = False

    def model(self, lib):
        nn, width, heads, tied = lib.nn, self.width, self.heads, self.tied
        attend = nn.functional.scaled_dot_product_attention

        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm1 = nn.LayerNorm(width)
                self.qkv = nn.Linear(width, 3 * width)
                self.project = nn.Linear(width, width)
                self.norm2 = nn.LayerNorm(width)
                self.up = nn.Linear(width, 4 * width)
                self.gelu = nn.GELU(approximate="tanh")
                self.down = nn.Linear(4 * width, width)

            def forward(self, x):
                batch, length, _ = x.shape
                q, k, v = (
                    part.view(batch, length, heads, -1).transpose(1, 2)
                    for part in self.qkv(self.norm1(x)).split(width, dim=2)
                )
                attended = attend(q, k, v, is_causal=True).transpose(1, 2)
                x = x + self.project(attended.reshape(batch, length, width))
                return x + self.down(self.gelu(self.up(self.norm2(x))))

        class Transformer(nn.Module):
            def __init__(self, layers, context, vocabulary):
                super().__init__()
                self.tokens = nn.Embedding(vocabulary, width)
                self.positions = nn.Embedding(context, width)
                self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
                self.norm = nn.LayerNorm(width)
                self.head = nn.Linear(width, vocabulary, bias=not tied)
                if tied:
                    self.head.weight = self.tokens.weight

            def forward(self, tokens):
                places = lib.arange(tokens.shape[1], device=tokens.device)
                x = self.tokens(tokens) + self.positions(places)
                return self.head(self.norm(self.blocks(x)))

        return Transformer(self.layers, self.context, self.vocabulary)

    def loss(self, lib, model, x, y):
        return lib.nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())

    def sample(self, rng):
        return tuple(rng.integers(self.vocabulary, size=(2, self.batch, self.context)))

    def flops(self):
        # Attention is two products, of which the causal mask leaves half.
        layer = 12 * self.width**2 + self.context * self.width
        return 6 * self.batch * self.context * (self.layers * layer + self.width * self.vocabulary)

    def resized(self, rng):
        heads, head_size = int(rng.integers(2, 7)), 4 * int(rng.integers(4, 17))
        return replace(
            self,
            batch=_odd_batch(rng, self.batch),
            width=heads * head_size,
            heads=heads,
            context=_near(rng, self.context),
            vocabulary=_near(rng, self.vocabulary),
        )


@dataclass(frozen=True)
class Lstm(Workload):
    batch: int
    steps: int
    inputs: int
    hidden: int
    classes: int = 10

    def model(self, lib):
        nn = lib.nn

        class Classifier(nn.Module):
            def __init__(self, inputs, hidden, classes):
                super().__init__()
                self.lstm = nn.LSTM(inputs, hidden, batch_first=True)
                self.head = nn.Linear(hidden, classes)

            def forward(self, x):
                states, _ = self.lstm(x)
                return self.head(states[:, -1])

        return Classifier(self.inputs, self.hidden, self.classes)

    def sample(self, rng):
        x = rng.normal(size=(self.batch, self.steps, self.inputs))
        return x, rng.integers(self.classes, size=self.batch)

    def flops(self):
        step = 4 * self.hidden * (2 * self.inputs + 3 * self.hidden)
        return 2 * self.batch * (self.steps * step + 3 * self.hidden * self.classes)

    def resized(self, rng):
        sizes = (_near(rng, size) for size in (self.steps, self.inputs, self.hidden))
        return Lstm(_odd_batch(rng, self.batch), *sizes)


@dataclass(frozen=True)
class Pinn(Workload):
    """The mean square of Burgers' residual, `u_t + u u_x - VISCOSITY u_xx`, at points `(x, t)`."""

    batch: int
    widths: tuple[int, ...]

    def model(self, lib):
        return _dense(lib, self.widths, lib.nn.Tanh)

    def loss(self, lib, model, points):
        points = points.detach().requires_grad_()
        u = model(points)[:, 0]
        (first,) = lib.autograd.grad(u.sum(), points, create_graph=True)
        u_x, u_t = first[:, 0], first[:, 1]
        (second,) = lib.autograd.grad(u_x.sum(), points, create_graph=True)
        return (u_t + u * u_x - VISCOSITY * second[:, 0]).square().mean()

    def sample(self, rng):
        return (rng.uniform((-1, 0), (1, 1), size=(self.batch, 2)),)

    def flops(self):
        # The residual takes four passes through the layers, and each is differentiated twice.
        return 2 * self.batch * 12 * _weights_in(self.widths)

    def resized(self, rng):
        hidden = (_near(rng, self.widths[1]),) * (len(self.widths) - 2)
        return Pinn(_odd_batch(rng, self.batch), (2, *hidden, 1))


WORKLOADS = {
    "tiny": Mlp(batch=32, widths=(8, 16, 4)),
    "mlp": Mlp(batch=128, widths=(784, 256, 256, 10), classify=True),
    "wide": Mlp(batch=512, widths=(1024, 2048, 2048, 1024)),
    "cnn": Cnn(batch=64, side=28, channels=(1, 32, 64)),
    "gpt": Gpt(batch=12, layers=4, width=128, heads=4, context=64, vocabulary=65),
    "lstm": Lstm(batch=32, steps=50, inputs=32, hidden=128),
    "pinn": Pinn(batch=1024, widths=(2, 64, 64, 64, 1)),
}
#: Published architectures at their real widths. A step takes long, so they run only when named.
LARGE_WORKLOADS = {
    "resnet18": ResNet(batch=16, side=112, channels=(64, 128, 256, 512), classes=1000),
    "distilgpt2": Gpt(4, layers=6, width=768, heads=12, context=128, vocabulary=50257, tied=True),
}
ALL_WORKLOADS = WORKLOADS | LARGE_WORKLOADS


def workload_named(name, seed=None):
    """The workload at its fixed sizes, or at those that `seed` draws."""
    if seed is None:
        return ALL_WORKLOADS[name]
    return ALL_WORKLOADS[name].resized(np.random.default_rng([seed, zlib.crc32(name.encode())]))
