"""torch FullyShardedDataParallel (FSDP1)."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, MixedPrecision, ShardingStrategy

from shardbench.spec import Job
from shardbench.worker.backends.base import Engine, unit_facts
from shardbench.worker.workload import Workload
from shardbench.worker.world import World

STRATEGIES = {0: ShardingStrategy.NO_SHARD, 2: ShardingStrategy.SHARD_GRAD_OP, 3: ShardingStrategy.FULL_SHARD}


def sharding_facts(model: FullyShardedDataParallel) -> dict[str, Any]:
    units = [unit for unit in FullyShardedDataParallel.fsdp_modules(model) if unit._handle]
    return {
        "stage": next(stage for stage, strategy in STRATEGIES.items() if strategy == model.sharding_strategy),
        "offload": "all" if model.cpu_offload.offload_params else "none",
    } | unit_facts([unit._flat_param._unpadded_unsharded_size.numel() for unit in units])


class FSDPEngine(Engine):
    def clip(self, limit: float) -> Tensor:
        return self.model.clip_grad_norm_(limit)

    def sharding(self) -> dict[str, Any]:
        return sharding_facts(self.model)


def setup(job: Job, world: World, workload: Workload) -> Engine:
    mixed = job.compute_dtype != job.master_dtype
    wrapper = partial(
        FullyShardedDataParallel,
        sharding_strategy=STRATEGIES[job.stage],
        mixed_precision=MixedPrecision(param_dtype=workload.compute_dtype) if mixed else None,
        cpu_offload=CPUOffload(offload_params=job.offload == "all"),
        device_id=world.device,
    )
    model = workload.wrap_units(wrapper)
    engine = FSDPEngine(job, world, workload, model, workload.make_optimizer(model.parameters()))
    # With offload, each reduction overwrites the gradient on the host instead of adding to it.
    engine.defers_reduction = job.offload == "all"
    return engine
