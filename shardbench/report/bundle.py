"""`shardbench report`: every figure and table of some results, as files."""

from collections.abc import Sequence
from pathlib import Path

from shardbench.files import write
from shardbench.report import explain, labels, summary
from shardbench.report.figures import canvas, gallery, overview
from shardbench.report.html import pages
from shardbench.schema.record import Run


def _together(runs: Sequence[Run]) -> Run | None:
    """Several runs as one, for a shared figure. Figures of different modes or devices never share an axis."""
    if len(runs) < 2 or len({(labels.mode(run), labels.device(run)) for run in runs}) > 1:
        return None
    cases = [
        case.model_copy(update={"name": f"{case.name} (run {number})"})
        for number, run in enumerate(runs, 1)
        for case in run.cases
    ]
    return runs[0].model_copy(
        update={"cases": cases, "scenario": ", ".join(dict.fromkeys(run.scenario for run in runs))}
    )


def build(runs: Sequence[Run], out: Path | None) -> str:
    """The HTML page. With `out`, also write it there, with the figures, Markdown and CSV."""
    drawn = {}
    for number, run in enumerate(runs, 1):
        drawn[f"run-{number}-" if len(runs) > 1 else ""] = gallery.draw_all(run)
    if together := _together(runs):
        drawn["all-"] = {"comparison": overview.draw(together)}
    svgs = {
        prefix: {name: canvas.render(figure, "svg") for name, figure in named.items()}
        for prefix, named in drawn.items()
    }
    page = pages.page(list(zip(runs, svgs.values(), strict=False)), svgs.get("all-", {}).get("comparison"))
    if out is not None:
        for prefix, named in drawn.items():
            for name, figure in named.items():
                write(out / f"{prefix}{name}.svg", svgs[prefix][name])
                write(out / f"{prefix}{name}.png", canvas.render(figure, "png"))
        write(out / "report.html", page)
        write(out / "report.md", summary.render(runs, "md") + "\n")
        write(out / "explanation.md", "\n\n".join(explain.render(run, "md") for run in runs) + "\n")
        write(out / "summary.csv", summary.render(runs, "csv") + "\n")
    return page
