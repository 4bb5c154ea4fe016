"""What layers compute, as functions without state."""

from typing import TYPE_CHECKING

from treadle.core.missing import lacking as _lacking
from treadle.nn.functional.activations import celu as celu
from treadle.nn.functional.activations import celu_ as celu_
from treadle.nn.functional.activations import elu as elu
from treadle.nn.functional.activations import elu_ as elu_
from treadle.nn.functional.activations import gelu as gelu
from treadle.nn.functional.activations import glu as glu
from treadle.nn.functional.activations import gumbel_softmax as gumbel_softmax
from treadle.nn.functional.activations import hardshrink as hardshrink
from treadle.nn.functional.activations import hardsigmoid as hardsigmoid
from treadle.nn.functional.activations import hardswish as hardswish
from treadle.nn.functional.activations import hardtanh as hardtanh
from treadle.nn.functional.activations import hardtanh_ as hardtanh_
from treadle.nn.functional.activations import leaky_relu as leaky_relu
from treadle.nn.functional.activations import leaky_relu_ as leaky_relu_
from treadle.nn.functional.activations import log_softmax as log_softmax
from treadle.nn.functional.activations import logsigmoid as logsigmoid
from treadle.nn.functional.activations import mish as mish
from treadle.nn.functional.activations import prelu as prelu
from treadle.nn.functional.activations import relu as relu
from treadle.nn.functional.activations import relu6 as relu6
from treadle.nn.functional.activations import relu_ as relu_
from treadle.nn.functional.activations import rrelu as rrelu
from treadle.nn.functional.activations import rrelu_ as rrelu_
from treadle.nn.functional.activations import selu as selu
from treadle.nn.functional.activations import selu_ as selu_
from treadle.nn.functional.activations import sigmoid as sigmoid
from treadle.nn.functional.activations import silu as silu
from treadle.nn.functional.activations import softmax as softmax
from treadle.nn.functional.activations import softmin as softmin
from treadle.nn.functional.activations import softplus as softplus
from treadle.nn.functional.activations import softshrink as softshrink
from treadle.nn.functional.activations import softsign as softsign
from treadle.nn.functional.activations import tanh as tanh
from treadle.nn.functional.activations import tanhshrink as tanhshrink
from treadle.nn.functional.activations import threshold as threshold
from treadle.nn.functional.activations import threshold_ as threshold_
from treadle.nn.functional.affine import bilinear as bilinear
from treadle.nn.functional.affine import linear as linear
from treadle.nn.functional.attention import (
    scaled_dot_product_attention as scaled_dot_product_attention,
)
from treadle.nn.functional.bags import embedding_bag as embedding_bag
from treadle.nn.functional.classification import cross_entropy as cross_entropy
from treadle.nn.functional.classification import linear_cross_entropy as linear_cross_entropy
from treadle.nn.functional.classification import nll_loss as nll_loss
from treadle.nn.functional.convolutions import conv1d as conv1d
from treadle.nn.functional.convolutions import conv2d as conv2d
from treadle.nn.functional.convolutions import conv3d as conv3d
from treadle.nn.functional.convolutions import conv_transpose1d as conv_transpose1d
from treadle.nn.functional.convolutions import conv_transpose2d as conv_transpose2d
from treadle.nn.functional.convolutions import conv_transpose3d as conv_transpose3d
from treadle.nn.functional.ctc import ctc_loss as ctc_loss
from treadle.nn.functional.dropouts import alpha_dropout as alpha_dropout
from treadle.nn.functional.dropouts import dropout as dropout
from treadle.nn.functional.dropouts import dropout1d as dropout1d
from treadle.nn.functional.dropouts import dropout2d as dropout2d
from treadle.nn.functional.dropouts import dropout3d as dropout3d
from treadle.nn.functional.dropouts import feature_alpha_dropout as feature_alpha_dropout
from treadle.nn.functional.embeddings import embedding as embedding
from treadle.nn.functional.embeddings import one_hot as one_hot
from treadle.nn.functional.heads import multi_head_attention_forward as multi_head_attention_forward
from treadle.nn.functional.losses import binary_cross_entropy as binary_cross_entropy
from treadle.nn.functional.losses import (
    binary_cross_entropy_with_logits as binary_cross_entropy_with_logits,
)
from treadle.nn.functional.losses import gaussian_nll_loss as gaussian_nll_loss
from treadle.nn.functional.losses import huber_loss as huber_loss
from treadle.nn.functional.losses import kl_div as kl_div
from treadle.nn.functional.losses import l1_loss as l1_loss
from treadle.nn.functional.losses import mse_loss as mse_loss
from treadle.nn.functional.losses import poisson_nll_loss as poisson_nll_loss
from treadle.nn.functional.losses import smooth_l1_loss as smooth_l1_loss
from treadle.nn.functional.margins import cosine_embedding_loss as cosine_embedding_loss
from treadle.nn.functional.margins import hinge_embedding_loss as hinge_embedding_loss
from treadle.nn.functional.margins import margin_ranking_loss as margin_ranking_loss
from treadle.nn.functional.margins import multi_margin_loss as multi_margin_loss
from treadle.nn.functional.margins import multilabel_margin_loss as multilabel_margin_loss
from treadle.nn.functional.margins import multilabel_soft_margin_loss as multilabel_soft_margin_loss
from treadle.nn.functional.margins import pairwise_distance as pairwise_distance
from treadle.nn.functional.margins import pdist as pdist
from treadle.nn.functional.margins import soft_margin_loss as soft_margin_loss
from treadle.nn.functional.margins import triplet_margin_loss as triplet_margin_loss
from treadle.nn.functional.margins import (
    triplet_margin_with_distance_loss as triplet_margin_with_distance_loss,
)
from treadle.nn.functional.normalization import batch_norm as batch_norm
from treadle.nn.functional.normalization import cosine_similarity as cosine_similarity
from treadle.nn.functional.normalization import group_norm as group_norm
from treadle.nn.functional.normalization import instance_norm as instance_norm
from treadle.nn.functional.normalization import layer_norm as layer_norm
from treadle.nn.functional.normalization import local_response_norm as local_response_norm
from treadle.nn.functional.normalization import normalize as normalize
from treadle.nn.functional.normalization import rms_norm as rms_norm
from treadle.nn.functional.patches import channel_shuffle as channel_shuffle
from treadle.nn.functional.patches import fold as fold
from treadle.nn.functional.patches import pixel_shuffle as pixel_shuffle
from treadle.nn.functional.patches import pixel_unshuffle as pixel_unshuffle
from treadle.nn.functional.patches import unfold as unfold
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
from treadle.nn.functional.pooling_variants import (
    adaptive_max_pool1d_with_indices as adaptive_max_pool1d_with_indices,
)
from treadle.nn.functional.pooling_variants import (
    adaptive_max_pool2d_with_indices as adaptive_max_pool2d_with_indices,
)
from treadle.nn.functional.pooling_variants import (
    adaptive_max_pool3d_with_indices as adaptive_max_pool3d_with_indices,
)
from treadle.nn.functional.pooling_variants import fractional_max_pool2d as fractional_max_pool2d
from treadle.nn.functional.pooling_variants import (
    fractional_max_pool2d_with_indices as fractional_max_pool2d_with_indices,
)
from treadle.nn.functional.pooling_variants import fractional_max_pool3d as fractional_max_pool3d
from treadle.nn.functional.pooling_variants import (
    fractional_max_pool3d_with_indices as fractional_max_pool3d_with_indices,
)
from treadle.nn.functional.pooling_variants import lp_pool1d as lp_pool1d
from treadle.nn.functional.pooling_variants import lp_pool2d as lp_pool2d
from treadle.nn.functional.pooling_variants import lp_pool3d as lp_pool3d
from treadle.nn.functional.pooling_variants import (
    max_pool1d_with_indices as max_pool1d_with_indices,
)
from treadle.nn.functional.pooling_variants import (
    max_pool2d_with_indices as max_pool2d_with_indices,
)
from treadle.nn.functional.pooling_variants import (
    max_pool3d_with_indices as max_pool3d_with_indices,
)
from treadle.nn.functional.pooling_variants import max_unpool1d as max_unpool1d
from treadle.nn.functional.pooling_variants import max_unpool2d as max_unpool2d
from treadle.nn.functional.pooling_variants import max_unpool3d as max_unpool3d
from treadle.nn.functional.resizing import interpolate as interpolate
from treadle.nn.functional.resizing import pad as pad
from treadle.nn.functional.resizing import upsample as upsample
from treadle.nn.functional.resizing import upsample_bilinear as upsample_bilinear
from treadle.nn.functional.resizing import upsample_nearest as upsample_nearest
from treadle.nn.functional.sampling import affine_grid as affine_grid
from treadle.nn.functional.sampling import grid_sample as grid_sample

if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
