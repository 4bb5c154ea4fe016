"""The part of `torch.hub` that fetches published weights. It shares PyTorch's folder."""

from __future__ import annotations

__lazy_modules__ = ["urllib.parse", "urllib.request"]

import hashlib
import os
import re
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from treadle.serialization import load


def home() -> str:
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    return os.path.expanduser(os.environ.get("TORCH_HOME", os.path.join(caches, "torch")))


def get_dir() -> str:
    return os.path.join(home(), "hub")


def download_url_to_file(
    url: str, dst: str | os.PathLike[str], hash_prefix: str | None = None, progress: bool = True
) -> None:
    """`dst` appears only once it is whole, and its SHA-256 begins with `hash_prefix`."""
    with tempfile.TemporaryDirectory(dir=Path(dst).parent) as folder:
        partial = Path(folder, "download")
        urllib.request.urlretrieve(url, partial)  # which raises if the reply is cut short
        with partial.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if not digest.startswith(hash_prefix or ""):
            raise RuntimeError(f"Expected the SHA-256 {hash_prefix}... of {url}, but got {digest}.")
        partial.replace(dst)


def load_state_dict_from_url(
    url: str,
    model_dir: str | None = None,
    map_location: Any = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = False,
) -> Any:
    """With `check_hash`, a name such as "model-<start of the SHA-256>.pth" is held to that."""
    folder = Path(model_dir or Path(get_dir(), "checkpoints"))
    path = folder / (file_name or Path(urllib.parse.urlparse(url).path).name)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        found = re.search(r"-([0-9a-f]+)\.", path.name) if check_hash else None
        download_url_to_file(url, path, found[1] if found else None)
    return load(path, map_location=map_location)
