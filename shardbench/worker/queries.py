"""Questions that the launcher asks before any rank starts. Each is answered in a child of the fork server."""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

from shardbench.errors import UserError
from shardbench.schema.job import ModelFacts
from shardbench.schema.scenario import Options, is_function_reference
from shardbench.worker.probe.meters import gpu_uuid
from shardbench.worker.workload import custom, models
from shardbench.worker.workload.blueprint import Blueprint
from shardbench.worker.world import claim_gpu, join_group

# DeepSpeed's buckets are sized by the width, and very small ones make it crawl.
_MIN_WIDTH = 64


def devices() -> list[dict[str, Any]]:
    # NVML can list a GPU that this build of torch cannot use, so here the driver itself is asked.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
    return [
        {"name": device.name, "memory_bytes": device.total_memory, "uuid": gpu_uuid(index)}
        for index, device in enumerate(found)
    ]


def _flops_per_token(blueprint: Blueprint, length: int) -> int | None:
    """Forward and backward, counted as in the PaLM paper. Unknown where a token skips part of the weights."""
    assert blueprint.config
    config, model = blueprint.config.get_text_config(), blueprint.model
    if blueprint.config.is_encoder_decoder or any(weight.dim() > 2 for weight in model.parameters()):
        return None
    multiplied = sum(
        weight.numel()
        for module in model.modules()
        for weight in module.parameters(recurse=False)
        if weight.dim() == 2 and not isinstance(module, nn.Embedding)
    )
    return 6 * multiplied + 12 * len(blueprint.blocks) * config.hidden_size * length


def _require_loss(blueprint: Blueprint) -> None:
    """Try a custom model's forward pass on meta tensors, so that a missing loss is told before any launch."""
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), blueprint.make_batch(range(1)))
    try:
        with torch.device("meta"):
            blueprint.loss(blueprint.model.to("meta"), batch)
    except UserError:
        raise
    except Exception:
        return  # many models cannot run without values; the ranks will tell


def _count(module: nn.Module, recurse: bool = True) -> int:
    return sum(weight.numel() for weight in module.parameters(recurse))


def _facts(options: Options) -> ModelFacts:
    try:
        blueprint = Blueprint(options, online=True)
        model, config = blueprint.model, blueprint.config
        trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        if not trainable:
            raise UserError(
                "The model has nothing to train: no parameter requires a gradient. Unfreeze some, or add lora."
            )
        if is_function_reference(options.model):
            _require_loss(blueprint)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"Cannot build the model: {type(error).__name__}: {models.first_line(error)} Check its settings."
        ) from error
    if isinstance(options.model, dict):
        models.refuse_unread_keys(options.model, config, model)
    if config and (limit := models.max_length(config, model)) and options.seq_len > limit:
        raise UserError(
            f"seq_len is {options.seq_len}, but the model has only {limit} positions. Try --set seq_len={limit}."
        )
    text = config and config.get_text_config()
    # Without a config, the commonest narrow side of a matrix stands for the hidden size.
    widths = [
        min(weight.shape[:2]) for name, weight in model.named_parameters() if weight.dim() > 1 and "lora_" not in name
    ]
    return ModelFacts(
        name=models.display_name(options),
        parameters=_count(model),
        trainable_parameters=trainable,
        block_parameters=max(map(_count, blueprint.blocks or [model])),
        largest_layer_parameters=max(_count(module, recurse=False) for module in model.modules()),
        hidden_size=getattr(text, "hidden_size", None) or max(statistics.mode(widths or [1]), _MIN_WIDTH),
        vocab_size=getattr(text, "vocab_size", None) or custom.vocabulary_size(model),
        block_classes=sorted({type(block).__name__ for block in blueprint.blocks}),
        flops_per_token=_flops_per_token(blueprint, options.seq_len) if text and trainable == _count(model) else None,
    )


def describe_models(options: list[dict[str, Any]]) -> dict[str, Any]:
    """The facts of each model, and the modules that building them imported, for the server to preload."""
    before = set(sys.modules)
    facts = [_facts(Options.model_validate(settings)).model_dump() for settings in options]
    imported = [name for name in sys.modules if name not in before and name.startswith("transformers.models.")]
    return {"facts": facts, "modules": imported}


def fetch_weights(options: dict[str, Any]) -> None:
    """Download once, so that the ranks need no network."""
    Blueprint(Options.model_validate(options), online=True).pretrained()


def time_all_reduce(on_gpu: bool, rendezvous: str) -> tuple[int, float]:
    device = claim_gpu() if on_gpu else torch.device("cpu")
    join_group("nccl" if on_gpu else "gloo", rendezvous)
    data, times = torch.zeros((64 if on_gpu else 4) << 20, device=device), []
    for _ in range(6):
        started = time.perf_counter()
        dist.all_reduce(data)
        data[0].item()  # waits for the device
        times.append(time.perf_counter() - started)
    dist.barrier()
    return data.nbytes, statistics.median(times[1:])


def main(task: str, folder: str, **arguments: Any) -> None:
    try:
        reply = {"value": globals()[task](**arguments)}
    except UserError as error:
        reply = {"error": str(error)}
    Path(folder, f"answer-{os.environ['RANK']}.json").write_text(json.dumps(reply))
