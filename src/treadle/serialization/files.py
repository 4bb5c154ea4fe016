"""`save` and `load`: the structure, a format version and a checksum, in a container."""

from __future__ import annotations

__lazy_modules__ = ["treadle.serialization.pytorch", "treadle.serialization.shards"]

import io
import json
import os
import zlib
from collections.abc import Mapping
from typing import IO, Any

import treadle.serialization.pytorch as pytorch
import treadle.serialization.shards as shards
from treadle.backends.base import Device
from treadle.core.tensor import Tensor
from treadle.ir.types import Array
from treadle.serialization import container
from treadle.serialization.atomic import replacing
from treadle.serialization.errors import LoadError, damaged, naming
from treadle.serialization.structure import Decoder, Encoder, Place

FORMAT_VERSION = 2

_VERSION, _STRUCTURE, _CHECKSUM = _KEYS = "treadle.version", "treadle.structure", "treadle.checksum"

type File = str | os.PathLike[str] | IO[bytes]
type MapLocation = str | Device | Mapping[str, str | Device] | Place | None


def save(obj: Any, f: File) -> None:
    """Write nested dicts and lists of tensors, NumPy arrays and plain values as safetensors.

    A path is replaced atomically: after a crash it holds the old content or the new. An open
    binary file is written from its position on.
    """
    encoder = Encoder()
    structure = encoder.encode(obj)
    metadata = {
        _VERSION: str(FORMAT_VERSION),
        _STRUCTURE: structure,
        _CHECKSUM: _checksum(structure, encoder.arrays),
    }
    parts = container.lay_out(encoder.arrays, metadata)
    if isinstance(f, str | os.PathLike):
        with replacing(f, sum(part.nbytes for part in parts)) as file:
            container.write(file, parts)
    else:
        _require_binary("save", f, "write")
        container.write(f, parts)


def load(
    f: File,
    map_location: MapLocation = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
) -> Any:
    """Read what `save` or `torch.save` wrote, any safetensors file, or an index of shards.

    Args:
        map_location: where tensors go: a device, a dict from saved devices to new ones, or a
            function of the tensor on the CPU and the saved device. By default, where they were.
        weights_only: either value is met, because no file can run code.
        mmap: has no effect.

    Raises:
        LoadError: the file is truncated, damaged, from a newer Treadle, or names a class or
            a function that is not among those of plain data.
    """
    place = _placement(map_location)
    if isinstance(f, str | os.PathLike):
        return _load_path(f, place)
    _require_binary("load", f, "readinto")
    with naming("load", getattr(f, "name", "the file")):
        return _read(f, place, size=None)


def _load_path(path: str | os.PathLike[str], place: Place, is_shard: bool = False) -> Any:
    with naming("has a shard that fails" if is_shard else "load", path), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size if file.seekable() else None
        return _read(file, place, size, is_shard)


def _require_binary(operation: str, f: Any, method: str) -> None:
    if isinstance(f, io.TextIOBase) or not hasattr(f, method):
        raise TypeError(
            f"{operation}: expected a path or a file opened in binary mode, but got "
            f"{type(f).__name__}."
        )


def _placement(map_location: MapLocation) -> Place:
    if isinstance(map_location, str | Device):
        device = Device(map_location)
        return lambda tensor, saved: tensor.to(device)
    if map_location is None or isinstance(map_location, Mapping):
        moves = map_location or {}
        return lambda tensor, saved: tensor.to(moves.get(saved, saved))
    if not callable(map_location):
        raise TypeError(
            "load: expected a device, a dict or a function as map_location, but got "
            f"{map_location!r}."
        )

    def place(tensor: Tensor, saved: str) -> Tensor:
        moved: Tensor | None = map_location(tensor, saved)
        return tensor.to(saved) if moved is None else moved

    return place


def _read(file: IO[bytes], place: Place, size: int | None, is_shard: bool = False) -> Any:
    start = container.read_start(file)
    if not container.is_safetensors(start):
        if start.startswith(pytorch.STARTS):
            return pytorch.read(file, start, place)
        if shards.is_json(start) and not is_shard:
            return shards.read(file, start, lambda path: _load_path(path, place, is_shard=True))
    metadata, entries = container.read_header(file, start)
    is_ours = any(key in metadata for key in _KEYS)
    if is_ours:
        _check_version(metadata)
    if size is not None:
        container.check_size(entries, size - file.tell())
    arrays = {entry.name: container.read_array(file, entry) for entry in entries}
    if is_ours and _checksum(metadata[_STRUCTURE], arrays) != metadata[_CHECKSUM]:
        raise damaged("its content does not match its checksum")
    decoder = Decoder(arrays, place)
    if not is_ours:
        return {name: decoder.tensor(name) for name in sorted(arrays)}
    return decoder.decode(metadata[_STRUCTURE])


def _check_version(metadata: Mapping[str, str]) -> None:
    version = metadata.get(_VERSION, "")
    if version.isdecimal() and float(version) > FORMAT_VERSION:
        raise LoadError(
            f"was written by a newer Treadle: its format version is {version}, and this one reads "
            f"up to {FORMAT_VERSION}. Upgrade Treadle."
        )
    if version not in ("1", "2") or not all(key in metadata for key in _KEYS):
        raise damaged("its format version, structure or checksum is missing")


def _checksum(structure: str, arrays: Mapping[str, Array]) -> str:
    """CRC-32 of the structure, then of each array's description and bytes, in order of name."""
    crc = zlib.crc32(structure.encode(errors="replace"))
    for name, array in sorted(arrays.items()):
        description = json.dumps([name, container.CODES[array.dtype], array.shape])
        crc = zlib.crc32(container.bytes_of(array), zlib.crc32(description.encode(), crc))
    return f"{crc:08x}"
