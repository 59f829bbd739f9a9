"""The sequence of a job, and its variants."""
