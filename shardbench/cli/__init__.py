"""The command line: parse, call and print. Each command imports what it needs, so that `--help` is instant."""

import signal
import sys


def main() -> None:
    try:
        # A scheduler's or a CI runner's request to stop keeps what finished, as Ctrl-C does.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # The import is in here so that an early Ctrl-C gets no traceback either.
        from shardbench.cli.app import exit_code

        sys.exit(exit_code())
    except KeyboardInterrupt:
        sys.exit(130)
