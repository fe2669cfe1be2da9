"""One module for each backend, with a function `setup(job, world, workload)` that returns its Engine."""
