"""Tensors and what happens when an operation is called on them: run, record on the tape, trace."""
