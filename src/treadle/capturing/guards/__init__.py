"""Find what a function reads of Python's state, as facts that a replay can check.

`observer` sees which functions run, `bytecode` says which paths each of them follows, and `reach`
walks those paths through the objects that exist.
"""
