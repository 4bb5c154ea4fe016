"""Save and load nested tensors and plain values as safetensors. docs/formats.md has the format."""

from treadle.serialization.errors import LoadError
from treadle.serialization.files import load, save

__all__ = ["LoadError", "load", "save"]
