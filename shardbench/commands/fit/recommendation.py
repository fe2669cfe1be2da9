"""What `fit` returns and prints."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from shardbench.analysis import metrics
from shardbench.report import formats, labels
from shardbench.report.rows import Row, case_row, dataframe
from shardbench.report.table import Grid
from shardbench.schema.modes import describe_mode
from shardbench.schema.record import OUT_OF_MEMORY, Case
from shardbench.units import format_bytes, format_count, join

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
    parts = []
    if "stage" in settings:
        parts.append(f"stage {settings['stage']}")
    if settings["offload"] != "none":
        parts.append(f"offload {settings['offload']}")
    if settings["activation_checkpointing"]:
        parts.append("checkpointing")
    parts.append(f"batch {settings['batch_size']}")
    if settings["grad_accum"] > 1:
        parts[-1] += f" accumulated {settings['grad_accum']}x"
    if "deepspeed" in settings:
        parts.append("small buckets")
    return ", ".join(parts)


@dataclass(frozen=True, repr=False)
class Recommendation:
    """The best setup of each backend or case that has one, best first. With none, `result` holds the starting setup."""

    result: "Result"
    setups: list[Setup]
    start: Case
    gpu_memory: int
    is_timed: bool
    # False if no search could tell whether anything fits, as when its predictions failed.
    has_verdict: bool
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

    def _against_the_start(self, best: Row) -> str:
        start = case_row(self.result.record, self.start)
        has_other_driver = self.start.settings["driver"] != self.result.record.cases[0].settings["driver"]
        driver = f", driver {self.start.settings['driver']}" if has_other_driver else ""
        name = f"The starting setup ({self.start.backend}{driver})"
        if start["status"] in OUT_OF_MEMORY:
            needs = f", needing {format_bytes(start['peak_allocated_bytes'])}" if start["peak_allocated_bytes"] else ""
            return f"{name} does not fit{needs}."
        if start["status"] != "ok":
            return f"{name} ended {start['status']}."
        if not (start["fit"] or describe_mode(self.start.mode).is_measured):
            return f"{name} got no verdict."
        if self.is_timed and not labels.is_on_null_gpu(self.result.record):
            gain = best["tokens_per_second"] / start["tokens_per_second"]
            return f"That is {gain:.2f}x the throughput of the starting setup."
        before = self.start.settings
        after = best["settings"]
        spared = []
        if before["offload"] != "none" and after["offload"] == "none":
            spared.append("offload")
        if before["activation_checkpointing"] and not after["activation_checkpointing"]:
            spared.append("recomputation")
        saving = f"does without its {join(spared)}, and " if spared else ""
        ours, theirs = (format_bytes(row["collective_bytes"]) for row in (best, start))
        return f"{name} fits too; the winner {saving}moves {ours} a step against its {theirs}."

    def conclusion(self) -> str:
        limit = format_bytes(self.gpu_memory)
        if not self.setups:
            return f"Nothing fits in {limit} a GPU." if self.has_verdict else f"fit cannot tell what fits in {limit}."
        best = self.rows()[0]
        choice = f"In {limit} a GPU, use {best['case']} with {_describe(best['settings'])}."
        return f"{choice} {self._against_the_start(best)}"

    def _cells(self, row: Row) -> list[str]:
        headroom = format_bytes(row["headroom_bytes"])
        if row["fit"] == "tight":
            headroom += " (tight)"
        largest = f"{row['largest_batch']} or more" if row["largest_batch_capped"] else str(row["largest_batch"])
        cells = [row["case"], _describe(row["settings"]), format_bytes(row["peak_allocated_bytes"]), headroom, largest]
        if not self.is_timed:
            return [*cells, format_bytes(row["collective_bytes"])]
        rates = (row["tokens_per_second"], row["tokens_per_second_at_largest_batch"])
        return [*cells, *(format_count(rate) if rate else "-" for rate in rates)]

    def _legend(self) -> str:
        run = self.result.record
        legend = f"peak: {labels.memory(run)}. largest batch: predicted, with the same settings."
        if self.is_timed:
            legend += f" Ranked by tokens/s: {labels.time(run)}."
        else:
            legend += " The order is not timed: it goes by offload, then recomputation, then collective traffic."
        return legend

    def render(self, form: str = "table") -> str:
        if form in formats.DATA_FORMATS:
            return formats.as_data(form, self.rows())
        run = self.result.record
        work = f"{metrics.tokens_per_step(self.start)} tokens a step on {labels.world_size(self.start)}"
        title = [f"{run.scenario}: {work}, {self.start.job.precision}", labels.provenance(run)]
        if not self.setups:
            return formats.document(form, title, None, self.notes, self.conclusion())
        headers = ["backend", "setup", "peak", "headroom", "largest batch"]
        headers += ["tokens/s", "at largest"] if self.is_timed else ["traffic"]
        grid = Grid(headers, [self._cells(row) for row in self.rows()], text_columns=2)
        return formats.document(form, title, grid, [self._legend(), *self.notes], self.conclusion())

    def __repr__(self) -> str:
        return self.render()
