"""Treadle: PyTorch-shaped training, compiled into one native program per step."""

__lazy_modules__ = ["pkgutil", "treadle.capturing", "treadle.scanning"]

import importlib
import importlib.util
import pkgutil
from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi
from typing import TYPE_CHECKING

from treadle import amp as amp
from treadle import autograd as autograd
from treadle.amp import GradScaler as GradScaler
from treadle.amp import autocast as autocast
from treadle.amp import get_autocast_dtype as get_autocast_dtype
from treadle.amp import is_autocast_enabled as is_autocast_enabled
from treadle.autograd import Gradients as Gradients
from treadle.autograd import enable_grad as enable_grad
from treadle.autograd import gradients as gradients
from treadle.autograd import inference_mode as inference_mode
from treadle.autograd import is_grad_enabled as is_grad_enabled
from treadle.autograd import no_grad as no_grad
from treadle.autograd import set_grad_enabled as set_grad_enabled
from treadle.backends.base import Device as _Device
from treadle.backends.cpu.threads import get_num_threads as get_num_threads
from treadle.backends.cpu.threads import set_num_threads as set_num_threads
from treadle.capturing import capture as capture
from treadle.capturing import capture_step as capture_step
from treadle.capturing import print as print
from treadle.core.errors import CaptureError as CaptureError
from treadle.core.errors import NonFiniteError as NonFiniteError
from treadle.core.missing import lacking as _lacking
from treadle.core.tensor import Size as Size
from treadle.core.tensor import Tensor as Tensor
from treadle.ir import dtypes as _dtypes
from treadle.ops.functions import *
from treadle.ops.limits import finfo as finfo
from treadle.ops.limits import iinfo as iinfo
from treadle.ops.promotion import can_cast as can_cast
from treadle.ops.promotion import get_default_dtype as get_default_dtype
from treadle.ops.promotion import promote_types as promote_types
from treadle.ops.promotion import result_type as result_type
from treadle.ops.promotion import set_default_dtype as set_default_dtype
from treadle.scanning import scan as scan

# These belong to every tensor, so they do not wait for a lazy import.
importlib.import_module("treadle.autograd.methods")

device = _Device
dtype = _dtypes.DType
newaxis = None

bool = _dtypes.bool_
uint8 = _dtypes.uint8
int8 = _dtypes.int8
int16 = short = _dtypes.int16
int32 = int = _dtypes.int32
int64 = long = _dtypes.int64
float16 = half = _dtypes.float16
bfloat16 = _dtypes.bfloat16
float32 = float = _dtypes.float32
float64 = double = _dtypes.float64
complex64 = cfloat = _dtypes.complex64
complex128 = cdouble = _dtypes.complex128

if TYPE_CHECKING:
    from treadle import cuda as cuda
    from treadle import distributions as distributions
    from treadle import fabric as fabric
    from treadle import fft as fft
    from treadle import flow as flow
    from treadle import func as func
    from treadle import linalg as linalg
    from treadle import nn as nn
    from treadle import onnx as onnx
    from treadle import optim as optim
    from treadle import profiler as profiler
    from treadle import serialization as serialization
    from treadle import signal as signal
    from treadle import special as special
    from treadle import static as static
    from treadle import testing as testing
    from treadle import utils as utils
    from treadle.distributions.sampling import binomial as binomial
    from treadle.distributions.sampling import poisson as poisson
    from treadle.fabric import Fabric as Fabric
    from treadle.linalg.toplevel import *
    from treadle.serialization import load as load
    from treadle.serialization import save as save
    from treadle.signal.toplevel import *
    from treadle.transforms.mapping import vmap as vmap

    __version__: str
else:
    _refuse = _lacking(__name__)
    _LOADED_LATE = {"Fabric": "fabric", "load": "serialization", "save": "serialization"}
    _LOADED_LATE["vmap"] = "transforms.mapping"
    _LOADED_LATE |= importlib.import_module("treadle.ops.deferred").DEFERRED

    def __getattr__(name):
        """Load a submodule on its first use."""
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("treadle")
        if name in _LOADED_LATE:
            return getattr(importlib.import_module(f"treadle.{_LOADED_LATE[name]}"), name)
        if name.isidentifier() and importlib.util.find_spec(f"treadle.{name}") is not None:
            return importlib.import_module(f"treadle.{name}")
        return _refuse(name)

    def __dir__():
        """Notebooks complete these names, so they include what has not been loaded yet."""
        modules = {module.name for module in pkgutil.iter_modules(globals()["__path__"])}
        return {*globals(), *modules, *_LOADED_LATE} - {"__main__"}
