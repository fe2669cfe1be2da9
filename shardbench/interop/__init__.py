"""Other libraries' configs to and from scenario keys, on plain dicts."""
