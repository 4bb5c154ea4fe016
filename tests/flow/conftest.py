import itertools

import pytest

from treadle import flow


@pytest.fixture
def estimate(tmp_path):
    """From arrays of samples to their cache and its summary. Keys count through all arrays."""
    numbers = itertools.count()

    def run(*groups, **settings):
        preprocessor = flow.CDCPreprocessor(**settings)
        for group in groups:
            preprocessor.add_latents(group)
        path = tmp_path / f"cache{next(numbers)}.safetensors"
        summary = preprocessor.compute_all(path, progress=False)
        return flow.GammaBDataset(path), summary

    return run
