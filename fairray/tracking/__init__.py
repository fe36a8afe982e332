"""MLflow, writing and reading. Runs write to their folders, and MLflow mirrors those."""
