"""torch FullyShardedDataParallel (FSDP1)."""

from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import (
    BackwardPrefetch,
    CPUOffload,
    FullyShardedDataParallel,
    MixedPrecision,
    ShardingStrategy,
)

from shardbench.schema.job import Job
from shardbench.worker.engines.base import Engine, device_mesh, unit_facts
from shardbench.worker.workload.workload import Workload
from shardbench.worker.world import World

WRAPPER = FullyShardedDataParallel
# By stage, and by whether the sharding is hybrid.
STRATEGIES = {
    (0, False): ShardingStrategy.NO_SHARD,
    (2, False): ShardingStrategy.SHARD_GRAD_OP,
    (3, False): ShardingStrategy.FULL_SHARD,
    (2, True): ShardingStrategy._HYBRID_SHARD_ZERO2,
    (3, True): ShardingStrategy.HYBRID_SHARD,
}


def sharding_facts(model: FullyShardedDataParallel) -> dict[str, Any]:
    units = [unit for unit in FullyShardedDataParallel.fsdp_modules(model) if unit._handle]
    return {
        "stage": next(stage for (stage, _), strategy in STRATEGIES.items() if strategy == model.sharding_strategy),
        "replicas": dist.get_world_size() // model.process_group.size(),
        "backward_prefetch": model.backward_prefetch.name if model.backward_prefetch else "NO_PREFETCH",
        "offload": "all" if model.cpu_offload.offload_params else "none",
    } | unit_facts([unit._flat_param._unpadded_unsharded_size.numel() for unit in units])


def own_weights(model: FullyShardedDataParallel) -> list[tuple[nn.Parameter, Tensor]]:
    flat = [unit._flat_param for unit in FullyShardedDataParallel.fsdp_modules(model) if unit._handle]
    return [(weight, weight._local_shard) for weight in flat]


class FSDPEngine(Engine):
    def clip(self, limit: float) -> Tensor:
        return self.model.clip_grad_norm_(limit)

    def own_weights(self) -> list[tuple[nn.Parameter, Tensor]]:
        return own_weights(self.model)

    def sharding(self) -> dict[str, Any]:
        return sharding_facts(self.model)


def setup(job: Job, world: World, workload: Workload) -> Engine:
    mixed, is_hybrid = job.compute_dtype != job.master_dtype, job.replicas > 1 and job.stage > 0
    wrapper = partial(
        FullyShardedDataParallel,
        sharding_strategy=STRATEGIES[job.stage, is_hybrid],
        device_mesh=device_mesh(job, world) if is_hybrid else None,
        backward_prefetch=getattr(BackwardPrefetch, job.fsdp.backward_prefetch, None),
        forward_prefetch=job.fsdp.forward_prefetch,
        use_orig_params=job.fsdp.use_orig_params,
        mixed_precision=MixedPrecision(param_dtype=workload.compute_dtype) if mixed else None,
        cpu_offload=CPUOffload(offload_params=job.offload == "all"),
        device_id=world.device,
    )
    model = workload.wrap_units(wrapper, flat=True)
    engine = FSDPEngine(job, world, workload, model, workload.make_optimizer(model.parameters()))
    # With offload, each reduction overwrites the gradient on the host instead of adding to it.
    engine.defers_reduction = job.offload == "all"
    return engine
