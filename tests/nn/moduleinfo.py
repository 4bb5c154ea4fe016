"""Run the samples of PyTorch's own table of modules, ModuleInfo, in both libraries.

    python -m tests.nn.moduleinfo [--samples N] [--captured N] [NAME ...]

Each module gets PyTorch's weights. Its results, the gradients of its inputs and parameters, and its
buffers afterwards are compared in float32, eagerly and captured, in training and in evaluation.
"""

import copy
import functools
from dataclasses import dataclass

import torch

import treadle as td
from tests.ops import opinfo
from tests.ops.opinfo import flat, mapped

#: The modules that do not pass, each with the reason.
LEFT_OUT = {}


@dataclass
class Sample:
    inputs: object
    training: bool

    def summary(self):
        made, called = self.inputs.constructor_input, self.inputs.forward_input
        text = mapped(_brief, (made.args, made.kwargs, called.args, called.kwargs))
        return f"{self.inputs.desc} {text} training={self.training}"


def _brief(x):
    return list(x.shape) if isinstance(x, torch.Tensor) else x


class Layer:
    """An entry of the table, with the face of one of OpInfo."""

    supports_autograd = True

    def __init__(self, info):
        self.info = info
        self.name = info.name

    def sample_inputs(self, device, dtype, requires_grad):
        for training in (True, False) if self.info.train_and_eval_differ else (True,):
            make = self.info.module_inputs_func
            for inputs in make(self.info, device, dtype, requires_grad, training):
                if inputs.forward_input is not None:
                    yield Sample(inputs, training)


@functools.cache
def modules():
    from torch.testing._internal.common_modules import module_db

    return {info.name: Layer(info) for info in module_db}


def _setting(x):
    """An argument of a constructor, for Treadle."""
    if isinstance(x, torch.nn.TransformerEncoderLayer):
        attention = x.self_attn
        return td.nn.TransformerEncoderLayer(
            *(attention.embed_dim, attention.num_heads, x.linear1.out_features, x.dropout.p),
            *(_setting(x.activation), x.norm1.eps, attention.batch_first, x.norm_first),
            bias=x.linear1.bias is not None,
        )
    if callable(x) and not isinstance(x, torch.nn.Module):
        return getattr(td.nn.functional, x.__name__)
    return opinfo.to_treadle(x)


def _results(library, module, arguments):
    args, kwargs = arguments
    call = module
    if isinstance(module, library.nn.CTCLoss):
        call = functools.partial(opinfo.through_log_softmax, module)
    outputs = [y for y in flat(call(*args, **kwargs)) if y is not None]
    given = [x for x in flat(arguments) if isinstance(x, library.Tensor)]
    leaves = [x for x in (*given, *module.parameters()) if x.requires_grad]
    grads = opinfo.gradients(library, outputs, leaves)
    return [y.detach().clone() for y in (*outputs, *grads, *module.buffers())]


def check_sample(layer, sample, captured):
    made, called = sample.inputs.constructor_input, sample.inputs.forward_input
    given = called.args, called.kwargs
    try:
        theirs = layer.info.module_cls(*made.args, **made.kwargs).train(sample.training)
        with torch.no_grad():  # a lazy layer makes its weights
            theirs(*mapped(opinfo.fresh, called.args), **called.kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return

    def from_pytorch(dtype):
        arguments = mapped(lambda x: opinfo.fresh(x, dtype), given)
        return _results(torch, copy.deepcopy(theirs).to(dtype), arguments)

    state = torch.get_rng_state()
    expected = from_pytorch(torch.float32)
    is_fixed = torch.equal(state, torch.get_rng_state())
    exact = (lambda: from_pytorch(torch.float64)) if is_fixed else None

    args, kwargs = mapped(_setting, (made.args, made.kwargs))
    ours = getattr(td.nn, layer.info.module_cls.__name__)(*args, **kwargs).train(sample.training)
    arguments = mapped(opinfo.to_treadle, given)
    program = functools.partial(_results, td, ours, arguments)
    for run in (lambda f: f, td.capture)[: 1 + captured]:
        ours.load_state_dict(mapped(opinfo.to_treadle, theirs.state_dict()))
        opinfo.compare(run(program)(), expected, exact)


if __name__ == "__main__":
    opinfo.main(modules, check_sample, LEFT_OUT, __doc__)
