"""Moved to `treadle.core.missing`."""

from treadle.core.missing import lacking as lacking
