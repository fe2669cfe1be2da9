"""The sentence that a person can quote."""

import json
from collections.abc import Sequence
from statistics import fmean

from shardbench.analysis import metrics, stats
from shardbench.documents import flatten
from shardbench.schema.record import OUT_OF_MEMORY, Case, Run
from shardbench.units import format_bytes, plural

# Cases that differ in any of these do different work, and are never ranked against each other.
WORK_KEYS = (
    "model",
    "ranks",
    "precision",
    "batch_size",
    "seq_len",
    "grad_accum",
    "activation_checkpointing",
    "lora",
    "quantize",
    "model_args",
)
_SAME_MEMORY = 0.01
_MAX_GROUPS = 4


def _work(case: Case) -> dict[str, str]:
    settings = case.settings
    # A raw DeepSpeed config can name its own optimizer. Every Adam counts as one, whatever its kernel.
    optimizer = str(flatten(case.job.deepspeed).get("optimizer.type", settings.get("optimizer", "adamw"))).lower()
    work = {key: json.dumps(settings.get(key), sort_keys=True) for key in WORK_KEYS}
    return work | {"optimizer": optimizer.removesuffix("w")}


def by_work(cases: Sequence[Case]) -> list[list[Case]]:
    groups: dict[tuple[str, ...], list[Case]] = {}
    for case in cases:
        groups.setdefault(tuple(_work(case).values()), []).append(case)
    return list(groups.values())


def _setting(case: Case) -> str:
    ranks = case.ranks
    if case.backend == "device-map":
        return (
            f"{'Predicted' if case.mode == 'predicted' else f'In mode {case.mode}'} for one process with a device map"
        )
    unsharded = " (unsharded)" if ranks == 1 else ""
    return {
        "gpu": f"On {plural(ranks, 'GPU')}{unsharded}",
        "emulated": f"Emulating {plural(ranks, 'GPU')}{unsharded}",
        "cpu": f"On {plural(ranks, 'CPU rank')}{unsharded}",
        "predicted": f"Predicted for {plural(ranks, 'GPU')}{unsharded}",
    }.get(case.mode, f"In mode {case.mode}")


def join(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def _memory(cases: Sequence[Case]) -> str:
    peaks = {case.name: metrics.training_peak(case) or 0 for case in cases}
    least, most = min(peaks.values()), max(peaks.values())
    if len(cases) == 1:
        return f"{cases[0].name} needs {format_bytes(least)} a rank"
    if most <= least * (1 + _SAME_MEMORY):
        return f"{join(list(peaks))} need the same memory, within 1%"
    leanest = [name for name, peak in peaks.items() if peak <= least * (1 + _SAME_MEMORY / 2)]
    verb = "needs" if len(leanest) == 1 else "need"
    return f"{join(leanest)} {verb} {1 - least / most:.0%} less memory than {max(peaks, key=peaks.__getitem__)}"


def _speed(cases: Sequence[Case]) -> str | None:
    if len(cases) < 2 or cases[0].mode == "predicted":
        return None
    if cases[0].mode != "gpu" or cases[0].ranks < 2:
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


def _group_sentence(cases: Sequence[Case]) -> str:
    working = [case for case in cases if case.status == "ok"]
    clauses = [_memory(working), _speed(working)] if working else []
    if full := [case.name for case in cases if case.status in OUT_OF_MEMORY]:
        clauses.append(f"{join(full)} {'does' if len(full) == 1 else 'do'} not fit")
    return f"{_setting(cases[0])}, {'; '.join(filter(None, clauses))}."


def sentence(run: Run) -> str:
    answered = [case for case in run.cases if case.status in ("ok", *OUT_OF_MEMORY)]
    if not answered:
        return "No case ended ok, so there is nothing to compare."
    works, groups = [_work(case) for case in answered], by_work(answered)
    if len(groups) == 1:
        return _group_sentence(answered)
    differing = join([key for key in works[0] if len({work[key] for work in works}) > 1])
    comparable = [group for group in groups if len(group) > 1]
    across = f"Cases that differ in {differing} do different work, so no winner is named among them."
    return " ".join([across, *map(_group_sentence, comparable if len(comparable) <= _MAX_GROUPS else ())])
