"""The captured training step: forward, backward, clipping and the update."""
