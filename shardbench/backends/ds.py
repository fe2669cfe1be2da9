"""DeepSpeed ZeRO."""

from shardbench.backends.base import Backend
from shardbench.schema.job import Job


class DeepSpeed(Backend):
    name = "ds"
    package = "deepspeed"
    summary = "offload optimizer, parameters, all or nvme"
    stages = (0, 1, 2, 3)
    offloads = ("optimizer", "parameters", "all", "nvme")
    uses_deepspeed_config = True
    distributed_type = "DEEPSPEED"
    import_touches_cuda = True
    has_fp16_on_cpu = False

    def limit(self, job: Job) -> str | None:
        if job.offload == "nvme" and job.stage != 3:
            return "DeepSpeed offloads to NVMe only at stage 3."
        if job.offloads_parameters and job.stage != 3:
            return "DeepSpeed offloads parameters only at stage 3; try offload=optimizer."
        if job.offload == "nvme" and not job.mode_info.is_measured:
            return "NVMe offload runs through a compiled op that cannot be traced; predict offload=all, or measure it."
        if job.offload != "none" and job.stage == 0:
            return "DeepSpeed offloads only at stage 1 or higher."
        if job.precision == "pure-bf16" and job.stage == 0:
            return "DeepSpeed keeps bf16 master weights only at stage 1 or higher."
        if job.precision == "pure-bf16" and job.offloads_optimizer and job.optimizer_kernel != "deepspeed":
            return "DeepSpeed offloads bf16 master weights only to its own Adam; try optimizer_kernel=deepspeed."
        return None

    def communicators(self, job: Job) -> int:
        # It trains on a clone of the world group.
        return 2

    def why_no_sync_is_needed(self, job: Job) -> str | None:
        if job.stage < 2:
            return "below stage 2, DeepSpeed reduces only the last micro-batch"
        return None

    def why_no_sync_is_impossible(self, job: Job) -> str | None:
        if job.stage >= 2:
            return "from stage 2, DeepSpeed shards the gradients of every micro-batch"
        return None


BACKEND = DeepSpeed()
