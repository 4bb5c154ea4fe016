"""Transforms of functions: `vmap`, and derivatives in both directions. `treadle.func` has them."""
