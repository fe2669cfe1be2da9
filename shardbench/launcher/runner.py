"""Run the launches of every case in turn, judge them, and save after each."""

import time
from collections import deque
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from shardbench.analysis import fairness, metrics
from shardbench.backends.limits import why_unsupported
from shardbench.errors import UserError
from shardbench.hardware import host, nvml
from shardbench.hardware.capacity import outside_allocator
from shardbench.launcher import launch
from shardbench.launcher.fork_server import POLL_SECONDS, ForkServer, ServerLost
from shardbench.launcher.launch import Running
from shardbench.launcher.progress import Display
from shardbench.planning.catalog import Entry
from shardbench.planning.expansion import Draft
from shardbench.redact import redact
from shardbench.schema import store
from shardbench.schema.job import Job
from shardbench.schema.record import Case, Launch, Run
from shardbench.units import format_bytes


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, after what finished has been saved."""

    def __init__(self, folder: Path) -> None:
        super().__init__(f"what finished is in {folder}")
        self.folder = folder


def new_run(
    server: ForkServer, entry: Entry, drafts: Sequence[Draft], jobs: Sequence[Job], repeats: int, run_id: str
) -> Run:
    cases = [
        Case(
            name=redact(draft.name),
            backend=job.backend,
            mode=job.mode,
            ranks=job.ranks,
            job=redact(job.model_dump(exclude={"trace", "work_folder"})),
            varied=redact(draft.varied),
            status="interrupted",
            notes=list(draft.variant.notes),
        )
        for draft, job in zip(drafts, jobs, strict=True)
    ]
    return Run(
        id=run_id,
        started=datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        scenario=entry.name,
        description=drafts[0].scenario.description,
        repeats=repeats,
        source=host.source(),
        environment=host.describe(host.used_devices(server.devices or [], jobs)),
        cases=cases,
    )


def _judge_alone(case: Case, job: Job) -> None:
    failed = next((found for found in case.launches if found.status not in ("ok", "interrupted")), None)
    completed = metrics.completed(case)
    if reason := why_unsupported(job):
        case.status, case.reason = "unsupported", reason
    elif failed:
        case.status, case.reason = failed.status, failed.failure.reason if failed.failure else None
        if job.mode == "predicted" and failed.status == "crashed":
            versions = host.package_versions()
            case.reason = (
                f"{case.reason} If mode cpu or gpu runs this case, the tracer cannot follow it on torch "
                f"{versions.get('torch')}; docs/prediction.md lists the releases that are known to work."
            )
    elif not completed:
        case.status, case.reason = "interrupted", "The run ended before this case finished."
    elif fault := next(filter(None, (fairness.own_fault(job, found) for found in completed)), None):
        case.status, case.reason = "invalid", fault
    elif job.gpu_memory and (fit := metrics.fit(case)) and fit.overflow_phase:
        case.status = "oom_device"
        case.reason = (
            f"Predicted to overflow {format_bytes(job.gpu_memory)} in the {fit.overflow_phase} phase, allowing for "
            f"fragmentation and {format_bytes(outside_allocator(job))} outside torch's allocator."
        )
    else:
        case.status, case.reason = "ok", None


class Runner:
    def __init__(
        self, server: ForkServer, run: Run, jobs: Sequence[Job], folder: Path, display: Display, timeout: float | None
    ) -> None:
        self._server, self._run, self._jobs, self._folder = server, run, jobs, folder
        self._display, self._timeout = display, timeout
        server.result_folder = folder
        self._running: dict[int, Running] = {}
        self._sound = [False] * len(jobs)
        self._gpu_notes: list[str] = []
        for index in range(len(jobs)):
            self._judge(index)
        # Rounds rotate (ABC, BCA, CAB), so that drift in the machine favours no case.
        self._queue = deque(
            index
            for round_ in range(run.repeats)
            for index in [(round_ + offset) % len(jobs) for offset in range(len(jobs))]
            if self._sound[index] and round_ >= len(metrics.completed(run.cases[index]))
        )
        self._total = len(self._queue)

    def _judge(self, index: int) -> None:
        case = self._run.cases[index]
        _judge_alone(case, self._jobs[index])
        self._sound[index] = case.status in ("ok", "interrupted")

    def _save(self) -> None:
        # Agreement is judged afresh each time, as a later case can make a majority.
        judged = self._run.model_copy(update={"cases": [case.model_copy() for case in self._run.cases]})
        faults = fairness.disagreements(judged.cases)
        for case in judged.cases:
            if case.name in faults:
                case.status, case.reason = "invalid", faults[case.name]
        store.save(judged, self._folder)

    def execute(self) -> None:
        try:
            self._save()
            self._drain()
            self._run.finished = not self._server.lost_ranks
            self._save()
        except KeyboardInterrupt:
            self._server.close()
            for index, running in self._running.items():
                self._record(index, running.interrupted())
            self._save()
            raise Interrupted(self._folder) from None
        except OSError as error:
            self._server.close()
            raise UserError(
                f"Cannot write to {self._folder}: {error.strerror}. Launches saved before this are kept. "
                "Free some space, or choose another folder with --out."
            ) from None

    def _drain(self) -> None:
        # Predictions measure no time, so they can share the machine.
        width = min(host.usable_cores(), 8) if self._jobs[0].mode == "predicted" else 1
        while self._queue or self._running:
            while self._queue and len(self._running) < width and self._queue[0] not in self._running:
                index = self._queue.popleft()
                if self._sound[index]:  # a failure is not repeated
                    self._start(index)
            time.sleep(POLL_SECONDS)
            for index, running in list(self._running.items()):
                if outcome := running.poll():
                    del self._running[index]
                    self._record(index, outcome)
                    self._save()
                    if self._server.lost_ranks:
                        return
                else:
                    self._show(index, running)

    def _start(self, index: int) -> None:
        case, job = self._run.cases[index], self._jobs[index]
        job = job.model_copy(update={"trace": not metrics.completed(case)})
        self._gpu_notes = self._other_gpu_users(job)
        attempt = len(list(self._folder.glob(f"logs/{index + 1}-*/launch-*"))) + 1
        logs = self._folder / "logs" / f"{index + 1}-{store.slug(case.name)}" / f"launch-{attempt}"
        try:
            self._running[index] = Running(self._server, job, logs, self._timeout)
        except ServerLost:
            launch.prepare(self._server, job.mode, [job], [])
            self._running[index] = Running(self._server, job, logs.with_name(f"launch-{attempt + 1}"), self._timeout)

    def _other_gpu_users(self, job: Job) -> list[str]:
        used = host.used_devices(self._server.devices or [], [job])
        return [
            f"Another process used GPU {number}, which can slow steps and take memory."
            for number, device in enumerate(used)
            if nvml.process_count(device["uuid"])
        ]

    def _record(self, index: int, outcome: Launch) -> None:
        case = self._run.cases[index]
        outcome.order = sum(len(other.launches) for other in self._run.cases)
        outcome.notes += dict.fromkeys(self._gpu_notes + self._other_gpu_users(self._jobs[index]))
        case.launches.append(outcome)
        self._judge(index)
        done = self._total - len(self._queue) - len(self._running)
        self._display.milestone(f"[{done}/{self._total}] {case.name}: {outcome.status} in {outcome.seconds:.1f} s")

    def _show(self, index: int, running: Running) -> None:
        job, (_, step, phase) = self._jobs[index], running.positions[0]
        done = self._total - len(self._queue) - len(self._running) + min(1, step / (job.warmup + job.steps + 1))
        self._display.update(done / self._total, f"{self._run.cases[index].name}: {f'step {step}' if step else phase}")
