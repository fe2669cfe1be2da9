"""Turn a case into a job, once its mode and its model are known."""

from typing import Any

from shardbench.errors import UserError
from shardbench.interop import deepspeed_export
from shardbench.interop.account import normalise
from shardbench.planning.expansion import Draft
from shardbench.schema.job import INSPECTED_STEPS, Job, Mode, ModelFacts
from shardbench.schema.scenario import Options, Scenario
from shardbench.schema.validation import validate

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


def resolve(draft: Draft, facts: ModelFacts, mode: Mode, ranks: int, gpu_memory: int | None = None) -> Job:
    settings = draft.scenario.model_dump(include=set(Options.model_fields))
    limit = None if mode == "cpu" else gpu_memory or draft.scenario.gpu_memory
    settings |= {"backend": draft.backend, "facts": facts, "gpu_memory": limit}
    if "optimizer_kernel" not in draft.scenario.model_fields_set:
        settings["optimizer_kernel"] = _USUAL_KERNELS[draft.scenario.optimizer]
    if draft.scenario.quantize != "none" and not draft.scenario.lora:
        raise UserError("4-bit weights are frozen, so there would be nothing to train. Add --set lora.r=16.")
    if draft.backend == "device-map" and not draft.scenario.max_memory:
        raise UserError("device-map needs limits. Add, for example, --set 'max_memory={0: 10GiB, 1: 10GiB}'.")
    settings |= _layout(draft.scenario, mode, ranks) | _reach_total_batch(draft, ranks)
    settings["warmup"] = max(settings["warmup"], INSPECTED_STEPS)
    settings["deepspeed"] = normalise(settings["deepspeed"]) if draft.backend == "ds" else {}
    job = validate(Job, settings)
    if not job.deepspeed:
        return job
    # Raw keys are merged last, so the job must be labelled by what they make of it.
    return validate(Job, settings | deepspeed_export.to_settings(deepspeed_export.to_config(job)))
