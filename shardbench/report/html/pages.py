"""Self-contained pages. The templates escape everything, and load nothing from elsewhere."""

import base64
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jinja2

from shardbench.analysis import metrics
from shardbench.report import conclusion, explain, palette, summary
from shardbench.schema.record import Run
from shardbench.units import format_bytes


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shardbench.report.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "bytes": format_bytes,
        "colour": palette.colour,
        "component_colour": palette.component_colour,
    }
    return environment.get_template(name)


def _view(run: Run, figures: Mapping[str, bytes]) -> dict[str, Any]:
    parts = [metrics.components(case) for case in run.cases]
    return {
        "run": run,
        "summary": summary.summarise(run),
        "conclusion": conclusion.sentence(run),
        "sections": explain.sections(run),
        "figures": {name: base64.b64encode(svg).decode() for name, svg in figures.items()},
        "bars": list(zip(run.cases, parts, strict=True)),
        "largest": max(sum(held.values()) for held in parts),
    }


def page(runs: Sequence[tuple[Run, Mapping[str, bytes]]], overall: bytes | None = None, home: str | None = None) -> str:
    """Each run with its SVG figures. Without figures, the page draws the memory bars itself."""
    return template("report.html").render(
        views=[_view(run, figures) for run, figures in runs],
        overall=overall and base64.b64encode(overall).decode(),
        components=explain.COMPONENTS,
        home=home,
    )


def fragment(run: Run) -> str:
    """For a notebook."""
    return template("fragment.html").render(summary=summary.summarise(run), conclusion=conclusion.sentence(run))
