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
from collections.abc import Callable, Iterator, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, final

import treadle
from treadle import amp, cuda, nn, optim, utils
from treadle.cli import compiling, hub, internals, stand_ins, subclasses
from treadle.cli.stand_ins import absent, answering, unchanged
from treadle.core.missing import lacking
from treadle.onnx import export
from treadle.ops.deferred import DEFERRED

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
    "distributions": "bernoulli beta binomial categorical cauchy chi2 constraint_registry "
    "continuous_bernoulli dirichlet distribution exp_family exponential fishersnedecor gamma "
    "generalized_pareto geometric gumbel half_cauchy half_normal independent inverse_gamma kl "
    "kumaraswamy laplace lkj_cholesky log_normal logistic_normal lowrank_multivariate_normal "
    "mixture_same_family multinomial multivariate_normal negative_binomial normal "
    "one_hot_categorical pareto poisson relaxed_bernoulli relaxed_categorical studentT "
    "transformed_distribution uniform von_mises weibull wishart",
    "distributions.constraints": "",
    "distributions.transforms": "",
    "distributions.utils": "",
    "fft": "",
    "func": "",
    "linalg": "",
    "nn": "modules parallel parameter",
    "nn.functional": "",
    "nn.init": "",
    "nn.utils": "clip_grad convert_parameters fusion",
    "nn.utils.parametrizations": "",
    "nn.utils.parametrize": "",
    "nn.utils.prune": "",
    "nn.utils.rnn": "",
    "optim": "adadelta adagrad adam adamax adamw asgd lbfgs nadam optimizer radam rmsprop rprop "
    "sgd sparse_adam",
    "optim.lr_scheduler": "",
    "optim.swa_utils": "",
    "serialization": "",
    "signal": "",
    "signal.windows": "",
    "special": "",
    "testing": "",
    "utils": "",
    "utils.checkpoint": "",
    "utils.data": "dataloader dataset distributed sampler",
}
_LAYER_MODULES = (
    "activation adaptive batchnorm container conv distance dropout flatten fold instancenorm lazy "
    "linear loss module normalization padding pixelshuffle pooling rnn sparse transformer "
    "upsampling"
)
_FOR_THE_BRIDGE = ("lightning", "lightning_fabric", "pytorch_lightning", "transformers")
_SEEDING = ("get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state")


def _additions() -> dict[str, dict[str, Any]]:
    """The names that exist only here, by module."""
    tensor_core_flags = {"allow_tf32": False, "fp32_precision": "ieee"}
    return {
        "": {
            "__version__": VERSION,
            "compile": compiling.compile,
            "are_deterministic_algorithms_enabled": answering(True),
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
        "backends.cpu": {"get_cpu_capability": answering("DEFAULT")},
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
        "compiler": {"disable": unchanged, "is_compiling": answering(False)},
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
        "hub": {
            "download_url_to_file": hub.download_url_to_file,
            "get_dir": hub.get_dir,
            "load_state_dict_from_url": hub.load_state_dict_from_url,
        },
        "jit": {
            **dict.fromkeys(("is_scripting", "is_tracing"), answering(False)),
            **dict.fromkeys(("export", "ignore", "script", "unused"), unchanged),
            **absent("torch.jit", "ScriptModule", "trace"),
            "annotate": lambda the_type, the_value: the_value,
        },
        "mps": {"is_available": answering(False)},
        "multiprocessing": {n: getattr(multiprocessing, n) for n in multiprocessing.__all__},
        "nn": {
            "DataParallel": stand_ins.DataParallel,
            **absent("torch.nn", "SyncBatchNorm"),
            "_BatchNorm": nn.normalization._BatchNorm,
            "_ConvNd": nn.convolution._ConvNd,
            "_InstanceNorm": nn.normalization._InstanceNorm,
            "_Loss": nn.losses._Loss,
        },
        "nn.init": {"_calculate_fan_in_and_fan_out": nn.init._calculate_fan_in_and_fan_out},
        "nn.parallel": absent(
            "torch.nn.parallel", "DistributedDataParallel", advice="Use treadle.Fabric."
        ),
        "nn.parameter": {"is_lazy": nn.buffers.is_lazy},
        "onnx": {"export": export},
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
    if not path:
        names = {name: getattr(treadle, name) for name in DEFERRED} | names
        names |= {"load": treadle.load, "save": treadle.save}
    return {k: x for k, x in names.items() if not (k.startswith("_") or isinstance(x, ModuleType))}


def _contents() -> Iterator[tuple[str, dict[str, Any]]]:
    """The path of each module and its names, parents first."""
    additions = _additions()
    for path, names in internals.names().items():
        additions[path] = additions.get(path, {}) | names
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
class _Loader(Loader):
    def __init__(self, fill: Callable[[ModuleType], None]) -> None:
        self.fill = fill

    def exec_module(self, module: ModuleType) -> None:
        self.fill(module)


def _fill_summary(module: ModuleType) -> None:
    vars(module)["hparams"] = importlib.import_module("tensorboardX.summary").hparams


def _refuse_library(module: ModuleType) -> NoReturn:
    raise ImportError(
        f"{module.__name__} is built on PyTorch's internals, so it belongs to Treadle's bridge and "
        "not to --as-torch. Install PyTorch, run without --as-torch, and use "
        'torch.compile(model, backend="treadle") or treadle.capture_step.',
        name=module.__name__,
    )


@final
class _Finder:
    """Is asked first for the modules that `install` has not made."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "torch.utils.tensorboard":  # which is slow to import, and needs an extra
            twin = Path(utils.__file__).with_name("tensorboard.py")
            return importlib.util.spec_from_file_location(name, twin, submodule_search_locations=[])
        if name == "torch.utils.tensorboard.summary":
            return ModuleSpec(name, _Loader(_fill_summary))
        if name.startswith("torch."):
            raise ModuleNotFoundError(f"Treadle lacks the module {name}.", name=name)
        if name in _FOR_THE_BRIDGE and PathFinder.find_spec(name):
            return ModuleSpec(name, _Loader(_refuse_library))
        return None


def install() -> None:
    """Make `torch` and its submodules resolve to Treadle, for the rest of this process."""
    # All are made now: one that appeared while a function is recorded would be a side effect.
    for path, names in _contents():
        _add_module(_full("torch", path), names)
    sys.meta_path.insert(0, _Finder())
    subclasses.install()
    nn.Module.compile = compiling.compile_in_place  # type: ignore[attr-defined]
    for name in _FOR_THE_BRIDGE:  # one of them may be what is importing `torch`
        if name in sys.modules:
            _refuse_library(sys.modules[name])
    for question in ("is_meta", "is_mps", "is_xpu"):
        setattr(treadle.Tensor, question, False)
