"""Optimizers, and schedules for their learning rates."""

from typing import TYPE_CHECKING

from treadle.core.missing import lacking as _lacking
from treadle.optim import lr_scheduler as lr_scheduler
from treadle.optim import swa_utils as swa_utils
from treadle.optim.adam import Adam as Adam
from treadle.optim.adam import AdamW as AdamW
from treadle.optim.adam import RAdam as RAdam
from treadle.optim.adam_variants import Adamax as Adamax
from treadle.optim.adam_variants import NAdam as NAdam
from treadle.optim.adam_variants import SparseAdam as SparseAdam
from treadle.optim.adaptive import Adadelta as Adadelta
from treadle.optim.adaptive import Adagrad as Adagrad
from treadle.optim.adaptive import RMSprop as RMSprop
from treadle.optim.classic import ASGD as ASGD
from treadle.optim.classic import Rprop as Rprop
from treadle.optim.lbfgs import LBFGS as LBFGS
from treadle.optim.matrices import Adafactor as Adafactor
from treadle.optim.matrices import Muon as Muon
from treadle.optim.optimizer import Optimizer as Optimizer
from treadle.optim.sgd import SGD as SGD

if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
