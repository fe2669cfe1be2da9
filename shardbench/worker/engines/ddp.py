"""torch DistributedDataParallel: the unsharded baseline."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shardbench.schema.job import Job
from shardbench.worker.engines.base import Engine
from shardbench.worker.workload.workload import Workload
from shardbench.worker.world import World

WRAPPER = DistributedDataParallel


def sharding_facts(model: DistributedDataParallel) -> dict[str, Any]:
    return {"stage": 0, "offload": "none"}


def options(job: Job) -> dict[str, bool]:
    # By default DDP keeps each gradient twice, and broadcasts buffers before every forward, as no other backend does.
    return {"gradient_as_bucket_view": True, "broadcast_buffers": False} if job.tuning == "matched" else {}


class DDPEngine(Engine):
    needs_autocast = True

    def sharding(self) -> dict[str, Any]:
        return sharding_facts(self.model)


def _reduce_in(dtype: torch.dtype, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """torch's compression hooks do the same, but refuse gloo for bf16 and fail on a lone rank's group."""
    gradients = bucket.buffer()
    narrow = gradients.to(dtype).div_(dist.get_world_size())
    work = dist.all_reduce(narrow, async_op=True)

    def widen(_: object) -> torch.Tensor:
        if gradients.is_cuda:
            work.wait()  # it only orders streams, and until then NCCL holds on to the copy
        return gradients.copy_(narrow)

    return work.get_future().then(widen)


def set_reduction(model: DistributedDataParallel, job: Job, workload: Workload) -> None:
    dtype = workload.compute_dtype if job.tuning == "matched" else workload.master_dtype
    # DDP's built-in reduction needs a result that a lone rank's group does not give.
    if dtype != workload.master_dtype or dist.get_backend() == "fake":
        model.register_comm_hook(dtype, _reduce_in)


def replicate(job: Job, world: World, workload: Workload) -> DistributedDataParallel:
    model = DistributedDataParallel(workload.fill(workload.model), **options(job))
    set_reduction(model, job, workload)
    return model


def setup(job: Job, world: World, workload: Workload) -> Engine:
    model = replicate(job, world, workload)
    return DDPEngine(job, world, workload, model, workload.make_optimizer(model.parameters()))
