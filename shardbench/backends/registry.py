"""The backends, and what each cannot do. Imports none of them."""

from collections.abc import Callable
from typing import NamedTuple

from shardbench.errors import UserError, suggest
from shardbench.schema.job import Job

ADAPTERS_MODULE = "shardbench.worker.workload.lora"


def _deepspeed_limit(job: Job) -> str | None:
    if job.offload == "all" and job.stage != 3:
        return "DeepSpeed offloads parameters only at stage 3; try offload=optimizer."
    if job.offload == "nvme" and job.stage != 3:
        return "DeepSpeed offloads to NVMe only at stage 3."
    if job.offload == "nvme" and job.mode == "predicted":
        return "NVMe offload runs through a compiled op that cannot be traced; predict offload=all, or measure it."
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
    if job.ranks == 1 and job.offload == "all" and job.grad_accum > 1 and job.precision != "fp32":
        return "On one rank, fairscale frees its 16-bit weights while it accumulates with offload; try grad_accum=1."
    if job.stage == 3 and job.quantize != "none":
        return "fairscale's FSDP flattens and casts every weight, which packed 4-bit ones do not survive; try fsdp."
    if job.stage == 3 and job.checkpoint != "none" and job.facts.trainable_parameters < job.facts.parameters:
        return "fairscale's FSDP leaves frozen weights gathered after a step, and then cannot save them; try fsdp."
    return _fsdp_family_limit(job)


def _fsdp2_limit(job: Job) -> str | None:
    if job.optimizer == "adafactor":
        return "torch's Adafactor does not work on FSDP2's sharded tensors; try optimizer=adamw."
    return _fsdp_family_limit(job)


def _ddp_limit(job: Job) -> str | None:
    return "ddp has no offload." if job.offload != "none" else None


def _device_map_limit(job: Job) -> str | None:
    if job.offload != "none" or job.quantize != "none" or job.checkpoint != "none":
        return "device-map takes no offload, quantize or checkpoint key; max_memory decides where weights go."
    if job.precision == "fp16" and job.mapped_gpus > 1:
        return "device-map has no loss scaling across GPUs; try precision=bf16."
    if job.mode == "emulated":
        return "A device map cannot be emulated on one GPU; try --mode predicted."
    if (job.mode == "cpu") != (job.mapped_gpus == 0):
        return "In cpu mode max_memory may name only cpu, and in the other modes it must name a GPU."
    return None


def _shared_limit(job: Job) -> str | None:
    if job.optimizer_kernel == "deepspeed" and job.backend != "ds":
        return "DeepSpeed's Adam kernels run only under ds; try optimizer_kernel=fused."
    if job.optimizer_kernel == "deepspeed" and job.optimizer != "adamw":
        return f"DeepSpeed has no kernel for {job.optimizer}; try optimizer_kernel=foreach."
    if job.optimizer == "adafactor" and job.optimizer_kernel == "fused":
        return "Adafactor has no fused kernel; try optimizer_kernel=loop."
    if job.offload == "nvme" and job.backend != "ds":
        return "Only DeepSpeed offloads to NVMe; try offload=all."
    if job.replicas > 1 and job.backend not in ("fsdp", "fsdp2", "ddp"):
        return f"{job.backend} has no hybrid sharding; try shard_group=all."
    if job.checkpoint != "none" and job.mode not in ("gpu", "cpu"):
        return "A checkpoint needs every rank's real weights; try --mode gpu or cpu."
    return None


def _driver_limit(job: Job) -> str | None:
    if job.driver == "native":
        return None
    if job.backend not in ("ds", "fsdp", "fsdp2", "ddp"):
        return f"{job.driver} cannot drive {job.backend}; try driver=native."
    if job.backend == "ddp" and job.ranks == 1:
        return "accelerate leaves a lone process without DDP; try driver=native."
    if job.checkpoint != "none":
        return "Checkpoints are measured with driver=native only."
    if job.backend != "ds" and (job.precision, job.optimizer_kernel) == ("fp16", "fused"):
        return "accelerate cannot tell when a fused optimizer skips an fp16 step; try optimizer_kernel=foreach."
    if job.lora and job.backend == "fsdp":
        return "accelerate's wrap policies cannot set LoRA apart under FSDP1; try fsdp2, or driver=native."
    if job.quantize != "none" and job.init == "rank0" and job.backend == "fsdp2":
        return "accelerate does not broadcast 4-bit weights; try init=deferred."
    return None


class BackendInfo(NamedTuple):
    summary: str
    package: str
    stages: tuple[int, ...] | None  # None: `stage` does not apply
    limit: Callable[[Job], str | None]


REGISTRY = {
    "ds": BackendInfo("offload optimizer, all or nvme", "deepspeed", (0, 1, 2, 3), _deepspeed_limit),
    "fairscale": BackendInfo("offload all; no pure-bf16 or nf4 at stage 3", "fairscale", (1, 2, 3), _fairscale_limit),
    "fsdp": BackendInfo("offload all; hybrid sharding", "torch", (0, 2, 3), _fsdp_family_limit),
    "fsdp2": BackendInfo("offload all; hybrid sharding; no Adafactor", "torch", (2, 3), _fsdp2_limit),
    "ddp": BackendInfo("no offload", "torch", None, _ddp_limit),
    "device-map": BackendInfo("layers across GPUs, in one process", "accelerate", None, _device_map_limit),
}


def require_backends(names: list[str]) -> list[str]:
    for name in names:
        if name not in REGISTRY:
            by_package = [known for known, info in REGISTRY.items() if info.package == name]
            raise UserError(
                f"There is no backend '{name}'. {suggest(by_package[0] if len(by_package) == 1 else name, REGISTRY)}"
            )
    return names


def backend_module(job: Job) -> str:
    return f"shardbench.worker.engines.{job.backend.replace('-', '_')}"


def worker_module(job: Job) -> str:
    """The module whose `setup` starts the job."""
    return backend_module(job) if job.driver == "native" else f"shardbench.worker.drivers.{job.driver}"


def why_unsupported(job: Job) -> str | None:
    backend = REGISTRY[job.backend]
    if backend.stages is not None and job.stage not in backend.stages:
        return f"{job.backend} has no stage {job.stage}; it has {', '.join(map(str, backend.stages))}."
    return _shared_limit(job) or _driver_limit(job) or backend.limit(job)
