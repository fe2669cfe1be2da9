"""Standard output and error, made so that a failed write neither stops a run nor changes its exit code."""

import io
import os
import sys
from typing import Any


class Stream(io.FileIO):
    """It keeps the first error, and drops the rest of the output. A reader such as `head` may leave at any time."""

    error: OSError | None = None

    def write(self, data: Any, /) -> int:
        if self.error is None:
            try:
                return super().write(data)
            except OSError as error:
                self.error = error
        return len(data)


def replace_stream(name: str) -> Stream:
    """`name` is "stdout" or "stderr"."""
    original = getattr(sys, name)
    # Python has no stream at all for a descriptor that was closed before it started.
    stream = Stream(original.fileno(), "w", closefd=False) if original else Stream(os.devnull, "w")
    encoding = original.encoding if original else "utf-8"
    setattr(sys, name, io.TextIOWrapper(io.BufferedWriter(stream), encoding, "backslashreplace", line_buffering=True))
    return stream


def notice(text: str) -> None:
    """Everything but the answer goes to stderr."""
    print(text, file=sys.stderr)
