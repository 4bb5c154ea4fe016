"""Find what a function reads of Python's state, as facts that a replay can check.

`observer` is told of each instruction before it runs, and `instructions` looks at its operands.
`attributes`, `calls` and `containers` say what Python will read from those, and `handover` what
unobserved code may. They note it in `dependencies`. Whatever they do not know makes the trace
opaque: it then serves one call only.
"""
