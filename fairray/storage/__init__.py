"""A run's folder, files that a crash cannot leave half written, and S3 and GCS."""
