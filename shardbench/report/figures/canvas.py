"""What all figures share: colours, titles, and a way to be saved and shown."""

import io
import textwrap
import warnings
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shardbench.report import labels
from shardbench.report.palette import FAILURE
from shardbench.report.table import printable
from shardbench.schema.record import Run


class NotebookFigure(Figure):
    """A Figure that a notebook can show without pyplot, whose global state we leave alone."""

    def _repr_png_(self) -> bytes:
        return render(self, "png", dpi=100)


def literal(text: str, width: int = 110) -> str:
    """Escape users' text, in which matplotlib would read a dollar sign as the start of a formula."""
    return textwrap.fill(printable(text), width, max_lines=3, break_on_hyphens=False).replace("$", r"\$")


def new_chart(run: Run, height: float, panels: int = 1, **sharing: Any) -> tuple[Figure, list[Axes]]:
    width = 7.5 if panels == 1 else 10
    figure = NotebookFigure(figsize=(width, min(height, 60)), layout="constrained")
    title = f"{literal(labels.workload(run), int(width * 12))}\n{literal(labels.provenance(run), int(width * 12))}"
    figure.suptitle(title, fontsize=10, x=0.01, ha="left")
    axes = list(figure.subplots(1, panels, squeeze=False, **sharing)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_axisbelow(True)
        panel.tick_params(labelsize=9)
        panel.xaxis.label.set_fontsize(9)
        panel.yaxis.label.set_fontsize(9)
    return figure, axes


def one_row_per_case(panel: Axes, run: Run) -> None:
    panel.set_yticks(range(len(run.cases)), [literal(case.name, 32) for case in run.cases])
    panel.set_ylim(len(run.cases) - 0.4, -0.6)
    panel.tick_params(axis="y", length=0)
    panel.grid(axis="x", color="0.9")


def annotate_row(panel: Axes, row: int, x: float, figure: str, status: str) -> None:
    text = figure
    style: dict[str, Any] = {}
    if status != "ok":
        text = f"{figure}, {literal(status)}" if figure else literal(status)
        style = {"color": FAILURE, "fontweight": "bold"}
    panel.annotate(text, (x, row), (4, 0), textcoords="offset points", va="center", fontsize=8.5, **style)


def render(figure: Figure, form: str, dpi: int = 160) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=form, dpi=dpi, metadata={"Date": None} if form == "svg" else None)
    return buffer.getvalue()
