"""Take a nested value apart into JSON and named arrays, and put it together again.

None, bools, numbers, strings and lists stand for themselves. Anything else becomes an object with
one key, its tag. Only the types that are named here can come out of a file.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from treadle.backends.base import Device
from treadle.backends.cpu import CPU
from treadle.core.tensor import Size, Tensor, wrap
from treadle.ir import dtypes
from treadle.ir.primitives.views import inverse
from treadle.ir.types import Array
from treadle.nn import Parameter
from treadle.serialization.container import CODES, DTYPES, METADATA, LoadError, bytes_of

MAX_DEPTH = 100

#: The keys and positions that lead from the saved object to a value.
Path: TypeAlias = tuple[Any, ...]
#: Moves a loaded tensor to where it should be, given the name of the device that it was saved from.
Place: TypeAlias = Callable[[Tensor, str], Tensor]

_PLAIN = (type(None), bool, int, float, str)
_ARRAYS = (np.ndarray, np.memmap)
#: Strings, dates and complex numbers, which safetensors lacks, are stored as their bytes.
_RAW_KINDS = "SUMmc"
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": Size}
_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_TAGS: dict[type, str] = {kind: tag for tag, kind in (_COLLECTIONS | _MAPPINGS).items()}


def _spelled(path: Path) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in path)


class Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._uses = Counter[str]()
        #: For the elements of each stored tensor: its name, and its axes in the order of memory.
        self._stored: dict[Hashable, tuple[str, list[int]]] = {}

    def encode(self, value: Any, path: Path = ()) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if len(path) > MAX_DEPTH:
            raise ValueError(
                f"save: containers may nest {MAX_DEPTH} deep, but {_spelled(path[:3])}... goes "
                "deeper. Does it contain itself?"
            )
        if isinstance(value, Tensor):
            return {"tensor": self._tensor(value, path)}
        if isinstance(value, Mapping):
            pairs = [[self.encode(x, (*path, key)) for x in (key, value[key])] for key in value]
            return {_TAGS.get(kind, "dict"): pairs}
        if isinstance(value, list) or kind in _TAGS:
            items = [self.encode(item, (*path, i)) for i, item in enumerate(value)]
            return items if isinstance(value, list) else {_TAGS[kind]: items}
        if isinstance(value, np.generic) and value.dtype in CODES:
            return {"scalar": [CODES[value.dtype], value.item()]}
        if kind is np.str_:
            return str(value)
        if kind in _ARRAYS and value.dtype.kind in _RAW_KINDS:
            return {"raw_array": [self._store(bytes_of(value), path), value.dtype.str, value.shape]}
        if kind in _ARRAYS and (native := _native(value.dtype)) in CODES:
            return {"array": self._store(np.asarray(value, native), path)}
        if kind is bytes:
            return {"bytes": self._store(np.frombuffer(value, np.uint8), path)}
        if kind is dtypes.DType:
            return {"dtype": CODES[value.numpy]}
        if kind is Device:
            return {"device": str(value)}
        raise _refusal(value, path)

    def _store(self, array: Array, path: Path) -> str:
        """Keep `array` under the dotted path, made unique and valid UTF-8. Return that name."""
        name = wanted = ".".join(map(str, path or ["value"])).encode(errors="replace").decode()
        while name in self.arrays or name == METADATA:
            self._uses[wanted] += 1
            name = f"{wanted}~{self._uses[wanted]}"
        self.arrays[name] = array
        return name

    def _tensor(self, tensor: Tensor, path: Path) -> dict[str, Any]:
        shape, strides, offset = tensor._layout()
        order = sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis]))
        elements = (tensor._storage, offset, *((shape[axis], strides[axis]) for axis in order))
        # Other readers know nothing of ties, so each key of a flat dict gets a copy for them.
        if elements not in self._stored or (len(path) == 1 and isinstance(path[0], str)):
            name = self._store(tensor.detach().cpu()._values("treadle.save"), path)
            self._stored.setdefault(elements, (name, order))
        name, stored_order = self._stored[elements]
        fields = {
            "name": name,
            "axes": order != stored_order and [stored_order[rank] for rank in inverse(order)],
            "device": tensor.device != CPU.device and str(tensor.device),
            "requires_grad": tensor.requires_grad,
            "parameter": isinstance(tensor, Parameter),
        }
        return {field: value for field, value in fields.items() if value is not False}


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder()


def _refusal(value: Any, path: Path) -> TypeError:
    got = type(value).__name__
    if isinstance(value, np.ndarray):
        got += f" of {value.dtype}"
    if hasattr(value, "state_dict"):
        advice = "Save its .state_dict(), and restore that with .load_state_dict()."
    else:
        advice = "Convert it first, for example with vars(), dataclasses.asdict() or str()."
    return TypeError(
        "save: expected tensors, NumPy arrays and plain values in dicts, lists and tuples, but "
        f"{_spelled(path)} is of type {got}. Files hold no code. {advice}"
    )


class Decoder:
    def __init__(self, arrays: Mapping[str, Array], place: Place) -> None:
        self._arrays = arrays
        self._place = place
        #: Tied tensors are placed once, so that they are tied on their device too.
        self._placed: dict[str, Tensor] = {}
        self._parameters: dict[str, Tensor] = {}

    def decode(self, node: Any, depth: int = 0) -> Any:
        if type(node) in _PLAIN:
            return node
        if depth > MAX_DEPTH:
            raise ValueError(f"containers nest more than {MAX_DEPTH} deep")
        if type(node) is list:
            return [self.decode(item, depth + 1) for item in node]
        ((tag, content),) = node.items()
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.decode(content, depth))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(self.decode(pair, depth) for pair in content))
        match tag, content:
            case "tensor", fields:
                return self.tensor(**fields)
            case "array", name:
                return self._arrays[name]
            case "raw_array", [name, dtype, shape] if np.dtype(dtype).kind in _RAW_KINDS:
                return self._arrays[name].view(dtype).reshape(shape)
            case "scalar", [code, value]:
                return DTYPES[code].type(value)
            case "bytes", name:
                return self._arrays[name].tobytes()
            case "dtype", code:
                return dtypes.BY_NUMPY[DTYPES[code]]
            case "device", name:
                return Device(name)
        raise ValueError(f"unknown tag {tag!r}")

    def tensor(
        self,
        name: str,
        axes: list[int] | None = None,
        device: str = "cpu",
        requires_grad: bool = False,
        parameter: bool = False,
    ) -> Tensor:
        if name not in self._placed:
            self._placed[name] = self._on_device(name, device)
        stored = self._placed[name]
        if not parameter:
            tensor: Tensor = (stored.permute(axes) if axes else stored).detach()
            return tensor.requires_grad_(requires_grad)
        if axes:
            return Parameter(stored.permute(axes), requires_grad)  # a copy: it cannot be a view
        return self._parameters.setdefault(name, stored._as(Parameter, requires_grad))

    def _on_device(self, name: str, device: str) -> Tensor:
        array = self._arrays[name]
        if array.dtype not in dtypes.BY_NUMPY:
            raise LoadError(f"has a dtype that Treadle lacks: {name!r} is {array.dtype}.")
        try:
            return self._place(wrap(array, CPU), device)
        except Exception as error:  # it is not the file's fault
            raise LoadError(
                f"holds {name!r}, saved from {device}, which could not be put on its device. "
                f"Try map_location='cpu'. {error}"
            ) from error
