"""What `fit` returns and prints."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from shardbench.analysis import metrics
from shardbench.report import formats, labels
from shardbench.report.rows import Row, case_row, dataframe
from shardbench.report.table import Grid
from shardbench.schema.record import Case
from shardbench.units import format_bytes, format_count

if TYPE_CHECKING:
    import pandas

    from shardbench.result import Result


class Setup(NamedTuple):
    settings: dict[str, Any]
    largest_batch: int
    # The search stopped there, so a larger one may fit.
    is_batch_capped: bool
    tokens_per_second_at_largest_batch: float | None
    # What torch's allocator can use of the GPU.
    room: int


def _describe(settings: dict[str, Any]) -> str:
    parts = [
        f"stage {settings['stage']}" if "stage" in settings else "",
        f"offload {settings['offload']}" if settings["offload"] != "none" else "",
        "checkpointing" if settings["activation_checkpointing"] else "",
        f"batch {settings['batch_size']}"
        + (f" accumulated {settings['grad_accum']}x" if settings["grad_accum"] > 1 else ""),
        "small buckets" if "deepspeed" in settings else "",
    ]
    return ", ".join(filter(None, parts))


@dataclass(frozen=True, repr=False)
class Recommendation:
    """One setup per backend that fits, best first. With none, `result` holds the starting setup."""

    result: "Result"
    setups: list[Setup]
    start: Case
    is_timed: bool
    notes: list[str]

    def rows(self) -> list[Row]:
        return [
            row
            | {
                "settings": setup.settings,
                "headroom_bytes": setup.room - max(row["peak_allocated_bytes"], row["setup_peak_bytes"] or 0),
                "largest_batch": setup.largest_batch,
                "largest_batch_capped": setup.is_batch_capped,
                "tokens_per_second_at_largest_batch": setup.tokens_per_second_at_largest_batch,
                "timed": self.is_timed,
            }
            for row, setup in zip(self.result.rows(), self.setups, strict=False)
        ]

    def summary(self) -> "pandas.DataFrame":
        return dataframe(self.rows())

    def _gain(self, best: Row) -> str:
        start = case_row(self.result.record, self.start)
        name = f"The starting setup ({self.start.backend})"
        if start["status"] != "ok":
            needs = f", needing {format_bytes(start['peak_allocated_bytes'])}" if start["peak_allocated_bytes"] else ""
            return (
                f"{name} does not fit{needs}."
                if start["status"].startswith("oom")
                else f"{name} ended {start['status']}."
            )
        if self.is_timed:
            gain = best["tokens_per_second"] / start["tokens_per_second"]
            return f"That is {gain:.2f}x the throughput of the starting setup."
        before, after = self.start.settings, best["settings"]
        spared = [
            what
            for key, what in (("offload", "offload"), ("activation_checkpointing", "recomputation"))
            if before[key] not in ("none", False) and after[key] in ("none", False)
        ]
        ours, theirs = (format_bytes(row["collective_bytes"]) for row in (best, start))
        saving = f"does without its {' and '.join(spared)}, and " if spared else ""
        return f"{name} fits too; the winner {saving}moves {ours} a step against its {theirs}."

    def conclusion(self) -> str:
        limit = format_bytes(self.start.job.gpu_memory)
        if not self.setups:
            return f"Nothing fits in {limit} a GPU."
        best = self.rows()[0]
        return f"In {limit} a GPU, use {best['backend']} with {_describe(best['settings'])}. {self._gain(best)}"

    def render(self, form: str = "table") -> str:
        if form in formats.DATA_FORMATS:
            return formats.as_data(form, self.rows())
        headers = [
            "backend",
            "setup",
            "peak",
            "headroom",
            "largest batch",
            *(["tokens/s", "at largest"] if self.is_timed else ["traffic"]),
        ]
        cells = []
        for row in self.rows():
            rates = [
                format_count(row[key]) if row[key] else "-"
                for key in ("tokens_per_second", "tokens_per_second_at_largest_batch")
            ]
            sizes = [
                format_bytes(row["peak_allocated_bytes"]),
                format_bytes(row["headroom_bytes"]) + " (tight)" * (row["fit"] == "tight"),
            ]
            cells.append(
                [
                    row["backend"],
                    _describe(row["settings"]),
                    *sizes,
                    str(row["largest_batch"]) + " or more" * row["largest_batch_capped"],
                    *(rates if self.is_timed else [format_bytes(row["collective_bytes"])]),
                ]
            )
        run = self.result.record
        order = (
            "Ranked by measured throughput."
            if self.is_timed
            else "The order is not timed: it goes by offload, then recomputation, then collective traffic."
        )
        legend = f"peak: {labels.memory(run)}. largest batch: predicted, with the same settings. {order}"
        title = [
            f"{run.scenario}: {metrics.tokens_per_step(self.start)} tokens a step on "
            f"{self.start.ranks} ranks, {self.start.job.precision}",
            labels.provenance(run),
        ]
        return formats.document(
            form,
            title,
            Grid(headers, cells, text_columns=2) if cells else None,
            [legend * bool(cells), *self.notes],
            self.conclusion(),
        )

    def __repr__(self) -> str:
        return self.render()
