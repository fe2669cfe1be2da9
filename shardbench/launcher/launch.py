"""Start, watch and end the ranks of one launch."""

import contextlib
import os
import secrets
import shutil
import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from shardbench.backends.registry import BACKENDS
from shardbench.errors import UserError
from shardbench.hardware.host import usable_cores
from shardbench.launcher import disk, outcomes
from shardbench.launcher.fork_server import ForkServer, ServerLost, loopback_variables
from shardbench.redact import redact
from shardbench.schema.events import Position, RankFiles
from shardbench.schema.job import Job
from shardbench.schema.modes import MODES, Mode
from shardbench.schema.record import Launch
from shardbench.schema.worker_modules import LORA_MODULE, driver_module

# Set-up can load, compile and write checkpoints in silence.
SETUP_SILENCE_SECONDS = 900.0
MIN_STEP_SILENCE_SECONDS = 60.0
STEP_SILENCE_FACTOR = 20
# After one rank fails, the others get a moment to record what they saw.
_GRACE_SECONDS = 0.5
_STEP_PHASES = ("forward", "backward", "optimizer")


def prepare(server: ForkServer, mode: Mode, jobs: Sequence[Job], model_modules: Sequence[str]) -> None:
    """Preload what these jobs need, as far as that is safe before a fork."""
    uses_gpu = MODES[mode].uses_gpu
    modules = []
    for job in jobs:
        backend = BACKENDS[job.backend]
        if not (uses_gpu and backend.import_touches_cuda):
            modules.append(backend.engine_module)
            if job.driver != "native":
                modules.append(driver_module(job.driver))
        # Importing bitsandbytes asks the driver for the device count.
        if job.lora and not uses_gpu:
            modules.append(LORA_MODULE)
    variables = {"DS_ACCELERATOR": "cuda" if MODES[mode].has_gpu_memory else "cpu"}
    if not uses_gpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    server.prepare(dict.fromkeys([*modules, *model_modules]), variables)


def rank_variables(job: Job, rank: int) -> dict[str, str]:
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // min(job.ranks, 8)))
    return loopback_variables(rank, job.ranks) | {"OMP_NUM_THREADS": threads}


class Running:
    """A launch under way. Call `poll` until it returns the outcome."""

    def __init__(self, server: ForkServer, job: Job, folder: Path, silence_seconds: float | None = None) -> None:
        self._server, self._silence_seconds = server, silence_seconds
        self._files = [RankFiles(folder, rank) for rank in range(job.processes)]
        self._oom_kills = outcomes.oom_kill_count()
        self._started = self._moved = self._step_started = time.monotonic()
        self._slowest_step = 0.0
        self._failed: float | None = None
        self.positions = [Position()] * job.processes
        folder.mkdir(parents=True)
        self._temporary: list[Path] = []
        if job.offload == "nvme" and job.nvme_path:
            job = job.model_copy(update={"nvme_path": self._temporary_folder(job.nvme_path)})
        if disk.work_bytes(job):
            job = job.model_copy(update={"work_folder": self._temporary_folder(job.checkpoint_dir or str(folder))})
        rendezvous = ((server.meeting_place or server.scratch) / f"rendezvous-{secrets.token_hex(8)}").as_posix()
        arguments = {"job": job.model_dump(), "folder": str(folder.resolve()), "rendezvous": rendezvous}
        self.pids = [
            server.spawn("rank:main", arguments, files.log.resolve(), rank_variables(job, files.rank))
            for files in self._files
        ]

    def _temporary_folder(self, parent: str) -> str:
        try:
            Path(parent).mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix="shardbench-", dir=parent)).resolve()
        except OSError as error:
            raise UserError(f"Cannot create a folder in {parent}: {error.strerror}. Choose another.") from None
        self._temporary.append(folder)
        self._server.remove_on_exit(folder)
        return str(folder)

    def poll(self) -> Launch | None:
        try:
            return self._poll()
        except ServerLost:
            # Its ranks die with it, by the parent-death signal.
            return self._outcome(outcomes.Ending([-signal.SIGKILL] * len(self.pids)))

    def _poll(self) -> Launch | None:
        now = time.monotonic()
        codes = self._server.exit_codes(self.pids)
        if self._failed is None and any(code is not None for code in codes):
            ended = [files for files, code in zip(self._files, codes, strict=True) if code is not None]
            if any(codes) or not all(map(outcomes.is_done, ended)):
                self._failed = now
        if None not in codes or (self._failed is not None and now - self._failed > _GRACE_SECONDS):
            self._server.end(self.pids)
            return self._outcome(
                outcomes.Ending(codes, outcomes.oom_kill_count() > self._oom_kills, lost=self._server.lost_ranks)
            )
        self._note_progress(now)
        if now - self._moved <= self._allowed_silence():
            return None
        stopped = [rank for rank, pid in enumerate(self.pids) if pid > 0 and _is_stopped(pid)]
        self._server.signal(self.pids, signal.SIGUSR1)  # each rank writes its stacks to its log
        time.sleep(0.3)
        self._server.end(self.pids)
        return self._outcome(outcomes.Ending(codes, silent_seconds=now - self._moved, stopped=stopped))

    def _note_progress(self, now: float) -> None:
        positions = [files.read_position() for files in self._files]
        if positions[0].step != self.positions[0].step:
            if self.positions[0].step:
                self._slowest_step = max(self._slowest_step, now - self._step_started)
            self._step_started = now
        if positions != self.positions:
            self.positions, self._moved = positions, now

    def _allowed_silence(self) -> float:
        if self._silence_seconds is not None:
            return self._silence_seconds
        if all(position.step > 1 and position.phase in _STEP_PHASES for position in self.positions):
            return max(MIN_STEP_SILENCE_SECONDS, STEP_SILENCE_FACTOR * self._slowest_step)
        return SETUP_SILENCE_SECONDS

    def interrupted(self) -> Launch:
        """The outcome after Ctrl-C, once the server has been closed."""
        return self._outcome(outcomes.Ending([None] * len(self.pids), interrupted=True))

    def _outcome(self, ending: outcomes.Ending) -> Launch:
        launch = outcomes.collect(self._files, ending)
        launch.seconds = time.monotonic() - self._started
        for folder in self._temporary:
            shutil.rmtree(folder, ignore_errors=True)
        for files in self._files:
            _redact_log(files.log)
            files.events.unlink(missing_ok=True)
            files.position.unlink(missing_ok=True)
        return launch


def _redact_log(log: Path) -> None:
    """People share a run's whole folder."""
    text = log.read_text(errors="replace") if log.exists() else ""
    if (cleaned := redact(text)) != text:
        log.write_text(cleaned)


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
