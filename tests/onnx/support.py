"""Run exported models: in the reference evaluator, or in ONNX Runtime if ONNX_PYTHON is set.

That variable names a Python that has onnxruntime, which may be another than this one.
"""

import functools
import os
import pickle
import subprocess

import numpy as np
from onnx.reference import ReferenceEvaluator

import treadle as td
from treadle.capturing import trees

RUNTIME = os.environ.get("ONNX_PYTHON")
SERVER = """
import pickle, sys, onnxruntime
onnxruntime.set_default_logger_severity(4)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
while sys.stdin.buffer.peek():
    model, inputs = pickle.load(sys.stdin.buffer)
    try:
        answer = onnxruntime.InferenceSession(model, options).run(None, inputs)
    except Exception as error:
        answer = (IndexError if "requires" in str(error) else RuntimeError)(str(error))
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()
"""


@functools.cache
def server():
    command = [RUNTIME, "-I", "-c", SERVER]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def tensors(tree):
    return [x for x in trees.leaves(tree) if isinstance(x, td.Tensor)]


def run(proto, *args):
    pairs = zip(proto.graph.input, tensors(args), strict=True)
    inputs = {given.name: x.numpy() for given, x in pairs}
    if not RUNTIME:
        with np.errstate(all="ignore"):
            return ReferenceEvaluator(proto).run(None, inputs)
    pickle.dump((proto.SerializeToString(), inputs), server().stdin)
    server().stdin.flush()
    if isinstance(answer := pickle.load(server().stdout), Exception):
        raise answer
    return answer


def operators(proto):
    return {node.op_type for node in proto.graph.node}


def assert_agrees(proto, model, *args, tolerance=2e-5):
    with td.no_grad():
        expected = tensors(model(*args))
    for got, x in zip(run(proto, *args), expected, strict=True):
        np.testing.assert_allclose(got, x.numpy(), tolerance, tolerance, strict=True)


def export_and_check(model, example, *others, axes=("batch",), **options):
    """Export for `example`, with these leading `axes` dynamic, and compare on all arguments."""
    names = [f"input_{i}" for i in range(len(tensors(example)))]
    dynamic = {name: dict(enumerate(axes)) for name in names}
    for labels, x in zip(dynamic.values(), tensors(example), strict=True):
        for axis in [axis for axis in labels if axis >= x.ndim or not labels[axis]]:
            del labels[axis]
    proto = td.onnx.export(model, example, input_names=names, dynamic_axes=dynamic, **options)
    for args in example, *others:
        assert_agrees(proto, model, *args)
    return proto
