"""Read a checkpoint that Hugging Face has cut into several files, by its JSON index."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from treadle.serialization import container
from treadle.serialization.errors import LoadError, damaged
from treadle.serialization.parsing import parse_json

_DEPTH = 16


def is_json(start: bytes) -> bool:
    return start.decode("utf-8-sig", "replace").lstrip().startswith("{") and b"\0" not in start


def read(file: IO[bytes], start: bytes, read_shard: Callable[[Path], Any]) -> dict[str, Any]:
    """The tensors of all shards, sorted by name. `start` has been read from `file`."""
    places = _weight_map(start + container.read_bytes(file, container.MAX_HEADER_BYTES))
    if not isinstance(path := getattr(file, "name", None), str | bytes):
        raise LoadError("is the index of a sharded checkpoint. Pass its path, to find the shards.")
    # Links are not followed here: in Hugging Face's cache each file is one, into another folder.
    folder = Path(os.fsdecode(path)).parent
    paths = {shard: _beside(folder, shard) for shard in dict.fromkeys(places.values())}
    shards = {path: read_shard(path) for path in dict.fromkeys(paths.values())}
    tensors: dict[str, Any] = {}
    for path, content in shards.items():
        if not isinstance(content, dict) or not all(type(name) is str for name in content):
            raise damaged(f"its shard {path.name!r} holds no dict of tensors")
        tensors |= content
    for name, shard in places.items():
        if name not in shards[paths[shard]]:
            raise damaged(f"its shard {shard!r} lacks {name!r}")
        tensors[name] = shards[paths[shard]][name]
    return dict(sorted(tensors.items()))


def _weight_map(text: bytes) -> dict[str, str]:
    try:
        places = parse_json(text.decode("utf-8-sig"), _DEPTH).get("weight_map")
    except ValueError as error:
        raise LoadError(f"is truncated, or is damaged JSON ({error}).") from error
    if not isinstance(places, dict) or not all(type(shard) is str for shard in places.values()):
        raise LoadError("is JSON, but not the index of a sharded checkpoint: it has no weight_map.")
    return places


def _beside(folder: Path, shard: str) -> Path:
    if Path(shard).anchor or ".." in Path(shard).parts:
        raise damaged(f"its shard {shard!r} lies outside of its folder")
    if not os.path.isfile(folder / shard):
        raise LoadError(f"needs its shard {shard!r}, which is not beside it.")
    return folder / shard
