"""What layers compute, as functions without state."""

from typing import TYPE_CHECKING

from treadle.core.missing import lacking as _lacking
from treadle.nn.functional.activations import elu as elu
from treadle.nn.functional.activations import gelu as gelu
from treadle.nn.functional.activations import glu as glu
from treadle.nn.functional.activations import hardtanh as hardtanh
from treadle.nn.functional.activations import leaky_relu as leaky_relu
from treadle.nn.functional.activations import log_softmax as log_softmax
from treadle.nn.functional.activations import logsigmoid as logsigmoid
from treadle.nn.functional.activations import mish as mish
from treadle.nn.functional.activations import prelu as prelu
from treadle.nn.functional.activations import relu as relu
from treadle.nn.functional.activations import relu6 as relu6
from treadle.nn.functional.activations import relu_ as relu_
from treadle.nn.functional.activations import selu as selu
from treadle.nn.functional.activations import sigmoid as sigmoid
from treadle.nn.functional.activations import silu as silu
from treadle.nn.functional.activations import softmax as softmax
from treadle.nn.functional.activations import softplus as softplus
from treadle.nn.functional.activations import tanh as tanh
from treadle.nn.functional.affine import linear as linear
from treadle.nn.functional.attention import (
    scaled_dot_product_attention as scaled_dot_product_attention,
)
from treadle.nn.functional.bags import embedding_bag as embedding_bag
from treadle.nn.functional.classification import cross_entropy as cross_entropy
from treadle.nn.functional.classification import nll_loss as nll_loss
from treadle.nn.functional.convolutions import conv1d as conv1d
from treadle.nn.functional.convolutions import conv2d as conv2d
from treadle.nn.functional.convolutions import conv3d as conv3d
from treadle.nn.functional.convolutions import conv_transpose1d as conv_transpose1d
from treadle.nn.functional.convolutions import conv_transpose2d as conv_transpose2d
from treadle.nn.functional.convolutions import conv_transpose3d as conv_transpose3d
from treadle.nn.functional.ctc import ctc_loss as ctc_loss
from treadle.nn.functional.dropouts import dropout as dropout
from treadle.nn.functional.dropouts import dropout1d as dropout1d
from treadle.nn.functional.dropouts import dropout2d as dropout2d
from treadle.nn.functional.dropouts import dropout3d as dropout3d
from treadle.nn.functional.embeddings import embedding as embedding
from treadle.nn.functional.embeddings import one_hot as one_hot
from treadle.nn.functional.losses import binary_cross_entropy as binary_cross_entropy
from treadle.nn.functional.losses import (
    binary_cross_entropy_with_logits as binary_cross_entropy_with_logits,
)
from treadle.nn.functional.losses import huber_loss as huber_loss
from treadle.nn.functional.losses import kl_div as kl_div
from treadle.nn.functional.losses import l1_loss as l1_loss
from treadle.nn.functional.losses import mse_loss as mse_loss
from treadle.nn.functional.losses import smooth_l1_loss as smooth_l1_loss
from treadle.nn.functional.normalization import batch_norm as batch_norm
from treadle.nn.functional.normalization import cosine_similarity as cosine_similarity
from treadle.nn.functional.normalization import group_norm as group_norm
from treadle.nn.functional.normalization import instance_norm as instance_norm
from treadle.nn.functional.normalization import layer_norm as layer_norm
from treadle.nn.functional.normalization import normalize as normalize
from treadle.nn.functional.normalization import rms_norm as rms_norm
from treadle.nn.functional.pooling import adaptive_avg_pool1d as adaptive_avg_pool1d
from treadle.nn.functional.pooling import adaptive_avg_pool2d as adaptive_avg_pool2d
from treadle.nn.functional.pooling import adaptive_avg_pool3d as adaptive_avg_pool3d
from treadle.nn.functional.pooling import adaptive_max_pool1d as adaptive_max_pool1d
from treadle.nn.functional.pooling import adaptive_max_pool2d as adaptive_max_pool2d
from treadle.nn.functional.pooling import adaptive_max_pool3d as adaptive_max_pool3d
from treadle.nn.functional.pooling import avg_pool1d as avg_pool1d
from treadle.nn.functional.pooling import avg_pool2d as avg_pool2d
from treadle.nn.functional.pooling import avg_pool3d as avg_pool3d
from treadle.nn.functional.pooling import max_pool1d as max_pool1d
from treadle.nn.functional.pooling import max_pool2d as max_pool2d
from treadle.nn.functional.pooling import max_pool3d as max_pool3d
from treadle.nn.functional.resizing import interpolate as interpolate
from treadle.nn.functional.resizing import pad as pad
from treadle.nn.functional.resizing import pixel_shuffle as pixel_shuffle

if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
