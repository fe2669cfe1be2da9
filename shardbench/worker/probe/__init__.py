"""The measurement: memory meters, the step schedule, and reading settings back from live objects."""
