"""The changes that can make a job need less memory, as scenario keys, and the job that some of them make."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardbench.advice.estimate import LANGUAGE_TASKS
from shardbench.backends.limits import needs_unfused_optimizer, why_unsupported
from shardbench.backends.registry import BACKENDS
from shardbench.documents import flatten, merge, nest
from shardbench.interop import deepspeed_export
from shardbench.interop.deepspeed_import import OFFLOAD_DEVICE_KEYS
from shardbench.interop.deepspeed_tuning import ZERO
from shardbench.planning.resolve import ASSUMED_RANKS_PER_NODE, usual_accumulation
from shardbench.schema.job import Job
from shardbench.schema.mesh import group_sizes
from shardbench.schema.nested_keys import Lora
from shardbench.schema.optimizers import OPTIMIZERS

_MAX_ACCUMULATION = 4096
_MORE_RANKS = (2, 4, 8, 16, 32, 64)
_SHORTEST_ROW = 128
# A rank's part of a shorter row would leave its GPU waiting for the host and for the other ranks.
_SHORTEST_SPLIT_ROW = 8192
_LORA_RANK = 16


class Change(NamedTuple):
    # Keywords for `shardbench.run`.
    settings: dict[str, Any]
    # It orders changes by how much they slow a step down, or else by how much they alter the job.
    drawback: float
    # How many changes it counts for. Offload slows a step so much that it counts as more than two other changes.
    weight: float = 1


# At most one change of an axis is made.
Axis = list[Change]


def can_chunk_loss(job: Job) -> bool:
    lora = job.lora
    head_is_wrapped = lora is not None and any(
        "head" in name or "embed_out" in name for name in [*(lora.modules_to_save or ()), *_named_targets(lora)]
    )
    is_plain = job.facts.task in LANGUAGE_TASKS and not head_is_wrapped and not isinstance(job.wrap, int)
    return is_plain and job.loss == "standard"


def _named_targets(lora: Lora) -> list[str]:
    return [lora.target_modules] if isinstance(lora.target_modules, str) else lora.target_modules or []


def _smaller_batches(job: Job) -> Axis:
    """Each keeps the rows of a step."""
    rows = job.batch_size * job.grad_accum
    sizes = [size for size in range(min(job.batch_size - 1, 4096), 0, -1) if rows % size == 0]
    return [
        Change({"batch_size": size, "grad_accum": rows // size}, 2 + place / len(sizes))
        for place, size in enumerate(sizes)
        if rows // size <= _MAX_ACCUMULATION
    ]


def _has_long_rows(job: Job) -> bool:
    return job.seq_len // job.context_parallel >= _SHORTEST_SPLIT_ROW


def _split_rows(job: Job) -> Axis:
    """These go on from a batch of one. A step keeps its rows, so those that ranks took side by side are accumulated."""
    rows = job.batch_size * job.grad_accum
    smallest_batch = {"batch_size": 1} if job.batch_size > 1 else {}
    axis = []
    for place, factor in enumerate(group_sizes(job.mesh.shard)):
        if _has_long_rows(job) and rows * factor <= _MAX_ACCUMULATION:
            split = {"context_parallel": job.context_parallel * factor, "grad_accum": rows * factor}
            axis.append(Change(smallest_batch | split, 4.5 + place / 10))
    return axis


def _recomputation(job: Job) -> Axis:
    if not job.facts.block_classes:
        return []
    if job.activation_checkpointing is True:
        return [] if job.activation_offload else [Change({"activation_offload": True}, 5)]
    axis = [Change({"activation_checkpointing": True}, 4)]
    if not job.activation_offload:
        axis.append(Change({"activation_checkpointing": True, "activation_offload": True}, 9, 2))
    return axis


def _sharding(job: Job) -> Axis:
    backend = BACKENDS[job.backend]
    if backend.uses_device_map:
        return []
    if backend.stages:
        return [Change({"stage": stage}, stage / 2) for stage in backend.stages if stage > job.stage]
    # Only a backend that accelerate has can take the place of DDP under any driver. The newest comes first.
    others = [other for other in BACKENDS.values() if other.distributed_type and 3 in (other.stages or ())]
    if job.driver != "native" and not job.facts.suits_accelerates_fsdp2:
        others = [other for other in others if other.fsdp_version != 2]
    others.sort(key=lambda other: -(other.fsdp_version or 0))
    settings: dict[str, Any] = {} if job.stage == 3 else {"stage": 3}
    if job.precision == "pure-bf16" and job.driver != "native":
        # A recipe has this precision only because DDP makes no master weights, so it must be asked for now.
        settings["precision"] = job.precision
    return [Change({"backends": other.name, **settings}, 1.5 + place / 10) for place, other in enumerate(others)]


def _offloads(job: Job) -> Axis:
    further = {"none": ["optimizer", "all"], "optimizer": ["all"], "parameters": ["all"]}.get(job.offload, [])
    return [Change({"offload": offload}, 10 + place, 2.5) for place, offload in enumerate(further)]


def _deepspeed_tuning(job: Job) -> list[Axis]:
    if not BACKENDS[job.backend].uses_deepspeed_config or job.stage == 0:
        return []
    config = flatten(deepspeed_export.to_config(job))
    facts = job.facts
    wanted = [{"reduce_bucket_size": facts.hidden_size**2}]
    if job.stage == 3:
        wanted.append({"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 2 * facts.block_parameters})
        wanted.append({"sub_group_size": max(1, facts.trainable_parameters // job.ranks // 16)})
    axes = []
    for keys in wanted:
        # DeepSpeed's defaults for all of these are 5e8 or more.
        present = [config.get(f"{ZERO}.{key}", 5 * 10**8) for key in keys]
        if any(isinstance(now, int) and now > 2 * size for now, size in zip(present, keys.values(), strict=True)):
            axes.append([Change({"deepspeed": {ZERO: keys}}, 0.6)])
    return axes


def _tuning(job: Job) -> list[Axis]:
    """The changes that cost next to no time."""
    backend = BACKENDS[job.backend]
    possible: list[tuple[bool, dict[str, Any]]] = [
        (backend.has_wrap_policy and job.wrap == "root" and bool(job.facts.block_classes), {"wrap": "block"}),
        (job.init != "deferred" and bool(backend.stages), {"init": "deferred"}),
        (job.grad_accum > 1 and job.accumulation == "no_sync" and bool(backend.stages), {"accumulation": "reduce"}),
        (job.replicas > 1 and bool(backend.stages), {"shard_group": "all"}),
        (job.frozen_dtype is not None, {"frozen_dtype": "none"}),
        (job.optimizer_kernel == "foreach" and job.optimizer == "adamw", {"optimizer_kernel": "fused"}),
    ]
    return [[Change(settings, 0.5)] for applies, settings in possible if applies] + _deepspeed_tuning(job)


def keeping_the_maths(job: Job, has_large_logits: bool) -> list[Axis]:
    fewer_tokens = _smaller_batches(job) + _split_rows(job)
    axes = [*_tuning(job), _sharding(job), fewer_tokens, _recomputation(job), _offloads(job)]
    if has_large_logits and can_chunk_loss(job):
        axes.append([Change({"loss": "chunked"}, 1)])
    if job.has_eager_attention and (job.facts.lacks_sdpa or job.facts.has_sdpa):
        axes.append([Change({"attention": "sdpa" if job.facts.has_sdpa else "flash_attention_2"}, 0.8)])
    if job.allocator != "expandable":
        axes.append([Change({"allocator": "expandable"}, 0.1)])
    return [axis for axis in axes if axis]


def more_gpus(job: Job) -> list[Axis]:
    if BACKENDS[job.backend].uses_device_map:
        return []
    axis = [Change({"ranks": job.ranks * factor}, factor, 1 + place / 2) for place, factor in enumerate(_MORE_RANKS)]
    if _has_long_rows(job):
        # More GPUs shrink the activations only if they split the same rows.
        for place, factor in enumerate(_MORE_RANKS):
            settings = {"ranks": job.ranks * factor, "context_parallel": job.context_parallel * factor}
            axis.append(Change(settings, factor + 1, 1.5 + place / 2))
    return [axis]


def changing_the_maths(job: Job) -> list[Axis]:
    axes = []
    if job.precision == "fp32":
        axes.append([Change({"precision": "bf16" if not job.gpu or job.gpu.has_bf16 else "fp16"}, 1)])
    if job.optimizer == "adamw" and "optimizer" not in job.deepspeed and not job.lora:
        axes.append([Change({"optimizer": "adamw-8bit"}, 2)])
    if job.facts.block_classes and job.facts.task != "custom" and not job.lora:
        lora = {"lora": {"r": _LORA_RANK}}
        axes.append([Change(lora, 6), Change(lora | {"quantize": "nf4"}, 9, 2)])
    elif job.lora and job.quantize == "none":
        axes.append([Change({"quantize": "nf4"}, 3)])
    if job.facts.has_tokens and not job.facts.media_tokens:
        lengths = [job.seq_len >> halvings for halvings in range(1, 12) if job.seq_len >> halvings >= _SHORTEST_ROW]
        axes.append([Change({"seq_len": length}, 8 + place, 1.5 + place) for place, length in enumerate(lengths)])
    return [axis for axis in axes if axis]


def _with_raw_keys(job: Job, settings: dict[str, Any]) -> dict[str, Any]:
    """Raw DeepSpeed keys win over scenario keys, so a setting that one of them decides is changed there too."""
    raw_keys = flatten(job.deepspeed)
    values = {raw: settings[key] for raw, key in deepspeed_export.PLAIN_KEYS.items() if key in settings}
    if "offload" in settings:
        values |= dict(zip(OFFLOAD_DEVICE_KEYS, deepspeed_export.offload_devices(settings["offload"]), strict=True))
    for raw, value in values.items():
        if raw_keys.get(raw, "auto") not in ("auto", value):
            settings = merge(settings, nest(f"deepspeed.{raw}", value))
    return settings


def _as_job_keys(job: Job, settings: Mapping[str, Any]) -> dict[str, Any]:
    keys = {"backend" if key == "backends" else key: value for key, value in settings.items()}
    if "deepspeed" in keys:
        keys["deepspeed"] = merge(job.deepspeed, keys["deepspeed"])
    if "frozen_dtype" in keys:
        keys["frozen_dtype"] = None
    if "ranks" in keys and "ranks_per_node" not in job.given:
        keys["ranks_per_node"] = min(keys["ranks"], max(job.node_size, ASSUMED_RANKS_PER_NODE))
    if "lora" in keys:
        keys["lora"] = Lora(**keys["lora"])
        # An adapter of rank r on a matrix has r times the sum of its sides, and no side is under the hidden size.
        adapters = job.facts.parameters * 2 * _LORA_RANK // job.facts.hidden_size
        sizes = {"parameters": job.facts.parameters + adapters, "trainable_parameters": adapters}
        keys["facts"] = job.facts.model_copy(update=sizes)
    return keys


def apply(job: Job, changes: Sequence[Change]) -> tuple[Job, dict[str, Any]] | None:
    """The changed job, and all that has to be set to get it. None means that it would be unsupported."""
    settings: dict[str, Any] = {}
    for change in changes:
        settings = merge(settings, change.settings)
    settings = _with_raw_keys(job, settings)
    new = job.model_copy(update=_as_job_keys(job, settings))
    if "global_batch" in job.given and new.global_rows != job.global_rows:
        settings["global_batch"] = new.global_rows
    backend = BACKENDS[new.backend]
    kernel: str = new.optimizer_kernel
    if "optimizer" in settings or (kernel == "shards" and backend.fsdp_version != 2):
        kernel = OPTIMIZERS[new.optimizer].kernels[0]
    elif kernel == "fused" and "precision" in settings and needs_unfused_optimizer(new):
        kernel = "foreach"
    if kernel != new.optimizer_kernel and "optimizer_kernel" in job.given:
        settings["optimizer_kernel"] = kernel
    accumulation = job.accumulation if "accumulation" in job.given else usual_accumulation(new, backend)
    if new.grad_accum > 1 and ("accumulation" in settings or job.grad_accum == 1 or "backends" in settings):
        # A change must not bring in no_sync, which keeps whole gradients, unless the backend needs it.
        wanted = "no_sync" if backend.why_no_sync_is_needed(new) else "reduce"
        if "accumulation" not in settings and wanted != accumulation and backend.stages:
            settings["accumulation"] = wanted
    accumulation = settings.get("accumulation", accumulation)
    decided = {"optimizer_kernel": kernel, "accumulation": accumulation, "communicators": backend.communicators(new)}
    new = new.model_copy(update=decided)
    return None if why_unsupported(new) else (new, settings)
