"""Write a model as an ONNX file. It needs the `onnx` extra."""

from treadle.core.missing import lacking as _lacking
from treadle.onnx.exporting import export

__all__ = ["export"]

__getattr__ = _lacking(__name__)
