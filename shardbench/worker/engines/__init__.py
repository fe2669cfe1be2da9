"""One module per backend, each with `setup(job, world, workload) -> Engine`."""
