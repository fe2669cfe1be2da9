"""Loaded into the tests' fork servers, to plant faults in real ranks and to look inside them.

A test names one function of this module, and may limit it to one backend and one rank.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

from shardbench.worker import rank, world
from shardbench.worker.engines.base import Engine
from shardbench.worker.patches import cpu, fake_process_group
from shardbench.worker.prediction import cuda_kernels, cuda_stub, fake_tensors
from shardbench.worker.prediction.device import DeviceLedger
from shardbench.worker.prediction.placement import Placement
from shardbench.worker.probe.ledger import FIRST_DEVICE
from shardbench.worker.probe.meters import Meter
from shardbench.worker.probe.probe import Probe
from shardbench.worker.workload.workload import Workload

_train = rank.train


def train(job, reporter, rendezvous):
    file = Path(sys.argv[1], "hook.json")
    hook = json.loads(file.read_text()) if file.exists() else {}
    here = {"backend": job.backend, "rank": int(os.environ["RANK"])}
    if hook and all(hook.pop(key, value) == value for key, value in here.items()):
        globals()[hook.pop("name")](job=job, reporter=reporter, **hook)
    _train(job, reporter, rendezvous)


rank.train = train


def _before(owner, name, action):
    original = getattr(owner, name)

    def wrapped(*args, **kwargs):
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, wrapped)


def misbehave(how, reporter, step=3, phase="backward", **_):
    def fail():
        raise ValueError(f"planted, with {os.environ.get('SHARDBENCH_TEST_TOKEN')}")

    def hang():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)

    def cut_line():
        reporter._events.write(b'{"event": "st')
        os._exit(3)

    def device_full():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    actions = {
        "raise": fail,
        "hang": hang,
        "cut line": cut_line,
        "device full": device_full,
        "host full": lambda: bytearray(1 << 46),
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
        "segfault": lambda: os.kill(os.getpid(), signal.SIGSEGV),
        "kill server": lambda: os.kill(os.getppid(), signal.SIGKILL),
        "exit 0": lambda: os._exit(0),
    }
    enter = Probe.enter

    def enter_and_misbehave(probe, name):
        enter(probe, name)
        if (reporter.position.step, name) == (step, phase):
            actions[how]()

    Probe.enter = enter_and_misbehave


def no_update(**_):
    """A common slip: zero_grad, then step."""
    _before(Engine, "update", lambda engine: engine.model.zero_grad())


def frozen_optimizer(**_):
    torch.optim.AdamW.step = lambda self, closure=None: None


def drop_micro_batches(**_):
    """Every forward runs, but only the last gradient is kept, as with FSDP's offload."""
    _before(Engine, "backward", lambda engine, loss, is_last: engine.model.zero_grad())


def double_gradients(**_):
    backward = Engine.backward
    Engine.backward = lambda engine, loss, is_last: backward(engine, 2 * loss, is_last)


def ignore_checkpointing(**_):
    Workload._enable_checkpointing = lambda self: None


def overflow_at_first(**_):
    from shardbench.worker.engines import loss_scaler

    loss_scaler.INITIAL_SCALE = 2.0**26


def mix_devices(**_):
    _before(Engine, "backward", lambda engine, loss, is_last: loss.expand(3) + torch.ones(3))


def lone_cpu_rank(**_):
    """The emulated mode's collectives, on the CPU."""

    def join(backend, rendezvous):
        fake_process_group.join(4)
        return 0, 4

    os.environ["WORLD_SIZE"] = "4"
    world.join_group = join


def share_one_gpu(**_):
    join = world.join_group
    os.environ["LOCAL_RANK"] = "0"
    world.join_group = lambda backend, rendezvous: join("gloo", rendezvous)


def note_cuda_peak(reporter, **_):
    """torch's own figure for the last timed step, read just before the probe reads it."""

    def note(probe, losses):
        if probe._timed:
            reporter.emit("facts", facts={"torch_peak": torch.cuda.max_memory_allocated()})

    _before(Probe, "end_step", note)


def count_as_on_cpu(reporter, **_):
    """The traced peak of step 2, in plain bytes and without what only CUDA would allocate."""
    cuda_kernels.ROUTES.clear()
    fake_tensors.CUBLAS_WORKSPACE_BYTES = 0

    def note(probe):
        reporter.emit("facts", facts={"counted": sum(probe._ledger.anatomy()["moments"]["peak"].values())})

    _before(Probe, "_report_milestones", note)


def profile_real_tensors(job, reporter, **_):
    """The same code paths on real CPU tensors, with no dispatch mode, under torch's profiler."""
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)

    class Everywhere(fake_tensors.HollowTracker):
        def place_of(self, tensor):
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
        cuda_kernels.install_autocast()
        Placement(tracker, {}).__enter__()
        return world.World(0, job.ranks, torch.device("cuda", 0), NoMeter(), tracker, has_values=False)

    def train_and_count(engine, pacer):
        pacer._extra_steps = 0
        for name in ("first", "second"):
            pacer.begin_step()
            with torch.profiler.record_function(name):
                losses = engine.step(pacer.enter)
            if name == "second":
                reporter.emit("facts", facts={"counted": peak_within(name)})
            pacer.end_step(losses)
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


def plain_accelerate_on_cpu(**_):
    cpu.install_for_accelerate = lambda: None


def skip_loading(**_):
    Engine.load = lambda engine, kind, folder: None


def alternate_with_a_bare_loop(reporter, **_):
    """After each timed step, the same step with no probe at all."""
    end_step, bare = Probe.end_step, []

    def end_then_step_bare(probe, losses):
        was_timed = probe._timed
        end_step(probe, losses)
        if was_timed:
            torch.distributed.barrier()
            started = time.perf_counter()
            probe._engine.step(str)
            bare.append(time.perf_counter() - started)
            reporter.emit("facts", facts={"bare_seconds": bare} if len(bare) == probe._job.steps else {})

    Probe.end_step = end_then_step_bare
