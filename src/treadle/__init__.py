"""Treadle: PyTorch-shaped training, compiled into one native program per step."""
