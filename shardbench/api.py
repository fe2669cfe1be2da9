"""What scripts, tests and notebooks call. The command line is a thin layer over this."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardbench import catalog, modes, plan, prepare, runner, store
from shardbench.errors import UserError
from shardbench.forks import ForkServer
from shardbench.progress import Display
from shardbench.result import Result, load
from shardbench.units import parse_bytes

MAX_REPEATS = 1000


def run(
    scenario: str | os.PathLike[str],
    *,
    mode: str = "auto",
    vary: Mapping[str, Sequence[Any]] | None = None,
    repeats: int | None = None,
    gpu_memory: str | int | None = None,
    out: str | os.PathLike[str] = "results",
    timeout: float | None = None,
    quiet: bool = False,
    server: ForkServer | None = None,
    **settings: Any,
) -> Result:
    """Run a scenario, and save the result in a new folder under `out`. Other keywords are scenario keys.

    Failed cases are part of the result; only bad input raises, as `UserError`.
    Runs that share a `server` import torch once between them.
    """
    display = Display(quiet)
    entry = catalog.find(os.fspath(scenario))
    drafts = plan.expand(entry.settings, settings, vary or {})
    asked_mode, limit = modes.parse(mode), None if gpu_memory is None else parse_bytes(gpu_memory)
    if repeats is not None and not (isinstance(repeats, int) and 1 <= repeats <= MAX_REPEATS):
        raise UserError(f"repeats cannot be {repeats}. Give a number of launches from 1 to {MAX_REPEATS}.")
    if timeout is not None and not timeout > 0:
        raise UserError(f"timeout cannot be {timeout}. Give the seconds that a launch may go without progress.")
    with contextlib.nullcontext(server) if server else ForkServer() as server, display.running():
        # Imported here, while the server imports torch, so that the wait is not spent twice.
        from shardbench.report import plots

        jobs = prepare.jobs(server, drafts, asked_mode, limit, display)
        display.notice(f"Scenario {entry.name} ({entry.origin}).")
        folder = store.new_folder(Path(out), entry.name)
        record = runner.new_run(server, entry, drafts, jobs, repeats or modes.DEFAULT_REPEATS[jobs[0].mode], folder.name)
        runner.Runner(server, record, jobs, folder, display, timeout).execute()
    result = load(folder)
    plots.save(result.plot(), folder / "comparison.png")
    return result
