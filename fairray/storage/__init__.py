"""Files on S3 or GCS: fetching inputs, and keeping a run's folder there."""
