"""The safetensors container: a length, a JSON header, and the bytes of named arrays.

The safetensors package takes only paths and whole byte strings. This streams through any open file,
straight from and into the memory of tensors, and tells a short file from a damaged one.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from treadle.backends.cpu import CPU
from treadle.ir import dtypes
from treadle.ir.types import Array
from treadle.serialization.errors import LoadError, damaged, truncated
from treadle.serialization.parsing import as_sizes, parse_json

#: Other readers refuse a longer header.
MAX_HEADER_BYTES = 100_000_000
METADATA = "__metadata__"
#: A header needs three levels. Other writers may add fields of their own.
_HEADER_DEPTH = 16

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "C64": np.dtype("<c8"),
    "C128": np.dtype("<c16"),  # our own addition to safetensors
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


class Entry(NamedTuple):
    """Where an array lies, in bytes after the header."""

    start: int
    stop: int
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def bytes_of(array: Array) -> Array:
    """The elements in row-major order as uint8: a view of `array` if it is contiguous."""
    return array.ravel().view(np.uint8)


def lay_out(arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> list[Array]:
    """The parts of a file, in order: the header as an array of bytes, and then `arrays`."""
    # With the widest elements first, every array is aligned for readers that map the file.
    names = sorted(arrays, key=lambda name: -arrays[name].itemsize)
    entries: dict[str, Any] = {METADATA: metadata}
    start = 0
    for name in names:
        array = arrays[name]
        offsets = [start, start := start + array.nbytes]
        entries[name] = {"dtype": CODES[array.dtype], "shape": array.shape, "data_offsets": offsets}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    require_room(len(header))
    front = np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8)
    return [front, *(arrays[name] for name in names)]


def require_room(header_bytes: int) -> None:
    if header_bytes > MAX_HEADER_BYTES:
        raise ValueError(
            f"save: names and plain values may take {MAX_HEADER_BYTES:,} bytes, but these take at "
            f"least {header_bytes:,}. Stack long lists into tensors or arrays."
        )


def write(file: IO[bytes], parts: list[Array]) -> None:
    for part in parts:
        rest = memoryview(bytes_of(part))
        # An unbuffered file may take only some of it, and a home-made one may not say how much.
        while rest and (count := file.write(rest)) is not None:
            rest = rest[count:]


def _fill(file: Any, buffer: Any) -> int:
    """Read into `buffer` until it is full or the file ends. Return the number of bytes read."""
    view, filled = memoryview(buffer), 0
    while filled < len(view) and (count := file.readinto(view[filled:])):
        filled += count
    return filled


def read_bytes(file: IO[bytes], size: int) -> bytes:
    buffer = np.empty(size, np.uint8)
    return buffer[: _fill(file, buffer)].tobytes()


def read_start(file: IO[bytes]) -> bytes:
    """Enough of a file to tell its format by."""
    return read_bytes(file, 9)


def is_safetensors(start: bytes) -> bool:
    return start[8:] == b"{" and 2 <= int.from_bytes(start[:8], "little") <= MAX_HEADER_BYTES


def read_header(file: IO[bytes], start: bytes | None = None) -> tuple[dict[str, str], list[Entry]]:
    """The metadata, and the entries in the order in which their bytes follow."""
    start = read_start(file) if start is None else start
    if not is_safetensors(start):
        raise _not_safetensors(start)
    length = int.from_bytes(start[:8], "little")
    text = b"{" + read_bytes(file, length - 1)
    # JSON never holds a zero byte, so one shows that a wrong length has led into the data.
    if len(text) < length and b"\0" not in text:
        raise truncated("inside its header")
    try:
        header = parse_json(text.decode(), _HEADER_DEPTH)
        metadata = header.pop(METADATA, None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise TypeError("metadata must be strings")
        entries = [_entry(name, fields) for name, fields in header.items()]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise damaged("its header is not a valid list of tensors") from error
    entries.sort(key=lambda entry: (entry.start, entry.stop))
    position = 0
    for entry in entries:
        size = math.prod(entry.shape) * entry.dtype.itemsize
        if (entry.start, entry.stop) != (position, position := position + size):
            raise damaged(f"the place of {entry.name!r} does not fit its shape and its neighbours")
    return metadata, entries


def _entry(name: str, fields: dict[str, Any]) -> Entry:
    code, shape = fields["dtype"], as_sizes(fields["shape"])
    start, stop = as_sizes(fields["data_offsets"])
    if code not in DTYPES:
        raise LoadError(f"is damaged, or has a dtype that Treadle lacks: {name!r} is {code!r}.")
    return Entry(start, stop, name, DTYPES[code], shape)


def _not_safetensors(start: bytes) -> LoadError:
    if start == b"version h":
        return LoadError("is a Git LFS pointer, and not the file itself. Run `git lfs pull`.")
    if len(start) < 9:
        return truncated(f"after {len(start)} bytes")
    return LoadError(f"is damaged, or is not a safetensors file: it starts with {start!r}.")


def read_array(file: IO[bytes], entry: Entry) -> Array:
    """The array that comes next in `file`, in memory that suits a tensor."""
    try:
        memory = CPU.empty((entry.stop - entry.start,), dtypes.uint8)
        array = memory.view(entry.dtype).reshape(entry.shape)
    except (ValueError, OverflowError) as error:
        raise damaged(f"{entry.name!r} has the impossible shape {list(entry.shape)}") from error
    except MemoryError as error:  # A stream does not tell whether it has so many bytes.
        size = entry.stop - entry.start
        raise LoadError(
            f"is damaged, or does not fit in memory: {entry.name!r} takes {size:,} bytes."
        ) from error
    if _fill(file, memory) < memory.size:
        raise truncated(f"inside {entry.name!r}")
    return array


def check_size(entries: list[Entry], remaining: int) -> None:
    """Compare the header with the `remaining` bytes after it, before any memory is spent."""
    expected = entries[-1].stop if entries else 0
    if remaining < expected:
        raise truncated(f"{expected - remaining:,} bytes early")
    if remaining > expected:
        raise damaged(f"{remaining - expected:,} stray bytes follow its last tensor")
