"""The notes that say what was assumed, overridden or left out in a case, and which flag changes it."""

from typing import Any

from shardbench.backends.limits import needs_unfused_optimizer
from shardbench.backends.registry import BACKENDS
from shardbench.documents import flatten, show
from shardbench.errors import UserError
from shardbench.hardware import allocator_settings
from shardbench.interop.deepspeed_import import autocast_dtype
from shardbench.planning import recipe_loading, scripts, target_gpu
from shardbench.planning.draft import Draft
from shardbench.planning.layers import Origin
from shardbench.planning.resolve import key_from_total_batch, uses_model_dtype
from shardbench.schema.job import Job
from shardbench.schema.scenario import Scenario
from shardbench.schema.validation import validate
from shardbench.schema.values import is_function_reference
from shardbench.units import join, plural

# The keys that decide most of a job's memory. A reader must be told if the user did not choose one of them.
_DECISIVE_KEYS = ("ranks", "batch_size", "seq_len", "grad_accum", "precision", "optimizer", "activation_checkpointing")
# A config file stands for the user's real job, so whatever else it leaves open matters too.
_DECISIVE_WITH_A_FILE = (*_DECISIVE_KEYS, "stage", "grad_clip", "driver", "init")
# A recipe's project has defaults of its own for these too.
_DECISIVE_WITH_A_RECIPE = ("task", "loss", "padding", "dropout")


def _is_recipe(draft: Draft) -> bool:
    return draft.imported is not None and draft.imported.is_recipe


def _setting(job: Job, key: str) -> str:
    return f"{key}={show(job.model_dump(include={key})[key])}"


def _is_decided_elsewhere(draft: Draft, job: Job, key: str) -> bool:
    backend = BACKENDS[job.backend]
    if key == "ranks":
        return backend.uses_device_map
    if key == "seq_len" and not job.facts.has_tokens:
        return True
    if key == "stage":
        return backend.stages is None
    if key == "optimizer":
        return "optimizer.type" in flatten(job.deepspeed)
    if key == key_from_total_batch(draft):
        return True
    if _is_recipe(draft) and key in ("precision", "init") and draft.origin(key) is None:
        return True
    # A raw DeepSpeed key may have replaced the default.
    return key != "precision" and getattr(job, key) != getattr(draft.scenario, key)


def _left_open(draft: Draft, job: Job) -> list[str]:
    by_source: dict[str, list[str]] = {}
    keys: tuple[str, ...] = _DECISIVE_WITH_A_FILE if draft.imported else _DECISIVE_KEYS
    if _is_recipe(draft):
        keys = (*keys, *(key for key in _DECISIVE_WITH_A_RECIPE if draft.origin(key)))
    for key in keys:
        origin = draft.origin(key)
        is_chosen = origin in (Origin.CONFIG_FILE, Origin.COMMAND_LINE, Origin.SEARCH) or (
            origin and not draft.imported
        )
        if is_chosen or _is_decided_elsewhere(draft, job, key):
            continue
        source = origin.value if origin else "shardbench's defaults"
        if draft.imported and _is_recipe(draft) and origin is Origin.LIBRARY:
            source = f"{draft.imported.library}'s defaults"
        if key == "precision" and uses_model_dtype(draft):
            source = f"the model's config, which declares {job.facts.declared_dtype or 'no dtype'}"
        by_source.setdefault(source, []).append(_setting(job, key))
    if not by_source:
        return []
    if not draft.imported:
        [settings] = by_source.values()
        return [f"Assumed: {', '.join(settings)}. Change any with --set KEY=VALUE."]
    parts = [f"{join(settings)} from {source}" for source, settings in by_source.items()]
    return [f"Not in the file, so assumed: {'; '.join(parts)}. Change any with --set KEY=VALUE."]


def _is_same_value(draft: Draft, key: str, written: Any) -> bool:
    try:
        return getattr(validate(Scenario, {"model": "any", key: written}), key) == getattr(draft.scenario, key)
    except UserError:
        return False


def _overrides(draft: Draft, job: Job) -> list[str]:
    """With a config file there are three sources, so each value that lost to another is named."""
    if draft.imported is None:
        return []
    notes = []
    for layer in draft.layers:
        if layer.origin not in (Origin.BUILT_IN, Origin.SCENARIO, Origin.CONFIG_FILE):
            continue
        for key, written in layer.settings.items():
            winner = draft.origin(key)
            if winner is None or winner in (layer.origin, Origin.SEARCH) or key in ("model", *draft.varied):
                continue
            if key in Job.model_fields and not isinstance(written, dict) and not _is_same_value(draft, key, written):
                loser = f"{show(written)} in {layer.origin.value}"
                notes.append(f"{_setting(job, key)} from {winner.value} replaces {loser}.")
    return notes


def _gpu_notes(draft: Draft, job: Job) -> list[str]:
    scenario = draft.scenario
    mode = job.mode_info
    if not mode.has_gpu_memory:
        unused = [key for key in ("gpu", "gpu_memory", "link", "network", "price") if getattr(scenario, key)]
        return [f"CPU ranks leave out {join(unused)}; --mode predicted says what fits."] if unused else []
    size = target_gpu.asked_size(scenario)
    notes = [size.note] if size and size.note else []
    if job.gpu and not scenario.gpu:
        what = "Step times, kernels and workspaces are" if job.predicts_time else "Kernels and workspaces are"
        notes.append(f"{what} those of the {job.gpu.name}; --gpu chooses another card.")
    if not mode.is_measured and not job.predicts_time:
        remedy = "Add tflops and memory_bandwidth to its description" if scenario.gpu else "Name the card with --gpu"
        notes.append(f"No step time is predicted, because the GPU's rates are not known. {remedy}.")
    if job.allocator and not scenario.allocator and allocator_settings.asks_for_expandable():
        notes.append("allocator=expandable comes from PYTORCH_ALLOC_CONF.")
    if not mode.is_measured and (others := allocator_settings.others()):
        notes.append(f"A prediction leaves out {join(others)} of PYTORCH_ALLOC_CONF.")
    return notes


def _warnings(draft: Draft) -> list[str]:
    """`inspect`'s warnings about the file, less those about a key that was then set elsewhere."""
    if draft.imported is None:
        return []
    is_own_backend = draft.imported.backend == draft.backend
    warnings = draft.imported.warnings if is_own_backend else draft.imported.job_warnings
    from_the_file = (None, Origin.LIBRARY, Origin.CONFIG_FILE)
    return [text for text, key in warnings.items() if key is None or draft.origin(key) in from_the_file]


def _raw_key_changes(draft: Draft, job: Job) -> list[str]:
    if not job.deepspeed:
        return []
    notes = []
    for key in ("stage", "offload", "precision", "batch_size", "grad_accum", "grad_clip", "learning_rate"):
        before = getattr(draft.scenario, key)
        after = getattr(job, key)
        if (
            after != before
            and key != key_from_total_batch(draft)
            and not (key == "precision" and (uses_model_dtype(draft) or _is_recipe(draft)))
        ):
            notes.append(f"The raw deepspeed keys change {key} from {show(before)} to {show(after)}.")
    return notes


def _total_batch(draft: Draft, job: Job) -> list[str]:
    if draft.scenario.global_batch or not (draft.imported and draft.imported.total_batch):
        return []
    source = f"The file's train_batch_size of {draft.imported.total_batch}"
    if key := key_from_total_batch(draft):
        return [f"{source} gives {_setting(job, key)} on {plural(job.ranks, 'rank')}."]
    rows = job.global_rows
    if rows == draft.imported.total_batch:
        return []
    return [f"{source} is not kept: the batch_size and grad_accum that were given make {rows}."]


def _unused_keys(draft: Draft) -> list[str]:
    backend = BACKENDS[draft.backend]
    is_used = {
        "deepspeed": backend.uses_deepspeed_config,
        "fsdp": backend.fsdp_version == 1,
        "max_memory": backend.uses_device_map,
        "stage": backend.stages is not None,
        # A sharding backend without a wrap policy gets its note from the report.
        "wrap": backend.stages is not None,
        "nvme_path": draft.scenario.offload == "nvme" or bool(draft.scenario.deepspeed),
    }
    given = [key for key in is_used if draft.origin(key) in (Origin.SCENARIO, Origin.COMMAND_LINE)]
    unused = [key for key in given if not is_used[key]]
    return [f"Left out, because it does not apply here: {', '.join(unused)}."] if unused else []


def _lora_targets(draft: Draft) -> list[str]:
    if draft.scenario.lora is None or draft.origin("lora.target_modules"):
        return []
    return [
        "LoRA adapts every linear layer but the head, which is more than peft's own default. "
        "Name the layers with --set lora.target_modules=q_proj,v_proj."
    ]


def _precision_notes(draft: Draft, job: Job) -> list[str]:
    if dtype := autocast_dtype(job.deepspeed):
        return [f"DeepSpeed's torch_autocast computes in {dtype}; precision={job.precision} describes the weights."]
    if _is_recipe(draft):
        return []
    # DeepSpeed and the FSDPs make fp32 master weights whatever the script has loaded, and DDP does not.
    keeps_loaded_dtype = (draft.imported or not draft.origin("precision")) and BACKENDS[job.backend].stages is None
    if keeps_loaded_dtype and job.compute_dtype != job.master_dtype and job.facts.declared_dtype == "bfloat16":
        return [
            "Assumed: the script loads the model in float32. By default from_pretrained loads this one in bfloat16, "
            "which DDP never upcasts, and which needs far less memory; for that, give --set precision=pure-bf16."
        ]
    return []


def _prediction_notes(job: Job) -> list[str]:
    if job.facts.has_layer_drop and (job.images or job.audio_seconds):
        return ["The model skips layers at random. Here it skips none, which is the step that needs the most."]
    if job.mode_info.is_measured:
        return []
    if job.facts.has_layer_drop:
        return ["The model skips layers at random. The prediction is for a step that skips none."]
    if is_function_reference(job.model):
        return ["Assumed: the model does the same work on every rank and in every step, as only two steps are traced."]
    return []


def notes_for(draft: Draft, job: Job) -> list[str]:
    if job.script:
        return [*scripts.notes_for(draft, job), *_gpu_notes(draft, job)]
    notes = [*job.facts.notes, *_left_open(draft, job), *_overrides(draft, job), *_raw_key_changes(draft, job)]
    notes += [*_total_batch(draft, job), *_unused_keys(draft), *_lora_targets(draft)]
    notes += [*_precision_notes(draft, job), *recipe_loading.notes(draft, job), *_prediction_notes(job)]
    if needs_unfused_optimizer(job) and job.optimizer == "adamw" and draft.origin("optimizer_kernel") is None:
        notes.append("In fp16, accelerate cannot tell when a fused optimizer skips a step, so AdamW runs as foreach.")
    return [*notes, *draft.notes, *_warnings(draft), *_gpu_notes(draft, job)]
