"""Five jobs whose shapes change at every step, each written once for Treadle and PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.runners import LEARNING_RATE, initialise

VOCABULARY = 1000


class Job(NamedTuple):
    #: From a library to a model and the function of a batch that gives its loss.
    make: Callable
    #: From a random generator to the NumPy arrays of one batch.
    draw: Callable
    #: So many take PyTorch 10 to 20 seconds on two cores.
    steps: int

    def start(self, lib, capture):
        """The function from a batch to its loss, which also updates the model."""
        model, loss_fn = self.make(lib)
        initialise(lib, model)
        optimizer = lib.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
        if capture:
            train = lib.capture_step(loss_fn, optimizer)
            return lambda *batch: train(*batch).loss.item()

        def step(*batch):
            optimizer.zero_grad()
            loss = loss_fn(*batch)
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    def batches(self, lib, count):
        rng = np.random.default_rng(0)
        return [tuple(map(lib.from_numpy, self.draw(rng))) for _ in range(count)]

    def run(self, lib, step, batches):
        return [step(*batch) for batch in batches]


class Generation(Job):
    """The context grows by the token that was just chosen, from a prompt of 8 up to 256."""

    def start(self, lib, capture):
        model, next_token = self.make(lib)
        initialise(lib, model.eval())
        next_token = lib.capture(next_token) if capture else next_token
        return lib.no_grad()(lambda tokens: next_token(tokens).item())

    def run(self, lib, step, batches):
        chosen, tokens = [], None
        for (prompt,) in batches:
            if tokens is None or tokens.size(1) == 256:
                tokens = prompt[:, :8].clone()
            chosen.append(step(tokens))
            tokens = lib.cat([tokens, lib.tensor([chosen[-1:]])], dim=1)
        return chosen


def _sentences(rng, count, longest):
    """Tokens, padded with zeros to the longest sentence of the batch."""
    length = rng.integers(8, longest + 1)
    lengths = np.r_[length, rng.integers(length // 2, length + 1, count - 1)]
    return rng.integers(1, VOCABULARY, (count, length)) * (np.arange(length) < lengths[:, None])


def _transformer(lib, width, depth, longest):
    nn = lib.nn
    layer = nn.TransformerEncoderLayer(
        width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
    )
    return nn.ModuleList(
        [
            nn.Embedding(VOCABULARY, width),
            nn.Embedding(longest, width),
            nn.TransformerEncoder(layer, depth, nn.LayerNorm(width), enable_nested_tensor=False),
        ]
    )


def _text(lib):
    """A small BERT that classifies sentences."""
    words, places, encoder = model = _transformer(lib, 128, 2, 128)
    model.append(head := lib.nn.Linear(128, 4))

    def loss_fn(tokens, labels):
        x = words(tokens) + places(lib.arange(tokens.size(1)))
        x = encoder(x, src_key_padding_mask=tokens == 0)
        return lib.nn.functional.cross_entropy(head(x[:, 0]), labels)

    return model, loss_fn


def _draw_text(rng):
    return _sentences(rng, 16, 128), rng.integers(4, size=16)


def _graphs(lib):
    """A graph isomorphism network that predicts a number for each molecule."""
    nn = lib.nn

    def layer():
        return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64))

    atoms, head, *layers = model = nn.ModuleList(
        [nn.Embedding(32, 64), nn.Linear(64, 1), *(layer() for _ in range(4))]
    )

    def loss_fn(kinds, edges, molecule, targets):
        x, (source, target) = atoms(kinds), edges
        for update in layers:
            x = update(x.index_add(0, target, x[source])).relu()
        pooled = x.new_zeros(targets.shape[0], 64).index_add(0, molecule, x)
        return nn.functional.mse_loss(head(pooled).squeeze(1), targets)

    return model, loss_fn


def _draw_graphs(rng, count=32):
    sizes = rng.integers(10, 41, count)
    molecule = np.repeat(np.arange(count), sizes)
    owners = np.repeat(np.arange(count), sizes + rng.integers(0, 4, count))
    bonds = (np.cumsum(sizes) - sizes)[owners] + rng.integers(sizes[owners], size=(2, len(owners)))
    edges = np.concatenate([bonds, bonds[::-1]], axis=1)
    targets = rng.standard_normal(count, np.float32)
    return rng.integers(32, size=len(molecule)), edges, molecule, targets


def _images(lib):
    """A convolutional network that ends in global pooling."""
    nn = lib.nn

    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return convolution, nn.BatchNorm2d(outputs), nn.ReLU()

    model = nn.Sequential(
        *(*block(3, 16), nn.MaxPool2d(2), *block(16, 32), nn.MaxPool2d(2), *block(32, 64)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )
    return model, lambda x, labels: nn.functional.cross_entropy(model(x), labels)


def _draw_images(rng):
    height, width = rng.integers(32, 65, 2)
    return rng.standard_normal((16, 3, height, width), np.float32), rng.integers(10, size=16)


def _recurrent(lib):
    """A GRU that tags each word."""
    nn = lib.nn
    words, gru, head = model = nn.ModuleList(
        [nn.Embedding(VOCABULARY, 64), nn.GRU(64, 128, batch_first=True), nn.Linear(128, 12)]
    )

    def loss_fn(tokens, tags):
        scores = head(gru(words(tokens))[0])
        return nn.functional.cross_entropy(scores.flatten(0, 1), tags.flatten())

    return model, loss_fn


def _draw_recurrent(rng):
    tokens = _sentences(rng, 32, 100)
    return tokens, np.where(tokens == 0, -100, tokens % 12)


def _generation(lib):
    """A small GPT without a key-value cache, which gives the likeliest next token."""
    words, places, decoder = model = _transformer(lib, 128, 4, 256)

    def next_token(tokens):
        length = tokens.size(1)
        future = lib.ones(length, length, dtype=lib.bool).triu(1)
        x = decoder(words(tokens) + places.weight[:length], future, is_causal=True)
        return (x[0, -1] @ words.weight.T).argmax()

    return model, next_token


def _draw_context(rng):
    return (rng.integers(VOCABULARY, size=(1, rng.integers(8, 256))),)


JOBS = {
    "text": Job(_text, _draw_text, 400),
    "graphs": Job(_graphs, _draw_graphs, 3000),
    "images": Job(_images, _draw_images, 1000),
    "recurrent": Job(_recurrent, _draw_recurrent, 800),
    "generation": Generation(_generation, _draw_context, 3500),
}
