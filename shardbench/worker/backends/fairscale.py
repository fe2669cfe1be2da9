"""fairscale: FullyShardedDataParallel at stage 3, OSS with ShardedDataParallel at stage 2, OSS under DDP at stage 1."""

from functools import partial
from typing import Any

import torch
from fairscale.nn.data_parallel import FullyShardedDataParallel, ShardedDataParallel
from fairscale.optim import OSS
from torch import Tensor

from shardbench.spec import Job
from shardbench.worker import cpu_standins
from shardbench.worker.backends.base import Engine, unit_facts
from shardbench.worker.backends.ddp import replicate
from shardbench.worker.workload import Workload
from shardbench.worker.world import World

_MATCHED = {
    # By default it casts buffers too, rotary tables among them.
    "buffer_dtype": torch.float32,
    # One reduction per unit, as in torch. The default bucket costs 50 MiB however small the model is.
    "bucket_cap_mb": 0,
}


class FullyShardedEngine(Engine):
    def clip(self, limit: float) -> Tensor:
        return self.model.clip_grad_norm_(limit)

    def sharding(self) -> dict[str, Any]:
        units = [unit for unit in self.model.modules() if isinstance(unit, FullyShardedDataParallel) and unit.params]
        return {
            "stage": 3 if all(unit._orig_reshard_after_forward for unit in units) else 2,
            "offload": "all" if self.model.move_params_to_cpu else "none",
        } | unit_facts([sum(weight._orig_size.numel() for weight in unit.params) for unit in units])


class OSSEngine(Engine):
    needs_autocast = True

    def clip(self, limit: float) -> Tensor:
        return self.optimizer.clip_grad_norm(limit)

    def sharding(self) -> dict[str, Any]:
        stage = isinstance(self.optimizer, OSS) + isinstance(self.model, ShardedDataParallel)
        return {"stage": stage, "offload": "none"}


def _fully_sharded(job: Job, world: World, workload: Workload) -> Engine:
    if world.device.type == "cpu":
        cpu_standins.install_for_fairscale(FullyShardedDataParallel)
    mixed, offload = job.precision != "fp32", job.offload == "all"
    wrapper = partial(
        FullyShardedDataParallel,
        mixed_precision=mixed,
        compute_dtype=workload.compute_dtype,
        # On one rank it would leave a 16-bit gradient on an fp32 weight, which the optimizer refuses.
        fp32_reduce_scatter=mixed and world.size == 1,
        move_params_to_cpu=offload,
        compute_device=world.device,
        **(_MATCHED if job.tuning == "matched" else {}),
    )
    model = workload.wrap_units(wrapper, torch.device("cpu") if offload else None)
    engine = FullyShardedEngine(job, world, workload, model, workload.make_optimizer(model.parameters()))
    # With offload, each reduction overwrites the gradient on the host instead of adding to it.
    engine.defers_reduction = offload
    return engine


def setup(job: Job, world: World, workload: Workload) -> Engine:
    if job.stage == 3:
        return _fully_sharded(job, world, workload)
    kind, options = workload.optimizer_recipe()
    weights = workload.fill(workload.model).parameters()
    optimizer = OSS([weight for weight in weights if weight.requires_grad], kind, **options)
    if job.stage == 1:
        return OSSEngine(job, world, workload, replicate(job, world, workload), optimizer)
    model = ShardedDataParallel(workload.model, optimizer, broadcast_buffers=job.tuning == "library")
    engine = OSSEngine(job, world, workload, model, optimizer)
    # It frees the gradients of other ranks' shards after each reduction, and would scale its own again.
    engine.defers_reduction = True
    return engine
