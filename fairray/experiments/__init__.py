"""A run, a study and a search, each from its job to its finished folder. Knows nothing of Ray."""
