"""One step, the loop and checkpoints."""
