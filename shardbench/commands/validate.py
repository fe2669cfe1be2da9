"""`shardbench validate`: hold predictions against a GPU."""

import signal
import time
from pathlib import Path
from statistics import fmean

from shardbench.analysis import metrics
from shardbench.commands import api
from shardbench.errors import UserError
from shardbench.launcher import preflight
from shardbench.launcher.fork_server import ForkServer
from shardbench.launcher.runner import Interrupted
from shardbench.report import formats, labels
from shardbench.report.rows import Row
from shardbench.report.table import Grid
from shardbench.result import Result
from shardbench.schema.record import Run
from shardbench.units import format_bytes, plural


def run_both(scenario: str, seconds: float, out: Path) -> tuple[Result, Result]:
    deadline = time.monotonic() + seconds
    with ForkServer() as server:
        if not preflight.devices(server):
            raise UserError("validate needs a GPU and none is visible. `shardbench predict` works without one.")
        predicted = api.run(scenario, mode="predicted", out=out, server=server)
        # Running out of time is handled as Ctrl-C is: what finished is kept.
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1))
        try:
            return predicted, api.run(scenario, mode="emulated", repeats=1, warmup=2, steps=1, out=out, server=server)
        except Interrupted as interruption:
            return predicted, api.load(interruption.folder)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def errors(predicted: Run, measured: Run) -> list[Row]:
    rows = []
    for guess, truth in zip(predicted.cases, measured.cases, strict=True):
        ours, theirs = metrics.training_peak(guess), metrics.training_peak(truth)
        rows.append(
            {
                "case": truth.name,
                "status": truth.status if guess.status == "ok" else f"prediction {guess.status}",
                "tuning": truth.job.tuning,
                "predicted_bytes": ours,
                f"{truth.mode}_bytes": theirs,
                "error": ours / theirs - 1 if ours and theirs else None,
            }
        )
    return rows


def render(predicted: Run, measured: Run, form: str) -> str:
    rows, mode = errors(predicted, measured), labels.mode(measured)
    if form in formats.DATA_FORMATS:
        return formats.as_data(form, rows)
    cells = [
        [
            row["case"],
            row["status"],
            format_bytes(row["predicted_bytes"]),
            format_bytes(row[f"{mode}_bytes"]),
            "-" if row["error"] is None else f"{row['error']:+.2%}",
        ]
        for row in rows
    ]
    grid = Grid(["case", "status", "predicted", mode, "error"], cells, text_columns=2)
    known = [abs(row["error"]) for row in rows if row["error"] is not None]
    verdict = (
        f"Over {len(known)} of {plural(len(rows), 'case')}, the error is "
        f"{fmean(known):.2%} on average and {max(known):.2%} at worst."
        if known
        else "No case was measured."
    )
    title = f"Peak allocated memory, predicted against {labels.provenance(measured)}"
    return formats.document(form, [title], grid, [], verdict)
