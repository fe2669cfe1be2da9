"""Notices and the progress bar. Both go to stderr, so that stdout holds the answer alone."""

import contextlib
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


class Display:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(
            file=sys.stderr, quiet=quiet, force_jupyter=False, markup=False, highlight=False, emoji=False
        )
        self._bar = Progress(
            BarColumn(),
            TextColumn("{task.percentage:>3.0f}%"),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            # Redrawing competes with the ranks for a core.
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=quiet or not self._console.is_terminal,
        )
        self._task = self._bar.add_task("importing torch", total=1)

    def notice(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def milestone(self, text: str) -> None:
        """What the bar shows, for a log that has no bar."""
        if self._bar.disable:
            self.notice(text)

    def update(self, fraction: float, text: str) -> None:
        self._bar.update(self._task, completed=fraction, description=text)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.nullcontext() if self._bar.disable else self._bar:
            yield
