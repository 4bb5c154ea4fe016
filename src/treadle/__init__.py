"""Treadle: PyTorch-shaped training, compiled into one native program per step."""

from treadle import autograd as autograd
from treadle.autograd import Gradients as Gradients
from treadle.autograd import enable_grad as enable_grad
from treadle.autograd import gradients as gradients
from treadle.autograd import inference_mode as inference_mode
from treadle.autograd import is_grad_enabled as is_grad_enabled
from treadle.autograd import no_grad as no_grad
from treadle.autograd import set_grad_enabled as set_grad_enabled
