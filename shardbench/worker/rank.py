"""The life of one rank: it joins the process group, sets up the backend, trains, and reports how that ended."""

import importlib
import os
import re
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch

from shardbench.backends.registry import BACKENDS
from shardbench.errors import Unsupported, UserError
from shardbench.schema.events import ErrorEvent, RankFiles, Reporter
from shardbench.schema.job import Job
from shardbench.schema.record import Status
from shardbench.schema.worker_modules import driver_module
from shardbench.worker.probe.probe import Probe
from shardbench.worker.probe.schedule import Schedule
from shardbench.worker.workload.blueprint import load_adapters
from shardbench.worker.workload.workload import Workload
from shardbench.worker.world import enter_world

# Libraries outside torch's allocator report exhaustion as a plain RuntimeError.
_DEVICE_FULL = re.compile(r"CUDA (error: |failure \d* ?')?out of memory|CUBLAS_STATUS_ALLOC_FAILED", re.IGNORECASE)
_HOST_FULL = re.compile(r"can't allocate memory|Cannot allocate memory|std::bad_alloc")


def _classify(error: BaseException) -> tuple[Status, str]:
    text = " ".join(str(error).split())
    if isinstance(error, Unsupported):
        return "unsupported", text
    if isinstance(error, NotImplementedError) and (
        op := re.search(r"Operator (\S+) does not have a sharding strategy", text)
    ):
        return "unsupported", f"FSDP2's sharded tensors do not support {op[1]}; try another optimizer_kernel."
    # CUDA words a failure to pin host memory as it does a full device.
    was_pinning = not isinstance(error, torch.OutOfMemoryError) and "pin_memory" in (
        traceback.extract_tb(error.__traceback__)[-1].line or ""
    )
    if isinstance(error, MemoryError) or _HOST_FULL.search(text) or (was_pinning and _DEVICE_FULL.search(text)):
        return "oom_host", "Out of host memory"
    if isinstance(error, torch.OutOfMemoryError) or _DEVICE_FULL.search(text):
        request = re.search(r"Tried to allocate ([\d.]+ \w+)", text)
        return "oom_device", "Out of GPU memory" + (f" asking for {request[1]}" if request else "")
    return "crashed", text if isinstance(error, UserError) else f"{type(error).__name__}: {text[:400]}"


def train(job: Job, reporter: Reporter, rendezvous: str) -> None:
    # torch 2.13 would print this for each of DeepSpeed's and fairscale's collectives, and so slow their steps.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is (deprecated|a private function)", FutureWarning)
    # Libraries come first, so that none is imported while the predicted mode's stub of torch.cuda is in place.
    backend = importlib.import_module(BACKENDS[job.backend].engine_module)
    if job.driver != "native":
        backend = importlib.import_module(driver_module(job.driver))
    if job.lora:
        load_adapters()
    world = enter_world(job, rendezvous)
    reporter.report(node=world.node, threads=torch.get_num_threads())
    # NCCL starts at the first collective, which would fall in the set-up of some backends and not of others.
    world.barrier()
    with Probe(job, world, reporter) as probe:
        workload = Workload(job, world, probe.enter)
        probe.watch_model(workload.model, workload.first_matmul_layer())
        engine = backend.setup(job, world, workload)
        Schedule(engine, probe, reporter).run()
    # Leaving early could cut a connection under a peer that is still receiving.
    world.barrier()


def main(job: dict[str, Any], folder: str, rendezvous: str, position: str | None = None) -> int:
    reporter = Reporter(RankFiles(Path(folder), int(os.environ["RANK"])), Path(position) if position else None)
    try:
        train(Job.model_validate(job), reporter, rendezvous)
    except BaseException as error:
        status, message = _classify(error)
        reporter.emit(ErrorEvent(status=status, message=message))
        traceback.print_exc()
        return 1
    return 0
