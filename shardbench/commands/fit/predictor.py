"""Make the predictions that searches ask for."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeVar

from shardbench.commands.fit.search import Search, Trial
from shardbench.hardware import host
from shardbench.launcher.progress import Display
from shardbench.launcher.protocol import Launcher
from shardbench.launcher.runner import JobsInterrupted, run_jobs
from shardbench.schema.job import Job
from shardbench.schema.record import Case
from shardbench.units import plural

Answer = TypeVar("Answer")
# A row keeps the same on every backend, so the other searches wait for what these show.
_BLIND_GUESSES_AT_ONCE = 2
# Any other status may be the stop's own doing.
_FINISHED = ("ok", "oom_device")


def eager_job(trial: Trial, **changes: Any) -> Job:
    """The figures of a compiled job are the eager ones anyway, and only the eager job always gets a verdict."""
    return trial.space.job_for(trial.candidate, **changes).model_copy(update={"compile": False})


def _on_other_gpus(trial: Trial, searches: Sequence[Search]) -> dict[Trial, Search]:
    """The same trial in the searches of other GPUs that could want it. Its recording is replayed for those."""
    found = {}
    for search in searches:
        for space in search.spaces:
            twin = Trial(space, trial.candidate)
            is_twin = (space.draft.name, space.job.mesh) == (trial.space.draft.name, trial.space.job.mesh)
            if (
                is_twin
                and twin not in search.tried
                and not search.rules_out(twin)
                and space.is_supported(twin.candidate)
            ):
                found[twin] = search
    return found


class Predictor:
    def __init__(self, launcher: Launcher, display: Display) -> None:
        self._launcher = launcher
        self._display = display
        self.count = 0
        self._fitting = 0
        # A job that is predicted beside the searches, when they leave a core idle, and then its case.
        self.side_job: Job | None = None
        self.side_case: Case | None = None
        # Every search that was begun, for a `fit` that is stopped.
        self.searches: list[Search] = []

    def _progress(self) -> str:
        return f"{plural(self.count, 'setup')} predicted, {self._fitting} within the GPU's memory"

    def _try(self, wanted: Mapping[Trial, Search]) -> None:
        jobs = list(map(eager_job, wanted))
        # The searches' first answers come before all else, because a `fit` that is stopped shows those.
        has_idle_core = self.count > 0 and len(jobs) % host.usable_cores() != 0
        if self.side_job and not self.side_case and has_idle_core:
            jobs.append(self.side_job)
        try:
            cases = self._run(jobs)
        except JobsInterrupted as interruption:
            for (trial, search), case in zip(wanted.items(), interruption.cases[: len(wanted)], strict=True):
                if case.status in _FINISHED:
                    self.count += 1
                    search.learn(trial, case)
            if len(jobs) > len(wanted) and interruption.cases[-1].status in _FINISHED:
                self.count += 1
                self.side_case = interruption.cases[-1]
            raise
        if len(cases) > len(wanted):
            self.side_case = cases.pop()
        for (trial, search), case in zip(wanted.items(), cases, strict=True):
            search.learn(trial, case)
        if cases:
            self._display.milestone(self._progress())

    def predict(self, jobs: Sequence[Job]) -> list[Case]:
        if cases := self._run(jobs):
            self._display.milestone(self._progress())
        return cases

    def _run(self, jobs: Sequence[Job]) -> list[Case]:
        if not jobs:
            return []
        backends = ", ".join(dict.fromkeys(job.backend for job in jobs))
        self._display.update(0, f"predicting {backends}; {self._progress()}")
        cases = run_jobs(self._launcher, jobs)
        self.count += len(jobs)
        self._fitting += sum(case.status == "ok" for case in cases)
        return cases

    def drive(self, steps: Mapping[Search, Generator[Trial, None, Answer]]) -> dict[Search, Answer]:
        """Advance the searches together, so that their predictions run side by side, and return their answers."""
        self.searches += [search for search in steps if search not in self.searches]
        answers: dict[Search, Answer] = {}
        while unfinished := [search for search in steps if search not in answers]:
            wanted: dict[Trial, Search] = {}
            for search in unfinished:
                try:
                    trial = next(steps[search])
                    while trial in search.tried:
                        trial = next(steps[search])
                    wanted[trial] = search
                except StopIteration as end:
                    answers[search] = end.value
            guesses = [trial for trial, search in wanted.items() if search.is_blind_guess(trial)]
            for trial in guesses[_BLIND_GUESSES_AT_ONCE:]:
                del wanted[trial]
            for trial in list(wanted):
                # Liger's traces cannot be shared.
                if not trial.candidate.liger:
                    wanted |= _on_other_gpus(trial, [search for search in unfinished if search not in answers])
            self._try(wanted)
        return {search: answers[search] for search in steps}
