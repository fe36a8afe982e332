"""Ray Train and Ray Tune, and the commands that may use them. Ray is imported only once it is needed."""
