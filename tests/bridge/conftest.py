import logging
import warnings

import pytest
import torch

from treadle.bridge import FallbackWarning

# Dynamo describes all that it does once this logger has a handler, and pytest gives it one.
logging.getLogger("torch.__trace").disabled = True


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    """Any fallback that a test does not expect fails it."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield
