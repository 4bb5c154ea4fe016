"""Compiled kernels, kept on disk between runs."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs


def cache_directory() -> Path:
    return Path(os.environ.get("TREADLE_CACHE_DIR") or platformdirs.user_cache_dir("treadle"))


def cached(recipe: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, which depends on `recipe` alone.

    Damaged machine code crashes or gives wrong answers, so each file starts with a checksum. One
    that is damaged, half written or cannot be written costs only another build.
    """
    key = hashlib.sha256(recipe.encode()).digest()
    path = cache_directory() / f"{key.hex()}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        checksum, image = stored[: len(key)], stored[len(key) :]
        if checksum == hashlib.sha256(key + image).digest():
            return image
    image = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(key + image).digest() + image)
    return image
