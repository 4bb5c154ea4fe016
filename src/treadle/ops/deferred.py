"""Operations whose modules are loaded by their first use, to keep `import treadle` quick."""

from __future__ import annotations

import importlib
from typing import Any, final

from treadle.core.tensor import Tensor
from treadle.ops.declaration import attach

#: For each module, its operations that are methods too, and those that are only functions.
_DECLARED = {
    "distributions.sampling": ("", "binomial poisson"),
    "linalg.toplevel": (
        "cholesky cholesky_inverse cholesky_solve det geqrf inverse logdet lu lu_solve matrix_exp "
        "matrix_power orgqr ormqr pinverse qr slogdet svd triangular_solve",
        "lu_unpack pca_lowrank svd_lowrank",
    ),
    "nn.functional": (
        "",
        "adaptive_avg_pool1d avg_pool1d bilinear celu channel_shuffle conv1d conv2d conv3d "
        "conv_transpose1d conv_transpose2d conv_transpose3d cosine_similarity group_norm "
        "hardshrink layer_norm max_pool1d max_pool2d max_pool3d pairwise_distance pdist "
        "pixel_shuffle pixel_unshuffle prelu rms_norm rrelu selu threshold",
    ),
    "nn.toplevel": (
        "",
        "constant_pad_nd dropout grid_sampler grid_sampler_2d grid_sampler_3d native_batch_norm "
        "native_group_norm native_layer_norm",
    ),
    "signal.toplevel": (
        "istft stft",
        "bartlett_window blackman_window hamming_window hann_window kaiser_window",
    ),
}
#: The module of each function, within the package.
DEFERRED = {name: module for module, both in _DECLARED.items() for name in " ".join(both).split()}


@final
class _Method:
    """Stands on `Tensor` until its module is loaded, whose declaration then takes its place."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        importlib.import_module(f"treadle.{DEFERRED[self.name]}")
        return vars(Tensor)[self.name].__get__(tensor, owner)


for _methods, _ in _DECLARED.values():
    for _name in _methods.split():
        attach(_Method(_name), _name)
