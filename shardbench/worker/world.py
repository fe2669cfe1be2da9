"""The device, the process group and the memory meter: all that differs between modes."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from shardbench.errors import Unsupported
from shardbench.spec import Job
from shardbench.worker import cpu_standins
from shardbench.worker.meters import CudaMeter, Meter, TensorMeter
from shardbench.worker.tracker import Tracker

# The launcher notices silence much sooner, and knows whom to blame.
_COLLECTIVE_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    meter: Meter
    tracker: Tracker

    @property
    def node(self) -> int:
        return int(os.environ.get("GROUP_RANK", 0))

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def barrier(self) -> None:
        dist.barrier()
        self.synchronize()

    def generator(self, seed: int) -> torch.Generator | None:
        return torch.Generator(self.device).manual_seed(seed)


def join_group(backend: str, rendezvous: str) -> tuple[int, int]:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # A file needs no port, so two runs cannot collide.
    store = dist.FileStore(rendezvous, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT)
    return rank, size


def claim_gpu() -> torch.device:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    return device


def _cpu_world(job: Job, rendezvous: str) -> World:
    cpu_standins.install()
    tracker = Tracker("cpu")
    return World(*join_group("gloo", rendezvous), torch.device("cpu"), TensorMeter(tracker.ledger), tracker)


def _gpu_world(job: Job, rendezvous: str) -> World:
    device = claim_gpu()
    if job.compute_dtype == "bfloat16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise Unsupported(f"{torch.cuda.get_device_name()} has no bf16 arithmetic; try precision=fp16.")
    # FSDP2 reduces the norm and the overflow flag of offloaded gradients on the host.
    backend = "cuda:nccl,cpu:gloo" if job.backend == "fsdp2" and job.offload != "none" else "nccl"
    return World(*join_group(backend, rendezvous), device, CudaMeter(job.gpu_memory), Tracker("cuda"))


def enter_world(job: Job, rendezvous: str) -> World:
    # OpenMP read its variable before the fork, so the count is set again.
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))
    return {"cpu": _cpu_world, "gpu": _gpu_world}[job.mode](job, rendezvous)
