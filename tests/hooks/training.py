"""Faults in training, and looks inside the probe and the engines."""

import os
import time

import torch

from shardbench.worker import world
from shardbench.worker.engines.base import Engine
from shardbench.worker.patches import cpu
from shardbench.worker.probe.probe import Probe
from shardbench.worker.probe.schedule import Schedule
from shardbench.worker.workload.workload import Workload
from tests.hooks.wrapping import before


def no_update(**_):
    """A common slip: zero_grad, then step."""
    before(Engine, "update", lambda engine: engine.model.zero_grad())


def frozen_optimizer(**_):
    torch.optim.AdamW.step = lambda self, closure=None: None


def drop_micro_batches(**_):
    """Every forward runs, but only the last gradient is kept, as with FSDP's offload."""
    before(Engine, "backward", lambda engine, loss, is_last: engine.model.zero_grad())


def double_gradients(**_):
    backward = Engine.backward
    Engine.backward = lambda engine, loss, is_last: backward(engine, 2 * loss, is_last)


def ignore_checkpointing(**_):
    Workload._enable_checkpointing = lambda self: None


def overflow_at_first(**_):
    from shardbench.worker.engines import loss_scaler

    loss_scaler.INITIAL_SCALE = 2.0**26


def share_one_gpu(**_):
    join = world.join_group
    os.environ["LOCAL_RANK"] = "0"
    world.join_group = lambda backend, rendezvous: join("gloo", rendezvous)


def note_cuda_peak(reporter, **_):
    """torch's own figure for the last timed step, read just before the probe reads it."""

    def note(probe):
        if probe._timed:
            reporter.report(torch_peak=torch.cuda.max_memory_allocated())

    before(Probe, "stop_clock", note)


def plain_accelerate_on_cpu(**_):
    cpu.install_for_accelerate = lambda: None


def skip_loading(**_):
    Engine.load = lambda engine, kind, folder: None


def alternate_with_a_bare_loop(reporter, **_):
    """After each timed step, the same step with no probe at all."""
    end_step = Schedule.end_step
    bare = []

    def end_then_step_bare(schedule, losses):
        was_timed = schedule._probe._timed
        end_step(schedule, losses)
        if was_timed:
            torch.distributed.barrier()
            started = time.perf_counter()
            schedule._engine.step(str)
            bare.append(time.perf_counter() - started)
            if len(bare) == schedule._job.steps:
                reporter.report(bare_seconds=bare)

    Schedule.end_step = end_then_step_bare
