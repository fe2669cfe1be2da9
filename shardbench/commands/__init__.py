"""One module per command. The command line and the Python interface both call these."""
