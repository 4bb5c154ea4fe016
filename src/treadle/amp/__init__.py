"""Mixed precision: `autocast` chooses dtypes, and `GradScaler` keeps float16 gradients in range."""

from typing import TYPE_CHECKING

from treadle.amp.autocasting import autocast, get_autocast_dtype, is_autocast_enabled
from treadle.amp.scaler import GradScaler
from treadle.core.missing import lacking as _lacking

__all__ = ["GradScaler", "autocast", "get_autocast_dtype", "is_autocast_enabled"]

if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
