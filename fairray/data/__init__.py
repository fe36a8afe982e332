"""From a manifest and its images to a checked and split data set, and the batches drawn from it."""
