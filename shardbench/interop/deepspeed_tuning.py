"""The DeepSpeed keys of `tuning: matched`. They are plain config keys, so that an export is the measured case."""

from collections.abc import Callable
from typing import Any

from shardbench.backends.ds import BACKEND
from shardbench.documents import flatten
from shardbench.schema.job import Job
from shardbench.schema.values import is_function_reference

ZERO = "zero_optimization"
DEFAULT_MAX_LIVE_PARAMETERS = 10**9
_DEFAULT_SUB_GROUP_SIZE = 10**9
# ZeRO-3's update takes 6 bytes of temporaries for each element of a sub-group, beside 16 bytes of state for each
# element of the rank's shard. With this many sub-groups, the temporaries are under 3% of the state.
_SUB_GROUPS = 16
_DTYPE_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
# These are the sizes that transformers puts in place of "auto". DeepSpeed's own defaults ignore the model's size.
SCALED_SIZES: dict[str, Callable[[Job], Any]] = {
    f"{ZERO}.reduce_bucket_size": lambda job: job.facts.hidden_size**2,
    f"{ZERO}.stage3_prefetch_bucket_size": lambda job: int(0.9 * job.facts.hidden_size**2),
    f"{ZERO}.stage3_param_persistence_threshold": lambda job: 10 * job.facts.hidden_size,
}


def _can_fetch_whole_blocks(job: Job) -> bool:
    """DeepSpeed reduces a leaf module's gradients in a backward hook, which torch calls too early if none of the
    module's inputs needs a gradient. That happens after frozen weights, and may happen in a model function's model.
    """
    is_fully_trained = job.facts.trainable_parameters == job.facts.parameters
    return bool(job.facts.block_classes) and is_fully_trained and not is_function_reference(job.model)


def _stage_3_keys(job: Job) -> dict[str, Any]:
    keys: dict[str, Any] = {
        # With any reuse distance, the last layers stay gathered after forward.
        "stage3_max_reuse_distance": 0,
        # The prefetcher runs ahead into backward until it meets this cap. The FSDPs hold two blocks.
        "stage3_max_live_parameters": min(2 * job.facts.block_parameters, DEFAULT_MAX_LIVE_PARAMETERS),
    }
    # With NVMe offload, a sub-group is also the size of one transfer, and small ones are not swapped out at all.
    if job.offload != "nvme":
        shard = job.facts.trainable_parameters // job.ranks
        keys["sub_group_size"] = min(max(1, shard // _SUB_GROUPS), _DEFAULT_SUB_GROUP_SIZE)
    if _can_fetch_whole_blocks(job):
        # Otherwise it gathers layer by layer, with several times as many collectives as the FSDPs.
        keys["leaf_module"] = {"classes": list(job.facts.block_classes)}
    return keys


def _uses_bf16_optimizer(job: Job, gradient_dtype: str) -> bool:
    """For bf16 weights with fp32 gradients, DeepSpeed runs stage 1 through another class, BF16_Optimizer."""
    is_bf16_stage_1 = job.stage == 1 and job.compute_dtype == "bfloat16" and not job.offloads_optimizer
    return is_bf16_stage_1 and flatten(job.deepspeed).get("data_types.grad_accum_dtype", gradient_dtype) == "fp32"


def matched_keys(job: Job) -> dict[str, Any]:
    zero = {
        key.removeprefix(f"{ZERO}."): size(job)
        for key, size in SCALED_SIZES.items()
        if job.stage == 3 or "stage3" not in key
    }
    # The throughput timer synchronises the device twice a step.
    config: dict[str, Any] = {ZERO: zero, "timers": {"throughput": {"enabled": False}}}
    gradient_dtype = _DTYPE_NAMES[BACKEND.matched_gradient_dtype(job)]
    if job.precision != "fp32":
        config["communication_data_type"] = _DTYPE_NAMES[BACKEND.matched_reduce_dtype(job)]
        if job.context_parallel > 1:
            # Under Ulysses this key takes the other's place, and its default is fp32.
            config["seq_parallel_communication_data_type"] = config["communication_data_type"]
        # The other backends compute every layer in 16 bits.
        config["data_types"] = {"grad_accum_dtype": gradient_dtype, "keep_in_fp32_modules": []}
    if job.precision == "fp16":
        # The other backends move the scale as torch's GradScaler does.
        config["fp16"] = {"hysteresis": 1, "loss_scale_window": 2000}
    if job.stage == 3:
        zero |= _stage_3_keys(job)
    elif _uses_bf16_optimizer(job, gradient_dtype):
        # Otherwise it keeps every bf16 gradient until backward ends, beside the fp32 ones.
        config["bf16"] = {"immediate_grad_update": True}
    elif job.stage > 0:
        # The other backends reduce while backward is still running, which only stage 3 does by default.
        zero["overlap_comm"] = True
        if job.compute_dtype == "bfloat16":
            # The scan for overflows makes the host wait for the device, and no other backend does it in bf16.
            config["bf16"] = {"check_grad_overflow": False}
        # The norm makes the host wait too. DeepSpeed can skip it only without clipping and without offload.
        if not job.grad_clip and not job.offloads_optimizer:
            zero["compute_grad_norm"] = False
    return config
