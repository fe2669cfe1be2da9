"""Changes to other libraries that a mode needs."""
