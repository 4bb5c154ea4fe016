"""Three programs as a PyTorch user writes them, each against `lib`: `treadle` or `torch`.

A program has `model(lib)`, `loss(lib, model, *batch)` and `batches(float_type)`, like a workload.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

PAD = 0
IGNORED = -100


class Program:
    def batches(self, float_type, count=4):
        rng = np.random.default_rng(0)
        return [self.sample(rng, float_type) for _ in range(count)]


@dataclass(frozen=True)
class Tabular(Program):
    """Click prediction: an embedding for each column, their pairwise products, and an MLP."""

    batch: int = 256
    categories: tuple[int, ...] = (2, 7, 12, 31, 50, 200, 1000, 5000)
    numbers: int = 13
    width: int = 16
    hidden: tuple[int, ...] = (200, 100)
    dropout: float = 0.1

    def larger(self):
        categories = tuple(10 * count for count in self.categories)
        return replace(self, batch=1024, categories=categories, hidden=(400, 200))

    def model(self, lib):
        nn, sizes = lib.nn, self

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.tables = nn.ModuleList(nn.Embedding(n, sizes.width) for n in sizes.categories)
                self.norm = nn.BatchNorm1d(sizes.numbers)
                columns = len(sizes.categories)
                self.register_buffer("pairs", lib.triu_indices(columns, columns, offset=1))
                features = columns * sizes.width + self.pairs.shape[1] + sizes.numbers
                layers = []
                for inputs, outputs in pairwise((features, *sizes.hidden)):
                    layers += [nn.Linear(inputs, outputs), nn.PReLU(), nn.BatchNorm1d(outputs)]
                    layers.append(nn.Dropout(sizes.dropout))
                self.mlp = nn.Sequential(*layers, nn.Linear(sizes.hidden[-1], 1))

            def forward(self, categories, numbers):
                vectors = [table(categories[:, i]) for i, table in enumerate(self.tables)]
                vectors = lib.stack(vectors, dim=1)
                products = lib.bmm(vectors, vectors.transpose(1, 2))
                products = products[:, self.pairs[0], self.pairs[1]]
                x = lib.cat([vectors.flatten(1), products, self.norm(numbers.log1p())], dim=1)
                return self.mlp(x).squeeze(-1)

        return Model()

    def loss(self, lib, model, categories, numbers, clicked):
        logits = model(categories, numbers)
        return lib.nn.functional.binary_cross_entropy_with_logits(logits, clicked)

    def sample(self, rng, float_type):
        categories = rng.integers(self.categories, size=(self.batch, len(self.categories)))
        numbers = rng.exponential(10, (self.batch, self.numbers))
        clicked = rng.random(self.batch) < 0.25
        return categories, numbers.astype(float_type), clicked.astype(float_type)


@dataclass(frozen=True)
class UNet(Program):
    """Segmentation, with GroupNorm, transposed convolutions and a Dice loss."""

    batch: int = 8
    side: int = 32
    channels: tuple[int, ...] = (16, 32, 64)
    classes: int = 3

    def larger(self):
        return replace(self, side=64, channels=(24, 48, 96, 192))

    def model(self, lib):
        nn, sizes = lib.nn, self

        def block(inputs, outputs):
            layers = []
            for width in (inputs, outputs):
                layers.append(nn.Conv2d(width, outputs, 3, padding=1, bias=False))
                layers += [nn.GroupNorm(8, outputs), nn.SiLU(inplace=True)]
            return nn.Sequential(*layers)

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.down = nn.ModuleList(block(*pair) for pair in pairwise((3, *sizes.channels)))
                rising = list(pairwise(reversed(sizes.channels)))
                self.up = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, stride=2) for pair in rising)
                self.merge = nn.ModuleList(block(2 * outputs, outputs) for _, outputs in rising)
                self.head = nn.Conv2d(sizes.channels[0], sizes.classes, 1)

            def forward(self, x):
                skips = []
                for layer in self.down[:-1]:
                    skips.append(layer(x))
                    x = nn.functional.max_pool2d(skips[-1], 2)
                x = self.down[-1](x)
                for up, merge in zip(self.up, self.merge, strict=True):
                    x = merge(lib.cat([skips.pop(), up(x)], dim=1))
                return self.head(x)

        return Model()

    def loss(self, lib, model, images, masks):
        functional, logits = lib.nn.functional, model(images)
        predicted = logits.softmax(dim=1)
        true = functional.one_hot(masks, self.classes).permute(0, 3, 1, 2).to(logits.dtype)
        overlap, total = (predicted * true).sum((2, 3)), (predicted + true).sum((2, 3))
        dice = ((2 * overlap + 1) / (total + 1)).mean()
        return functional.cross_entropy(logits, masks) + 1 - dice

    def sample(self, rng, float_type):
        images = rng.normal(size=(self.batch, 3, self.side, self.side))
        return images.astype(float_type), images.argmax(1) % self.classes


@dataclass(frozen=True)
class Tagger(Program):
    """A tag for each word of sentences of different lengths, by a packed bidirectional LSTM."""

    batch: int = 32
    longest: int = 40
    words: int = 5000
    width: int = 64
    hidden: int = 64
    tags: int = 17
    dropout: float = 0.1

    def larger(self):
        return replace(self, batch=64, longest=60, words=20000, width=128, hidden=128)

    def model(self, lib):
        nn, rnn, sizes = lib.nn, lib.nn.utils.rnn, self

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed = nn.Embedding(sizes.words, sizes.width, padding_idx=PAD)
                options = {"batch_first": True, "bidirectional": True, "dropout": sizes.dropout}
                self.lstm = nn.LSTM(sizes.width, sizes.hidden, num_layers=2, **options)
                self.head = nn.Linear(2 * sizes.hidden, sizes.tags)

            def forward(self, words, lengths):
                packed = rnn.pack_padded_sequence(
                    self.embed(words), lengths, batch_first=True, enforce_sorted=False
                )
                hidden, _ = rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
                return self.head(hidden)

        return Model()

    def loss(self, lib, model, words, lengths, tags):
        logits = model(words, lengths)
        return lib.nn.functional.cross_entropy(logits.transpose(1, 2), tags, ignore_index=IGNORED)

    def sample(self, rng, float_type):
        """Lengths are uniform from 3 on, so nearly half of the batch is padding."""
        lengths = rng.integers(3, self.longest, self.batch)
        lengths[rng.integers(self.batch)] = self.longest
        inside = np.arange(self.longest) < lengths[:, None]
        words = rng.integers(1, self.words, inside.shape)
        return np.where(inside, words, PAD), lengths, np.where(inside, words % self.tags, IGNORED)


SMALL = {"tabular": Tabular(), "unet": UNet(), "tagger": Tagger()}
PROGRAMS = SMALL | {f"{name}-large": program.larger() for name, program in SMALL.items()}
