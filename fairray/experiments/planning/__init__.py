"""`check --plan`: a job's time, disk and memory, from its own stages on a few rows."""
