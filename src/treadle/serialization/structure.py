"""Take a nested value apart into JSON and named arrays, and put it together again.

None, bools, numbers, strings and lists stand for themselves. Anything else becomes an object with
one key, its tag. Only the types that are named here can come out of a file.
"""

from __future__ import annotations

import json
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from treadle.backends.base import Device
from treadle.backends.cpu import CPU
from treadle.core.tensor import Size, Tensor, wrap
from treadle.ir import dtypes
from treadle.ir.primitives.views import inverse
from treadle.ir.types import Array
from treadle.nn import Parameter
from treadle.ops.exchange import dtype_of_array
from treadle.serialization.container import CODES, DTYPES, METADATA, bytes_of, require_room
from treadle.serialization.errors import LoadError, damaged
from treadle.serialization.parsing import as_sizes, parse_json

#: How many containers may lie around anything but a plain value.
MAX_DEPTH = 100
#: A dict takes three levels of JSON: its tag, its pairs and one pair.
_JSON_DEPTH = 3 * (MAX_DEPTH + 1)

#: The keys and positions that lead from the saved object to a value.
type Path = tuple[Any, ...]
#: Moves a loaded tensor to where it should be, given the name of the device that it was saved from.
type Place = Callable[[Tensor, str], Tensor]

_PLAIN = (type(None), bool, int, float, str)
_ARRAYS = (np.ndarray, np.memmap)
#: Strings, dates and complex numbers, which safetensors lacks, are stored as their bytes.
_RAW_DTYPE = re.compile(r"[<>|][SUMmc]\d+(\[\w+\])?")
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
        #: The header will take at least so many bytes.
        self._length = 0

    def encode(self, value: Any) -> str:
        """The JSON for `value`, whose arrays are then in `self.arrays`."""
        return json.dumps(self._node(value, ()), separators=(",", ":"))

    def _node(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind is str:
            self._reserve(len(value))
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
            self._reserve(len("[0,0],") * len(value))
            pairs = [[self._node(x, (*path, key)) for x in (key, value[key])] for key in value]
            _require_hashable(value, path)
            if kind is OrderedDict and "_metadata" in vars(value):  # the versions of modules
                return {
                    "state_dict": [
                        pairs,
                        self._node(vars(value)["_metadata"], (*path, "_metadata")),
                    ]
                }
            return {_TAGS.get(kind, "dict"): pairs}
        if isinstance(value, list) or kind in _TAGS:
            self._reserve(len("0,") * len(value))
            items = [self._node(item, (*path, i)) for i, item in enumerate(value)]
            if kind in (set, frozenset):
                _require_hashable(value, path)
            return items if isinstance(value, list) else {_TAGS[kind]: items}
        if isinstance(value, np.generic) and value.dtype in CODES and value.dtype.kind != "c":
            return {"scalar": [CODES[value.dtype], value.item()]}
        if kind is np.str_:
            return str(value)
        if kind in _ARRAYS and _RAW_DTYPE.fullmatch(value.dtype.str):
            return {"raw_array": [self._store(bytes_of(value), path), value.dtype.str, value.shape]}
        if kind in _ARRAYS and (native := _native(value.dtype)) in CODES and native.kind != "c":
            return {"array": self._store(np.asarray(value, native), path)}
        if kind is bytes:
            return {"bytes": self._store(np.frombuffer(value, np.uint8), path)}
        if kind is dtypes.DType:
            return {"dtype": CODES[value.numpy]}
        if kind is Device:
            return {"device": str(Device(str(value)))}  # Only a name is checked for its index.
        raise _refusal(value, path)

    def _reserve(self, length: int) -> None:
        """Stop at the limit: a list that is shared at every level unfolds exponentially."""
        self._length += length
        require_room(self._length)

    def _store(self, array: Array, path: Path) -> str:
        """Keep `array` under the dotted path, made unique and valid UTF-8. Return that name."""
        name = wanted = ".".join(map(str, path or ["value"])).encode(errors="replace").decode()
        while name in self.arrays or name == METADATA:
            self._uses[wanted] += 1
            name = f"{wanted}~{self._uses[wanted]}"
        self._reserve(len(name))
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


def _require_hashable(keys: Iterable[Any], path: Path) -> None:
    """A frozen mapping would come back as a dict, which cannot be a key."""
    for key in keys:
        if type(key) in _PLAIN:
            continue
        if isinstance(key, tuple):
            _require_hashable(key, path)
        elif isinstance(key, Mapping | list | set | np.ndarray):
            raise TypeError(
                f"save: {_spelled(path)} has a {type(key).__name__} as a key, which could not be "
                "one after loading. Convert it to a tuple."
            )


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
        self._arrays = dict(arrays)
        self._place = place
        #: Tied tensors are placed once, so that they are tied on their device too.
        self._placed: dict[str, Tensor] = {}
        self._parameters: dict[str, Tensor] = {}

    def decode(self, structure: str) -> Any:
        try:
            return self._value(parse_json(structure, _JSON_DEPTH), 0)
        except (LoadError, RecursionError):  # The second means that the caller is deep already.
            raise
        except (ValueError, TypeError, LookupError, OverflowError, RuntimeError) as error:
            raise damaged(f"its structure is not valid ({error})") from error

    def _value(self, node: Any, depth: int) -> Any:
        if type(node) in _PLAIN:
            return node
        if depth > MAX_DEPTH:
            raise ValueError(f"containers nest more than {MAX_DEPTH} deep")
        if type(node) is list:
            return self._items(node, depth)
        ((tag, content),) = node.items()
        # An array is taken once, so a small file cannot ask for many copies of it.
        match tag, content:
            case _, list(items) if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](self._items(items, depth))
            case _, list(pairs) if tag in _MAPPINGS:
                return _MAPPINGS[tag](dict(self._items(pair, depth) for pair in pairs))
            case "state_dict", [list(pairs), metadata]:
                state = self._value({"ordered_dict": pairs}, depth)
                vars(state)["_metadata"] = self._value(metadata, depth + 1)
                return state
            case "tensor", dict(fields):
                return self.tensor(**fields)
            case "array", str(name):
                return self._arrays.pop(name)
            case "raw_array", [str(name), str(dtype), shape] if _RAW_DTYPE.fullmatch(dtype):
                return self._arrays.pop(name).view(dtype).reshape(as_sizes(shape))
            case "bytes", str(name):
                return self._arrays.pop(name).tobytes()
            case "scalar", [str(code), int(value) | float(value)]:
                return DTYPES[code].type(value)
            case "dtype", str(code):
                return dtypes.BY_NUMPY[DTYPES[code]]
            case "device", str(name):
                return Device(name)
        raise ValueError(f"the tag {tag!r} is unknown, or does not fit its content")

    def _items(self, nodes: Any, depth: int) -> list[Any]:
        if type(nodes) is not list:
            raise ValueError("an entry of a dict is not a pair")
        return [self._value(node, depth + 1) for node in nodes]

    def tensor(
        self,
        name: str,
        axes: list[int] | None = None,
        device: str = "cpu",
        requires_grad: bool = False,
        parameter: bool = False,
    ) -> Tensor:
        if name not in self._placed:
            Device(device)  # A name that no machine has is the file's fault.
            self._placed[name] = placed(name, self._arrays[name], device, self._place)
        stored = self._placed[name]
        if not parameter:
            tensor: Tensor = (stored.permute(axes) if axes else stored).detach()
            return tensor.requires_grad_(requires_grad)
        if name not in self._parameters:
            self._parameters[name] = (
                Parameter(stored.permute(axes), requires_grad)
                if axes
                else stored._as(Parameter, requires_grad)
            )
        return self._parameters[name]


def placed(name: str, array: Array, device: str, place: Place) -> Tensor:
    """The tensor for an `array` from a file, which was saved from `device`."""
    try:
        array = array.astype(dtype_of_array(repr(name), array).numpy, copy=False)
    except OverflowError as error:
        raise LoadError(f"has a value that no dtype of Treadle holds. {error}") from None
    if array.dtype == np.bool_:  # Kernels take the byte of a bool for its number.
        np.not_equal(array.view(np.uint8), 0, out=array)
    try:
        return place(wrap(array, CPU), device)
    except Exception as error:  # it is not the file's fault
        raise LoadError(
            f"holds {name!r}, saved from {device}, which could not be put on its device. "
            f"Try map_location='cpu'. {error}"
        ) from error
