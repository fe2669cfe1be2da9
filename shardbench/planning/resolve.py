"""Turn a case into a job, once its mode and its model are known."""

from typing import Any

from shardbench.backends.base import Backend
from shardbench.backends.registry import BACKENDS
from shardbench.errors import UserError
from shardbench.hardware import gpus
from shardbench.interop import deepspeed_export
from shardbench.interop.account import normalise
from shardbench.planning.expansion import Draft
from shardbench.schema.job import INSPECTED_STEPS, Job, ModelFacts
from shardbench.schema.modes import MODES, Mode
from shardbench.schema.scenario import Options, Scenario
from shardbench.schema.validation import validate
from shardbench.units import parse_bytes

# For the modes in which the cluster is not there to be asked.
ASSUMED_RANKS_PER_NODE = 8
# Adafactor has no fused kernel, and FSDP2 cannot use SGD's.
_USUAL_KERNELS = {"adamw": "fused", "adafactor": "loop", "sgd": "foreach"}


def _reach_total_batch(draft: Draft, ranks: int) -> dict[str, int]:
    if draft.variant.total_batch is None:
        return {}
    total, key = draft.variant.total_batch
    others = ranks * (draft.scenario.batch_size if key == "grad_accum" else draft.scenario.grad_accum)
    if total % others:
        raise UserError(
            f"{draft.name}: train_batch_size {total} does not divide among {ranks} ranks at {others // ranks} each, "
            f"so DeepSpeed would reject it. Choose other --ranks, or --set {key}."
        )
    return {key: total // others}


def _layout(scenario: Scenario, mode: Mode, ranks: int) -> dict[str, Any]:
    per_node = min(ranks, scenario.ranks_per_node or (ranks if mode in ("gpu", "cpu") else ASSUMED_RANKS_PER_NODE))
    group = per_node if scenario.shard_group == "node" else scenario.shard_group
    if isinstance(group, int) and ranks % group:
        raise UserError(
            f"Groups of {group} do not divide {ranks} ranks. Change shard_group, ranks_per_node or --ranks."
        )
    return {"mode": mode, "ranks": ranks, "ranks_per_node": per_node}


def _gpu_settings(scenario: Scenario, mode: Mode, gpu_memory: int | None) -> dict[str, Any]:
    if not MODES[mode].has_gpu_memory:
        return {}
    gpu = gpus.resolve_gpu(scenario.gpu) if scenario.gpu else None
    size = gpu_memory or scenario.gpu_memory or (gpu and gpu.memory)
    if gpu is None and not MODES[mode].is_measured:
        gpu = gpus.DEFAULT_CARD.gpu()
    return {"gpu": gpu, "gpu_memory": size and parse_bytes(size)}


def _usual_accumulation(job: Job, backend: Backend) -> str:
    if backend.why_no_sync_is_needed(job):
        return "no_sync"
    # accelerate accumulates under no_sync unless it is told otherwise, and matched tuning tells it otherwise.
    if job.driver != "native" and job.tuning == "library" and not backend.why_no_sync_is_impossible(job):
        return "no_sync"
    return "reduce"


def resolve(draft: Draft, facts: ModelFacts, mode: Mode, ranks: int, gpu_memory: int | None = None) -> Job:
    scenario, backend = draft.scenario, BACKENDS[draft.backend]
    if scenario.quantize != "none" and not scenario.lora:
        raise UserError("4-bit weights are frozen, so there would be nothing to train. Add --set lora.r=16.")
    if backend.uses_device_map and not scenario.max_memory:
        raise UserError(f"{backend.name} needs limits. Add, for example, --set 'max_memory={{0: 10GiB, 1: 10GiB}}'.")
    settings = scenario.model_dump(include=set(Options.model_fields) - {"accumulation"})
    settings |= {"backend": backend.name, "facts": facts} | _gpu_settings(scenario, mode, gpu_memory)
    settings |= _layout(scenario, mode, ranks) | _reach_total_batch(draft, ranks)
    if "optimizer_kernel" not in scenario.model_fields_set:
        settings["optimizer_kernel"] = _USUAL_KERNELS[scenario.optimizer]
    settings["warmup"] = max(scenario.warmup, INSPECTED_STEPS)
    settings["deepspeed"] = normalise(scenario.deepspeed) if backend.uses_deepspeed_config else {}
    settings["max_memory"] = scenario.max_memory if backend.uses_device_map else {}
    job = validate(Job, settings)
    if job.deepspeed:
        # Raw keys are merged last, so the job must be labelled by what they make of it.
        job = validate(Job, settings | deepspeed_export.to_settings(deepspeed_export.to_config(job)))
    accumulation = scenario.accumulation or _usual_accumulation(job, backend)
    return job.model_copy(update={"accumulation": accumulation, "communicators": backend.communicators(job)})
