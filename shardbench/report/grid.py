"""The summary as cells of text, shared by the terminal, Markdown and HTML."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shardbench.report import frame, labels
from shardbench.schema.record import Run
from shardbench.units import format_bytes, format_count, format_seconds


class Grid(NamedTuple):
    """The first `text_columns` hold words; the rest hold figures."""

    headers: list[str]
    cells: list[list[str]]
    text_columns: int = 1


class Summary(NamedTuple):
    title: str
    provenance: str
    grid: Grid
    legend: str
    notes: list[str]


def _step(row: frame.Row) -> str:
    high = row["step_seconds_high"]
    return format_seconds(row["step_seconds"]) + (f" ±{high / row['step_seconds'] - 1:.0%}" if high else "")


def _plain(key: str, show: Callable[[Any], str]) -> tuple[str, Callable[[frame.Row], str]]:
    return key, lambda row: show(row[key])


_COLUMNS = {
    "peak": _plain("peak_allocated_bytes", format_bytes),
    "reserved": _plain("peak_reserved_bytes", format_bytes),
    "set-up": _plain("setup_peak_bytes", format_bytes),
    "host": _plain("host_peak_bytes", format_bytes),
    "step": ("step_seconds", _step),
    "tokens/s": _plain("tokens_per_second", format_count),
    "MFU": _plain("mfu", "{:.0%}".format),
    "loss": _plain("final_loss", "{:.4f}".format),
    "fit": _plain("fit", str),
}


def _legend(run: Run, headers: list[str]) -> str:
    mode = labels.mode(run)
    meanings = {
        "peak": f"{labels.MEMORY.get(mode, mode)}; worst rank, while training",
        "reserved": "an estimate" if mode == "predicted" else None,
        "host": "tensors of one node" if mode == "predicted" else "one node",
        "step": f"{labels.TIME.get(mode, mode)}; slowest rank" + ", 95% interval over launches" * (run.repeats > 1),
        "loss": "last step",
        "fit": f"in {format_bytes(run.cases[0].settings.get('gpu_memory'))}, tight if within 10%",
    }
    return " ".join(f"{header}: {meanings[header]}." for header in headers if meanings.get(header))


def summary(run: Run) -> Summary:
    rows = frame.rows(run)
    shown = {header: column for header, column in _COLUMNS.items() if any(row[column[0]] is not None for row in rows)}
    cells = [
        [row["case"], row["status"], *("-" if row[key] is None else show(row) for key, show in shown.values())]
        for row in rows
    ]
    grid = Grid(["case", "status", *shown], cells, text_columns=2)
    return Summary(labels.workload(run), labels.provenance(run), grid, _legend(run, grid.headers), labels.notes(run))
