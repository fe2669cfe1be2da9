"""The sentence that a person can quote."""

from collections.abc import Sequence
from statistics import fmean

from shardbench.analysis import metrics, stats
from shardbench.analysis.work import work_of
from shardbench.report import labels
from shardbench.schema.modes import describe_mode
from shardbench.schema.record import OUT_OF_MEMORY, Case, Run
from shardbench.units import format_bytes, join

_SAME_MEMORY = 0.01
_MAX_GROUPS = 4


def by_work(cases: Sequence[Case]) -> list[list[Case]]:
    groups: dict[tuple[str, ...], list[Case]] = {}
    for case in cases:
        groups.setdefault(tuple(work_of(case).values()), []).append(case)
    return list(groups.values())


def _opening(run: Run, case: Case) -> str:
    mode = describe_mode(case.mode)
    if labels.is_on_null_gpu(run):
        return f"{mode.opening} {labels.world_size(case, 'null GPU')}"
    return f"{mode.opening} {labels.world_size(case, mode.rank_noun)}"


def _memory(cases: Sequence[Case]) -> str:
    peaks = {case.name: metrics.training_peak(case) or 0 for case in cases}
    least = min(peaks.values())
    most = max(peaks.values())
    if len(cases) == 1:
        return f"{cases[0].name} needs {format_bytes(least)} a rank"
    if most <= least * (1 + _SAME_MEMORY):
        return f"{join(list(peaks))} need the same memory, within 1%"
    leanest = [name for name, peak in peaks.items() if peak <= least * (1 + _SAME_MEMORY / 2)]
    verb = "needs" if len(leanest) == 1 else "need"
    return f"{join(leanest)} {verb} {1 - least / most:.0%} less memory than {max(peaks, key=peaks.__getitem__)}"


def _speed(run: Run, cases: Sequence[Case]) -> str | None:
    mode = describe_mode(cases[0].mode)
    if len(cases) < 2 or not mode.is_measured:
        return None
    if labels.is_on_null_gpu(run):
        return "a null GPU cannot rank their speed"
    if not (mode.uses_gpu and mode.runs_every_rank) or cases[0].ranks < 2:
        return "only two or more GPUs can rank their speed"
    times = {case.name: metrics.launch_times(case) for case in cases}
    if min(map(len, times.values())) < 2:
        return "one launch is too few to rank their speed"
    fastest, *_, slowest = sorted(times, key=lambda name: fmean(times[name]))
    ratio = stats.welch_ratio(times[slowest], times[fastest])
    # The extremes were picked after looking, so the test allows for every pair.
    if ratio is None or ratio.p_value > 0.05 / (len(cases) * (len(cases) - 1) / 2):
        return "step times do not differ measurably"
    return f"a step takes {1 - ratio.estimate:.0%} less time under {fastest} than under {slowest}"


def _group_sentence(run: Run, cases: Sequence[Case]) -> str:
    working = [case for case in cases if case.status == "ok"]
    clauses = [_memory(working), _speed(run, working)] if working else []
    if full := [case.name for case in cases if case.status in OUT_OF_MEMORY]:
        clauses.append(f"{join(full)} {'does' if len(full) == 1 else 'do'} not fit")
    return f"{_opening(run, cases[0])}, {'; '.join(filter(None, clauses))}."


def sentence(run: Run) -> str:
    answered = [case for case in run.cases if case.status in ("ok", *OUT_OF_MEMORY)]
    if not answered:
        return "No case ended ok, so there is nothing to compare."
    works = [work_of(case) for case in answered]
    groups = by_work(answered)
    if len(groups) == 1:
        return _group_sentence(run, answered)
    differing = join([key for key in works[0] if len({work[key] for work in works}) > 1])
    comparable = [group for group in groups if len(group) > 1]
    across = f"Cases that differ in {differing} do different work, so no winner is named among them."
    if len(comparable) > _MAX_GROUPS:
        return across
    return " ".join([across, *(_group_sentence(run, group) for group in comparable)])
