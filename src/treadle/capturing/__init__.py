"""Record a function once, and replay it as one program for as long as that is right."""

from treadle.capturing.function import Captured, capture
from treadle.capturing.printing import print
from treadle.capturing.step.result import StepResult
from treadle.capturing.step.training import CapturedStep, capture_step

__all__ = ["Captured", "CapturedStep", "StepResult", "capture", "capture_step", "print"]
