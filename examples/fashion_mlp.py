"""Train an MLP 784-256-128-100-10 on Fashion-MNIST.

The data set's own table gives 0.8833 for this model. Progress is shown on a part of the training
images that is held out. The test images are used once, after the last epoch.
"""

import argparse
import sys
import time

import idx

import treadle as td
import treadle.nn.functional as F
from treadle import nn
from treadle.utils.data import DataLoader, random_split


def build_model():
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 256),
        nn.ReLU(),
        nn.Linear(256, 128),
        nn.ReLU(),
        nn.Linear(128, 100),
        nn.ReLU(),
        nn.Linear(100, idx.CLASSES),
    )


@td.no_grad()
def accuracy(model, dataset):
    model.eval()
    batches = DataLoader(dataset, batch_size=1000)
    return sum((model(x).argmax(1) == y).sum().item() for x, y in batches) / len(dataset)


def train(model, training, validation, epochs):
    loader = DataLoader(training, batch_size=128, shuffle=True)
    optimizer = td.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.05)
    schedule = td.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))

    def loss_fn(images, labels):
        return F.cross_entropy(model(images), labels, label_smoothing=0.1)

    step = td.capture_step(loss_fn, optimizer, max_grad_norm=1.0)
    for epoch in range(1, epochs + 1):
        start, total = time.perf_counter(), 0.0
        model.train()
        for images, labels in loader:
            total += step(images, labels).loss.item()
            schedule.step()
        seconds = time.perf_counter() - start
        print(
            f"epoch {epoch:2}  {seconds:5.2f} s  loss {total / len(loader):.4f}  "
            f"validation accuracy {accuracy(model, validation):.4f}",
            flush=True,
        )


def run(build_model, description, epochs, arguments):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", nargs="?", default=idx.DEBIAN_FOLDER, help="of the IDX files")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    if args.epochs < 1:
        parser.error(f"expected at least one epoch, but got {args.epochs}")
    try:
        labelled, test = idx.load(args.folder, "train"), idx.load(args.folder, "t10k")
    except idx.DataError as error:
        sys.exit(f"error: {error}")

    td.manual_seed(args.seed)
    training, validation = random_split(labelled, [0.95, 0.05])
    model = build_model()
    train(model, training, validation, args.epochs)
    print(f"test accuracy {accuracy(model, test):.4f}")


def main(arguments=None):
    run(build_model, __doc__, 20, arguments)


if __name__ == "__main__":
    main()
