"""The settings that decide what geometry is estimated."""

from __future__ import annotations

import math
import numbers
from typing import NamedTuple

from treadle.flow.arguments import as_count


class Settings(NamedTuple):
    k_neighbors: int
    k_bandwidth: int
    d_cdc: int
    gamma: float


def checked_settings(k_neighbors: int, k_bandwidth: int, d_cdc: int, gamma: float) -> Settings:
    operation = "CDCPreprocessor"
    if not isinstance(gamma, numbers.Real):
        raise TypeError(f"{operation}: expected a number as gamma, but got {gamma!r}.")
    if not 0 <= float(gamma) < math.inf:
        raise ValueError(f"{operation}: expected a finite gamma >= 0, but got {gamma}.")
    return Settings(
        as_count(operation, "k_neighbors", k_neighbors, least=2),  # one point has no covariance
        as_count(operation, "k_bandwidth", k_bandwidth),
        as_count(operation, "d_cdc", d_cdc),
        float(gamma),
    )
