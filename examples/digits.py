"""Train on scikit-learn's 8x8 digits: with the ordinary loop, then with a captured step."""

import statistics
import time

from rich.progress import track
from sklearn.datasets import load_digits

import treadle as td
import treadle.nn.functional as F
from treadle import nn
from treadle.utils.data import DataLoader, TensorDataset, random_split

EPOCHS = 30


def build_model():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))


def train(dataset, captured):
    """The trained model, and the median time of one step."""
    td.manual_seed(0)
    model = build_model()
    optimizer = td.optim.AdamW(model.parameters(), lr=3e-3)

    def loss_fn(images, labels):
        return F.cross_entropy(model(images), labels)

    def eager_step(images, labels):
        optimizer.zero_grad()
        loss_fn(images, labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    # One line does all that eager_step does, as one native program.
    step = td.capture_step(loss_fn, optimizer, max_grad_norm=1.0) if captured else eager_step

    times = []
    loader = DataLoader(dataset, batch_size=32, shuffle=True)
    for _ in track(range(EPOCHS), "captured" if captured else "eager   "):
        for images, labels in loader:
            start = time.perf_counter()
            step(images, labels)
            times.append(time.perf_counter() - start)
    return model, statistics.median(times)


@td.no_grad()
def accuracy(model, dataset):
    images, labels = dataset[:]
    return (model.eval()(images).argmax(1) == labels).float().mean().item()


def main():
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(td.tensor(images / 16, dtype=td.float32), td.tensor(labels))
    training, test = random_split(digits, [0.8, 0.2], td.Generator().manual_seed(0))
    print(f"{len(training)} training and {len(test)} test images, {EPOCHS} epochs")

    times = []
    for captured in (False, True):
        model, seconds = train(training, captured)
        print(f"  test accuracy {accuracy(model, test):.1%}, {seconds * 1e6:.0f} us a step")
        times.append(seconds)
    print(f"The captured step is {times[0] / times[1]:.1f} times as fast as the eager one.")


if __name__ == "__main__":
    main()
