"""Train a net with two convolutions and pooling on Fashion-MNIST.

The data set's own table gives 0.916 for such a net. Progress is shown on a part of the training
images that is held out. The test images are used once, after the last epoch.
"""

import idx
from fashion_mlp import run

from treadle import nn


def stage(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.MaxPool2d(2),
        nn.ReLU(),
    )


def build_model():
    return nn.Sequential(
        stage(1, 32),
        stage(32, 64),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(64 * 7 * 7, 256),
        nn.ReLU(),
        nn.Linear(256, idx.CLASSES),
    )


def main(arguments=None):
    run(build_model, __doc__, 6, arguments)


if __name__ == "__main__":
    main()
