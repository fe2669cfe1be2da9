"""Everything that reads stored results. Nothing here imports torch."""
