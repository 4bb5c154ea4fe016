"""Run PyTorch's OpInfo samples through the bridge, one call at a time and without Dynamo.

`python -m tests.bridge.samples [NAME ...]` runs every sample, where the tests take a few of each.
"""

import functools
import os
import sys
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from treadle.bridge import aten, memory
from treadle.bridge.fallbacks import Fallbacks
from treadle.bridge.graph import Graph
from treadle.bridge.operations import DECOMPOSED, RULES
from treadle.bridge.translation import Translation

NAMES = sorted({*RULES, *DECOMPOSED})

#: The OpInfo that reaches an operation, where that has another name.
REACHED_BY = {
    "_log_softmax": "log_softmax",
    "_softmax": "softmax",
    "_to_copy": "double",
    "_unsafe_index": "__getitem__",
    "_unsafe_view": "view",
    "alias": "clone",
    "bernoulli_": "bernoulli",
    "convolution": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "cross_entropy_loss": "cross_entropy",
    "detach": "clone",
    "floor_divide_": "floor_divide",
    "im2col": "unfold",
    "grid_sampler": "grid_sample",
    "index": "__getitem__",
    "linalg_vector_norm": "linalg.vector_norm",
    "log_sigmoid": "logsigmoid",
    "nll_loss_nd": "nll_loss",
    "pow_": "pow",
    "uniform_": "uniform",
    "zero": "zero_",
    **dict.fromkeys([name[:-4] for name in RULES if name.startswith("upsample")], "interpolate"),
}


class Spy(TorchDispatchMode):
    """Notes the operations that a call runs, down to those that the bridge takes."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = aten.name_of(op)
        self.names |= {name, aten.plain_name(name)}
        if not {name, aten.plain_name(name)} & {*NAMES}:
            with self:
                if (result := op.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
        return op(*args, **kwargs or {})


class Case:
    """A call whose tensors are its only arguments."""

    def __init__(self, function, args, kwargs):
        self.function = function
        self.flat, self.spec = tree_flatten((args, kwargs))
        self.places = [i for i, x in enumerate(self.flat) if torch.is_tensor(x)]
        self.__name__ = "case"

    def tensors(self):
        originals = [self.flat[i] for i in self.places]
        return [x.detach().clone().requires_grad_(x.requires_grad) for x in originals]

    def __call__(self, *tensors):
        given = dict(zip(self.places, tensors, strict=True))
        flat = [given.get(i, x) for i, x in enumerate(self.flat)]
        args, kwargs = tree_unflatten(flat, self.spec)
        return tuple(filter(torch.is_tensor, tree_leaves(self.function(*args, **kwargs))))

    def reaches(self, name):
        try:
            with torch._C._AutoDispatchBelowADInplaceOrView(), Spy() as spy:
                self(*self.tensors())
        except (RuntimeError, TypeError, IndexError, ValueError):
            return False  # a form that the samples are bent into, and that PyTorch does not have
        return name in spy.names

    def translation(self, expected):
        fx, fake, tensors = torch.fx.Graph(), FakeTensorMode(), self.tensors()
        nodes = [fx.placeholder(f"x{i}") for i in self.places]
        nodes.append(fx.call_function(self, tuple(nodes)))
        examples = [fake.from_tensor(x.detach()) for x in (*tensors, *expected)]
        for node, example in zip(nodes[:-1], examples, strict=False):
            node.meta["example_value"] = example
        nodes[-1].meta["example_value"] = tuple(examples[len(tensors) :])
        fx.output(nodes[-1])
        with tracing(TracingContext(fake)):
            return Translation(GraphModule({}, fx), tensors)

    def check(self):
        """Compare values, writes and gradients. Returns why it stays with PyTorch, if it does."""
        theirs, ours = self.tensors(), self.tensors()
        expected = self(*theirs)
        translation = self.translation(expected)
        if translation.fallbacks:
            return translation.fallbacks[0].what
        found = Graph(translation, Fallbacks())(*ours)
        names = {aten.name_of(call.function) for call in translation.calls}
        if any(call.is_random for call in translation.calls) or any("empty" in n for n in names):
            assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
            return None
        assert_close((found, ours), (expected, theirs))
        assert_close(gradients(found, ours), gradients(expected, theirs))
        return None


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7, equal_nan=True)


def gradients(results, tensors):
    results = [x for x in results if x.requires_grad]
    tensors = [x for x in tensors if x.requires_grad]
    if not results:
        return [torch.zeros_like(x) for x in tensors]
    seeds = [torch.arange(x.numel()).view(x.shape).cos().to(x.dtype) for x in results]
    return torch.autograd.grad(results, tensors, seeds, materialize_grads=True)


def in_place(function):
    return lambda x, *args, **kwargs: function(x.clone(), *args, **kwargs)


def forms(name, info, sample):
    """The sample as it is, in place, and bent to the types of the overload."""
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    yield info.op, args, kwargs
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    if info.inplace_variant and info.supports_inplace_autograd and not sample.broadcasts_input:
        yield in_place(info.inplace_variant), args, kwargs
    if op._schema.is_mutable:
        yield in_place(op), args[:1], {}
    bent = []
    for x, formal in zip(args, op._schema.arguments, strict=False):
        if torch.is_tensor(x) and "Tensor" not in str(formal.type) and x.numel():
            x = x.flatten()[0].item()
        elif isinstance(x, int | float) and "Tensor" in str(formal.type):
            x = torch.tensor(x, dtype=getattr(sample.input, "dtype", None))
        bent.append(x)
    yield in_place(op) if op._schema.is_mutable else op, tuple(bent), kwargs


@functools.cache
def infos():
    found = {}
    for info in op_db:
        found.setdefault(info.name.removeprefix("nn.functional."), []).append(info)
    return found


def cases(name, limit):
    """Calls that reach the operation, spread over the samples of each OpInfo that has any."""
    packet = name.partition(".")[0]
    if name in WITHOUT_OPINFO:
        torch.manual_seed(0)
        yield from (Case(*call, {}) for call in WITHOUT_OPINFO[name]())
        return
    for info in (info for key in REACHED_BY.get(packet, packet).split() for info in infos()[key]):
        for dtype in (torch.float64, torch.int64):
            # Which of several equal integers `topk` takes is left open.
            if dtype not in info.supported_dtypes("cpu") or (name, dtype) == ("topk", torch.int64):
                continue
            tracks = dtype in info.supported_backward_dtypes("cpu") and dtype.is_floating_point
            samples = list(info.sample_inputs("cpu", dtype, requires_grad=tracks))
            # Neighbours are alike, so a prime stride takes the different ones first.
            order = sorted(range(len(samples)), key=lambda i: i * 7919 % 101)
            every = (Case(*form) for i in order for form in forms(name, info, samples[i]))
            wanted = limit if dtype.is_floating_point or limit is None else 1
            for count, case in enumerate((x for x in every if x.reaches(name)), 1):
                yield case
                if count == wanted:
                    break


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


#: Calls of the operations for which PyTorch has no samples that reach them.
WITHOUT_OPINFO = {
    "_assert_async.msg": lambda: [(torch._assert_async, (torch.tensor([True]), "it holds"))],
    "bernoulli.p": lambda: [(torch.bernoulli, (random(3).detach(), 0.5))],
    "affine_grid_generator": lambda: [
        (F.affine_grid, (random(2, 2, 3), (2, 1, 3, 4), corners)) for corners in (False, True)
    ],
    "col2im": lambda: [
        (torch.nn.functional.fold, (random(2, 8, 18), (5, 6), 2, (1, 2), 1, (2, 1)))
    ],
    "copy_": lambda: [
        (in_place(torch.Tensor.copy_), (random(2, 3), source))
        for source in (random(2, 3), random(3), torch.arange(3))
    ],
    "fill_.Tensor": lambda: [(in_place(torch.Tensor.fill_), (random(2, 3), random()))],
    "normal_": lambda: [(in_place(torch.Tensor.normal_), (random(3), 1.0, 2.0))],
    "rand": lambda: [(torch.rand, (2, 3))],
    "randperm": lambda: [(torch.randperm, (5,))],
    "_weight_norm_interface": lambda: [
        (torch._weight_norm, (random(4, 3, 2), random(4, 1, 1), 0)),
        (torch._weight_norm, (random(4, 3, 2), random(1, 1, 2), 2)),
    ],
}


def check(name, limit=None):
    """How many calls Treadle took, and why it left the others to PyTorch."""
    # A program for each sample would take minutes. Eager results may be views with any strides.
    convert = memory.from_array
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.dict(os.environ, TREADLE_CAPTURE="0"),
        mock.patch.object(memory, "from_array", lambda array: convert(array.copy("K"))),
    ):
        reasons = [case.check() for case in cases(name, limit)]
    return reasons.count(None), sorted({reason for reason in reasons if reason})


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        print(name, *check(name))
