"""torch DistributedDataParallel: the unsharded baseline."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from shardbench.spec import Job
from shardbench.worker.backends.base import Engine
from shardbench.worker.workload import Workload
from shardbench.worker.world import World


class DDPEngine(Engine):
    needs_autocast = True

    def sharding(self) -> dict[str, Any]:
        return {"stage": 0, "offload": "none"}


def replicate(job: Job, world: World, workload: Workload) -> DistributedDataParallel:
    matched = job.tuning == "matched"
    # By default DDP keeps each gradient twice, and broadcasts buffers before every forward, as no other backend does.
    options = {"gradient_as_bucket_view": True, "broadcast_buffers": False} if matched else {}
    model = DistributedDataParallel(workload.fill(workload.model), **options)
    if matched and job.compute_dtype != job.master_dtype:
        compress = default_hooks.fp16_compress_hook if job.precision == "fp16" else default_hooks.bf16_compress_hook

        # Under its own name, DDP accepts the bf16 hook only with NCCL, though gloo can reduce bf16 too.
        def reduce_in_compute_dtype(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
            return compress(group, bucket)

        model.register_comm_hook(None, reduce_in_compute_dtype)
    return model


def setup(job: Job, world: World, workload: Workload) -> Engine:
    model = replicate(job, world, workload)
    return DDPEngine(job, world, workload, model, workload.make_optimizer(model.parameters()))
