"""The backends, and what each cannot do. Imports none of them."""

from collections.abc import Callable
from typing import NamedTuple

from shardbench.spec import Job


def _deepspeed_limit(job: Job) -> str | None:
    if job.offload == "all" and job.stage != 3:
        return "DeepSpeed offloads parameters only at stage 3; try offload=optimizer."
    if job.offload != "none" and job.stage == 0:
        return "DeepSpeed offloads only at stage 1 or higher."
    if job.precision == "pure-bf16" and job.stage == 0:
        return "DeepSpeed keeps bf16 master weights only at stage 1 or higher."
    if job.precision == "pure-bf16" and job.offload != "none" and job.optimizer_kernel != "deepspeed":
        return "DeepSpeed offloads bf16 master weights only to its own Adam; try optimizer_kernel=deepspeed."
    return None


def _fsdp_family_limit(job: Job) -> str | None:
    if job.offload == "optimizer":
        return f"{job.backend} offloads the optimizer only together with the parameters; try offload=all."
    return None


def _fairscale_limit(job: Job) -> str | None:
    if job.stage < 3 and job.offload != "none":
        return "fairscale's OSS has no offload; try stage=3 with offload=all."
    if job.stage == 3 and job.precision == "pure-bf16":
        return "fairscale's FSDP accepts only fp32 or fp16 master weights; try precision=bf16."
    return _fsdp_family_limit(job)


def _ddp_limit(job: Job) -> str | None:
    return "ddp has no offload." if job.offload != "none" else None


class BackendInfo(NamedTuple):
    title: str
    module: str
    package: str
    stages: tuple[int, ...] | None  # None: `stage` does not apply
    limit: Callable[[Job], str | None]


REGISTRY = {
    "ds": BackendInfo("DeepSpeed ZeRO", "ds", "deepspeed", (0, 1, 2, 3), _deepspeed_limit),
    "fairscale": BackendInfo("fairscale FSDP and OSS", "fairscale", "fairscale", (1, 2, 3), _fairscale_limit),
    "fsdp": BackendInfo("torch FullyShardedDataParallel", "fsdp", "torch", (0, 2, 3), _fsdp_family_limit),
    "fsdp2": BackendInfo("torch fully_shard", "fsdp2", "torch", (2, 3), _fsdp_family_limit),
    "ddp": BackendInfo("torch DistributedDataParallel, unsharded", "ddp", "torch", None, _ddp_limit),
}


def worker_module(job: Job) -> str:
    return f"shardbench.worker.backends.{REGISTRY[job.backend].module}"


def why_unsupported(job: Job) -> str | None:
    backend = REGISTRY[job.backend]
    if backend.stages is not None and job.stage not in backend.stages:
        return f"{job.backend} has no stage {job.stage}; it has {', '.join(map(str, backend.stages))}."
    if job.optimizer_kernel == "deepspeed" and job.backend != "ds":
        return "DeepSpeed's Adam kernels run only under ds; try optimizer_kernel=fused."
    return backend.limit(job)
