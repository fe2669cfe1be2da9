"""Make the predictions that searches ask for."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeVar

from shardbench.commands.fit.search import Search
from shardbench.commands.fit.space import Candidate, Space
from shardbench.launcher.progress import Display
from shardbench.launcher.protocol import Launcher
from shardbench.launcher.runner import run_jobs
from shardbench.schema.job import Job
from shardbench.schema.record import Case

Answer = TypeVar("Answer")
# Memory is the same from the second micro-batch on, and tracing more only takes longer.
TRACED_MICRO_BATCHES = 2


def shortened_job(space: Space, candidate: Candidate, **changes: Any) -> Job:
    return space.job_for(candidate, grad_accum=min(candidate.grad_accum, TRACED_MICRO_BATCHES), **changes)


class Predictor:
    def __init__(self, launcher: Launcher, display: Display) -> None:
        self._launcher = launcher
        self._display = display
        self.count = 0

    def predict(self, jobs: Sequence[Job]) -> list[Case]:
        self.count += len(jobs)
        self._display.update(0, f"predicting {', '.join(job.backend for job in jobs)}")
        return run_jobs(self._launcher, jobs) if jobs else []

    def drive(self, steps: Mapping[Search, Generator[Candidate, None, Answer]]) -> dict[Search, Answer]:
        """Advance the searches together, so that their predictions run side by side, and return their answers."""
        answers: dict[Search, Answer] = {}
        while len(answers) < len(steps):
            wanted: dict[Search, Candidate] = {}
            for search, generator in steps.items():
                if search in answers:
                    continue
                try:
                    candidate = next(generator)
                    while candidate in search.tried:
                        candidate = next(generator)
                    wanted[search] = candidate
                except StopIteration as end:
                    answers[search] = end.value
            cases = self.predict([shortened_job(search.space, candidate) for search, candidate in wanted.items()])
            for (search, candidate), case in zip(wanted.items(), cases, strict=True):
                search.learn(candidate, case)
        return {search: answers[search] for search in steps}
