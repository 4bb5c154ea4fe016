"""The settings that decide what geometry is estimated."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

from treadle.ops.arguments import as_int


class Settings(NamedTuple):
    k_neighbors: int
    k_bandwidth: int
    d_cdc: int
    gamma: float


def as_count(operation: str, name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool):
        raise TypeError(f"{operation}: {name}: expected an integer, but got {value}.")
    if (count := as_int(f"{operation}: {name}", value)) < least:
        raise ValueError(f"{operation}: expected {name} >= {least}, but got {count}.")
    return count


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
