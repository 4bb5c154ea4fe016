"""PyTorch-shaped functions and Tensor methods: they validate and promote, then call primitives."""
