"""The `treadle` command, and the `torch` that it offers to scripts."""
