"""The one translation between scenario keys and a DeepSpeed config, in both directions."""

from collections.abc import Mapping
from typing import Any

from shardbench.documents import flatten, merge, nest
from shardbench.errors import UserError
from shardbench.spec import WEIGHT_DECAY, Job

ZERO = "zero_optimization"
DEFAULT_MAX_LIVE_PARAMETERS = 10**9


def _scaled_sizes(job: Job) -> dict[str, int]:
    """What transformers makes of "auto". DeepSpeed's own defaults ignore the model's size."""
    hidden = job.facts.hidden_size
    return {
        "reduce_bucket_size": hidden * hidden,
        "stage3_prefetch_bucket_size": int(0.9 * hidden * hidden),
        "stage3_param_persistence_threshold": 10 * hidden,
    }


def _work(job: Job) -> dict[str, Any]:
    """The keys that decide the maths. They are always written, because DeepSpeed's defaults would change it."""
    zero: dict[str, Any] = {"stage": job.stage}
    if job.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu"}
    if job.offload == "all":
        zero["offload_param"] = {"device": "cpu"}
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": job.batch_size,
        "gradient_accumulation_steps": job.grad_accum,
        "gradient_clipping": job.grad_clip or 0.0,
        "bf16": {"enabled": job.compute_dtype == "bfloat16"},
        "fp16": {"enabled": job.precision == "fp16"},
        ZERO: zero,
    }
    if job.precision == "pure-bf16":
        config["bf16"] |= {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    if job.optimizer_kernel == "deepspeed":
        config["optimizer"] = {"type": "AdamW", "params": {"lr": job.learning_rate, "weight_decay": WEIGHT_DECAY}}
    elif job.offload != "none":
        config["zero_force_ds_cpu_optimizer"] = False
    return config


def _matched(job: Job) -> dict[str, Any]:
    zero = {key: size for key, size in _scaled_sizes(job).items() if job.stage == 3 or not key.startswith("stage3")}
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


def _auto_values(job: Job) -> dict[str, Any]:
    """Each key that may say "auto", with what transformers' Trainer would put there."""
    total_steps = job.warmup + job.steps
    return {f"{ZERO}.{key}": size for key, size in _scaled_sizes(job).items()} | {
        "train_micro_batch_size_per_gpu": job.batch_size,
        "gradient_accumulation_steps": job.grad_accum,
        "train_batch_size": job.batch_size * job.grad_accum * job.ranks,
        "gradient_clipping": job.grad_clip or 0.0,
        "bf16.enabled": job.compute_dtype == "bfloat16",
        "fp16.enabled": job.precision == "fp16",
        "optimizer.params.lr": job.learning_rate,
        "optimizer.params.betas": [0.9, 0.999],
        "optimizer.params.eps": 1e-8,
        "optimizer.params.weight_decay": WEIGHT_DECAY,
        "scheduler.params.warmup_min_lr": 0,
        "scheduler.params.warmup_max_lr": job.learning_rate,
        "scheduler.params.warmup_num_steps": 0,
        "scheduler.params.total_num_steps": total_steps,
    }


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.lower() == "auto"


def to_config(job: Job) -> dict[str, Any]:
    config = merge(_work(job), _matched(job)) if job.tuning == "matched" else _work(job)
    config = merge(config, job.deepspeed)
    automatic = _auto_values(job)
    for key, value in flatten(config).items():
        if is_auto(value) and key in automatic:
            config = merge(config, nest(key, automatic[key]))
    return config


def _enabled(value: Any) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")


def to_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The scenario keys that a whole config decides."""
    flat = {key: value for key, value in flatten(config).items() if not is_auto(value)}
    settings = {
        name: flat[key]
        for key, name in (
            ("train_micro_batch_size_per_gpu", "batch_size"),
            ("gradient_accumulation_steps", "grad_accum"),
            ("optimizer.params.lr", "learning_rate"),
            (f"{ZERO}.stage", "stage"),
        )
        if key in flat
    }
    if "gradient_clipping" in flat:
        settings["grad_clip"] = flat["gradient_clipping"] or None
    bf16, fp16 = (_enabled(flat.get(f"{name}.enabled")) for name in ("bf16", "fp16"))
    if bf16 and fp16:
        raise UserError("The DeepSpeed keys leave both bf16 and fp16 enabled. Choose one with the precision key.")
    pure = bf16 and _enabled(flat.get("bf16.bf16_master_weights_and_grads"))
    settings["precision"] = "pure-bf16" if pure else "bf16" if bf16 else "fp16" if fp16 else "fp32"
    parameters, optimizer = (
        str(flat.get(f"{ZERO}.offload_{part}.device")).lower() != "none" for part in ("param", "optimizer")
    )
    settings["offload"] = "all" if parameters and settings.get("stage") == 3 else "optimizer" if optimizer else "none"
    if "optimizer.type" in flat:
        settings["optimizer_kernel"] = "foreach" if _enabled(flat.get("optimizer.params.torch_adam")) else "deepspeed"
    return settings
