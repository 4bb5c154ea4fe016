"""Schedules for learning rates. Call `step()` after the optimizer's, outside of captured code.

Most derive the next rate from the group's present one, so that several can act on one optimizer.
"""

from typing import TYPE_CHECKING

from treadle.core.missing import lacking as _lacking
from treadle.optim.lr_scheduler.base import LRScheduler as LRScheduler
from treadle.optim.lr_scheduler.cycles import CosineAnnealingLR as CosineAnnealingLR
from treadle.optim.lr_scheduler.cycles import (
    CosineAnnealingWarmRestarts as CosineAnnealingWarmRestarts,
)
from treadle.optim.lr_scheduler.cycles import CyclicLR as CyclicLR
from treadle.optim.lr_scheduler.cycles import OneCycleLR as OneCycleLR
from treadle.optim.lr_scheduler.factors import ConstantLR as ConstantLR
from treadle.optim.lr_scheduler.factors import ExponentialLR as ExponentialLR
from treadle.optim.lr_scheduler.factors import LambdaLR as LambdaLR
from treadle.optim.lr_scheduler.factors import LinearLR as LinearLR
from treadle.optim.lr_scheduler.factors import MultiplicativeLR as MultiplicativeLR
from treadle.optim.lr_scheduler.factors import MultiStepLR as MultiStepLR
from treadle.optim.lr_scheduler.factors import PolynomialLR as PolynomialLR
from treadle.optim.lr_scheduler.factors import StepLR as StepLR
from treadle.optim.lr_scheduler.plateau import ReduceLROnPlateau as ReduceLROnPlateau
from treadle.optim.lr_scheduler.sequential import ChainedScheduler as ChainedScheduler
from treadle.optim.lr_scheduler.sequential import SequentialLR as SequentialLR

#: The name that older programs subclass.
_LRScheduler = LRScheduler

if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
