"""The cache of eigenpairs: one safetensors file, written as a stream and read sample by sample.

docs/formats.md has the format.
"""

from __future__ import annotations

import json
import math
import os
import weakref
import zlib
from collections.abc import Iterable, Sequence
from typing import IO, Any, NamedTuple, Self, final

import numpy as np

from treadle import system
from treadle.backends.cpu import CPU
from treadle.core.errors import CaptureError, warn_user
from treadle.core.mode import mode
from treadle.core.tensor import Tensor, wrap
from treadle.flow.arguments import as_key, as_keys
from treadle.flow.settings import Settings, checked_settings
from treadle.ir import dtypes
from treadle.ir.types import Array, Shape, ShapeError
from treadle.ops.arguments import DeviceLike, as_backend
from treadle.serialization import container
from treadle.serialization.atomic import replacing
from treadle.serialization.errors import LoadError, damaged, naming
from treadle.serialization.parsing import as_sizes, parse_json

FORMAT_VERSION = 2

_VERSION, _CONTENTS, _CHECKSUM = (f"treadle.flow.{x}" for x in ("version", "contents", "checksum"))


class Eigenpairs(NamedTuple):
    #: `[B, r, d]`: orthonormal directions, and zeros where `L` is zero.
    V: Tensor
    #: `[B, r]`: the variance along each, largest first.
    L: Tensor


class Contents(NamedTuple):
    """What a cache was made from, which decides where everything in it lies."""

    settings: Settings
    fingerprint: str
    keys: dict[Shape, list[str]]

    def to_json(self) -> str:
        groups = [{"shape": shape, "keys": keys} for shape, keys in self.keys.items()]
        settings = self.settings._asdict()
        return json.dumps({"settings": settings, "fingerprint": self.fingerprint, "groups": groups})

    @staticmethod
    def from_json(text: str) -> Contents:
        fields = parse_json(text, max_depth=4)
        keys = {as_sizes(group["shape"]): group["keys"] for group in fields["groups"]}
        names = [name for group in keys.values() if type(group) is list for name in group]
        if len({x for x in names if type(x) is str}) != sum(map(len, keys.values())):
            raise ValueError("expected lists of distinct strings as keys")
        return Contents(checked_settings(**fields["settings"]), fields["fingerprint"], keys)

    def arrays(self) -> dict[str, tuple[np.dtype[Any], Shape]]:
        """The dtype and shape of each array, in the order of the file."""
        rank = self.settings.d_cdc
        arrays: dict[str, tuple[np.dtype[Any], Shape]] = {}
        for number, (shape, keys) in enumerate(self.keys.items()):
            arrays |= {
                f"{number}.V": (container.DTYPES["F32"], (len(keys), rank, math.prod(shape))),
                f"{number}.L": (container.DTYPES["F32"], (len(keys), rank)),
                f"{number}.checksums": (container.DTYPES["U32"], (len(keys),)),
            }
        return arrays


def _checksum(seed: int, key: str, vectors: Array, values: Array) -> int:
    """With the checksum of the contents as `seed`, a sample from another cache does not pass."""
    return zlib.crc32(vectors, zlib.crc32(values, zlib.crc32(json.dumps(key).encode(), seed)))


def _text_checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def write(
    path: str | os.PathLike[str],
    contents: Contents,
    groups: Iterable[Iterable[tuple[Array, Array]]],
) -> None:
    """Each of `groups` yields `V` and `L` in blocks: all of `V` is many times the data's size."""
    text = contents.to_json()
    seed = _text_checksum(text)
    metadata = {_VERSION: str(FORMAT_VERSION), _CONTENTS: text, _CHECKSUM: f"{seed:08x}"}
    stand_ins = {
        name: np.broadcast_to(np.zeros((), dtype), shape)
        for name, (dtype, shape) in contents.arrays().items()
    }
    parts = container.lay_out(stand_ins, metadata)
    with replacing(path, sum(part.nbytes for part in parts)) as file:
        container.write(file, parts[:1])
        for keys, group in zip(contents.keys.values(), groups, strict=True):
            _write_group(file, seed, keys, group)


def _write_group(
    file: IO[bytes], seed: int, keys: list[str], blocks: Iterable[tuple[Array, Array]]
) -> None:
    all_values: list[Array] = []
    checksums: list[int] = []
    for vectors, values in blocks:
        container.write(file, [vectors])
        all_values.append(values)
        names = keys[len(checksums) : len(checksums) + len(values)]
        checksums += [_checksum(seed, *x) for x in zip(names, vectors, values, strict=True)]
    container.write(file, [*all_values, np.array(checksums, np.uint32)])


def _read_contents(metadata: dict[str, str], entries: list[container.Entry]) -> Contents:
    if _VERSION not in metadata:
        raise LoadError("is damaged, or is not a cache that CDCPreprocessor wrote: no version.")
    if metadata[_VERSION] not in ("1", str(FORMAT_VERSION)):
        raise LoadError(
            f"has the format version {metadata[_VERSION]!r}, but this Treadle reads up to "
            f"{FORMAT_VERSION}. Compute the cache again."
        )
    text = metadata.get(_CONTENTS, "")
    if f"{_text_checksum(text):08x}" != metadata.get(_CHECKSUM):
        raise damaged("its settings and keys do not match their checksum")
    try:
        contents = Contents.from_json(text)
        expected = list(contents.arrays().items())
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise damaged(f"its settings and keys are not valid ({error})") from error
    if [(entry.name, (entry.dtype, entry.shape)) for entry in entries] != expected:
        raise damaged("its arrays do not fit its settings and keys")
    return contents


class _Place(NamedTuple):
    """Where a sample is: its shape, and its row in the three arrays of its group."""

    shape: Shape
    row: int
    entries: list[container.Entry]


@final
class GammaBDataset:
    """The cache that `CDCPreprocessor.compute_all` wrote. Only the header is read at once.

    The file stays open, so a cache that replaces it later does not disturb a run. Each sample is
    compared with its checksum when it is first read. Threads and forked workers may share it.
    """

    def __init__(self, gamma_b_path: str | os.PathLike[str], device: DeviceLike = "cpu") -> None:
        self.path = os.path.abspath(gamma_b_path)
        self.device = as_backend(device).device
        self._file = open(self.path, "rb")  # noqa: SIM115 - it lives as long as this object
        #: Closes the file now, which otherwise happens when the object goes.
        self.close = weakref.finalize(self, self._file.close)
        with naming("GammaBDataset", self.path):
            metadata, entries = container.read_header(self._file)
            self._start = self._file.tell()
            container.check_size(entries, os.fstat(self._file.fileno()).st_size - self._start)
            self.settings, self.fingerprint, keys = _read_contents(metadata, entries)
        self._seed = 0 if metadata[_VERSION] == "1" else _text_checksum(metadata[_CONTENTS])
        self._places: dict[str, _Place] = {}
        for number, (shape, names) in enumerate(keys.items()):
            arrays = entries[3 * number : 3 * number + 3]
            self._places |= {key: _Place(shape, row, arrays) for row, key in enumerate(names)}
        #: The samples that have matched their checksums since the file was last written to.
        self._verified: set[str] = set()
        self._written_at = self._time_of_writing()
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return GammaBDataset, (self.path, str(self.device)), (self.fingerprint, *self.settings)

    def __setstate__(self, origin: tuple[Any, ...]) -> None:
        if origin != (self.fingerprint, *self.settings):
            self.close()
            raise LoadError(
                f"GammaBDataset: {self.path} has been computed again, from other samples or "
                "settings, since this copy was pickled. Open it anew, or keep both caches."
            )

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, key: str | int) -> bool:
        return as_key("GammaBDataset", key) in self._places

    def get_shape(self, key: str | int) -> Shape:
        """The shape that the sample had when its geometry was estimated."""
        name = as_key("get_shape", key)
        if name not in self._places:
            raise KeyError(
                f"GammaBDataset: {self.path} has no sample with the key {name!r}. If the data has "
                "changed, compute the cache again."
            )
        return self._places[name].shape

    def eigenpairs(self, keys: Iterable[str | int] | Tensor) -> Eigenpairs:
        """`V [B, r, d]` and `L [B, r]` in float32, for samples of one shape with `d` elements."""
        names = as_keys("eigenpairs", keys)
        if not names:
            raise ValueError("eigenpairs: expected at least one key, but got none.")
        shape = self.get_shape(names[0])
        for key in names:
            if self.get_shape(key) != shape:
                raise ShapeError(
                    f"eigenpairs: expected samples of one shape, but {names[0]!r} has "
                    f"{list(shape)} and {key!r} has {list(self.get_shape(key))}."
                )
        return self._eigenpairs_for(names, shape, self.device)

    def _eigenpairs_for(self, keys: Sequence[str], shape: Shape, device: DeviceLike) -> Eigenpairs:
        """A sample that was cached with another shape gets zeros, and a warning the first time."""
        if mode.trace is not None:
            raise CaptureError.at(
                "A GammaBDataset reads its file, which a replay cannot do.",
                "Call its eigenpairs(keys) outside, and pass the result in for conditional_path.",
            )
        vectors = CPU.empty((len(keys), self.settings.d_cdc, math.prod(shape)), dtypes.float32)
        values = CPU.empty(vectors.shape[:2], dtypes.float32)
        if (written_at := self._time_of_writing()) != self._written_at:  # as by `cp`, in place
            self._verified, self._written_at = set(), written_at
        with naming("GammaBDataset", self.path):
            for i, key in enumerate(keys):
                if self.get_shape(key) == shape:
                    self._read_sample(key, vectors[i], values[i])
                else:
                    self._warn_once(key, shape)
                    vectors[i], values[i] = 0, 0
        return Eigenpairs(wrap(vectors, CPU).to(device), wrap(values, CPU).to(device))

    def _time_of_writing(self) -> int:
        return os.fstat(self._file.fileno()).st_mtime_ns

    def _read_sample(self, key: str, vectors: Array, values: Array) -> None:
        _, row, (all_vectors, all_values, checksums) = self._places[key]
        self._read_row(all_vectors, row, vectors)
        self._read_row(all_values, row, values)
        if key not in self._verified:
            checksum = np.empty(1, np.uint32)
            self._read_row(checksums, row, checksum)
            if checksum[0] != _checksum(self._seed, key, vectors, values):
                raise damaged(f"the eigenpairs of {key!r} do not match their checksum")
            self._verified.add(key)

    def _read_row(self, entry: container.Entry, row: int, out: Array) -> None:
        # A mapped file would crash the interpreter if it were cut short.
        offset = self._start + entry.start + row * out.nbytes
        if system.read_at(self._file, offset, out) != out.nbytes:
            raise LoadError("was truncated after it was opened.")

    def _warn_once(self, key: str, shape: Shape) -> None:
        if key not in self._warned:
            self._warned.add(key)
            message = (
                f"The sample {key!r} has the shape {list(shape)}, but {self.path} has it as "
                f"{list(self.get_shape(key))}. It keeps its Gaussian noise."
            )
            warn_user(message)
