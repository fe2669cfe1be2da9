"""`shardbench dashboard`: a folder of results as a static site."""

import gc
import hashlib
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from shardbench.errors import UserError
from shardbench.files import write
from shardbench.report.html import history, pages
from shardbench.schema import store

_FILES_PER_TASK = 20
# A result is tens of thousands of objects with no cycles; by default the collector would walk them again and again.
_GC_THRESHOLD = 100_000


def _write_page(results: Path, out: Path, file: Path) -> history.RunDigest | str:
    """The run's entry, or why it cannot be read."""
    place = file.relative_to(results)
    try:
        run = store.load(file)
    except UserError as error:
        return str(error).replace(str(file), str(place))
    # Copies of one result share an id, so the page is named after where the file lies.
    page = f"runs/{store.slug(file.parent.name)}-{hashlib.sha256(bytes(place)).hexdigest()[:8]}.html"
    write(out / page, pages.page([(run, {})], home="../index.html"))
    return history.digest(run, page)


def build(results: Path, out: Path) -> list[str]:
    """Write the site, and return a message for each result that had to be skipped."""
    files = sorted(results.rglob(store.FILE_NAME)) if results.is_dir() else []
    if not files:
        raise UserError(f"There is no {store.FILE_NAME} under {results}. Give the folder that holds your runs.")
    workers = min(os.cpu_count() or 1, 1 + len(files) // _FILES_PER_TASK, 16)
    with ProcessPoolExecutor(workers, initializer=gc.set_threshold, initargs=(_GC_THRESHOLD,)) as pool:
        outcomes = list(pool.map(partial(_write_page, results, out), files, chunksize=_FILES_PER_TASK))
    entries = [outcome for outcome in outcomes if isinstance(outcome, history.RunDigest)]
    skipped = [outcome for outcome in outcomes if isinstance(outcome, str)]
    if not entries:
        raise UserError(f"No result under {results} can be read. {skipped[0]}")
    charts, regressions = history.charts(entries)
    index = pages.template("dashboard.html").render(
        charts=charts,
        runs=sorted(entries, key=lambda entry: (entry.started, entry.page), reverse=True),
        backends={case.backend for entry in entries for case in entry.cases},
        regressions=regressions,
        skipped=skipped,
    )
    write(out / "index.html", index)
    return skipped
