"""The error for a name of PyTorch's that has no twin here."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn


def lacking(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for `module`."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(f"Treadle lacks '{name}': there is no {module}.{name}.", name=name)

    return refuse


class Lacking:
    """A base of `Tensor` that refuses, by name, those of PyTorch's members that `Tensor` lacks.

    A `__getattr__` would need no list, but on Python 3.11 it slows every access to an attribute.
    """

    __slots__ = ()

    def __dir__(self) -> list[str]:
        kind = type(self)
        return [name for name in super().__dir__() if hasattr(kind, name) or name in vars(self)]


class _Refusal:
    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        lacking("Tensor")(self.name)


#: Each also stands for its in-place form.
_TENSOR_MEMBERS = """
    H acosh addbmm addmm_ addmv addr adjoint aminmax angle apply_ arccosh arcsinh arctanh argwhere
    as_strided as_strided_scatter as_subclass asinh baddbmm_ cauchy_ ccol_indices cdouble cfloat
    chalf cholesky cholesky_inverse cholesky_solve coalesce col_indices conj conj_physical
    const_data_ptr copysign corrcoef cov cross crow_indices cummax cummin deg2rad dense_dim
    dequantize det diagflat diagonal_scatter dim_order dist dsplit eig erfc exp2 fill_diagonal_ fix
    fliplr flipud float_power fmax fmin frac frexp gcd geometric_ geqrf ger get_device grad_dtype
    greater greater_equal hardshrink hash_tensor heaviside histc histogram hsplit hypot i0 igamma
    igammac imag index index_fill index_put index_reduce indices inner int_repr inverse ipu
    is_coalesced is_complex is_conj is_distributed is_inference is_ipu is_maia is_meta is_mkldnn
    is_mps is_mtia is_neg is_nested is_nonzero is_pinned is_quantized is_same_size is_set_to
    is_shared is_signed is_sparse_csr is_vulkan is_xla is_xpu isneginf isposinf isreal istft
    itemsize kron kthvalue layout lcm ldexp less less_equal log_normal_ logaddexp2 logcumsumexp
    logdet logit lstsq lu lu_solve mH map2_ map_ masked_scatter matrix_exp matrix_power mode
    module_load msort mtia mvlgamma nanmean nanmedian nanquantile nansum narrow_copy
    new_empty_strided nextafter nonzero_static not_equal orgqr ormqr output_nr pinverse polygamma
    positive prelu put q_per_channel_axis q_per_channel_scales q_per_channel_zero_points q_scale
    q_zero_point qr qscheme quantile rad2deg random_ real record_stream
    register_post_accumulate_grad_hook reinforce renorm resize resize_as resize_as_sparse_
    resolve_conj resolve_neg rot90 row_indices scatter_reduce select_scatter set_ sgn share_memory_
    signbit sinc slice_inverse slice_scatter slogdet smm solve sparse_dim sparse_mask sparse_resize_
    sparse_resize_and_clear_ split_with_sizes sspaddmm stft storage storage_offset storage_type
    sum_to_size svd swapdims_ symeig take tensor_split to_dense to_mkldnn to_padded_tensor to_sparse
    to_sparse_bsc to_sparse_bsr to_sparse_coo to_sparse_csc to_sparse_csr triangular_solve unfold
    unique_consecutive unsafe_chunk unsafe_split unsafe_split_with_sizes untyped_storage values vdot
    volatile vsplit xlogy xpu
"""
for _name in _TENSOR_MEMBERS.split():
    for _form in {_name, _name.rstrip("_") + "_"}:
        setattr(Lacking, _form, _Refusal(_form))
