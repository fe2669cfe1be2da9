"""The measurement: which steps run, what is read around them, and what is reported.

A launch is set-up, then warm-up, then timed steps. Hooks read the settings back during the first two warm-up steps.
The tracker runs from the start through those two steps where it is the memory meter; on a GPU it runs for two extra
steps at the very end, so that it cannot disturb a measured figure. Skipped steps count towards none of these.
"""

import gc
import math
import time
from pathlib import Path
from typing import Any, Self

import torch

from shardbench.errors import UserError
from shardbench.schema.events import Reporter
from shardbench.schema.job import INSPECTED_STEPS, Job
from shardbench.worker.engines import checkpoint
from shardbench.worker.engines.base import Engine
from shardbench.worker.probe.readback import Readback
from shardbench.worker.probe.tracker import untracked
from shardbench.worker.workload.workload import Workload
from shardbench.worker.world import World

# Enough for a loss scale to fall from 2^32 to 1, with DeepSpeed's hysteresis.
MAX_SKIPS_IN_A_ROW = 70
_SUMMED = ("seconds", "allocator_retries")


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


class Probe:
    def __init__(self, job: Job, world: World, reporter: Reporter) -> None:
        self._job, self._world, self._reporter = job, world, reporter
        self._tracker, self._ledger = world.tracker, world.tracker.ledger
        self._has_values = world.has_values
        self._measured_steps = job.warmup + job.steps if self._has_values else INSPECTED_STEPS
        self._extra_steps = INSPECTED_STEPS if job.trace and not world.meter.needs_tracker else 0
        self._attempted = self._applied = self._skips_in_a_row = 0
        self._timed = False
        self._phase: str | None = None
        self._phases: dict[str, dict[str, Any]] = {}
        self._readback: Readback | None = None
        self._phase_started = self._step_started = time.perf_counter()

    def __enter__(self) -> Self:
        if self._world.meter.needs_tracker:
            self._tracker.start()
        self.enter("build")
        return self

    def __exit__(self, *_: object) -> None:
        if self._ledger.is_open:
            self._tracker.stop()

    def watch(self, workload: Workload) -> None:
        self._workload = workload
        self._readback = Readback(workload, self._ledger, self._has_values)
        if vocabulary := self._job.facts.vocab_size:
            self._tracker.logits_shape = (self._job.batch_size * self._job.seq_len, vocabulary)
        # The weightless model's tensors were address space only, and are gone.
        self._ledger.take_peaks()

    def measure(self, engine: Engine) -> None:
        self._engine = engine
        engine.train(self)

    def enter(self, phase: str) -> None:
        if not self._timed:
            self._close_phase()
            self._phase, self._phase_started = phase, time.perf_counter()
            if self._readback:
                self._readback.phase = phase
            if self._ledger.is_open:
                self._ledger.enter(phase)
                if phase == "optimizer":
                    self._label_holdings()
        self._reporter.move(phase)

    def _close_phase(self) -> None:
        if self._phase is None:
            return
        self._world.synchronize()
        seconds = time.perf_counter() - self._phase_started if self._has_values else None
        reading = self._phases.setdefault(self._phase, {})
        # Phases recur, per unit in set-up and per micro-batch in a step.
        for name, value in ({"seconds": seconds} | self._world.meter.read()).items():
            if isinstance(value, list):
                reading[name] = list(map(max, value, reading.get(name, value)))
            elif value is not None:
                reading[name] = reading.get(name, 0) + value if name in _SUMMED else max(reading.get(name, 0), value)
        self._phase = None

    def _take_phases(self) -> dict[str, dict[str, Any]]:
        self._close_phase()
        phases, self._phases = self._phases, {}
        return phases

    def _finish_setup(self) -> None:
        self._workload.release_sources()
        gc.collect()
        self._reporter.emit("facts", facts={"setup": self._take_phases()})
        if self._world.device.type == "cuda":
            # DeepSpeed does this itself. Without it the others would carry their set-up cache into training.
            torch.cuda.empty_cache()
        self._world.meter.read()

    def begin_step(self) -> bool:
        """Whether another step is wanted. If so, its clock is running."""
        if not self._attempted:
            self._finish_setup()
        if self._applied == self._measured_steps + self._extra_steps:
            return False
        assert self._readback
        if self._applied == self._measured_steps and not self._ledger.is_open:
            self._tracker.start()
            self._readback.watch_optimizer()
        self._attempted += 1
        self._timed = self._job.warmup <= self._applied < self._measured_steps
        self._reporter.move("forward", self._attempted)
        self._readback.begin_step()
        self._tracker.begin_step()
        self._workload.seed_dropout(self._applied)
        self._world.barrier()
        self._step_started = time.perf_counter()
        return True

    def end_step(self, losses: list[torch.Tensor]) -> None:
        self._world.synchronize()
        seconds = time.perf_counter() - self._step_started
        phases = {"step": self._world.meter.read()} if self._timed else self._take_phases()
        skipped = self._engine.skipped()
        if self._applied < self._measured_steps:
            step: dict[str, Any] = {"timed": self._timed, "skipped": skipped, "phases": phases}
            if self._has_values:
                step["seconds"] = seconds
            if self._job.mode in ("gpu", "cpu"):
                with untracked():
                    step["loss"] = _finite(sum(loss.item() for loss in losses) / len(losses))
            self._reporter.emit("step", step=step)
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        if self._skips_in_a_row > MAX_SKIPS_IN_A_ROW:
            raise UserError(f"{MAX_SKIPS_IN_A_ROW} steps in a row overflowed and were skipped; try precision=bf16")
        if not skipped:
            self._applied += 1
            self._report_milestones()

    def _measure_checkpoint(self) -> None:
        """Save, erase the weights, load, and see whether they are back."""
        assert self._job.work_folder
        engine, kind, folder = self._engine, self._job.checkpoint, Path(self._job.work_folder)
        self._timed = False
        if self._world.meter.needs_tracker:
            self._tracker.resume()

        def weights() -> list[torch.Tensor]:
            return [tensor for _, tensor in engine.own_weights()]

        before = checkpoint.fingerprint(weights())
        for phase, action in (("save", engine.save), ("load", engine.load)):
            self._world.barrier()
            self._world.meter.read()
            self.enter(phase)
            action(kind, folder)
            self._close_phase()
            if phase == "save":
                checkpoint.erase(weights())
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        verified = checkpoint.fingerprint(weights()) == before
        self._reporter.emit(
            "facts", facts={"checkpoint": {"phases": self._take_phases(), "bytes": size, "verified": verified}}
        )
        if self._ledger.is_open:
            self._tracker.stop()

    def _label_holdings(self) -> None:
        for role, tensors in self._engine.holdings().items():
            self._ledger.label(role, tensors)

    def _report_milestones(self) -> None:
        assert self._readback
        if self._applied == 1:
            update = self._readback.update()
            self._first_update = update | {
                "gradient_square_sum": _finite(update["gradient_square_sum"]),
                "norm_before_clipping": _finite(self._engine.norm_before_clipping()) if self._has_values else None,
            }
        if self._applied == INSPECTED_STEPS:
            effective = self._workload.describe() | self._readback.effective() | self._engine.describe()
            update = self._first_update | {"weights_changed": self._readback.weights_changed}
            self._reporter.emit("facts", facts={"effective": effective, "update": update})
            self._readback.remove()
        if self._ledger.is_open:
            self._label_holdings()
            if self._applied in (INSPECTED_STEPS, self._measured_steps + INSPECTED_STEPS):
                anatomy = self._ledger.memory_breakdown() | {
                    "collectives": self._tracker.collectives,
                    "attention_kernels": sorted(self._tracker.attention_kernels),
                }
                self._reporter.emit("facts", facts={"anatomy": anatomy})
                if self._has_values:
                    self._tracker.stop()
        if self._applied == self._measured_steps:
            if self._job.checkpoint != "none":
                self._measure_checkpoint()
            self._reporter.emit(
                "facts",
                facts=self._world.meter.facts() | {"notes": [*self._engine.notes, *sorted(self._tracker.assumptions)]},
            )
            self._reporter.emit("done")
