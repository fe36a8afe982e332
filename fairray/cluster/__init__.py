"""Ray Train, Tune and Jobs. Ray is imported here alone, and only once it is needed."""
