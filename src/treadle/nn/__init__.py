"""Layers, losses and the modules that hold them."""

from typing import TYPE_CHECKING

from treadle.nn import functional as functional
from treadle.nn import init as init
from treadle.nn import utils as utils
from treadle.nn.activations import ELU as ELU
from treadle.nn.activations import GELU as GELU
from treadle.nn.activations import SELU as SELU
from treadle.nn.activations import Hardtanh as Hardtanh
from treadle.nn.activations import LeakyReLU as LeakyReLU
from treadle.nn.activations import LogSigmoid as LogSigmoid
from treadle.nn.activations import LogSoftmax as LogSoftmax
from treadle.nn.activations import Mish as Mish
from treadle.nn.activations import ReLU as ReLU
from treadle.nn.activations import ReLU6 as ReLU6
from treadle.nn.activations import Sigmoid as Sigmoid
from treadle.nn.activations import SiLU as SiLU
from treadle.nn.activations import Softmax as Softmax
from treadle.nn.activations import Softplus as Softplus
from treadle.nn.activations import Tanh as Tanh
from treadle.nn.attention import MultiheadAttention as MultiheadAttention
from treadle.nn.containers import ModuleDict as ModuleDict
from treadle.nn.containers import ModuleList as ModuleList
from treadle.nn.containers import ParameterDict as ParameterDict
from treadle.nn.containers import ParameterList as ParameterList
from treadle.nn.containers import Sequential as Sequential
from treadle.nn.dropout import Dropout as Dropout
from treadle.nn.dropout import Dropout1d as Dropout1d
from treadle.nn.dropout import Dropout2d as Dropout2d
from treadle.nn.dropout import Dropout3d as Dropout3d
from treadle.nn.embedding import Embedding as Embedding
from treadle.nn.linear import Flatten as Flatten
from treadle.nn.linear import Identity as Identity
from treadle.nn.linear import Linear as Linear
from treadle.nn.linear import Unflatten as Unflatten
from treadle.nn.losses import BCELoss as BCELoss
from treadle.nn.losses import BCEWithLogitsLoss as BCEWithLogitsLoss
from treadle.nn.losses import CrossEntropyLoss as CrossEntropyLoss
from treadle.nn.losses import HuberLoss as HuberLoss
from treadle.nn.losses import KLDivLoss as KLDivLoss
from treadle.nn.losses import L1Loss as L1Loss
from treadle.nn.losses import MSELoss as MSELoss
from treadle.nn.losses import NLLLoss as NLLLoss
from treadle.nn.losses import SmoothL1Loss as SmoothL1Loss
from treadle.nn.missing import lacking as _lacking
from treadle.nn.module import Module as Module
from treadle.nn.normalization import BatchNorm1d as BatchNorm1d
from treadle.nn.normalization import BatchNorm2d as BatchNorm2d
from treadle.nn.normalization import BatchNorm3d as BatchNorm3d
from treadle.nn.normalization import GroupNorm as GroupNorm
from treadle.nn.normalization import InstanceNorm1d as InstanceNorm1d
from treadle.nn.normalization import InstanceNorm2d as InstanceNorm2d
from treadle.nn.normalization import InstanceNorm3d as InstanceNorm3d
from treadle.nn.normalization import LayerNorm as LayerNorm
from treadle.nn.normalization import RMSNorm as RMSNorm
from treadle.nn.parameter import Parameter as Parameter
from treadle.nn.resizing import Upsample as Upsample
from treadle.nn.transformer import Transformer as Transformer
from treadle.nn.transformer import TransformerDecoder as TransformerDecoder
from treadle.nn.transformer import TransformerDecoderLayer as TransformerDecoderLayer
from treadle.nn.transformer import TransformerEncoder as TransformerEncoder
from treadle.nn.transformer import TransformerEncoderLayer as TransformerEncoderLayer

if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
