"""Run the setups that the searches found, on a GPU where there is one, and rank them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardbench.analysis import metrics
from shardbench.backends.limits import why_unsupported
from shardbench.backends.registry import BACKENDS
from shardbench.commands.fit.predictor import TRACED_MICRO_BATCHES, Predictor
from shardbench.commands.fit.search import Search
from shardbench.commands.fit.space import Candidate, Space
from shardbench.launcher import launch, preflight, recording
from shardbench.launcher.progress import Display
from shardbench.launcher.protocol import Launcher
from shardbench.planning.resolve import resolve
from shardbench.schema import store
from shardbench.schema.modes import MODES, Mode
from shardbench.schema.record import Case

_TIMED_LAUNCHES = 3


class Finalist(NamedTuple):
    search: Search
    candidate: Candidate


class Outcomes(NamedTuple):
    start: Case
    cases: dict[Finalist, Case]


def predict(predictor: Predictor, start: Space, finalists: Sequence[Finalist]) -> Outcomes:
    """A finalist's figures must come from its own settings, and the search has shortened long accumulation."""
    shortened = [finalist for finalist in finalists if finalist.candidate.grad_accum > TRACED_MICRO_BATCHES]
    start_case, *cases = predictor.predict([start.job, *(search.space.job_for(each) for search, each in shortened)])
    known = {finalist: finalist.search.tried[finalist.candidate] for finalist in finalists}
    return Outcomes(start_case, known | dict(zip(shortened, cases, strict=True)))


def measure(
    launcher: Launcher, start: Space, finalists: Sequence[Finalist], mode: Mode, folder: Path, display: Display
) -> Outcomes:
    """The measured run is saved in `folder` with its logs, as any run is."""
    drafts = [start.draft, *(search.space.draft_for(candidate) for search, candidate in finalists)]
    jobs = [resolve(start.draft, start.facts, mode, start.ranks)]
    jobs += [search.space.job_for(candidate, mode) for search, candidate in finalists]
    preflight.fetch_weights(launcher.server, jobs, display)
    launch.preload(launcher, mode, [job for job in jobs if not why_unsupported(job)])
    repeats = _TIMED_LAUNCHES if MODES[mode].runs_every_rank else 1
    run = recording.new_run(launcher, "finalists", drafts, jobs, repeats, folder.parent.name)
    for number, case in enumerate(run.cases):
        case.name = f"{case.name} {number}" if number else "start"
    with store.locked(folder):
        recording.run_and_save(launcher, run, jobs, folder, display)
    start_case, *cases = store.load(folder).cases
    return Outcomes(start_case, dict(zip(finalists, cases, strict=True)))


def tokens_per_second(case: Case) -> float | None:
    times = metrics.launch_times(case)
    return metrics.tokens_per_step(case) * len(times) / sum(times) if times else None


def _untimed_cost(candidate: Candidate, case: Case) -> tuple[Any, ...]:
    traffic = 0
    if traced := metrics.breakdown(case):
        # An all-reduce sends its data round twice.
        traffic = sum(totals.bytes * (2 if name == "all_reduce" else 1) for name, totals in traced.collectives.items())
    # Padding makes the same traffic differ by a few bytes, which should not decide.
    rounded_traffic = float(f"{traffic:.2g}")
    # A backend that accelerate and Trainer cannot run loses a tie.
    needs_own_loop = BACKENDS[case.backend].distributed_type is None
    return candidate.slowdowns(), rounded_traffic, needs_own_loop, metrics.training_peak(case)


def best_of_each_search(cases: Mapping[Finalist, Case], is_timed: bool) -> list[Finalist]:
    """The best comes first."""
    working = [finalist for finalist, case in cases.items() if case.status == "ok"]
    if is_timed:
        working.sort(key=lambda finalist: -(tokens_per_second(cases[finalist]) or 0))
    else:
        working.sort(key=lambda finalist: _untimed_cost(finalist.candidate, cases[finalist]))
    best: dict[Search, Finalist] = {}
    for finalist in working:
        best.setdefault(finalist.search, finalist)
    return list(best.values())
