"""From a manifest and its images to the batches of a run."""
