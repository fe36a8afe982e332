"""Assembles one run, from its job to its finished folder. Knows nothing of Ray."""
