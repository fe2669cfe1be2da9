"""Build a model without its weights, to learn its sizes and to refuse what cannot train before any launch."""

import statistics
from collections import Counter

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from shardbench.errors import UserError
from shardbench.schema.job import ModelFacts
from shardbench.schema.scenario import Options
from shardbench.units import format_count, join
from shardbench.worker.prediction.large_weights import FakeLargeWeights
from shardbench.worker.workload import custom, models, tasks
from shardbench.worker.workload.blueprint import Blueprint, plain_name

# DeepSpeed's buckets are sized by the width, and very small ones make it crawl.
_MIN_WIDTH = 64
_NAMED_WEIGHTS = 4


def _count(module: nn.Module, recurse: bool = True) -> int:
    return sum(weight.numel() for weight in module.parameters(recurse))


def _require_loss(blueprint: Blueprint) -> None:
    """Try a custom model's forward pass on meta tensors, so that a missing loss is reported before any launch."""
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), blueprint.make_batch(range(1)))
    try:
        with torch.device("meta"):
            blueprint.loss(blueprint.model.to("meta"), batch)
    except UserError:
        raise
    except Exception:
        # Many models cannot run without values. If this one is really broken, its ranks will say so.
        return


def _build(options: Options) -> Blueprint:
    try:
        with FakeLargeWeights():
            blueprint = Blueprint(options, online=True)
        if not any(weight.requires_grad for weight in blueprint.model.parameters()):
            raise UserError(
                "The model has nothing to train: no parameter requires a gradient. Unfreeze some, or add lora."
            )
        if blueprint.task is None:
            _require_loss(blueprint)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"Cannot build the model: {type(error).__name__}: {models.first_line(error)} Check its settings."
        ) from error
    if blueprint.task and not options.task:
        tasks.refuse_another_class(blueprint.config, type(blueprint.model).__name__)
    if isinstance(options.model, dict):
        models.refuse_unread_keys(options.model, blueprint.config, blueprint.model)
    limit = blueprint.config and models.max_length(blueprint.config, blueprint.model)
    if limit and options.seq_len > limit:
        raise UserError(
            f"seq_len is {options.seq_len}, but the model has only {limit} positions. Try --set seq_len={limit}."
        )
    return blueprint


def _task_notes(blueprint: Blueprint) -> list[str]:
    if blueprint.task is None:
        return []
    notes = []
    built = type(blueprint.model).__name__
    declared = tasks.declared_class(blueprint.config)
    if declared and declared.lower() != built.lower():
        notes.append(f"The config declares {declared}, and {built} is trained.")
    if inputs := tasks.other_inputs(blueprint.config):
        notes.append(f"The batches are text only, so the memory that {inputs} would take is not counted.")
    return notes


def _adapter_notes(blueprint: Blueprint, options: Options) -> list[str]:
    """LoRA and nf4 reach only linear layers, and a mixture of experts keeps most of its weights in other modules."""
    if not options.lora:
        return []
    missed: Counter[str] = Counter()
    for block in blueprint.blocks:
        for module_name, module in block.named_modules():
            if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D" or "lora_" in module_name:
                continue
            for name, weight in module.named_parameters(module_name, recurse=False):
                if weight.dim() > 1:
                    missed[name] += weight.numel()
    share = missed.total() / _count(blueprint.model)
    if share < 0.01:
        return []
    names = join([plain_name(name) for name, _ in missed.most_common(_NAMED_WEIGHTS)])
    subject = f"{names} ({format_count(missed.total())} parameters, {share:.0%} of the model) are not linear layers"
    notes = []
    if options.quantize != "none":
        notes.append(f"{subject}, so they are not quantized, and stay in the compute dtype.")
    if unadapted := [name for name in missed if ".base_layer" not in name]:
        notes.append(f"LoRA does not adapt {join(unadapted[:_NAMED_WEIGHTS])}, which are not linear layers.")
    return notes


def _hidden_size(model: nn.Module, text_config: object) -> int:
    if size := getattr(text_config, "hidden_size", None):
        return size
    # Without a config, the commonest narrow side of a matrix stands for the hidden size.
    weights = [weight for name, weight in model.named_parameters() if weight.dim() > 1 and "lora_" not in name]
    return max(statistics.mode([min(weight.shape[:2]) for weight in weights] or [1]), _MIN_WIDTH)


def facts_of(options: Options) -> ModelFacts:
    blueprint = _build(options)
    model = blueprint.model
    task = blueprint.task
    text_config = blueprint.config and blueprint.config.get_text_config()
    return ModelFacts(
        name=models.display_name(options),
        model_class=type(model).__name__,
        task=task.name if task else "custom",
        parameters=_count(model),
        trainable_parameters=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        block_parameters=max(map(_count, blueprint.blocks or [model])),
        largest_layer_parameters=max(_count(module, recurse=False) for module in model.modules()),
        hidden_size=_hidden_size(model, text_config),
        vocab_size=getattr(text_config, "vocab_size", None) or custom.vocabulary_size(model),
        block_classes=sorted({type(block).__name__ for block in blueprint.blocks}),
        declared_dtype=blueprint.declared_dtype,
        is_text_only=bool(task and tasks.other_inputs(blueprint.config)),
        has_layer_drop=bool(task and models.layer_drop_keys(blueprint.config)),
        notes=_task_notes(blueprint) + _adapter_notes(blueprint, options),
        flops_per_token=task.flops_per_token(model.to("meta"), options.seq_len) if task else None,
    )
