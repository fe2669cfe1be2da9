"""What searches have learnt when `fit` is stopped before they end."""

from collections.abc import Sequence
from pathlib import Path

from shardbench.analysis import metrics
from shardbench.commands.fit.finalists import Finalist
from shardbench.commands.fit.hardware import gpu_label
from shardbench.commands.fit.recommendation import Recommendation, describe_setup
from shardbench.commands.fit.search import Search, Trial, has_no_verdict
from shardbench.launcher.recording import Interrupted
from shardbench.units import format_bytes, plural


class FitInterrupted(Interrupted):
    """Ctrl-C, after the best setups so far have been saved."""

    def __init__(self, folder: Path, answer: Recommendation) -> None:
        super().__init__(folder)
        self.answer = answer


def _keeps_the_batch(trial: Trial) -> bool:
    """The search for the largest batch also tries global batches that were not asked for."""
    split = (trial.candidate.batch_size, trial.candidate.grad_accum)
    return any((candidate.batch_size, candidate.grad_accum) == split for candidate in trial.space.candidates)


def best_so_far(searches: Sequence[Search]) -> list[Finalist]:
    found = []
    for search in searches:
        fitting = [*search.ranked(), *search.ranked(or_tightly=True)]
        if trial := next(filter(_keeps_the_batch, fitting), None):
            found.append(Finalist(search, trial))
    return found


def leanest_overflows(searches: Sequence[Search]) -> list[Finalist]:
    """For each search, the setup that came nearest among those that do not fit."""
    found = []
    for search in searches:
        peaks = {
            trial: metrics.training_peak(case) or 0
            for trial, case in search.tried.items()
            if case.status == "oom_device"
        }
        if peaks:
            found.append(Finalist(search, min(peaks, key=peaks.__getitem__)))
    return found


def last_trials(searches: Sequence[Search]) -> list[Finalist]:
    return [Finalist(search, list(search.tried)[-1]) for search in searches if search.tried]


def describe_undecided(search: Search, names_hardware: bool) -> str:
    """For a search that has found nothing yet, which does not mean that nothing fits."""
    space = search.spaces[0]
    name = f"{space.ranks} x {gpu_label(space.job)}" if names_hardware else space.draft.name
    if not search.tried:
        return f"{name}: no setup was predicted."
    line = f"{name}: nothing fitted in {plural(len(search.tried), 'prediction')}."
    last = list(search.tried.values())[-1]
    if has_no_verdict(last) and last.reason:
        line += f" The last one failed: {last.reason}"
    for _, trial in leanest_overflows([search]):
        peak = format_bytes(metrics.training_peak(search.tried[trial]))
        line += f" The leanest needs {peak}: {describe_setup(trial.space.settings(trial.candidate))}."
    return line
