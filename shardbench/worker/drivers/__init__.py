"""The same workload through accelerate and Trainer. Each module has a function `setup`, as an engine's does."""
