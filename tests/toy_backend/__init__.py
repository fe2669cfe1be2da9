"""A whole new backend: a description and an engine, and nothing else."""
