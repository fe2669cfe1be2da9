"""torch fully_shard (FSDP2)."""

from typing import Any

from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from shardbench.schema.job import Job
from shardbench.worker.engines.base import Engine, device_mesh, unit_facts
from shardbench.worker.workload.workload import Workload
from shardbench.worker.world import World

WRAPPER = FSDPModule


def sharding_facts(model: nn.Module) -> dict[str, Any]:
    states = [module._get_fsdp_state() for module in model.modules() if isinstance(module, FSDPModule)]
    groups = list(dict.fromkeys(state._fsdp_param_group for state in states if state._fsdp_param_group))
    inner = [group for group in groups if group is not states[0]._fsdp_param_group]
    facts = {
        "offload": "all" if isinstance(groups[0].offload_policy, CPUOffloadPolicy) else "none",
        "replicas": getattr(groups[0].mesh_info, "replicate_mesh_size", 1),
    }
    # The root never reshards after forward, so with no other unit stages 2 and 3 are the same thing.
    stage = {"stage": 3 if any(group._reshard_after_forward for group in inner) else 2} if inner else {}
    sizes = [sum(weight._orig_size.numel() for weight in group.fsdp_params) for group in groups]
    return facts | stage | unit_facts(sizes)


class FSDP2Engine(Engine):
    def sharding(self) -> dict[str, Any]:
        return sharding_facts(self.model)


def setup(job: Job, world: World, workload: Workload) -> Engine:
    options = {
        "mesh": device_mesh(job, world),
        # By default it casts every unit's inputs, and so rounds fp32 rotary tables that the others keep.
        "mp_policy": MixedPrecisionPolicy(workload.compute_dtype, cast_forward_inputs=job.tuning == "library"),
        "offload_policy": CPUOffloadPolicy() if job.offload == "all" else OffloadPolicy(),
        "reshard_after_forward": None if job.stage == 3 else False,
    }
    model = workload.wrap_units(lambda unit: fully_shard(unit, **options), flat=False)
    return FSDP2Engine(job, world, workload, model, workload.make_optimizer(model.parameters()))
