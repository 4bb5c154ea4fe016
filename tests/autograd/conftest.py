import gc

import pytest

import treadle as td
from treadle.core.mode import using
from treadle.core.tensor import wrap
from treadle.core.trace import Trace


def _eagerly(function):
    return [x.detach() for x in function()]


def _traced(function):
    """Record `function`, then compile and run it, storing its writes."""
    trace = Trace("test")
    with using(trace=trace):
        graph = trace.finish(function())
    backend = td.zeros(())._storage.backend
    outputs, failure = backend.compile(graph).run(tuple(s.array for s in trace.inputs))
    if failure is not None:
        raise failure
    return [wrap(array, backend) for array in outputs]


@pytest.fixture(params=[_eagerly, _traced], ids=["eager", "traced"])
def run(request):
    """Calls a function without arguments that returns a list of tensors."""
    return request.param


@pytest.fixture
def no_collector():
    """Only reference counts free anything."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def _seeded():
    td.manual_seed(0)
