"""The inner names of PyTorch's that torchvision imports, one by one.

Each does what PyTorch's does, or only concerns compilers and exporters that never run here, or
raises when it is called.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from treadle import distributions
from treadle.backends.base import Device
from treadle.capturing import trees
from treadle.cli import hub, subclasses
from treadle.cli.stand_ins import absent, answering, unchanged
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType


def _assert(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _load_library(path: str) -> NoReturn:
    raise OSError(f"{path} is built on PyTorch's C++ library, which Treadle lacks.")


def _repeated(count: int) -> Callable[[Any], tuple[Any, ...]]:
    return lambda x: tuple(x) if isinstance(x, Iterable) else (x,) * count


def _tree_flatten(tree: Any) -> tuple[list[Any], Any]:
    """The structure is the tree itself, with None for each leaf."""
    leaves: list[Any] = []
    return leaves, trees.mapped(leaves.append, tree)


def _tree_unflatten(leaves: Iterable[Any], structure: Any) -> Any:
    remaining = iter(leaves)
    return trees.mapped(lambda _: next(remaining), structure)


def _tqdm(*args: Any, **kwargs: Any) -> Any:
    """The progress bar of a download."""
    try:
        return importlib.import_module("tqdm").tqdm(*args, **kwargs)
    except ModuleNotFoundError:
        return _NoProgress()


class _NoProgress:
    def __enter__(self) -> _NoProgress:
        return self

    __exit__ = update = staticmethod(answering(None))


def _sample_dirichlet(concentration: Tensor) -> Tensor:
    return distributions.Dirichlet(concentration).sample()


def names() -> dict[str, dict[str, Any]]:
    """By module, parents first."""
    autocast_keys = ("AutocastCPU", "AutocastCUDA", "AutocastXPU")
    return {
        "": {
            "_assert": _assert,
            "_sample_dirichlet": _sample_dirichlet,
            **absent("torch", "uint16"),  # which is only compared with
        },
        "_C": {
            "DisableTorchFunctionSubclass": subclasses.disabled,
            "DispatchKeySet": lambda key: frozenset([key]),
            "_get_tracing_state": answering(None),
            "_log_api_usage_once": answering(None),
        },
        "_C.DispatchKey": {key: key for key in autocast_keys},
        "_custom_ops": {},
        "_dynamo": {},
        "_dynamo.utils": {"is_compile_supported": answering(False)},
        "ao": {},
        "ao.quantization": absent("torch.ao.quantization", "DeQuantStub", "QuantStub"),
        "fx": {"wrap": unchanged, **absent("torch.fx", "GraphModule", "Tracer")},
        "hub": {"_get_torch_home": hub.home},
        "jit": {"_overload_method": unchanged, "_script_if_tracing": unchanged},
        "jit.annotations": {"BroadcastingList2": Sequence},
        "library": {"register_fake": answering(unchanged)},
        "nn.modules.utils": {
            name: _repeated(count)
            for count, name in enumerate(("_single", "_pair", "_triple", "_quadruple"), 1)
        },
        "onnx": {"register_custom_op_symbolic": answering(None)},
        "onnx.symbolic_helper": {"parse_args": answering(unchanged)},
        "onnx.symbolic_opset11": {},
        "ops": {"load_library": _load_library},
        "types": {"_device": Device, "_dtype": DType, "_size": Sequence[int]},
        "utils._pytree": {
            "TreeSpec": Any,
            "tree_flatten": _tree_flatten,
            "tree_map": trees.mapped,
            "tree_unflatten": _tree_unflatten,
        },
        "utils.model_zoo": {"load_url": hub.load_state_dict_from_url, "tqdm": _tqdm},
    }
