"""Faults in the tracer, and looks inside it."""

import os

import torch

from shardbench.worker import world
from shardbench.worker.engines.base import Engine
from shardbench.worker.patches import fake_process_group
from shardbench.worker.prediction import autocast, cuda_kernels, cuda_stub, fake_tensors
from shardbench.worker.prediction.device import DeviceLedger
from shardbench.worker.prediction.placement import Placement
from shardbench.worker.probe.ledger import FIRST_DEVICE
from shardbench.worker.probe.meters import Meter
from shardbench.worker.probe.probe import Probe
from tests.hooks.wrapping import before


def mix_devices(**_):
    before(Engine, "backward", lambda engine, loss, is_last: loss.expand(3) + torch.ones(3))


def fake_process_group_on_cpu(**_):
    """The emulated mode's collectives, on the CPU."""

    def join(backend, rendezvous):
        fake_process_group.join(4)
        return 0, 4

    os.environ["WORLD_SIZE"] = "4"
    world.join_group = join


def count_as_on_cpu(reporter, **_):
    """The traced peak of step 2, in plain bytes and without what only CUDA would allocate."""
    cuda_kernels.REPLACEMENTS.clear()
    fake_tensors.CUBLAS_WORKSPACE_BYTES = 0

    def note(probe):
        reporter.report(counted=sum(probe._ledger.memory_breakdown()["moments"]["peak"].values()))

    before(Probe, "report_memory_breakdown", note)


def profile_real_tensors(job, reporter, **_):
    """The same code paths on real CPU tensors, with no dispatch mode, under torch's profiler."""
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)

    class Everywhere(fake_tensors.FakeTensorTracker):
        def location_of(self, tensor):
            return FIRST_DEVICE

    class NoMeter(Meter):
        needs_tracker = False

        def read(self):
            return {}

    def real_world(job, rendezvous):
        fake_process_group.join(job.ranks)
        tracker = Everywhere(DeviceLedger(job))
        profiler.start()
        cuda_stub.install(tracker.ledger)
        autocast.install()
        Placement(tracker, {}).__enter__()
        return world.World(0, job.ranks, torch.device("cuda", 0), NoMeter(), tracker, has_values=False)

    def train_and_count(engine, schedule):
        schedule._extra_steps = 0
        for name in ("first", "second"):
            schedule.begin_step()
            with torch.profiler.record_function(name):
                losses = engine.step(schedule.enter)
            if name == "second":
                reporter.report(counted=peak_within(name))
            schedule.end_step(losses)
            del losses

    def peak_within(name):
        profiler.stop()
        events = profiler.profiler.kineto_results.events()
        span = next(event for event in events if event.name() == name)
        live = peak = 0
        for event in sorted((event for event in events if event.name() == "[memory]"), key=lambda e: e.start_ns()):
            live += event.nbytes()
            if span.start_ns() <= event.start_ns() <= span.end_ns():
                peak = max(peak, live)
        return peak

    world._WORLDS["predicted"] = real_world
    Engine.train = train_and_count
