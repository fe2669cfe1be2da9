"""Write a job as a command that starts a Trainer script, and say what such a command cannot set."""

import json
import shlex
from typing import Any

from shardbench.backends.registry import BACKENDS
from shardbench.documents import flatten, merge, nest, show
from shardbench.hardware import allocator_settings
from shardbench.interop import deepspeed_export, lever_export
from shardbench.schema.job import Job
from shardbench.schema.keys import Affects, keys_affecting
from shardbench.schema.nested_keys import PEFT_ALL_LINEAR
from shardbench.schema.optimizers import OPTIMIZERS
from shardbench.schema.scenario import Options
from shardbench.units import join

ACCELERATE_FILE = "accelerate.yaml"
# The scenario keys that accelerate's file, DeepSpeed's file or Trainer's flags carry.
EXPORTED_KEYS = {
    "accumulation", "activation_checkpointing", "batch_size", "block_class", "deepspeed", "driver", "fsdp",
    "grad_accum", "grad_clip", "init", "learning_rate", "nvme_path", "offload", "optimizer", "optimizer_kernel",
    "precision", "ranks_per_node", "shard_group", "stage", "tuning", "wrap",
    "activation_offload", "allocator", "kernels", "loss", "compile", "context_parallel", "tensor_parallel",
    "ring_exchange",
}  # fmt: skip
_TRAINERS_GRAD_CLIP = 1.0
# A script brings its own model, so these go without saying.
_SCRIPTS_OWN_KEYS = {"model", "model_args", "trust_remote_code", "weights"}
# Trainer stops if a DeepSpeed key differs from its own argument. "auto" lets the argument decide.
_TRAINER_DECIDES = (
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "train_batch_size",
    "gradient_clipping",
    "optimizer.params.lr",
)
_FLAGS_FOR_RAW_KEYS = {
    "optimizer.params.weight_decay": "--weight_decay",
    "optimizer.params.eps": "--adam_epsilon",
    "scheduler.params.warmup_max_lr": "--learning_rate",
    "scheduler.params.warmup_num_steps": "--warmup_steps",
    "scheduler.params.total_num_steps": "--max_steps",
}


def deepspeed_config(job: Job, for_trainer: bool = False) -> dict[str, Any]:
    if for_trainer and "grad_clip" not in job.given:
        # Trainer will clip, so the keys that matched tuning chooses must be those for clipping.
        job = job.model_copy(update={"grad_clip": _TRAINERS_GRAD_CLIP})
    config = deepspeed_export.to_config(job)
    written = flatten(job.deepspeed)
    for key in flatten(config):
        # A benchmark's schedule is a few steps long, so what we filled in there must never reach real training.
        is_left_open = key.startswith("scheduler.") and written.get(key) == "auto"
        if for_trainer and key.startswith("optimizer.params.") and key in deepspeed_export.AUTO_KEYS:
            is_left_open = written.get(key, "auto") == "auto"
        if is_left_open or (for_trainer and key in _TRAINER_DECIDES):
            config = merge(config, nest(key, "auto"))
    return config


def accelerate_does_recomputation(job: Job) -> bool:
    """accelerate's own wrapper follows the wrap policy, so it matches the measured case only when that is by block."""
    is_plain = job.activation_checkpointing is True and not job.activation_offload
    return is_plain and BACKENDS[job.backend].has_wrap_policy and job.wrap == "block"


def _optimizer_flags(job: Job) -> dict[str, Any]:
    """Only what the user chose is set, because everything else is the script's to decide."""
    flags: dict[str, Any] = {}
    written = {key: value for key, value in flatten(job.deepspeed).items() if value != "auto"}
    if "learning_rate" in job.given or "optimizer.params.lr" in written:
        flags["--learning_rate"] = job.learning_rate
    if "grad_clip" in job.given or "gradient_clipping" in written:
        flags["--max_grad_norm"] = job.grad_clip or 0
    flags |= {flag: written[key] for key, flag in _FLAGS_FOR_RAW_KEYS.items() if key in written}
    if isinstance(betas := written.get("optimizer.params.betas"), list):
        flags |= dict(zip(("--adam_beta1", "--adam_beta2"), betas, strict=False))
    if job.optimizer != "adamw":
        if name := OPTIMIZERS[job.optimizer].trainer_name:
            flags["--optim"] = name
    elif job.optimizer_kernel in ("foreach", "loop") and "optimizer.type" not in written:
        flags["--optim"] = "adamw_torch"
    return flags


def _trainer_flags(job: Job) -> dict[str, Any]:
    backend = BACKENDS[job.backend]
    flags: dict[str, Any] = {
        "--per_device_train_batch_size": job.batch_size,
        "--gradient_accumulation_steps": job.grad_accum,
    }
    if job.grad_accum > 1 and job.accumulation == "reduce" and not backend.uses_deepspeed_config:
        # Otherwise each rank would keep full gradients while it accumulates.
        flags["--accelerator_config"] = json.dumps({"gradient_accumulation_kwargs": {"sync_each_batch": True}})
    # DeepSpeed has pure bf16 as a form of its bf16 mode. Elsewhere the flag would add fp32 master weights.
    if job.precision in ("bf16", "fp16") or (job.precision == "pure-bf16" and backend.uses_deepspeed_config):
        flags[f"--{job.precision.removeprefix('pure-')}"] = "true"
    if job.activation_checkpointing is True and not accelerate_does_recomputation(job):
        flags["--gradient_checkpointing"] = "true"
    return flags | _optimizer_flags(job) | lever_export.trainer_flags(job)


def _allocator_lines(job: Job) -> list[str]:
    if job.allocator is None:
        return []
    # This is the variable that torch reads first. A later setting in it wins, so the user's others stay.
    first, second = allocator_settings.VARIABLES
    setting = allocator_settings.setting_for(job.allocator)
    return [f"others=${{{first}:-${{{second}:-}}}}", f'export {first}="${{others:+$others,}}{setting}"']


def left_to_the_script(job: Job) -> list[str]:
    """What the script must do itself to be the case that ran. A new scenario key lands here until it is exported."""
    backend = BACKENDS[job.backend]
    duties = [f"train on rows of at most {job.seq_len} tokens"] if job.facts.has_tokens else []
    if not backend.uses_deepspeed_config and job.quantize == "none":
        # The FSDPs make their own fp32 master weights under mixed precision, and DDP does not.
        is_upcast = backend.stages is not None and job.compute_dtype != job.master_dtype
        if job.lora:
            duties.append(f"load the frozen weights in {'float32' if job.frozen_dtype else job.compute_dtype}")
        elif not is_upcast:
            duties.append(f"load the model in {job.master_dtype}")
    unexported = set(keys_affecting(Options, ~Affects.MEASUREMENT)) - EXPORTED_KEYS - _SCRIPTS_OWN_KEYS - {"seq_len"}
    values = job.model_dump(include=unexported)
    if job.lora:
        # Left open, these two would mean something else to peft.
        linear_layers = "the names of the nn.Linear layers" if job.facts.has_fused_experts else PEFT_ALL_LINEAR
        values["lora"]["target_modules"] = job.lora.target_modules or linear_layers
        values["lora"]["lora_alpha"] = job.lora.lora_alpha or job.lora.r
    for key, value in values.items():
        if value != Options.model_fields[key].default:
            duties.append(f"apply {key}={show(value)}")
    return duties


def trainer_is_likely_to_fail(job: Job) -> bool:
    """accelerate's FSDP2 makes a unit of the embedding and the head, which some models lack or share with others."""
    return BACKENDS[job.backend].fsdp_version == 2 and not job.facts.suits_accelerates_fsdp2


def differences(job: Job) -> list[str]:
    """Where a Trainer script cannot be the case that ran."""
    backend = BACKENDS[job.backend]
    found = []
    if keys := lever_export.keys_without_flags(job):
        found.append(f"Trainer's flags cannot set {join(list(keys))}, so launch.sh needs shardbench installed.")
    if job.compile:
        found.append("accelerate compiles the embedding, the last norm and the head too, and the case left them eager.")
    if job.optimizer == "adafactor":
        found.append("Trainer's adafactor is transformers' own, and the case ran torch's.")
    if job.optimizer == "adamw" and job.optimizer_kernel == "loop":
        found.append("Trainer has no flag for optimizer_kernel=loop, and uses foreach, which needs more memory.")
    if job.optimizer_kernel == "shards":
        found.append(
            f"The launch will fail in its first update, because --optim {OPTIMIZERS[job.optimizer].trainer_name} is "
            "bitsandbytes', which cannot step FSDP2's sharded tensors; the case gave it plain shards. After the "
            "script, add `--optim adamw_torch_8bit`, which needs torchao and is never paged, or run the case on fsdp."
        )
    if job.driver == "native" and trainer_is_likely_to_fail(job):
        found.append(
            "The launch is likely to fail, because accelerate's FSDP2 makes a unit of the embedding and the head, "
            "which this model lacks or shares with other layers. Run the case on fsdp, and export that."
        )
    if job.facts.task == "classification":
        found.append(
            "--per_device_train_batch_size counts rows here. TRL's RewardTrainer runs two for each example, "
            "so give it half as many."
        )
    if backend.distributed_type == "MULTI_GPU" and job.tuning == "matched":
        found.append("Trainer has no flag for gradient_as_bucket_view, so it holds one more copy of the gradients.")
    if backend.fsdp_version and job.driver == "native":
        found.append(
            "The case ran in a plain loop, and accelerate's FSDP keeps other tensors. "
            "To check the launch, run `shardbench predict scenario.yaml --set driver=trainer`."
        )
    if "grad_clip" not in job.given and job.grad_clip is None:
        found.append("The case did not clip gradients. Trainer clips at 1.0 unless the script says otherwise.")
    return found


def launch_script(job: Job, deepspeed_file: str | None, comments: list[str]) -> str:
    options = [f'--config_file "$here/{ACCELERATE_FILE}"']
    if deepspeed_file:
        options.append(f'--deepspeed_config_file "$here/{deepspeed_file}"')
    if job.nodes > 1:
        options += [
            '--machine_rank "${MACHINE_RANK:?Set it to the number of this node, from 0.}"',
            '--main_process_ip "${MAIN_PROCESS_IP:?Set it to the address of node 0.}"',
            '--main_process_port "${MAIN_PROCESS_PORT:-29500}"',
        ]
    if words := lever_export.words_before_script(job):
        options.append(shlex.join(words))
    flags = [f"{flag} {shlex.quote(show(value))}" for flag, value in _trainer_flags(job).items()]
    lines = [
        "#!/bin/sh",
        "# usage: sh launch.sh SCRIPT [ARGUMENT...], for a script that reads TrainingArguments",
        "# Your arguments come last, so they win over the ones below.",
        *(f"# {' '.join(comment.split())}" for comment in comments),
        "# The case ran transformers' own layers, which from_pretrained would swap for kernels from the Hub.",
        'export USE_HUB_KERNELS="${USE_HUB_KERNELS:-NO}"',
        *_allocator_lines(job),
        'here=$(dirname "$0")',
        "script=${1:-train.py}",
        'if [ "$#" -gt 0 ]; then shift; fi',
        " \\\n  ".join(["exec accelerate launch", *options, '"$script"', *flags, '"$@"']),
    ]
    return "\n".join(lines) + "\n"
