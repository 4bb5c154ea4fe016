"""The modules of `torch`, filled with Treadle's objects.

They are modules of their own, not Treadle's under other names, because the two trees differ:
`torch.backends` is not `treadle.backends`, and most of PyTorch's deep paths have no twin.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, final

import treadle
from treadle import amp, cuda, nn, optim, utils
from treadle.cli import compiling, stand_ins
from treadle.cli.stand_ins import absent, answering
from treadle.core.missing import lacking

#: The release whose behaviour Treadle follows. Scripts compare it to choose between code paths.
VERSION = "2.16.0+treadle"

#: Public modules that have the same path in both trees, each with the names of the modules below
#: it in PyTorch's. Each of those offers all that its parent does.
_TWINS = {
    "": "",
    "amp": "autocast_mode grad_scaler",
    "autograd": "function grad_mode",
    "autograd.functional": "",
    "cuda": "",
    "distributions": "bernoulli categorical distribution independent kl multivariate_normal normal "
    "transformed_distribution uniform",
    "distributions.constraints": "",
    "distributions.transforms": "",
    "func": "",
    "linalg": "",
    "nn": "modules parallel parameter",
    "nn.functional": "",
    "nn.init": "",
    "nn.utils": "clip_grad convert_parameters",
    "nn.utils.rnn": "",
    "optim": "adadelta adagrad adam adamw lbfgs optimizer radam rmsprop sgd",
    "optim.lr_scheduler": "",
    "optim.swa_utils": "",
    "serialization": "",
    "testing": "",
    "utils": "",
    "utils.checkpoint": "",
    "utils.data": "dataloader dataset distributed sampler",
}
_LAYER_MODULES = (
    "activation batchnorm container conv dropout flatten instancenorm linear loss module "
    "normalization padding pixelshuffle pooling rnn sparse transformer upsampling"
)
_SEEDING = ("get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state")


def _additions() -> dict[str, dict[str, Any]]:
    """The names that exist only here, by module."""
    tensor_core_flags = {"allow_tf32": False, "fp32_precision": "ieee"}
    return {
        "": {
            "__version__": VERSION,
            "compile": compiling.compile,
            "load": treadle.load,
            "save": treadle.save,
            "set_num_interop_threads": answering(None),
            "use_deterministic_algorithms": answering(None),
        },
        "accelerator": {
            "current_accelerator": stand_ins.current_accelerator,
            "device_count": cuda.device_count,
            "is_available": cuda.is_available,
            "set_device_index": cuda.set_device,
            "synchronize": cuda.synchronize,
        },
        "autograd": {"Variable": stand_ins.Variable},
        "backends": {},
        "backends.cuda": {},
        "backends.cuda.matmul": tensor_core_flags,
        "backends.cudnn": {
            "benchmark": False,
            "deterministic": False,
            "enabled": True,
            "is_available": answering(False),
            **tensor_core_flags,
        },
        "backends.mps": {"is_available": answering(False), "is_built": answering(False)},
        "cuda": {"is_bf16_supported": stand_ins.is_bf16_supported},
        "cuda.amp": {
            "GradScaler": functools.partial(amp.GradScaler, "cuda"),
            "autocast": stand_ins.cuda_autocast,
        },
        "distributed": {
            "is_available": answering(False),
            "is_initialized": answering(False),
            **absent("torch.distributed", "destroy_process_group", "init_process_group"),
        },
        "jit": {"is_scripting": answering(False), "script": stand_ins.script},
        "mps": {"is_available": answering(False)},
        "multiprocessing": {n: getattr(multiprocessing, n) for n in multiprocessing.__all__},
        "nn": {
            "DataParallel": stand_ins.DataParallel,
            "_BatchNorm": nn.normalization._BatchNorm,
            "_ConvNd": nn.convolution._ConvNd,
            "_Loss": nn.losses._Loss,
        },
        "nn.parallel": absent("torch.nn.parallel", "DistributedDataParallel"),
        "onnx": absent("torch.onnx", "export"),
        "optim.lr_scheduler": {"_LRScheduler": optim.lr_scheduler.LRScheduler},
        "random": {name: getattr(treadle, name) for name in _SEEDING},
        # No file holds code, so there is nothing to allow.
        "serialization": {
            "add_safe_globals": answering(None),
            "safe_globals": contextlib.nullcontext,
        },
        "version": {"cuda": None, "hip": None},
        "xpu": {"is_available": answering(False)},
    }


def _full(package: str, path: str) -> str:
    return f"{package}.{path}" if path else package


def _public_names(path: str) -> dict[str, Any]:
    names = vars(importlib.import_module(_full("treadle", path)))
    return {k: x for k, x in names.items() if not (k.startswith("_") or isinstance(x, ModuleType))}


def _contents() -> Iterator[tuple[str, dict[str, Any]]]:
    """The path of each module and its names, parents first."""
    additions = _additions()
    for path, below in _TWINS.items():
        names = _public_names(path) | additions.pop(path, {})
        yield path, names
        for name in below.split():
            yield f"{path}.{name}", names | additions.pop(f"{path}.{name}", {})
        if path == "nn":
            yield from ((f"nn.modules.{name}", names) for name in _LAYER_MODULES.split())
    yield from additions.items()


def _add_module(name: str, names: dict[str, Any]) -> None:
    module = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(names, __file__=treadle.__file__, __getattr__=lacking(name))
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        vars(sys.modules[parent]).setdefault(child, module)


@final
class _Finder:
    """Is asked for the modules that `install` has not made."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "torch.utils.tensorboard":  # which is slow to import, and needs an extra
            twin = Path(utils.__file__).with_name("tensorboard.py")
            return importlib.util.spec_from_file_location(name, twin)
        if name.startswith("torch."):
            raise ModuleNotFoundError(f"Treadle lacks the module {name}.", name=name)
        return None


def install() -> None:
    """Make `torch` and its submodules resolve to Treadle, for the rest of this process."""
    # All are made now: one that appeared while a function is recorded would be a side effect.
    for path, names in _contents():
        _add_module(_full("torch", path), names)
    sys.meta_path.append(_Finder())
    nn.Module.compile = compiling.compile_in_place  # type: ignore[attr-defined]
    for question in ("is_meta", "is_mps", "is_xpu"):
        setattr(treadle.Tensor, question, False)
