"""A finished model at work on new images, which needs no job, labels or demographics."""
