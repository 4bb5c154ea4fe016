"""Read MNIST or Fashion-MNIST from a folder of IDX files, plain or gzipped.

An IDX file is two zero bytes, a type byte, the number of dimensions, each size as a big-endian
32-bit integer, and then the values.
"""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

import treadle as td
from treadle.utils.data import TensorDataset

#: Where Debian's and Ubuntu's package dataset-fashion-mnist puts the files.
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
CLASSES = 10
_UNSIGNED_BYTES = b"\0\0\x08"


class DataError(Exception):
    """The folder does not hold the data set. The message says what is wrong with which file."""


def _find(folder, name):
    for path in (folder / name, folder / f"{name}.gz"):
        if path.is_file():
            return path
    raise DataError(
        f"There is no {name} or {name}.gz in {folder}. Get the four files from "
        "https://github.com/zalandoresearch/fashion-mnist, or with "
        "`apt install dataset-fashion-mnist`, and pass their folder."
    )


def _content(path):
    try:
        content = path.read_bytes()
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except EOFError:
        raise DataError(f"{path} is truncated: its compressed data ends early.") from None
    except (OSError, zlib.error) as error:
        raise DataError(f"{path} is damaged or cannot be read: {error}.") from None


def read(path, dimensions):
    """The uint8 array in an IDX file, which must have that many `dimensions`."""
    content, start = _content(path), 4 + 4 * dimensions
    magic = _UNSIGNED_BYTES + bytes([dimensions])
    if not magic.startswith(content[:4]):
        raise DataError(
            f"{path} is not an IDX file of {dimensions}-dimensional bytes: expected it to start "
            f"with {magic.hex(' ')}, but it starts with {content[:4].hex(' ')}."
        )
    if len(content) < start:
        raise DataError(f"{path} is truncated: it ends inside its header.")
    shape = struct.unpack_from(f">{dimensions}I", content, 4)
    expected, got = math.prod(shape), len(content) - start
    if got != expected:
        raise DataError(
            f"{path} is {'truncated' if got < expected else 'too long'}: its shape {list(shape)} "
            f"needs {expected:,} values, but it holds {got:,}."
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def load(folder, split):
    """Images of shape [1, 28, 28] with values from 0 to 1, and labels, of "train" or "t10k"."""
    image_path = _find(Path(folder), f"{split}-images-idx3-ubyte")
    label_path = _find(Path(folder), f"{split}-labels-idx1-ubyte")
    images, labels = read(image_path, 3), read(label_path, 1)
    if images.shape[1:] != (28, 28) or not len(images):
        raise DataError(f"{image_path}: expected 28x28 images, but got {list(images.shape)}.")
    if len(labels) != len(images):
        raise DataError(f"{label_path} has {len(labels):,} labels for {len(images):,} images.")
    if labels.max() >= CLASSES:
        raise DataError(f"{label_path}: expected labels below {CLASSES}, but got {labels.max()}.")
    pixels = images[:, None] / np.float32(255)
    return TensorDataset(td.from_numpy(pixels), td.from_numpy(labels.astype(np.int64)))
