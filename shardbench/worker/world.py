"""The device, the process group and the memory meter: these are all that differs between modes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from shardbench.backends.registry import BACKENDS
from shardbench.errors import Unsupported
from shardbench.hardware import allocator_settings
from shardbench.schema.job import Job
from shardbench.worker.levers.compilation import CompiledTracker
from shardbench.worker.patches import cpu, fake_process_group
from shardbench.worker.patches.patch import patch
from shardbench.worker.prediction import (
    autocast,
    cuda_kernels,
    cuda_stub,
    fetch_order,
    flash_attention,
    inference_mode,
    rank_slices,
    saved_tensor_hooks,
    scans,
    sharding_rules,
    skipped_kernels,
)
from shardbench.worker.prediction.fake_tensors import FakeTensorTracker
from shardbench.worker.prediction.meter import PredictedMeter
from shardbench.worker.prediction.placement import Placement
from shardbench.worker.probe.meters import CudaMeter, Meter, TensorMeter
from shardbench.worker.probe.tracker import Tracker

# The launcher notices a stalled rank much sooner than this, and can tell which rank is at fault.
_COLLECTIVE_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    meter: Meter
    tracker: Tracker
    # False in a prediction, whose tensors are fake.
    has_values: bool = True
    # The indices of the real GPUs that this process uses.
    gpus: Sequence[int] = ()

    @property
    def node(self) -> int:
        return int(os.environ.get("GROUP_RANK", 0))

    def synchronize(self) -> None:
        for index in self.gpus:
            torch.cuda.synchronize(index)

    def barrier(self) -> None:
        if dist.get_backend() != "fake":
            # If NCCL has to guess the device, it can pick another rank's.
            dist.barrier(device_ids=list(self.gpus)[:1] or None)
        self.synchronize()

    def release_finished_collectives(self) -> None:
        """Make NCCL's process group drop the tensors of collectives that a library started and never waited for.

        It drops them in the first collective after its watchdog thread has seen them finish. Left to that race, the
        buffers of fairscale's set-up would count towards the first step's peak in some launches and not in others.
        """
        if "nccl" not in dist.get_backend():
            return
        self.synchronize()
        try:
            dist.group.WORLD._wait_for_pending_works()
        except RuntimeError as error:
            # torch 2.16 has a second implementation of the NCCL backend under the same name, which lacks this wait.
            if "supports waitForPendingWorks" not in str(error):
                raise
        self.barrier()

    def generator(self, seed: int) -> torch.Generator | None:
        return torch.Generator(self.device).manual_seed(seed) if self.has_values else None


def join_group(backend: str, rendezvous: str) -> tuple[int, int]:
    """Join the real process group. Returns this process's rank and the world size."""
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    # A file needs no port, so two runs cannot collide.
    store = dist.FileStore(rendezvous, size)
    # Neither the store nor a library's own groups inherit this group's timeout. The other ranks wait on them while
    # rank 0 loads a model, which can take longer than their 5 to 30 minutes.
    store.set_timeout(_COLLECTIVE_TIMEOUT)
    for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
        patch(dist.distributed_c10d, name, _COLLECTIVE_TIMEOUT, "the launcher decides when a rank has stalled")
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT)
    return rank, size


def claim_gpu() -> torch.device:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    return device


def _tracker(job: Job, device_type: str) -> Tracker:
    if not job.compile:
        return Tracker(device_type)
    return CompiledTracker(device_type)


def _cpu_world(job: Job, rendezvous: str) -> World:
    cpu.install()
    tracker = _tracker(job, "cpu")
    rank, size = join_group("gloo", rendezvous)
    return World(rank, size, torch.device("cpu"), TensorMeter(tracker.ledger), tracker)


def _cuda_world(job: Job, rendezvous: str) -> World:
    if job.allocator:
        settings = [*allocator_settings.others(), allocator_settings.setting_for(job.allocator)]
        torch._C._accelerator_setAllocatorSettings(",".join(settings))
    device = claim_gpu()
    if job.compute_dtype == "bfloat16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise Unsupported(f"{torch.cuda.get_device_name()} has no bf16 arithmetic; try precision=fp16.")
    if job.mode == "emulated":
        fake_process_group.write_exchanges()
        fake_process_group.join(job.ranks, int(os.environ["RANK"]))
    else:
        join_group("cuda:nccl,cpu:gloo" if BACKENDS[job.backend].reduces_on_host(job) else "nccl", rendezvous)
    gpus = range(job.gpus_per_process) if job.max_memory else [device.index]
    if gpus[-1] >= torch.cuda.device_count():
        raise Unsupported(f"max_memory names {len(gpus)} GPUs, and fewer are visible; try --mode predicted.")
    return World(dist.get_rank(), job.ranks, device, CudaMeter(job, gpus), _tracker(job, "cuda"), gpus=gpus)


def _predicted_world(job: Job, rendezvous: str) -> World:
    if job.attention == "flex_attention":
        raise Unsupported(f"{job.attention} cannot be traced; attention=sdpa keeps nearly the same tensors.")
    gpu = job.gpu
    assert gpu, "planning gives every prediction a GPU"
    fake_process_group.join(job.ranks, int(os.environ["RANK"]))
    tracker = FakeTensorTracker(job, gpu)
    cuda_stub.install(job, gpu, tracker.ledger)
    cuda_kernels.install(tracker)
    autocast.install()
    skipped_kernels.install()
    skipped_kernels.listeners.append(tracker.record_skipped_kernel)
    flash_attention.install()
    placement = Placement(tracker)
    placement.install()
    saved_tensor_hooks.install(placement)
    fetch_order.install()
    inference_mode.install()
    scans.install(tracker)
    sharding_rules.install()
    rank_slices.install(placement, tracker, job.ranks)
    meter = PredictedMeter(job, tracker)
    return World(dist.get_rank(), job.ranks, torch.device("cuda", 0), meter, tracker, has_values=False)


_WORLDS = {"gpu": _cuda_world, "emulated": _cuda_world, "cpu": _cpu_world, "predicted": _predicted_world}


def enter_world(job: Job, rendezvous: str) -> World:
    # OpenMP read this variable before the fork, when it had the fork server's value.
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))
    return _WORLDS[job.mode](job, rendezvous)
