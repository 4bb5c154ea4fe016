"""Treadle beside PyTorch and JAX. Start with `python -m benchmarks --help`."""
