"""Each ATen operation that the bridge takes agrees with PyTorch on PyTorch's own samples."""

import pytest

from tests.bridge import samples


@pytest.mark.parametrize("name", samples.NAMES)
def test_values_writes_and_gradients_are_pytorchs(name):
    taken, refusals = samples.check(name, limit=2)
    assert taken, refusals or "no sample reaches it"
