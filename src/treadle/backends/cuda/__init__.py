"""The CUDA back end: CuPy arrays, and kernels that are emitted as Triton."""
