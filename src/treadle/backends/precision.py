"""How exactly float32 matrices are multiplied."""

from __future__ import annotations

from types import SimpleNamespace

matmul = SimpleNamespace(precision="highest")
