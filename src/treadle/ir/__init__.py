"""The vocabulary of every other layer: dtypes, primitives with their derivative rules, graphs."""
