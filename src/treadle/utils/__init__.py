"""Data loading, recomputation and logs."""

import importlib
from typing import TYPE_CHECKING

from treadle.core.missing import lacking as _lacking
from treadle.utils import checkpoint, data

__all__ = ["checkpoint", "data"]

if not TYPE_CHECKING:

    def __getattr__(name):
        """Load `tensorboard` on its first use, because it needs an extra."""
        if name == "tensorboard":
            return importlib.import_module("treadle.utils.tensorboard")
        return _lacking(__name__)(name)
