"""Functions for gradients, parameters and batches of sequences."""

from typing import TYPE_CHECKING

from treadle.core.missing import lacking as _lacking
from treadle.nn.utils import parametrizations as parametrizations
from treadle.nn.utils import parametrize as parametrize
from treadle.nn.utils import prune as prune
from treadle.nn.utils import rnn as rnn
from treadle.nn.utils.clipping import clip_grad_norm_ as clip_grad_norm_
from treadle.nn.utils.clipping import clip_grad_value_ as clip_grad_value_
from treadle.nn.utils.clipping import clip_grads_with_norm_ as clip_grads_with_norm_
from treadle.nn.utils.clipping import get_total_norm as get_total_norm
from treadle.nn.utils.fusion import fuse_conv_bn_eval as fuse_conv_bn_eval
from treadle.nn.utils.fusion import fuse_conv_bn_weights as fuse_conv_bn_weights
from treadle.nn.utils.fusion import fuse_linear_bn_eval as fuse_linear_bn_eval
from treadle.nn.utils.fusion import fuse_linear_bn_weights as fuse_linear_bn_weights
from treadle.nn.utils.vectors import parameters_to_vector as parameters_to_vector
from treadle.nn.utils.vectors import vector_to_parameters as vector_to_parameters
from treadle.nn.utils.weight_norms import remove_spectral_norm as remove_spectral_norm
from treadle.nn.utils.weight_norms import remove_weight_norm as remove_weight_norm
from treadle.nn.utils.weight_norms import spectral_norm as spectral_norm
from treadle.nn.utils.weight_norms import weight_norm as weight_norm

if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
