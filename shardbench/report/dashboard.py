"""`shardbench dashboard`: a folder of results as a static site."""

import hashlib
from pathlib import Path

from shardbench import store
from shardbench.errors import UserError
from shardbench.files import write
from shardbench.report import history, html


def build(results: Path, out: Path) -> list[str]:
    """Write the site, and return a message for each result that had to be skipped."""
    files = sorted(results.rglob(store.FILE_NAME)) if results.is_dir() else []
    if not files:
        raise UserError(
            f"There is no {store.FILE_NAME} under {results}. Give the folder that holds your runs' folders."
        )
    entries, skipped = [], []
    for file in files:
        place = file.relative_to(results)
        try:
            run = store.load(file)
        except UserError as error:
            skipped.append(str(error).replace(str(file), str(place)))
            continue
        # Copies of one result share an id, so the page is named after where the file lies.
        page = f"runs/{store.slug(file.parent.name)}-{hashlib.sha256(bytes(place)).hexdigest()[:8]}.html"
        write(out / page, html.page([(run, {})], home="../index.html"))
        entries.append(history.entry(run, page))
    if not entries:
        raise UserError(f"No result under {results} can be read. {skipped[0]}")
    charts, regressions = history.charts(entries)
    newest_first = sorted(entries, key=lambda entry: (entry.started, entry.page), reverse=True)
    backends = {case.backend for entry in entries for case in entry.cases}
    index = html.template("dashboard.html").render(
        charts=charts, runs=newest_first, backends=backends, regressions=regressions, skipped=skipped
    )
    write(out / "index.html", index)
    return skipped
