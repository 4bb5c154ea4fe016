"""Run PyTorch's own models on Treadle. This is the only package that imports PyTorch.

Dynamo supplies graphs and guards. `translation` turns each graph into calls of ATen operations,
`segment` replays those on Treadle's operations over shared memory, and Treadle differentiates.
There are two entries: `backend` for `torch.compile`, and `step` for `capture_step`.
"""

from treadle.bridge.fallbacks import FallbackWarning

__all__ = ["FallbackWarning"]
