"""The same workload through the layers that users train with. Each has `setup`, as a backend does."""
