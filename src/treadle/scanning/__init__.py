"""Loops over time that are recorded once, and differentiated by a loop in the other direction."""

from treadle.scanning.function import scan

__all__ = ["scan"]
