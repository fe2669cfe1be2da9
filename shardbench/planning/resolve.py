"""Turn a case into a job, once its mode and its model are known."""

import math
from typing import Any

from shardbench.backends.base import Backend
from shardbench.backends.limits import needs_unfused_optimizer
from shardbench.backends.registry import BACKENDS
from shardbench.documents import flatten, merge, nest
from shardbench.errors import UserError
from shardbench.hardware import allocator_settings, gpus
from shardbench.interop import deepspeed_export
from shardbench.interop.deepspeed_import import BLOCKS_NEEDING_A_TYPE, OFFLOAD_DEVICE_KEYS
from shardbench.interop.imported_config import normalise
from shardbench.planning import recipe_loading, target_gpu
from shardbench.planning.draft import Draft
from shardbench.planning.layers import Origin
from shardbench.schema.job import INSPECTED_STEPS, Job, ModelFacts
from shardbench.schema.mesh import Mesh
from shardbench.schema.modes import MODES, Mode
from shardbench.schema.optimizers import OPTIMIZERS
from shardbench.schema.scenario import Options, Scenario
from shardbench.schema.size_limits import data_past_limit
from shardbench.schema.validation import validate
from shardbench.simulation.costs import has_rates
from shardbench.units import plural

# This is used in the modes that run one rank for all, where there is no cluster to ask.
ASSUMED_RANKS_PER_NODE = 8


def key_from_total_batch(draft: Draft) -> str | None:
    """As in DeepSpeed, global_batch or a file's train_batch_size decides whichever of its factors nobody gave."""
    deciding = [Origin.CONFIG_FILE, Origin.COMMAND_LINE, Origin.SEARCH]
    if draft.scenario.global_batch:
        if draft.origin("global_batch") is not Origin.COMMAND_LINE:
            # Beside it in one file, a factor is meant to hold too.
            deciding += filter(None, [draft.origin("global_batch")])
    elif not (draft.imported and draft.imported.total_batch):
        return None
    return next((key for key in ("batch_size", "grad_accum") if draft.origin(key) not in deciding), None)


def _reach_global_batch(draft: Draft, total: int, mesh: Mesh) -> dict[str, int]:
    key = key_from_total_batch(draft)
    factors = {name: getattr(draft.scenario, name) for name in ("batch_size", "grad_accum") if name != key}
    rest = mesh.data_ranks * math.prod(factors.values())
    if key and total % rest == 0:
        return {key: total // rest}
    # fit chooses both factors, and keeps the rows of a step by itself.
    if total == rest or draft.origin("batch_size") is Origin.SEARCH:
        return {}
    product = " x ".join(f"{name}={value}" for name, value in factors.items())
    raise UserError(
        f"{draft.name}: global_batch={total} is {'no multiple of' if key else 'not'} {product} x "
        f"{plural(mesh.data_ranks, 'data-parallel rank')}. Change it, or "
        + ("--ranks." if key else "leave out batch_size or grad_accum.")
    )


def _reach_total_batch(draft: Draft, ranks: int) -> dict[str, int]:
    mesh = Mesh.of(ranks, 1, draft.scenario.context_parallel, draft.scenario.tensor_parallel)
    if mesh.ranks != ranks:
        # The case is unsupported, which must not stop the others.
        return {}
    if draft.scenario.global_batch:
        return _reach_global_batch(draft, draft.scenario.global_batch, mesh)
    if not (key := key_from_total_batch(draft)):
        return {}
    ranks = mesh.data_ranks
    assert draft.imported and draft.imported.total_batch
    total = draft.imported.total_batch
    other_factor = draft.scenario.batch_size if key == "grad_accum" else draft.scenario.grad_accum
    if total % (ranks * other_factor):
        raise UserError(
            f"{draft.name}: train_batch_size {total} does not divide among {ranks} ranks at {other_factor} each, "
            f"so DeepSpeed would reject it. Choose other --ranks, or --set {key}."
        )
    return {key: total // (ranks * other_factor)}


def uses_model_dtype(draft: Draft) -> bool:
    return bool(draft.imported and draft.imported.leaves_dtype_to_script and draft.origin("precision") is None)


def _precision(draft: Draft, facts: ModelFacts) -> str:
    if not uses_model_dtype(draft):
        return draft.scenario.precision
    if facts.declared_dtype == "float16":
        raise UserError(
            f"{draft.name} has no mixed precision, and the model's config declares float16, so a script would train "
            "in pure fp16, which shardbench cannot run. Say what your script does, with --set precision=fp16 or fp32."
        )
    return "pure-bf16" if facts.declared_dtype == "bfloat16" else "fp32"


def _node_size(scenario: Scenario, mode: Mode, ranks: int) -> int:
    usual = ranks if MODES[mode].runs_every_rank else ASSUMED_RANKS_PER_NODE
    per_node = min(ranks, scenario.ranks_per_node or usual)
    group = per_node if scenario.shard_group == "node" else scenario.shard_group
    if isinstance(group, int) and ranks % group:
        raise UserError(
            f"Groups of {group} do not divide {ranks} ranks. Change shard_group, ranks_per_node or --ranks."
        )
    return per_node


def _gpu_settings(scenario: Scenario, mode: Mode) -> dict[str, Any]:
    if not MODES[mode].has_gpu_memory:
        return {}
    gpu = target_gpu.named_gpu(scenario)
    size = target_gpu.asked_size(scenario)
    gpu_memory = size.bytes if size else None
    settings: dict[str, Any] = {}
    if scenario.allocator is None and allocator_settings.asks_for_expandable():
        settings["allocator"] = "expandable"
    # A measured run is on the named GPU itself, so its allocator needs no cap.
    if not MODES[mode].is_measured:
        if gpu and not size:
            gpu_memory = gpu.memory
        # A size alone says nothing about speed.
        is_named = gpu is not None or size is None
        gpu = gpu or gpus.DEFAULT_CARD.gpu()
        settings["predicts_time"] = is_named and has_rates(gpu)
    return settings | {"gpu": gpu, "gpu_memory": gpu_memory, "price": target_gpu.price(scenario, gpu)}


def _with_raw_keys_applied(job: Job) -> Job:
    """Raw DeepSpeed keys are merged last, so the job's own keys must say what the raw ones make of it."""
    config = deepspeed_export.to_config(job)
    for block in BLOCKS_NEEDING_A_TYPE:
        if block in config and not (isinstance(config[block], dict) and "type" in config[block]):
            raise UserError(f"DeepSpeed ignores deepspeed.{block} without a type. Add deepspeed.{block}.type.")
    relabelled = validate(Job, job.model_dump() | deepspeed_export.to_settings(config))
    raw_keys = job.deepspeed
    # pure-bf16 covers the optimizer's state too, so raw keys that name only the master weights must turn that off.
    if flatten(raw_keys).get("bf16.bf16_master_weights_and_grads") is True:
        raw_keys = merge(nest("bf16.bf16_optimizer_states", False), raw_keys)
    # `offload: nvme` covers the optimizer and the parameters, so the exact devices are kept in the raw keys.
    for key, implied in zip(OFFLOAD_DEVICE_KEYS, deepspeed_export.offload_devices(relabelled.offload), strict=True):
        if (device := flatten(config).get(key, "none")) != implied:
            raw_keys = merge(raw_keys, nest(key, device))
    return relabelled.model_copy(update={"deepspeed": raw_keys})


def usual_accumulation(job: Job, backend: Backend) -> str:
    if backend.why_no_sync_is_needed(job):
        return "no_sync"
    if job.has_accelerates_defaults and not backend.why_no_sync_is_impossible(job):
        return "no_sync"
    return "reduce"


def _decided_by_model(scenario: Scenario, facts: ModelFacts) -> dict[str, Any]:
    """The user may have given the number of images, and left only their size to the model."""
    return {
        key: value
        for key, value in facts.decided_keys.items()
        if key == "images" or key not in scenario.model_fields_set
    }


def resolve(draft: Draft, facts: ModelFacts, mode: Mode, ranks: int) -> Job:
    scenario = draft.scenario
    backend = BACKENDS[draft.backend]
    if scenario.quantize != "none" and not scenario.lora:
        raise UserError("4-bit weights are frozen, so there would be nothing to train. Add --set lora.r=16.")
    if backend.uses_device_map and not scenario.max_memory:
        raise UserError(f"{backend.name} needs limits. Add, for example, --set 'max_memory={{0: 10GiB, 1: 10GiB}}'.")
    settings = scenario.model_dump(include=set(Options.model_fields) - {"accumulation"})
    settings |= _decided_by_model(scenario, facts)
    settings |= _gpu_settings(scenario, mode) | _reach_total_batch(draft, ranks)
    if excess := data_past_limit(scenario.model, settings["batch_size"], settings["grad_accum"], settings["seq_len"]):
        raise UserError(
            f"{draft.name}: for one of {plural(ranks, 'rank')}, {excess}. A global batch counts rows, not tokens. "
            "Lower it, or give more --ranks."
        )
    settings |= {
        "backend": backend.name,
        "mode": mode,
        "ranks": ranks,
        "ranks_per_node": _node_size(scenario, mode, ranks),
        "facts": facts,
        "given": draft.given_keys(),
        "precision": _precision(draft, facts),
        "warmup": max(scenario.warmup, INSPECTED_STEPS),
        "deepspeed": normalise(scenario.deepspeed) if backend.uses_deepspeed_config else {},
        "max_memory": scenario.max_memory if backend.uses_device_map else {},
    }
    by_project = recipe_loading.settings(draft, facts, mode, ranks)
    job = validate(Job, settings | by_project)
    if "optimizer_kernel" not in {*scenario.model_fields_set, *by_project}:
        kernel = OPTIMIZERS[job.optimizer].kernels[0]
        if kernel == "fused" and needs_unfused_optimizer(job):
            kernel = "foreach"
        job = job.model_copy(update={"optimizer_kernel": kernel})
    if job.compile and "use_orig_params" not in scenario.fsdp.model_fields_set:
        # torch.compile can take FSDP1's layers only in this form.
        job = job.model_copy(update={"fsdp": job.fsdp.model_copy(update={"use_orig_params": True})})
    if job.optimizer == "muon" and backend.uses_deepspeed_config:
        job = job.model_copy(update={"deepspeed": deepspeed_export.with_own_muon(job)})
    if job.deepspeed:
        job = _with_raw_keys_applied(job)
    accumulation = scenario.accumulation or usual_accumulation(job, backend)
    return job.model_copy(update={"accumulation": accumulation, "communicators": backend.communicators(job)})
