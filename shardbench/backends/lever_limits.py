"""Where the memory levers cannot run."""

from shardbench.backends.base import Backend
from shardbench.schema.job import Job
from shardbench.schema.optimizers import OPTIMIZERS


def _flash_attention_limit(job: Job) -> str | None:
    if job.attention not in ("flash_attention_2", "flash_attention_3"):
        return None
    if not job.mode_info.has_gpu_memory:
        return f"{job.attention} has only GPU kernels; try --mode predicted, or attention=sdpa."
    if job.precision == "fp32":
        return f"{job.attention} has only 16-bit kernels; try precision=bf16, or attention=sdpa."
    if job.gpu and job.attention == "flash_attention_3" and job.gpu.capability != (9, 0):
        return f"flash_attention_3 is for Hopper GPUs, which the {job.gpu.name} is not; try flash_attention_2."
    if job.gpu and job.gpu.capability < (8, 0):
        return f"flash_attention_2 needs an Ampere GPU or a later one, unlike the {job.gpu.name}; try attention=sdpa."
    return None


def _paging_limit(job: Job) -> str | None:
    optimizer = OPTIMIZERS[job.optimizer]
    if optimizer.is_paged and (job.offloads_optimizer or not job.mode_info.has_gpu_memory):
        unpaged = "adamw-8bit" if optimizer.is_8bit else "adamw"
        return f"bitsandbytes pages only state that is on a GPU, and this is on the host; try optimizer={unpaged}."
    return None


def lever_limit(job: Job, backend: Backend) -> str | None:
    if not job.mode_info.has_gpu_memory:
        if job.kernels == "liger":
            return "Liger's kernels are written in Triton, which needs a GPU; try --mode predicted, or loss=chunked."
        if job.activation_offload:
            return "On CPU ranks the activations are on the host already; try --mode predicted."
    if job.compile and job.activation_checkpointing == "selective":
        return (
            "Selective checkpointing chooses among a block's ops as they run, and compiling hides them; "
            "try activation_checkpointing=true."
        )
    if job.activation_checkpointing == "selective" and job.kernels == "liger" and job.has_eager_attention:
        return (
            "Under Liger, selective checkpointing keeps only the result of an attention kernel, and eager attention "
            "has none; try activation_checkpointing=true."
        )
    return _flash_attention_limit(job) or _paging_limit(job)
