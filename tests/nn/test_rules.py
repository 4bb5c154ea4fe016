"""Hand-written derivative rules against what the tape makes of the same forward pass."""

import pytest

import treadle as td
import treadle.nn.functional as F
from tests.nn.twins import randn, to_treadle
from tests.ops.harness import assert_same


def standardized(x, *dims):
    return (x - x.mean(dims, keepdim=True)) / (
        x.var(dims, correction=0, keepdim=True) + 1e-5
    ).sqrt()


TARGET = [0, 3, 3, 1]
RULES = {
    "layer_norm": (
        lambda x, w: F.layer_norm(x, [6], w, w * w),
        lambda x, w: standardized(x, 1) * w + w * w,
    ),
    "batch_norm": (
        lambda x, w: F.batch_norm(x, None, None, w, w * w, training=True),
        lambda x, w: standardized(x, 0) * w + w * w,
    ),
    "group_norm": (
        lambda x, w: F.group_norm(x, 2, w),
        lambda x, w: standardized(x.view(4, 2, 3), 2).view(4, 6) * w,
    ),
    "rms_norm": (
        lambda x, w: F.rms_norm(x, [6], w, 0.1),
        lambda x, w: x / (x.square().mean(1, keepdim=True) + 0.1).sqrt() * w,
    ),
    "cross_entropy": (
        lambda x, w: F.cross_entropy(x * w, td.tensor(TARGET)),
        lambda x, w: ((x * w).exp().sum(1).log() - (x * w)[range(4), TARGET]).mean(),
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_equals_that_of_the_composition_to_third_order(name):
    inputs = to_treadle([randn(4, 6), randn(6)])

    def derivatives(function):
        found = [function(*inputs)]
        for _ in range(3):
            loss = sum(y.sin().mean() for y in found[-2:])
            found += td.autograd.grad(loss, inputs, create_graph=True)
        return found

    assert_same(*map(derivatives, RULES[name]), summed=True)
