"""Start, watch and end ranks, and save what they report."""
