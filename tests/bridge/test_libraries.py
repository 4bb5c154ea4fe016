"""Models from the libraries that people use follow PyTorch's losses and weights."""

import warnings

import pytest

import treadle as td
from benchmarks.bridge_models import JOBS
from tests.bridge.support import ENTRIES, Twins, captured
from treadle.bridge import FallbackWarning


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("name", JOBS)
def test_a_library_model_trains_as_in_pytorch(name, entry):
    job = JOBS[name](tiny=True)
    twins = Twins(entry, job.model, job.loss)
    if name == "ode":  # its solver looks at the values of its times
        warnings.simplefilter("ignore", FallbackWarning)
    for _ in range(3):
        with td.profiler.counters() as counts:
            twins.step(*job.batch())
    assert counts.launches > 0 and counts.traces == 0
    assert name == "ode" or counts.launches == (1 if entry is captured else 2)
