"""The public functions that load a job, choose where it runs, and return a typed result."""
