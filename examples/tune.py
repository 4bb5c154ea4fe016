"""Find a learning rate by training one model for each in a single step, and export the winner."""

import argparse
import copy
import time
from pathlib import Path

from onnx.reference import ReferenceEvaluator
from sklearn.datasets import load_digits

import treadle as td
import treadle.nn.functional as F
from treadle import func, nn

RATES = td.logspace(-5, 0, 16).tolist()


def build_model():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def losses_of(models, images, labels):
    """The loss of each model. Their weights are stacked, so each layer is one batched product."""
    weights = {
        name: td.stack([model.get_parameter(name) for model in models])
        for name, _ in models[0].named_parameters()
    }

    def loss(weights):
        return F.cross_entropy(func.functional_call(models[0], weights, images), labels)

    return td.vmap(loss)(weights)


def train(models, training, epochs):
    pairs = zip(models, RATES, strict=True)
    optimizer = td.optim.Adam([{"params": model.parameters(), "lr": rate} for model, rate in pairs])
    # Each model's gradient of the sum is that of its own loss.
    step = td.capture_step(lambda *batch: losses_of(models, *batch).sum(), optimizer)
    for _ in range(epochs):
        step.epoch(*training, batch_size=32, drop_last=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--out", type=Path, default="digits.onnx", help="for the winner")
    args = parser.parse_args(arguments)

    td.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = td.tensor(pixels / 16, dtype=td.float32), td.tensor(digits)
    parts = td.randperm(len(images)).split([len(images) - 600, 300, 300])
    training, validation, test = ((images[rows], labels[rows]) for rows in parts)

    first = build_model()
    models = [copy.deepcopy(first) for _ in RATES]
    start = time.perf_counter()
    train(models, training, args.epochs)
    print(f"{len(models)} models, {args.epochs} epochs, {time.perf_counter() - start:.1f} s")

    with td.no_grad():
        losses = losses_of(models, *validation)
    best = losses.argmin().item()
    for i, (rate, loss) in enumerate(zip(RATES, losses.tolist(), strict=True)):
        print(f"rate {rate:.1e}  validation loss {loss:.3f}{'  <- best' * (i == best)}")

    names = {"input_names": ["images"], "output_names": ["logits"]}
    td.onnx.export(models[best], images[:1], args.out, dynamic_axes={"images": {0: "n"}}, **names)
    (logits,) = ReferenceEvaluator(str(args.out)).run(None, {"images": test[0].numpy()})
    print(f"{args.out}: test accuracy {(logits.argmax(1) == test[1].numpy()).mean():.3f}")


if __name__ == "__main__":
    main()
