"""The ATen operations that the bridge takes, each with its rule in Treadle's operations.

A rule gets the arguments of ATen's schema, less those about devices and layouts. It may raise for
arguments that it cannot take: that call then runs in PyTorch. An in-place operation uses the rule
of its plain form, and one that PyTorch composes of others needs no rule unless Treadle has a fused
operation for it. Every entry is checked against PyTorch's own samples.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import treadle.nn.functional as F
from treadle import special
from treadle.core.tensor import Tensor
from treadle.ir.primitives.control import check
from treadle.ops import functions as td

type Rule = Callable[..., Any]

#: By the name of the overload, less a ".default".
RULES: dict[str, Rule] = {}
#: The positions of the running statistics, whose update the schemas do not declare.
STATISTICS = {"batch_norm": (3, 4), "instance_norm": (3, 4)}
#: Those whose parts PyTorch casts under autocast, so that they are then taken apart.
CAST_INSIDE = {"einsum", "pad", "max_pool3d", "adaptive_avg_pool3d"}
#: Those that PyTorch writes in others in `torch._decomp`, with the same derivatives.
DECOMPOSED = {"rot90", "_unsafe_index.Tensor", "_weight_norm_interface"}

_REDUCTIONS = ("none", "mean", "sum")
_SAMPLING, _PADDING = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
_END = (1 << 63) - 1


def rule[Function: Rule](*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _same_names(module: object, names: str) -> None:
    for name in names.split():
        RULES[name] = getattr(module, name.partition(".")[0])


_same_names(
    td,
    """
    abs acos asin atan atanh bitwise_not ceil cos cosh digamma erf erfinv exp expm1 floor isfinite
    isinf isnan lgamma log log10 log1p log2 logical_not nan_to_num neg reciprocal relu round
    round.decimals rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc

    add.Tensor sub.Tensor mul.Tensor div.Tensor div.Tensor_mode floor_divide atan2 logaddexp
    maximum minimum remainder.Tensor remainder.Scalar fmod.Tensor fmod.Scalar pow.Tensor_Tensor
    pow.Tensor_Scalar pow.Scalar eq.Tensor eq.Scalar ne.Tensor ne.Scalar lt.Tensor lt.Scalar
    le.Tensor le.Scalar gt.Tensor gt.Scalar ge.Tensor ge.Scalar logical_and logical_or logical_xor
    bitwise_and.Tensor bitwise_and.Scalar bitwise_or.Tensor bitwise_or.Scalar bitwise_xor.Tensor
    bitwise_xor.Scalar mul.Scalar div.Scalar

    addcdiv addcmul clamp clamp.Tensor clamp_max clamp_min clamp_max.Tensor clamp_min.Tensor
    lerp.Scalar lerp.Tensor masked_fill.Scalar masked_fill.Tensor where.self

    all all.dim any any.dim argmax argmin cumprod cumsum logsumexp max max.dim min min.dim mean
    prod prod.dim_int sum sort sort.stable topk trace searchsorted.Tensor bucketize.Tensor

    addmm baddbmm bmm dot matmul mm mv

    cat stack flip clone detach diagonal diag_embed permute select.int split.Tensor squeeze
    squeeze.dim t transpose.int unbind.int unsqueeze tril triu

    index_select index_copy scatter.src scatter.value scatter_add index_add scatter_reduce.two
    index_fill.int_Scalar index_fill.int_Tensor index_reduce masked_scatter take select_scatter
    slice_scatter diagonal_scatter

    acosh asinh copysign.Tensor fmax fmin frac hypot cummax cummin logcumsumexp

    arange arange.start arange.start_step eye eye.m full full_like linspace ones ones_like zeros
    zeros_like rand rand_like randn randn_like randint randint.low randperm bernoulli multinomial
    """,
)
_same_names(special, "erfc exp2 logit sinc xlogy.Tensor")
_same_names(
    F,
    """
    gelu glu hardtanh leaky_relu mish prelu relu6 selu silu softplus linear pixel_shuffle pad
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d dropout celu hardshrink
    hardsigmoid hardswish softshrink threshold channel_shuffle pixel_unshuffle
    """,
)
RULES |= {
    "alias": lambda x: x.view(x.shape),
    "expand": lambda x, size, implicit=False: x.expand(size),
    "view": lambda x, size: x.reshape(size),
    "_unsafe_view": lambda x, size: x.reshape(size),
    "split_with_sizes": td.split,
    "unsafe_split.Tensor": td.split,
    "squeeze.dims": lambda x, dims: x.squeeze(dims) if dims else x.view(x.shape),
    "unfold": Tensor.unfold,
    "cdist": lambda x, y, p=2.0, compute_mode=None: td.cdist(x, y, p),
    "repeat": lambda x, repeats: x.repeat(repeats),
    "roll": lambda x, shifts, dims=(): x.roll(shifts, dims or None),
    "repeat_interleave.self_int": td.repeat_interleave,
    "constant_pad_nd": lambda x, pad, value=0: F.pad(x, pad, value=value),
    "_to_copy": lambda x, dtype: x.to(dtype),
    "copy_": lambda x, source, non_blocking=False: source.to(x.dtype).expand(x.shape),
    "zero": td.zeros_like,
    "fill.Scalar": td.full_like,
    "fill_.Tensor": lambda x, value: value.to(x.dtype).expand(x.shape),
    "scalar_tensor": lambda value, dtype: td.full((), value, dtype=dtype),
    "empty.memory_format": td.zeros,
    "empty_like": td.zeros_like,
    "new_empty": Tensor.new_zeros,
    "new_zeros": Tensor.new_zeros,
    "new_ones": Tensor.new_ones,
    "new_full": Tensor.new_full,
    "add.Scalar": lambda x, other, alpha=1: td.add(x, other, alpha=alpha),
    "sub.Scalar": lambda x, other, alpha=1: td.sub(x, other, alpha=alpha),
    "rsub.Scalar": lambda x, other, alpha=1: td.sub(other, x, alpha=alpha),
    "rsub.Tensor": lambda x, other, alpha=1: td.sub(other, x, alpha=alpha),
    "pow_.Scalar": td.pow,
    "pow_.Tensor": td.pow,
    "floor_divide_.Tensor": td.floor_divide,
    "gather": lambda x, dim, index: x.gather(dim, index),
    "einsum": lambda equation, operands, path=None: td.einsum(equation, *operands),
    "_softmax": lambda x, dim, half_to_float: x.softmax(dim),
    "_log_softmax": lambda x, dim, half_to_float: x.log_softmax(dim),
    "log_sigmoid": F.logsigmoid,
    "uniform_": lambda x, low=0, high=1: td.empty_like(x).uniform_(low, high),
    "normal_": lambda x, mean=0, std=1: td.empty_like(x).normal_(mean, std),
    "bernoulli_.float": lambda x, p=0.5: td.empty_like(x).bernoulli_(p),
    "bernoulli.p": td.bernoulli,
}


@rule("_assert_async.msg")
def _assert(condition: Tensor, message: str) -> tuple[()]:
    """What Dynamo makes of an `assert` about a tensor."""
    message = message.replace("{", "{{").replace("}", "}}")
    check((condition == 0).reshape(()), error=RuntimeError, message=message)
    return ()


@rule("slice.Tensor")
def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor:
    end = None if type(end) is int and end == _END else end
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))]


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@rule("index.Tensor")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[_key(indices)]


@rule("index_put")
def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    if accumulate:
        places = td.arange(x.numel()).view(x.shape)[_key(indices)]
        sums = x.flatten().index_add(0, places.flatten(), values.expand(places.shape).flatten())
        return sums.view(x.shape)
    result = x.clone()
    result[_key(indices)] = values
    return result


def _over_dims(reduce: Rule) -> Rule:
    """For ATen an empty list of dimensions means all of them."""
    return lambda x, dim=None, keepdim=False, **options: reduce(
        x, dim or None, keepdim=keepdim, **options
    )


RULES |= {
    name: _over_dims(getattr(td, name.partition(".")[0]))
    for name in ("sum.dim_IntList", "mean.dim", "amax", "amin", "var.correction", "std.correction")
}


@rule("var_mean.correction")
def _var_mean(x: Tensor, dim: Any = None, *, keepdim: bool = False, **options: Any) -> Any:
    return x.var(dim or None, keepdim=keepdim, **options), x.mean(dim or None, keepdim)


@rule("linalg_vector_norm")
def _vector_norm(
    x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    return td.norm(x, order, dim or None, keepdim, dtype)


@rule("elu")
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    if input_scale != 1:
        raise NotImplementedError("it has no input_scale")
    return F.elu(x, alpha) * scale


# Layers.


def _each(sizes: Sequence[int], count: int) -> tuple[int, ...]:
    """One size stands for all dimensions."""
    return tuple(sizes) * (count if len(sizes) == 1 else 1)


@rule("convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    rank = weight.ndim - 2
    stride, padding, dilation = (_each(sizes, rank) for sizes in (stride, padding, dilation))
    if transposed:
        convolve = getattr(F, f"conv_transpose{rank}d")
        extra = _each(output_padding, rank)
        return convolve(x, weight, bias, stride, padding, extra, groups, dilation)
    return getattr(F, f"conv{rank}d")(x, weight, bias, stride, padding, dilation, groups)


def _pooling(pool: Rule, rank: int) -> Rule:
    def pooled(x: Tensor, size: Any, stride: Any = (), *rest: Any) -> Tensor:
        settings = (size, stride or size, *rest)
        return pool(x, *[_each(s, rank) if isinstance(s, list | tuple) else s for s in settings])

    return pooled


def _resizing(mode: str) -> Rule:
    def resized(x: Tensor, size: Any, *rest: Any) -> Tensor:
        *corners, scales = rest
        return F.interpolate(x, size, scales, mode, *corners)

    return resized


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _name in (f"max_pool{_rank}d", f"avg_pool{_rank}d"):
        RULES[_name] = _pooling(getattr(F, _name), _rank)
    RULES[f"upsample_nearest{_rank}d.vec"] = _resizing("nearest")
    RULES[f"upsample_{_linear}{_rank}d.vec"] = _resizing(_linear)
RULES["upsample_bicubic2d.vec"] = _resizing("bicubic")
RULES["adaptive_max_pool2d"] = lambda x, size: F.adaptive_max_pool2d(x, size, True)


@rule("layer_norm")
def _layer_norm(x: Tensor, *settings: Any) -> Tensor:
    return F.layer_norm(x, *settings[:4])


@rule("group_norm")
def _group_norm(x: Tensor, *settings: Any) -> Tensor:
    return F.group_norm(x, *settings[:4])


def _with_statistics(norm: Rule) -> Rule:
    return lambda x, weight, bias, mean, variance, training, momentum, eps, cudnn: norm(
        x, mean, variance, weight, bias, training, momentum, eps
    )


RULES |= {name: _with_statistics(getattr(F, name)) for name in STATISTICS}
RULES["im2col"] = F.unfold
RULES["col2im"] = F.fold
RULES["grid_sampler"] = lambda x, grid, mode, padding, corners: F.grid_sample(
    x, grid, _SAMPLING[mode], _PADDING[padding], corners
)
RULES["affine_grid_generator"] = F.affine_grid
RULES["rms_norm"] = F.rms_norm
RULES["scaled_dot_product_attention"] = F.scaled_dot_product_attention


@rule("embedding")
def _embedding(
    weight: Tensor, indices: Tensor, padding: int = -1, scale: bool = False, sparse: bool = False
) -> Tensor:
    if sparse:
        raise NotImplementedError("it has no sparse gradients")
    return F.embedding(indices, weight, None if padding < 0 else padding, scale_grad_by_freq=scale)


# Losses.


def _distance(loss: Rule) -> Rule:
    def measured(x: Tensor, target: Tensor, reduction: int = 1, *rest: Any) -> Tensor:
        names = ["beta" if loss is F.smooth_l1_loss else "delta"]
        settings = dict(zip(names, rest, strict=False))
        return loss(*td.broadcast_tensors(x, target), reduction=_REDUCTIONS[reduction], **settings)

    return measured


RULES |= {
    name: _distance(getattr(F, name)) for name in ("mse_loss", "smooth_l1_loss", "huber_loss")
}


@rule("cross_entropy_loss")
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    how = _REDUCTIONS[reduction]
    return F.cross_entropy(x, target, weight, None, ignore_index, None, how, label_smoothing)


@rule("nll_loss_nd")
def _nll_loss(
    x: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignore_index: int = -100
) -> Tensor:
    return F.nll_loss(x, target, weight, None, ignore_index, None, _REDUCTIONS[reduction])


@rule("binary_cross_entropy")
def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Any = None, how: int = 1) -> Tensor:
    return F.binary_cross_entropy(x, target, weight, reduction=_REDUCTIONS[how])


@rule("binary_cross_entropy_with_logits")
def _binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, how: int = 1
) -> Tensor:
    return F.binary_cross_entropy_with_logits(
        x, target, weight, reduction=_REDUCTIONS[how], pos_weight=pos_weight
    )
