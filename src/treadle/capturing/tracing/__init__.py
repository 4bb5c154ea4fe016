"""Run a function on stand-ins, and note what it takes from outside and leaves there."""
