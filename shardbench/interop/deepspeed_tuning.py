"""The DeepSpeed keys of `tuning: matched`."""

from collections.abc import Callable
from typing import Any

from shardbench.schema.job import Job

ZERO = "zero_optimization"
DEFAULT_MAX_LIVE_PARAMETERS = 10**9
# What transformers makes of "auto". DeepSpeed's own defaults ignore the model's size.
SCALED_SIZES: dict[str, Callable[[Job], Any]] = {
    f"{ZERO}.reduce_bucket_size": lambda job: job.facts.hidden_size**2,
    f"{ZERO}.stage3_prefetch_bucket_size": lambda job: int(0.9 * job.facts.hidden_size**2),
    f"{ZERO}.stage3_param_persistence_threshold": lambda job: 10 * job.facts.hidden_size,
}


def matched_keys(job: Job) -> dict[str, Any]:
    zero = {
        key.removeprefix(f"{ZERO}."): size(job)
        for key, size in SCALED_SIZES.items()
        if job.stage == 3 or "stage3" not in key
    }
    if job.stage == 3:
        # With any reuse distance, the last layers stay gathered after forward.
        zero["stage3_max_reuse_distance"] = 0
        # The prefetcher runs ahead into backward until it meets this cap. The FSDPs hold two blocks.
        zero["stage3_max_live_parameters"] = min(2 * job.facts.block_parameters, DEFAULT_MAX_LIVE_PARAMETERS)
    config: dict[str, Any] = {
        ZERO: zero,
        # It synchronises the device twice a step.
        "timers": {"throughput": {"enabled": False}},
    }
    if job.precision == "fp16":
        # The other backends move the scale as torch's GradScaler does.
        config["fp16"] = {"hysteresis": 1, "loss_scale_window": 2000}
    if job.precision != "fp32":
        # The other backends compute every layer in 16 bits.
        config["data_types"] = {"keep_in_fp32_modules": []}
    return config
