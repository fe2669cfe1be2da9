"""What `fit` returns and prints."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from shardbench.analysis import metrics, timing
from shardbench.commands.fit.hardware import CHEAPEST, FASTEST, FEWEST
from shardbench.commands.fit.space import SPLIT_KEYS
from shardbench.hardware.gpus import DEFAULT_CARD
from shardbench.report import formats, labels
from shardbench.report.rows import Row, case_row, dataframe
from shardbench.report.summary import spread, step_cell
from shardbench.report.table import Grid
from shardbench.schema.modes import describe_mode
from shardbench.schema.record import OUT_OF_MEMORY, Case
from shardbench.units import format_amount, format_bytes, format_count, join

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from shardbench.result import Result

_LEVER_WORDS = {
    "loss": "chunked loss",
    "kernels": "Liger",
    "activation_offload": "activation offload",
    "allocator": "expandable segments",
    "accumulation": "no_sync",
    "shard_group": "sharded within each node",
    "deepspeed": "small buckets",
}
_MAX_NAMED_RIVALS = 3


class Setup(NamedTuple):
    settings: dict[str, Any]
    # What torch's allocator can use of the GPU.
    room: int
    # Where GPUs are compared, the largest batch is not searched for.
    largest_batch: int | None = None
    # The search stopped there, so a larger one may fit.
    is_batch_capped: bool = False
    tokens_per_second_at_largest_batch: float | None = None
    # Which of the cheapest, the fastest and the fewest GPUs it is.
    roles: tuple[str, ...] = ()


def describe_setup(settings: dict[str, Any]) -> str:
    parts = []
    if "stage" in settings:
        parts.append(f"stage {settings['stage']}")
    parts += [f"{key.replace('_', ' ')} over {settings[key]}" for key in SPLIT_KEYS if key in settings]
    if settings["offload"] != "none":
        parts.append(f"offload {settings['offload']}")
    if checkpointing := settings["activation_checkpointing"]:
        parts.append("selective checkpointing" if checkpointing == "selective" else "checkpointing")
    parts.append(f"batch {settings['batch_size']}")
    if settings["grad_accum"] > 1:
        parts[-1] += f" accumulated {settings['grad_accum']}x"
    return ", ".join(parts + [words for key, words in _LEVER_WORDS.items() if key in settings])


def _rate(tokens_per_second: float | None) -> str:
    return format_count(tokens_per_second) if tokens_per_second else "-"


def _headroom(row: Row) -> str:
    return format_bytes(row["headroom_bytes"]) + (" (tight)" if row["fit"] == "tight" else "")


def _budget_cells(row: Row) -> dict[str, str]:
    return {name: format_amount(row[name]) for name in ("hours", "cost") if row[name]}


@dataclass(frozen=True, repr=False)
class Recommendation:
    """The best setup of each backend or case that has one, best first. With none, `result` holds the starting setup."""

    result: "Result"
    setups: list[Setup]
    start: Case | None
    # False if no search could tell whether anything fits, as when its predictions failed.
    has_verdict: bool
    notes: list[str]

    @property
    def is_stopped(self) -> bool:
        """Whether the search was cut short, so that these are only the best setups so far."""
        return not self.result.record.finished

    @property
    def is_timed(self) -> bool:
        """Whether the ranking was measured."""
        return labels.mode_info(self.result.record).runs_every_rank

    @property
    def _noun(self) -> str:
        return "tokens" if labels.has_tokens(self.result.record) else "rows"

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
                "roles": list(setup.roles),
            }
            for row, setup in zip(self.result.rows(), self.setups, strict=False)
        ]

    def summary(self) -> "pandas.DataFrame":
        return dataframe(self.rows())

    def plot(self) -> "Figure":
        return self.result.plot()

    def _against_the_start(self, best: Row | None) -> str:
        assert self.start
        start = case_row(self.result.record, self.start)
        has_other_driver = self.start.settings["driver"] != self.result.record.cases[0].settings["driver"]
        driver = f", driver {self.start.settings['driver']}" if has_other_driver else ""
        name = f"starting setup ({self.start.backend}{driver})"
        if start["status"] in OUT_OF_MEMORY:
            peak = start["peak_allocated_bytes"]
            needs = f": its tensors take {format_bytes(peak)}, before CUDA's and NCCL's overhead" if peak else ""
            return f"The {name} does not fit{needs}."
        if start["status"] != "ok":
            return f"The {name} gave no figures: {labels.status(self.start)}."
        if not (start["fit"] or describe_mode(self.start.mode).is_measured):
            return f"The {name} got no verdict."
        if not best:
            return f"The {name} fits."
        if not best["tokens_per_second"] or labels.is_on_null_gpu(self.result.record):
            return f"The {name} fits too."
        gain = best["tokens_per_second"] / start["tokens_per_second"]
        return f"That is {'' if self.is_timed else 'predicted to be '}{gain:.2f}x the throughput of the {name}."

    def _limit(self) -> str:
        return format_bytes(self.result.record.cases[0].job.gpu_memory)

    def _budget(self, row: Row) -> str:
        cost = f" and cost about {format_amount(row['cost'])}" if row["cost"] else ""
        verb = "would take" if self.is_timed else "are predicted to take"
        error = f" ({spread(row)})" if row["step_seconds_high"] else ""
        hours = format_amount(row["hours"])
        return f"{labels.token_budget(self.result.record)} {verb} about {hours} hours{cost}{error}"

    def conclusion(self) -> str:
        if not self.is_stopped:
            return self._verdict()
        if not self.setups:
            start = f" {self._against_the_start(None)}" if self.start else ""
            return f"fit was stopped before its search found a setup that fits. One may still exist.{start}"
        return f"fit was stopped, so a better setup may exist. Of those predicted so far: {self._verdict()}"

    def _verdict(self) -> str:
        limit = self._limit()
        if not self.setups:
            return f"Nothing fits in {limit} a GPU." if self.has_verdict else f"fit cannot tell what fits in {limit}."
        best = self.rows()[0]
        choice = f"In {limit} a GPU, use {best['case']} with {describe_setup(best['settings'])}"
        budget = f": {self._budget(best)}" if best["hours"] else ""
        return f"{choice}{budget}." + (f" {self._against_the_start(best)}" if self.start else "")

    def _cells(self, row: Row) -> dict[str, str]:
        largest = f"{row['largest_batch']} or more" if row["largest_batch_capped"] else str(row["largest_batch"])
        cells = {
            "backend": row["case"],
            "setup": describe_setup(row["settings"]),
            "peak": format_bytes(row["peak_allocated_bytes"]),
            "headroom": _headroom(row),
        }
        if row["largest_batch"]:
            cells["largest batch"] = largest
        if not row["tokens_per_second"]:
            return cells | {"traffic": format_bytes(row["collective_bytes"])}
        cells[f"{self._noun}/s"] = _rate(row["tokens_per_second"])
        if row["largest_batch"]:
            cells["at largest"] = _rate(row["tokens_per_second_at_largest_batch"])
        return cells | _budget_cells(row)

    def _rivals(self) -> str:
        """The setups that a prediction cannot tell from the winner."""
        winner, *others = self.result.record.cases
        ours = timing.of_case(winner)
        if self.is_timed or ours is None:
            return ""
        close = [case.name for case in others if not timing.is_clearly_faster(ours, timing.of_case(case) or ours)]
        return f" Within the stated error, {join(close)} may be as fast as {winner.name}." if close else ""

    def _legend(self) -> str:
        run = self.result.record
        legend = f"peak: {labels.memory(run)}. headroom: what torch could still allocate."
        if self.setups[0].largest_batch:
            legend += " largest batch: predicted, with the same settings."
        if timing.of_case(run.cases[0]):
            return f"{legend} Ranked by {self._noun}/s: {labels.time(run)}.{self._rivals()}"
        return f"{legend} The order is not timed: it is that of an {DEFAULT_CARD.name}. Name your GPU with --gpu."

    def _title(self) -> list[str]:
        run = self.result.record
        case = self.start or run.cases[0]
        has_one_size = not isinstance(self, HardwareRecommendation)
        where = f" on {labels.world_size(case)}" if has_one_size else ""
        tokens = min(map(metrics.tokens_per_step, [case, *run.cases]))
        work = f"{tokens} {self._noun} a step{where}, {case.job.precision}"
        return [labels.workload_lines(run)[0], work, labels.origin(run)]

    def render(self, form: str = "table") -> str:
        if form in formats.DATA_FORMATS:
            return formats.as_data(form, self.rows())
        if not self.setups:
            return formats.document(form, self._title(), None, self.notes, self.conclusion())
        cells = [self._cells(row) for row in self.rows()]
        headers = list(cells[0])
        text_columns = headers.index("setup") + 1
        grid = Grid(headers, [[row.get(header, "-") for header in headers] for row in cells], text_columns)
        return formats.document(form, self._title(), grid, [self._legend(), *self.notes], self.conclusion())

    def __repr__(self) -> str:
        return self.render()


class HardwareRecommendation(Recommendation):
    """The best setup for each GPU and number of them. The one to recommend comes first."""

    def plot(self) -> "Figure":
        from shardbench.report.figures import gallery

        return gallery.cost(self.result.record) or self.result.plot()

    def _gpus(self, row: Row) -> str:
        is_named = self.result.record.cases[0].settings["predicts_time"]
        return f"{row['ranks']} x {row['gpu'] if is_named else self._limit()}"

    def _aside(self, role: str, row: Row) -> str:
        opening = "the fastest choice is" if role == FASTEST else "the fewest GPUs that fit are"
        cost = f", cost {format_amount(row['cost'])}" if row["cost"] else ""
        budget = f" ({format_amount(row['hours'])} hours{cost})" if row["hours"] else ""
        return f"{opening} {self._gpus(row)}{budget}"

    def _verdict(self) -> str:
        if not self.setups:
            return "Nothing fits on these GPUs." if self.has_verdict else "fit cannot tell what fits on these GPUs."
        best, *others = self.rows()
        aims = {CHEAPEST: "the lowest cost", FASTEST: "the shortest time", FEWEST: "the fewest GPUs"}
        sentence = f"For {join([aims[role] for role in best['roles']])}, use {self._gpus(best)} with {best['backend']}"
        if best["hours"]:
            sentence += f": {self._budget(best)}"
        elif best["tokens_per_second"]:
            sentence += f", at a predicted {_rate(best['tokens_per_second'])} {self._noun} a second"
        asides = [self._aside(role, row) for row in others for role in row["roles"]]
        return "; ".join([sentence, *sorted(asides)]) + "."

    def _cells(self, row: Row) -> dict[str, str]:
        cells = {
            "GPUs": self._gpus(row),
            "is the": ", ".join(role.removesuffix(" GPUs") for role in row["roles"]),
            "setup": f"{row['case'].rpartition(' on ')[0]}, {describe_setup(row['settings'])}",
            "headroom": _headroom(row),
        }
        if row["step_seconds"]:
            cells |= {"step": step_cell(row), f"{self._noun}/s": _rate(row["tokens_per_second"])}
        return cells | _budget_cells(row)

    def _rivals(self) -> str:
        best, *others = self.rows()
        is_by_cost = CHEAPEST in best["roles"]

        def figure(row: Row, end: str) -> float:
            scale = row["cost"] if is_by_cost else 1 / row["tokens_per_second"]
            return scale * row[f"step_seconds_{end}"] / row["step_seconds"]

        close = [self._gpus(row) for row in others if figure(row, "low") <= figure(best, "high")]
        if len(close) > _MAX_NAMED_RIVALS + 1:
            close[_MAX_NAMED_RIVALS:] = [f"{len(close) - _MAX_NAMED_RIVALS} more"]
        quality = "cheap" if is_by_cost else "fast"
        return f" Within the stated error, {join(close)} may be as {quality} as {self._gpus(best)}." if close else ""

    def _legend(self) -> str:
        run = self.result.record
        if not timing.of_case(run.cases[0]):
            return f"Each setup is the one that an {DEFAULT_CARD.name} would run fastest. For times, give --gpu."
        return f"Memory and times are {labels.time(run)}. Hours and cost have the step's error.{self._rivals()}"
