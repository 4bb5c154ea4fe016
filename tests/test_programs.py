"""Ordinary programs train as in PyTorch, through each interface."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.programs import INTERFACES
from benchmarks.programs_models import SMALL

SIZES = {
    "tabular": {"batch": 12, "categories": (2, 7, 30), "hidden": (10,), "dropout": 0},
    "unet": {"batch": 2, "side": 8, "channels": (8, 16)},
    "tagger": {"batch": 5, "longest": 7, "words": 30, "width": 6, "hidden": 4, "dropout": 0},
}


@pytest.mark.parametrize("name", SMALL)
def test_every_interface_follows_the_trajectory_of_pytorch(name):
    program, losses = replace(SMALL[name], **SIZES[name]), {}
    for interface, make in INTERFACES.items():
        step, batches = make(program, "float32")
        losses[interface] = [step(*batch) for batch in batches * 2]
        np.testing.assert_allclose(losses[interface], losses["PyTorch"], 1e-4, err_msg=interface)
