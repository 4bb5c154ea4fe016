"""Fold a batch norm's running statistics into the layer before it, for inference."""

from __future__ import annotations

import copy

from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.nn.module import Module
from treadle.nn.parameter import Parameter


def fuse_conv_bn_weights(
    conv_w: Tensor,
    conv_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
    transpose: bool = False,
) -> tuple[Parameter, Parameter]:
    """The weight and bias of a convolution or a linear layer that also does the norm's work."""
    with using(grad=False):
        scale = (bn_rv + bn_eps).rsqrt() * (1 if bn_w is None else bn_w)
        weight = conv_w * scale.view(-1, *[1] * (conv_w.ndim - 1 - transpose))
        bias = ((0 if conv_b is None else conv_b) - bn_rm) * scale + (0 if bn_b is None else bn_b)
    learns = conv_w.requires_grad
    return Parameter(weight.to(conv_w.dtype), learns), Parameter(bias.to(conv_w.dtype), learns)


def fuse_conv_bn_eval[M: Module](conv: M, bn: Module, transpose: bool = False) -> M:
    """A copy of a convolution or a linear layer that gives `bn(conv(x))`."""
    if conv.training or bn.training or bn.running_mean is None:
        raise ValueError("Fusing needs both layers in eval() mode, and running statistics.")
    fused = copy.deepcopy(conv)
    norm = bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
    fused.weight, fused.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *norm, transpose)
    return fused


fuse_linear_bn_weights = fuse_conv_bn_weights
fuse_linear_bn_eval = fuse_conv_bn_eval
