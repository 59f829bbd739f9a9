"""The places where a job can run. Each describes the job as data, and records its result."""
