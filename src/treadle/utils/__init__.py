"""Data loading and recomputation."""

from treadle.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
