"""Whether a backend can run a job. What it cannot do is refused with the reason, and nothing is substituted."""

from shardbench.backends.base import Backend
from shardbench.backends.lever_limits import lever_limit
from shardbench.backends.mesh_limits import mesh_limit
from shardbench.backends.registry import BACKENDS
from shardbench.schema.job import Job
from shardbench.schema.optimizers import OPTIMIZERS


def _sharding_limit(job: Job, backend: Backend) -> str | None:
    if backend.stages is not None and job.stage not in backend.stages:
        return f"{backend.name} has no stage {job.stage}; it has {', '.join(map(str, backend.stages))}."
    if job.offload != "none" and not backend.offloads:
        return f"{backend.name} has no offload."
    if job.offload not in ("none", *backend.offloads):
        return f"{backend.name} has no offload={job.offload}; try offload={backend.offloads[-1]}."
    if job.replicas > 1 and not backend.has_hybrid_sharding:
        return f"{backend.name} has no hybrid sharding; try shard_group=all."
    return None


def _accumulation_limit(job: Job, backend: Backend) -> str | None:
    if job.grad_accum == 1:
        return None
    needed = backend.why_no_sync_is_needed(job)
    impossible = backend.why_no_sync_is_impossible(job)
    if needed and impossible:
        return f"{backend.name} cannot accumulate here: {needed}, and {impossible}; try grad_accum=1."
    if job.accumulation == "reduce" and needed:
        return f"{backend.name} cannot reduce every micro-batch: {needed}; try accumulation=no_sync."
    if job.accumulation == "no_sync" and impossible:
        return f"{backend.name} has no no_sync here: {impossible}; try accumulation=reduce."
    return None


def why_no_sync(job: Job) -> str:
    """Why a job accumulates under no_sync. It completes the sentence "It accumulates under no_sync, ..."."""
    if reason := BACKENDS[job.backend].why_no_sync_is_needed(job):
        return f"its only correct way here, because {reason}"
    if job.has_accelerates_defaults:
        return "which is accelerate's default and can be changed with --set accumulation=reduce"
    return "as asked"


def _optimizer_limit(job: Job, backend: Backend) -> str | None:
    if job.optimizer_kernel == "deepspeed" and not backend.uses_deepspeed_config:
        return "DeepSpeed's Adam kernels run only under ds; try optimizer_kernel=fused."
    if job.optimizer == "muon" and backend.uses_deepspeed_config:
        # It is DeepSpeed's own Muon, which planning has put in the raw keys.
        return None
    if job.optimizer_kernel == "deepspeed" and job.optimizer != "adamw":
        return f"DeepSpeed has no kernel for {job.optimizer}; leave optimizer_kernel out."
    optimizer = OPTIMIZERS[job.optimizer]
    if job.optimizer_kernel not in optimizer.kernels:
        usual = optimizer.kernels[0]
        return f"{optimizer.class_name} has no {job.optimizer_kernel} kernel; try optimizer_kernel={usual}."
    return None


def _hardware_limit(job: Job, backend: Backend) -> str | None:
    if job.gpu and job.compute_dtype == "bfloat16" and not job.gpu.has_bf16:
        return f"The {job.gpu.name} has no bf16 arithmetic; try precision=fp16."
    if job.allocator == "expandable" and not job.mode_info.has_gpu_memory:
        return "Expandable segments belong to CUDA's allocator, which CPU ranks lack; try --mode predicted."
    if job.checkpoint != "none" and not job.mode_info.runs_every_rank:
        return "A checkpoint needs every rank's real weights; try --mode gpu or cpu."
    return None


def needs_unfused_optimizer(job: Job) -> bool:
    """accelerate sees a skipped fp16 step by the optimizer not being called, and a fused one is always called."""
    return job.driver != "native" and job.precision == "fp16" and not BACKENDS[job.backend].uses_deepspeed_config


def _driver_limit(job: Job, backend: Backend) -> str | None:
    if job.driver == "native":
        return None
    if backend.distributed_type is None:
        return f"{job.driver} cannot drive {backend.name}; try driver=native."
    if job.checkpoint != "none":
        return "Checkpoints are measured in a plain loop only; try driver=native."
    if job.optimizer_kernel == "fused" and needs_unfused_optimizer(job):
        return "accelerate cannot tell when a fused optimizer skips an fp16 step; try optimizer_kernel=foreach."
    return None


def why_unsupported(job: Job) -> str | None:
    backend = BACKENDS[job.backend]
    limits = (
        _sharding_limit, mesh_limit, _optimizer_limit, _hardware_limit, lever_limit, _driver_limit, _accumulation_limit,
    )  # fmt: skip
    for limit in limits:
        if reason := limit(job, backend):
            return reason
    return backend.limit(job)
