"""The data that passes between the layers: scenarios, jobs, events and stored results."""
