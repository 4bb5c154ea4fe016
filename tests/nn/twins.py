"""Build a module in PyTorch and in Treadle, with the same weights, and compare the two."""

import numpy as np
import torch

import treadle as td
from tests.ops.harness import assert_same, run_compiled


def to_treadle(value):
    """`value` with Treadle tensors in place of PyTorch's, through dicts, lists and tuples."""
    if isinstance(value, torch.Tensor):
        return td.tensor(value.detach().numpy()).requires_grad_(value.requires_grad)
    if isinstance(value, dict):
        return {key: to_treadle(item) for key, item in value.items()}
    return type(value)(map(to_treadle, value)) if type(value) in (list, tuple) else value


def layer(name, *args, **kwargs):
    return lambda nn: getattr(nn, name)(*args, **kwargs)


def twins(build):
    """`build(nn)` for both libraries, in float64. Weights are shaken, so that none is 0 or 1."""
    torch.manual_seed(0)
    theirs, ours = build(torch.nn).double(), build(td.nn).double()
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(to_treadle(theirs.state_dict()))
    return ours, theirs


def randn(*shape):
    """A PyTorch tensor that needs a gradient, and has the same values for the same shape."""
    return torch.tensor(np.random.default_rng(shape).normal(size=shape), requires_grad=True)


def _results(library, module, args, kwargs):
    """The outputs, the gradients of all inputs and parameters, and the buffers afterwards."""
    outputs = module(*args, **kwargs)
    outputs = [y for y in (outputs if type(outputs) is tuple else [outputs]) if y is not None]
    inputs = [x for x in (*args, *module.parameters()) if x.requires_grad]
    grads = library.autograd.grad(sum(y.sin().sum() for y in outputs), inputs)
    return [*outputs, *grads, *module.buffers()]


def assert_calls_agree(ours, theirs, *args, **kwargs):
    """Treadle's eager and compiled calls both give what PyTorch's does."""
    expected = _results(torch, theirs, args, kwargs)
    converted = {id(x): to_treadle(x) for x in args}
    args, kwargs = [converted[id(x)] for x in args], to_treadle(kwargs)
    before = [buffer.clone() for buffer in ours.buffers()]
    assert_same(run_compiled(lambda: _results(td, ours, args, kwargs)), expected, "compiled")
    for buffer, values in zip(ours.buffers(), before, strict=True):
        buffer.copy_(values)
    assert_same(_results(td, ours, args, kwargs), expected, "eager")
