"""Turn a traced call into a program, and the straight-line function that launches it."""
