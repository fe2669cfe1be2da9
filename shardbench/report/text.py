"""Results as text: the terminal table, Markdown, CSV and JSON. Users' words stay words in each."""

import csv
import io
import itertools
import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from shardbench.report import conclusion, frame
from shardbench.report.grid import Grid, summary
from shardbench.schema.record import Run

WIDTH = 100
_MIN_TEXT_WIDTH = 12


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(printable(text), WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def aligned(grid: Grid) -> str:
    """Figures are never cut: words and headers wrap, the widest first, until the table fits."""
    rows = [[printable(cell) for cell in row] for row in (grid.headers, *grid.cells)]
    columns = list(zip(*rows, strict=True))
    widths = [min(WIDTH, max(1, *map(len, column))) for column in columns]
    least = [
        max(_MIN_TEXT_WIDTH, *(len(cell) * (at >= grid.text_columns) for cell in (*column[1:], "")))
        for at, column in enumerate(columns)
    ]
    gap = "  " if sum(map(min, widths, least)) + 2 * (len(widths) - 1) <= WIDTH else " "
    while sum(widths) + len(gap) * (len(widths) - 1) > WIDTH and (
        loose := [at for at in range(len(widths)) if widths[at] > least[at]]
    ):
        widths[max(loose, key=widths.__getitem__)] -= 1
    lines = []
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        wrapped = [textwrap.wrap(cell, width, break_on_hyphens=False) for cell, width in zip(row, widths, strict=True)]
        for parts in itertools.zip_longest(*wrapped, fillvalue=""):
            cells = (
                part.ljust(widths[at]) if at < grid.text_columns else part.rjust(widths[at])
                for at, part in enumerate(parts)
            )
            lines.append(gap.join(cells).rstrip())
    return "\n".join(lines)


def escape_markdown(text: str) -> str:
    text = re.sub(r"[\\`*\[\]|~$!#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]", r"\\\g<0>", printable(text).replace("&", "&amp;"))
    # A mention would notify someone when the text is posted to a pull request.
    return text.replace("<", "&lt;").replace(">", "&gt;").replace("@", "@&#8203;")


def markdown_grid(grid: Grid) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    rule = ["---" if at < grid.text_columns else "---:" for at in range(len(grid.headers))]
    rows = [line("-" if cell == "-" else escape_markdown(cell) for cell in row) for row in (grid.headers, *grid.cells)]
    return "\n".join([rows[0], line(rule), *rows[1:]])


# The parts of a document, in the form "table" (plain text) or "md".


def heading(form: str, lines: Sequence[str]) -> str:
    lines = list(filter(None, lines))
    return "### " + "\n\n".join(map(escape_markdown, lines)) if form == "md" else "\n".join(map(paragraph, lines))


def draw(form: str, grid: Grid) -> str:
    return markdown_grid(grid) if form == "md" else aligned(grid)


def bullets(form: str, lines: Iterable[str]) -> str:
    return "\n".join(f"- {escape_markdown(line)}" if form == "md" else paragraph(line, "  ") for line in lines if line)


def document(form: str, title: Sequence[str], grid: Grid | None, remarks: Iterable[str], verdict: str) -> str:
    ending = f"**{escape_markdown(verdict)}**" if form == "md" else paragraph(verdict)
    return "\n\n".join(filter(None, [heading(form, title), grid and draw(form, grid), bullets(form, remarks), ending]))


def table(run: Run, form: str = "table") -> str:
    title, provenance, grid, legend, notes = summary(run)
    return document(
        form, [title, run.description * (form == "md"), provenance], grid, [legend, *notes], conclusion.sentence(run)
    )


def export(form: str, rows: Sequence[frame.Row]) -> str:
    return to_csv(rows) if form == "csv" else to_json(rows)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value)
    # A spreadsheet would run it as a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") else value


def to_csv(rows: Sequence[frame.Row]) -> str:
    buffer, columns = io.StringIO(), frame.columns(rows)
    lines: list[Sequence[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    csv.writer(buffer, lineterminator="\n").writerows([map(_csv_cell, line) for line in lines])
    return buffer.getvalue().removesuffix("\n")


def to_json(rows: Sequence[frame.Row]) -> str:
    columns = frame.columns(rows)
    return json.dumps([{column: row.get(column) for column in columns} for row in rows], indent=2)


def render(runs: Sequence[Run], form: str) -> str:
    if form in ("table", "md"):
        return "\n\n".join(table(run, form) for run in runs)
    return export(form, [row for run in runs for row in frame.rows(run)])
