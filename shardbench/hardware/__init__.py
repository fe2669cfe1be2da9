"""Facts about GPUs and about the host."""
