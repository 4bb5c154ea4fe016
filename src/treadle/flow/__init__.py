"""Flow matching, with noise that follows the data's local geometry. t = 0 is noise, t = 1 data."""

from treadle.flow.cache import Eigenpairs, GammaBDataset
from treadle.flow.paths import apply_cdc_noise_transformation, conditional_path
from treadle.flow.preprocessor import CDCPreprocessor, Summary
from treadle.flow.sampling import sample

__all__ = [
    "CDCPreprocessor",
    "Eigenpairs",
    "GammaBDataset",
    "Summary",
    "apply_cdc_noise_transformation",
    "conditional_path",
    "sample",
]
