"""What scripts, tests and notebooks call. The command line is a thin layer over this."""

import contextlib
import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardbench.backends.registry import require_backends
from shardbench.documents import plain
from shardbench.errors import UserError
from shardbench.launcher import preflight, runner
from shardbench.launcher.fork_server import ForkServer
from shardbench.launcher.progress import Display
from shardbench.planning import catalog, config_cases, expansion, modes
from shardbench.result import Result, load
from shardbench.schema import store
from shardbench.schema.job import Job
from shardbench.schema.modes import Mode
from shardbench.schema.scenario import Scenario
from shardbench.schema.validation import validate
from shardbench.units import parse_bytes

MAX_REPEATS = 1000
PathLike = str | os.PathLike[str]


def draft_cases(
    entry: catalog.Entry,
    settings: Mapping[str, Any],
    vary: Mapping[str, Sequence[Any]],
    config: PathLike | Sequence[PathLike],
) -> list[expansion.Draft]:
    if not isinstance(vary, Mapping):
        raise UserError("vary maps each key to its values, such as {'stage': [1, 3]}.")
    settings, vary = plain(dict(settings), "the settings"), plain(dict(vary), "vary")
    files = [Path(file) for file in ([config] if isinstance(config, str | os.PathLike) else config)]
    if not files:
        return expansion.expand(entry.settings, settings, vary)
    # With files, the backends that are asked for come on top of each file's own.
    others = (
        validate(Scenario, {"model": "any", "backends": settings["backends"]}).backends
        if "backends" in settings
        else []
    )
    require_backends(others)
    rest = {key: value for key, value in settings.items() if key != "backends"}
    return expansion.expand(entry.settings, rest, vary, config_cases.variants(files, others, {*rest, *vary}))


def execute(
    server: ForkServer,
    entry: catalog.Entry,
    drafts: Sequence[expansion.Draft],
    mode: Mode | None,
    gpu_memory: int | None,
    repeats: int | None,
    out: Path,
    display: Display,
    timeout: float | None = None,
) -> Path:
    """Run the cases, and return the new folder that holds their result."""
    jobs = preflight.jobs(server, drafts, mode, gpu_memory, out, display)
    display.notice(f"Scenario {entry.name} ({entry.origin}).")
    folder = store.new_folder(out, entry.name)
    record = runner.new_run(server, entry, drafts, jobs, repeats or jobs[0].mode_info.default_repeats, folder.name)
    runner.Runner(server, record, jobs, folder, display, timeout).execute()
    return folder


def _import_plotting() -> None:
    """While the server imports torch, so that the two waits overlap."""
    importlib.import_module("shardbench.report.figures.overview")


def _with_plot(folder: Path) -> Result:
    from shardbench.report.figures import overview

    result = load(folder)
    overview.save(result.plot(), folder / "comparison.png")
    return result


def run(
    scenario: PathLike,
    *,
    mode: str = "auto",
    vary: Mapping[str, Sequence[Any]] | None = None,
    config: PathLike | Sequence[PathLike] = (),
    repeats: int | None = None,
    gpu_memory: str | int | None = None,
    out: PathLike = "results",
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
    entry = catalog.find(scenario)
    drafts = draft_cases(entry, settings, vary or {}, config)
    asked_mode, limit = modes.parse(mode), None if gpu_memory is None else parse_bytes(gpu_memory)
    if repeats is not None and not (isinstance(repeats, int) and 1 <= repeats <= MAX_REPEATS):
        raise UserError(f"repeats cannot be {repeats!r}. Give a number of launches from 1 to {MAX_REPEATS}.")
    if timeout is not None and not timeout > 0:
        raise UserError(f"timeout cannot be {timeout}. Give the seconds that a launch may go without progress.")
    with contextlib.nullcontext(server) if server else ForkServer() as server, display.running():
        _import_plotting()
        folder = execute(server, entry, drafts, asked_mode, limit, repeats, Path(out), display, timeout)
    return _with_plot(folder)


def resume(
    result: PathLike, *, timeout: float | None = None, quiet: bool = False, server: ForkServer | None = None
) -> Result:
    """Finish an interrupted run in its own folder, without repeating the launches that it has."""
    earlier, display = load(result), Display(quiet)
    if earlier.record.finished:
        display.notice("That run has finished already.")
        return earlier
    jobs = [validate(Job, case.settings) for case in earlier.record.cases]
    with contextlib.nullcontext(server) if server else ForkServer() as server, display.running():
        _import_plotting()
        preflight.again(server, earlier.record, jobs)
        runner.Runner(server, earlier.record, jobs, earlier.path, display, timeout).execute()
    return _with_plot(earlier.path)
