"""Where compiled kernels are kept between runs."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def cache_directory() -> Path:
    return Path(os.environ.get("TREADLE_CACHE_DIR") or platformdirs.user_cache_dir("treadle"))
