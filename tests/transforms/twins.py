"""Run one program, written over a library `T`, in Treadle and in PyTorch."""

import numpy as np
import torch

import treadle as td
from tests.ops.harness import assert_same
from treadle.capturing import trees


def inputs_of(library, shapes, tracked):
    rng = np.random.default_rng(0)
    return [library.tensor(rng.standard_normal(shape), requires_grad=tracked) for shape in shapes]


def with_gradients(library, program, order):
    """`program`'s tensors, followed by gradients of their squares up to `order`."""

    def run(*xs):
        results = last = list(trees.leaves(program(library, *xs)))
        for remaining in reversed(range(order)):
            loss = sum((y * y).sum() for y in last)
            last = library.autograd.grad(
                loss, xs, create_graph=remaining > 0, materialize_grads=True
            )
            results = [*results, *last]
        return [y.detach() for y in results]

    return run


def agree(program, *shapes, order=1, oracle=None):
    """`program(T, *tensors)` and its gradients are PyTorch's, eagerly and captured."""
    expected = with_gradients(torch, oracle or program, order)(*inputs_of(torch, shapes, order > 0))
    run, xs = with_gradients(td, program, order), inputs_of(td, shapes, order > 0)
    assert_same(run(*xs), expected, "the eager run", summed=True)
    assert_same(td.capture(run)(*xs), expected, "the captured run", summed=True)
