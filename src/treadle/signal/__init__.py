"""Signal processing."""

from typing import TYPE_CHECKING

from treadle.core.missing import lacking as _lacking
from treadle.signal import windows

__all__ = ["windows"]

if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
