"""Read what `torch.save` wrote: a pickle of the structure, and the bytes of each storage.

They are the members of a zip archive or, before PyTorch 1.6, follow each other.
"""

from __future__ import annotations

import io
import math
import struct
import zipfile
import zlib
from dataclasses import dataclass
from typing import IO, Any, final

import numpy as np

from treadle.backends.base import Device
from treadle.core.tensor import Size, Tensor
from treadle.ir import dtypes
from treadle.ir.primitives.views import inverse
from treadle.ir.types import Array
from treadle.nn import Parameter
from treadle.serialization import container
from treadle.serialization.errors import LoadError, damaged, truncated
from treadle.serialization.parsing import as_sizes
from treadle.serialization.pickled_types import plain_names
from treadle.serialization.structure import Place, placed
from treadle.serialization.unpickling import Name, Pending, Source, finished, unpickle

_ZIP = b"PK\x03\x04"
#: How a zip archive begins, and a pickle of each protocol.
STARTS = (
    _ZIP,
    *(bytes([0x80, n]) for n in range(2, 6)),
    b"(dp",
    b"(lp",
    b"}q",
    b"]q",
    b"ccopy_reg",
)
#: The first of the pickles in the older format.
_MAGIC = 0x1950A86A20F9469CFC6C

_STORAGES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
#: For the names of a storage and its device, and for the attributes of a tensor.
_LONGEST = 256
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, struct.error)


@dataclass(eq=False)
class _Storage:
    key: str
    dtype: np.dtype[Any]
    count: int
    device: str
    array: Array = None
    #: All of it on its device, shaped like the first tensor that covers it.
    tensor: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize


def read(file: IO[bytes], start: bytes, place: Place) -> Any:
    """The object in `file`, of which `start` has been read."""
    if getattr(file, "seekable", bool)():
        file.seek(-len(start), io.SEEK_CUR)
    else:
        file = io.BytesIO(start + file.read())
    if not start.startswith((_ZIP, b"\x80")):
        raise _foreign_pickle()
    reader = _Reader(file, place)
    try:
        return finished(reader.archive() if start.startswith(_ZIP) else reader.sequence())
    except (LoadError, RecursionError):
        raise
    except MemoryError as error:
        raise LoadError("is damaged, or does not fit in memory.") from error
    except (*_DAMAGE, RuntimeError) as error:
        raise damaged(f"it is not what torch.save writes ({error})") from error


@final
class _Reader:
    def __init__(self, file: IO[bytes], place: Place) -> None:
        self._file, self._place = file, place
        position = file.tell()
        self._size = file.seek(0, io.SEEK_END)
        file.seek(position)
        self._source = Source(file)
        self._storages: dict[str, _Storage] = {}
        self._names = {x.spelling: x for x in (*plain_names(self._source), *self._torch_names())}

    # The two containers.

    def archive(self) -> Any:
        try:
            with zipfile.ZipFile(self._file) as archive:
                members = {x.filename.partition("/")[2]: x for x in archive.infolist()}
        except (zipfile.BadZipFile, OSError) as error:
            raise LoadError(f"is truncated, or is a damaged zip archive ({error}).") from error
        if "constants.pkl" in members:
            raise LoadError("is a TorchScript archive, which is code. Save its state_dict().")
        if "data.pkl" not in members:
            raise LoadError("is damaged, or is a zip archive that torch.save did not write.")
        self._source.file = io.BytesIO(self._member(members["data.pkl"]))
        root = unpickle(self._source, self._names, self._storage)
        order = bytes(self._member(members["byteorder"])) if "byteorder" in members else b"little"
        self._require_bytes()
        for storage in self._storages.values():
            data = self._member(members[f"data/{storage.key}"])
            self._fill(storage, data, {b"little": False, b"big": True}[order])
        return root

    def _member(self, member: zipfile.ZipInfo) -> Array:
        """Its bytes, read straight into memory that suits a tensor."""
        if member.compress_type != zipfile.ZIP_STORED:
            raise LoadError("is damaged, or has been compressed, which torch.save does not do.")
        if not 0 <= member.header_offset <= self._size - member.file_size:
            raise damaged(f"{member.filename!r} lies outside of it")
        self._file.seek(member.header_offset)
        signature, *lengths = struct.unpack("<4s22xHH", self._file.read(30))
        self._file.seek(sum(lengths), io.SEEK_CUR)
        data = self._bytes(member.filename, member.file_size)
        # PyTorch can be told to leave the checksums out.
        if signature != _ZIP or member.CRC not in (0, zlib.crc32(data)):
            raise damaged(f"{member.filename!r} does not match its checksum")
        return data

    def sequence(self) -> Any:
        magic = unpickle(self._source, self._names)
        if type(magic) is not int or magic != _MAGIC:
            raise _foreign_pickle()
        for _ in "protocol", "system":
            unpickle(self._source, self._names)
        root = unpickle(self._source, self._names, self._storage)
        keys = unpickle(self._source, self._names)
        if not all(type(key) is str for key in keys) or sorted(keys) != sorted(self._storages):
            raise damaged("its list of storages does not fit its tensors")
        self._require_bytes()
        for storage in map(self._storages.__getitem__, keys):
            if int.from_bytes(self._bytes(storage.key, 8).tobytes(), "little") != storage.count:
                raise damaged(f"storage {storage.key!r} has another size than its tensors say")
            self._fill(storage, self._bytes(storage.key, storage.nbytes), is_swapped=False)
        return root

    def _require_bytes(self) -> None:
        if (lacking := sum(x.nbytes for x in self._storages.values()) - self._size) > 0:
            raise truncated(f"at least {lacking:,} bytes early")

    def _bytes(self, name: str, size: int) -> Array:
        entry = container.Entry(0, size, name, np.dtype(np.uint8), (size,))
        return container.read_array(self._file, entry)

    def _fill(self, storage: _Storage, data: Array, is_swapped: bool) -> None:
        if data.size != storage.nbytes:
            raise damaged(f"storage {storage.key!r} has another size than its tensors say")
        self._source.earn(data.size)
        storage.array = data.view(storage.dtype)
        if is_swapped:
            storage.array.byteswap(inplace=True)

    # The names in the pickle.

    def _torch_names(self) -> list[Name]:
        known = {dtype.name: dtype for dtype in dtypes.BY_NUMPY.values()}
        names = [Name(f"torch.{name}", value=dtype) for name, dtype in known.items()]
        names += [
            Name(f"torch.uint{bits}", value=np.dtype(f"u{bits // 8}")) for bits in (16, 32, 64)
        ]
        for module in "torch", "torch.cuda":
            kinds = {kind: known[name] for kind, name in _STORAGES.items() if name in known}
            names += [Name(f"{module}.{kind}Storage", value=x) for kind, x in kinds.items()]
        return [
            *names,
            Name("torch.storage.UntypedStorage", value=dtypes.uint8),
            Name("torch.Size", lambda sizes: Size(_sizes(sizes))),
            Name("torch.device", _device),
            Name("torch.torch_version.TorchVersion", _version),
            Name("torch.Tensor"),
            Name("torch._utils._rebuild_tensor", self._tensor),
            Name("torch._utils._rebuild_tensor_v2", self._tensor),
            Name("torch._utils._rebuild_tensor_v3", self._tensor_with_dtype),
            Name("torch._utils._rebuild_parameter", _parameter),
            Name("torch._utils._rebuild_parameter_with_state", _parameter),
            Name("torch._tensor._rebuild_from_type_v2", self._tensor_with_attributes),
        ]

    def _storage(self, identity: Any) -> Pending:
        _, kind, key, device, count, *view = identity
        if view not in ([], [None]):
            raise ValueError("it has a view of a storage, as before PyTorch 0.4")
        if not (type(key) is type(device) is str and len(key) + len(device) <= _LONGEST):
            raise ValueError("a storage has no valid name or device")
        new = _Storage(key, kind.value.numpy, _sizes((count,))[0], device)
        storage = self._storages.setdefault(key, new)
        if storage.nbytes != new.nbytes or (storage.count and storage.dtype != new.dtype):
            raise ValueError(f"storage {key!r} has two sizes or dtypes")
        return Pending(_refuse_bare_storage, storage if storage.count else new)

    def _tensor(
        self,
        reference: Pending,
        offset: Any,
        shape: Any,
        strides: Any,
        requires_grad: Any = False,
        hooks: Any = None,
        flags: Any = None,
        *,
        dtype: Any = None,
    ) -> Pending:
        storage = reference.state
        if not isinstance(storage, _Storage):
            raise TypeError("a tensor has no storage")
        layout = _sizes((offset,))[0], _sizes(shape), _sizes(strides)

        def make(attributes: Any) -> Tensor:
            tensor = self._view(storage, np.dtype(dtype or storage.dtype), *layout, flags or {})
            return _with_attributes(tensor.requires_grad_(bool(requires_grad)), attributes)

        return Pending(make)

    def _tensor_with_dtype(self, *parts: Any) -> Pending:
        dtype = parts[6].value
        return self._tensor(*parts[:6], *parts[7:], dtype=getattr(dtype, "numpy", dtype))

    def _tensor_with_attributes(
        self, function: Name, kind: Name, parts: Any, state: Any
    ) -> Pending:
        if kind.spelling != "torch.Tensor" or "._rebuild_tensor" not in function.spelling:
            raise ValueError("a tensor is of another class")
        tensor: Pending = function.build(*parts)  # type: ignore[misc]
        tensor.state = state
        return tensor

    def _view(
        self,
        storage: _Storage,
        dtype: np.dtype[Any],
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        flags: dict[str, bool],
    ) -> Tensor:
        """A tensor shares its storage if it has no gaps. Any other gets a copy of its values."""
        name = f"storage {storage.key}"
        if 0 in shape:
            return placed(name, np.empty(shape, dtype), storage.device, self._place)
        elements = storage.array.view(dtype)
        axes = list(zip(shape, strides, strict=True))
        if offset + sum((size - 1) * stride for size, stride in axes) >= elements.size:
            raise ValueError(f"a tensor reaches past the end of {name}")
        sizes = [size if stride else 1 for size, stride in axes]  # without what is expanded
        steps = [stride * dtype.itemsize * (size > 1) for size, stride in axes]
        array = np.lib.stride_tricks.as_strided(elements[offset:], sizes, steps)
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        if array.flags.c_contiguous:
            order.sort()
        dense, is_lazy = array.transpose(order), flags.get("conj") or flags.get("neg")
        if dense.flags.c_contiguous and dtype == storage.dtype and not is_lazy:
            if storage.tensor is None:
                whole = elements.reshape(dense.shape if dense.size == elements.size else -1)
                storage.tensor = placed(name, whole, storage.device, self._place)
            tensor = storage.tensor
            if tensor._shape != dense.shape:
                tensor = tensor.view(-1)[offset : offset + dense.size].view(dense.shape)
            tensor = tensor if order == sorted(order) else tensor.permute(inverse(order))
        else:
            self._source.spend(array.nbytes)
            array = np.conj(array) if flags.get("conj") else array
            array = np.array(-array if flags.get("neg") else array, order="C")
            tensor = placed(name, array, storage.device, self._place)
        if math.prod(shape) * dtype.itemsize >= 1 << 63:
            raise ValueError(f"a tensor has the impossible shape {list(shape)}")
        return (tensor if tensor._shape == shape else tensor.expand(shape)).detach()


def _foreign_pickle() -> LoadError:
    return LoadError("is a pickle, but not one that torch.save wrote.")


def _sizes(numbers: Any) -> tuple[int, ...]:
    return as_sizes(list(numbers[:65]) if isinstance(numbers, tuple) else numbers)


def _device(kind: str, index: int | None = None) -> Device:
    if type(kind) is not str or len(kind) > _LONGEST or not isinstance(index, int | None):
        raise TypeError("a device is not valid")
    if kind not in ("cpu", "cuda"):
        raise LoadError(f"holds the device {kind!r}, which Treadle lacks. Save it as a string.")
    return Device(kind if index is None else f"{kind}:{index}")


def _version(text: str) -> str:
    if type(text) is not str:
        raise TypeError("a version is not valid")
    return text


def _refuse_bare_storage(_: object) -> None:
    raise LoadError("holds a storage outside of a tensor, and Treadle has no such type.")


def _parameter(data: Any, requires_grad: Any, hooks: Any, attributes: Any = None) -> Pending:
    def make(state: Any) -> Tensor:
        if not isinstance(state[0], Tensor):
            raise TypeError("a parameter has no tensor")
        return _with_attributes(Parameter(state[0], bool(requires_grad)), state[1])

    return Pending(make, (data, attributes))


def _with_attributes(tensor: Tensor, attributes: Any) -> Tensor:
    if len(attributes or {}) > _LONGEST:
        raise ValueError(f"a tensor has more than {_LONGEST} attributes")
    for name, value in (attributes or {}).items():
        if not hasattr(type(tensor), name):  # A file must not replace a method.
            vars(tensor)[name] = value
    return tensor
