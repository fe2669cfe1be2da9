"""What users ask for: the scenario keys, each declared once with its meaning and what it affects."""

import re
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from shardbench.errors import UserError
from shardbench.schema.keys import Affects, key, keys_affecting
from shardbench.schema.nested_keys import FsdpTuning, Images, Lora, as_images
from shardbench.schema.optimizers import OptimizerName, implied_kernel, read_optimizer
from shardbench.schema.size_limits import MAX_MICRO_BATCHES, MAX_RANKS, data_past_limit, why_too_deep
from shardbench.schema.values import (
    Bandwidth,
    Count,
    Frozen,
    Listed,
    Number,
    Pattern,
    Probability,
    Unset,
    Word,
    WordOrNone,
    as_number,
    as_word,
    is_function_reference,
    optional,
    read_prices,
)
from shardbench.units import parse_memory_size, parse_tokens

Attention = Literal["eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention"]
TaskName = Literal[
    "causal-lm", "seq2seq", "masked-lm", "classification", "token-classification", "question-answering",
    "image-text", "speech", "image-classification", "audio-classification", "dpo",
]  # fmt: skip
Positive = Annotated[float, Field(gt=0), Number]
_GroupSize = Annotated[int, Field(ge=1, le=MAX_RANKS), Number]
_ARCHITECTURE = Affects.MODEL | Affects.FORWARD


class Options(Frozen):
    """The scenario keys that describe one case, and that pass unchanged into its job."""

    model: str | dict[str, Any] = key(
        ..., _ARCHITECTURE, "a transformers config inline, which needs no network; a Hub id; a folder; or a function"
    )
    model_args: dict[str, Any] = key({}, _ARCHITECTURE, "keywords for that function")
    trust_remote_code: bool = key(False, Affects.MODEL, "whether a model's own code may run")
    task: Annotated[TaskName | None, Word] = key(
        None,
        _ARCHITECTURE,
        "the head that is built, and the kind of batch: `causal-lm`, `seq2seq`, `masked-lm`, `classification`, "
        "`token-classification`, `question-answering`, `image-text`, `speech`, `image-classification`, "
        "`audio-classification` or `dpo`",
        "what the config's `architectures` declares",
    )
    weights: Annotated[Literal["random", "pretrained"], Word] = key(
        "random", Affects.FORWARD, "`random` or `pretrained`"
    )
    batch_size: Count = key(
        2, Affects.FORWARD, "rows in each micro-batch of each rank, or of each group that shares rows"
    )
    seq_len: Annotated[int, Field(ge=2, le=1 << 24), Number] = key(
        512,
        _ARCHITECTURE,
        "tokens in each row, with those that stand for images or audio",
        "`512`, or what suits the model",
    )
    padding: Probability = key(0.0, _ARCHITECTURE, "the share of each row that is padding, with its attention mask")
    images: Annotated[Images | None, BeforeValidator(as_images)] = key(
        None,
        _ARCHITECTURE,
        "each row's images, as `{count: 1, size: 896}`; a size may be `[height, width]`, and count 0 is text only",
        "one, of the model's own size",
    )
    audio_seconds: Annotated[float, Field(gt=0, le=36_000), Number] | None = key(
        None, _ARCHITECTURE, "the length of each row's audio, for `speech`", "the model's own window, or else 20"
    )
    grad_accum: Annotated[int, Field(ge=1, le=MAX_MICRO_BATCHES), Number] = key(
        1, Affects.FORWARD, "micro-batches in each optimizer step"
    )
    precision: Annotated[Literal["fp32", "bf16", "fp16", "pure-bf16"], Word] = key(
        "bf16", Affects.FORWARD, "`fp32`; `bf16` or `fp16`, with fp32 master weights; or `pure-bf16`, without them"
    )
    attention: Annotated[Attention | None, Word] = key(
        None,
        Affects.TUNING,
        "`eager`, `sdpa`, `flash_attention_2`, `flash_attention_3` or `flex_attention`",
        "the model's own",
    )
    loss: Annotated[Literal["standard", "chunked"], Word] = key(
        "standard", Affects.TUNING, "`standard`, or `chunked`, which never builds the full logits"
    )
    kernels: Annotated[Literal["torch", "liger"], Word] = key(
        "torch", Affects.TUNING, "`torch`, or `liger` for the Liger package's layers and its fused loss"
    )
    liger_parts: Annotated[list[Annotated[Literal["loss", "mlp", "norm", "rope"], Word]] | None, Listed, Unset] = key(
        None, Affects.TUNING, "which of Liger's `loss`, `mlp`, `norm` and `rope` kernels are used", "all of them"
    )
    activation_checkpointing: bool | Literal["selective"] = key(
        False,
        Affects.COMPUTE,
        "`true` recomputes each block in backward (non-reentrant); `selective` keeps its costliest results",
    )
    activation_offload: bool = key(False, Affects.TUNING, "keep what backward needs on the host until it is needed")
    dropout: Probability | None = key(
        None, Affects.FORWARD, "sets every dropout rate that the model has", "the model's own"
    )
    optimizer: Annotated[OptimizerName, BeforeValidator(read_optimizer)] = key(
        "adamw",
        Affects.UPDATE,
        "torch's `adamw`, `muon`, `adafactor` or `sgd`, or bitsandbytes' `adamw-8bit`, `paged-adamw` or "
        "`paged-adamw-8bit`, with weight decay 0.01; transformers' spellings work too",
    )
    learning_rate: Positive = key(1e-4, Affects.UPDATE, "the constant learning rate")
    grad_clip: Annotated[Positive | None, Unset] = key(None, Affects.UPDATE, "the largest global gradient norm")
    lora: Annotated[Lora | None, Unset] = key(
        None, _ARCHITECTURE, "peft's `r`, `lora_alpha`, `lora_dropout`, `target_modules` and `modules_to_save`"
    )
    freeze: Annotated[list[Pattern] | None, Listed, Unset] = key(
        None,
        _ARCHITECTURE,
        "what is not trained or adapted: `vision` (with audio), `projector`, `language`, `all`, or patterns of names",
    )
    unfreeze: Annotated[list[Pattern] | None, Listed, Unset] = key(
        None, _ARCHITECTURE, "what is trained in spite of `freeze` or `lora`, named in the same way"
    )
    frozen_dtype: Annotated[Literal["fp32"] | None, Word, Unset] = key(
        None, Affects.TUNING, "`fp32` keeps frozen weights in 32 bits, as when they are loaded so", "the compute dtype"
    )
    quantize: Annotated[Literal["none", "nf4"], WordOrNone] = key(
        "none", _ARCHITECTURE, "`nf4` packs the frozen linear layers into 4 bits, for QLoRA"
    )
    double_quantization: bool | None = key(
        None, Affects.FORWARD, "whether `nf4` quantizes its scales too", "true, or what a 4-bit checkpoint says"
    )
    stage: Annotated[Literal[0, 1, 2, 3], Number] = key(3, Affects.TUNING, "0 to 3, in ZeRO's terms")
    offload: Annotated[Literal["none", "optimizer", "parameters", "all", "nvme"], WordOrNone] = key(
        "none", Affects.TUNING, "keep the `optimizer`, the `parameters` or `all` on the host, or both on `nvme`"
    )
    nvme_path: str | None = key(None, Affects.TUNING, "the folder for `offload: nvme`")
    accumulation: Annotated[Literal["reduce", "no_sync"] | None, Word] = key(
        None,
        Affects.TUNING,
        "`reduce` the gradients of every micro-batch, or keep them at full size until the last one with `no_sync`",
        "`reduce`, unless the backend or the driver needs or chooses `no_sync`",
    )
    wrap: Literal["block", "root"] | int = key(
        "block",
        Affects.TUNING,
        "the wrap policy: `block`, `root`, or a parameter count for size-based wrapping; DeepSpeed has none",
    )
    block_class: Annotated[list[str] | None, Listed] = key(
        None, Affects.MODEL | Affects.TUNING, "the class names of the blocks", "found in the model"
    )
    shard_group: Literal["all", "node"] | int = key(
        "all",
        Affects.TUNING,
        "shard over `all` ranks, or within each `node` or group of N ranks and replicate across them",
    )
    context_parallel: _GroupSize = key(
        1, Affects.TUNING, "the ranks that share one batch and split each of its rows: Ulysses, or ring attention"
    )
    ring_exchange: Annotated[Literal["allgather", "alltoall"], Word] = key(
        "allgather",
        Affects.TUNING,
        "how ring attention moves keys and values: all at once (`allgather`), or from rank to rank (`alltoall`)",
    )
    tensor_parallel: _GroupSize = key(1, Affects.TUNING, "the ranks that share one batch and split each layer")
    compile: bool = key(False, Affects.TUNING, "whether each block is compiled with `torch.compile`")
    ranks_per_node: Count | None = key(
        None, Affects.TUNING, "the ranks on each node", "all of them; at most 8 in `predicted` and `emulated` mode"
    )
    init: Annotated[Literal["deferred", "eager", "rank0"], Word] = key(
        "deferred", Affects.TUNING, "make the weights as they are sharded (`deferred`), first (`eager`), or on `rank0`"
    )
    optimizer_kernel: Annotated[Literal["fused", "foreach", "loop", "deepspeed", "shards"], Word] = key(
        "fused",
        Affects.TUNING,
        "`fused`, `foreach`, `loop`, `deepspeed` for its own kernels, which are compiled, or `shards`, which lets "
        "bitsandbytes' optimizers stand for torchao's on FSDP2",
        "`fused`; `foreach` for SGD and `loop` for the optimizers that are not torch's AdamW",
    )
    allocator: Annotated[Literal["default", "expandable"] | None, Word] = key(
        None,
        Affects.TUNING,
        "torch's `default` CUDA allocator, or the same with `expandable` segments",
        "what `PYTORCH_ALLOC_CONF` says",
    )
    tuning: Annotated[Literal["matched", "library"], Word] = key(
        "matched",
        Affects.TUNING,
        "`matched` puts each library at its best for the same maths; `library` keeps its defaults",
    )
    driver: Annotated[Literal["native", "accelerate", "trainer"], Word] = key(
        "native",
        Affects.TUNING,
        "the training loop: a plain (`native`) one, `accelerate` or `trainer`",
        "`native`; `accelerate` for an accelerate file",
    )
    deepspeed: dict[str, Any] = key(
        {}, Affects.TUNING, "raw DeepSpeed keys, merged last; a case is labelled by what they make of it"
    )
    fsdp: FsdpTuning = key(
        FsdpTuning(),
        Affects.TUNING,
        "FSDP1's `backward_prefetch`, `forward_prefetch` and `use_orig_params`, which `compile` turns on",
        "torch's defaults",
    )
    max_memory: dict[str, int] = key({}, Affects.TUNING, "the limits of `device-map`, such as `{0: 10GiB, 1: 10GiB}`")
    warmup: Annotated[int, Field(ge=0, le=100_000), Number] = key(
        3, Affects.MEASUREMENT, "applied steps before timing; at least 2 are run, because those are inspected"
    )
    steps: Annotated[int, Field(ge=1, le=100_000), Number] = key(10, Affects.MEASUREMENT, "timed steps")
    checkpoint: Annotated[Literal["none", "sharded", "gathered"], WordOrNone] = key(
        "none", Affects.MEASUREMENT, "also save, load and verify a `sharded` or `gathered` checkpoint"
    )
    link: Bandwidth = key(
        None, Affects.MEASUREMENT, "as `--link`: NCCL's bus bandwidth within a node", "what is usual for the GPU"
    )
    network: Bandwidth = key(
        None, Affects.MEASUREMENT, "as `--network`: a node's total bandwidth to others", "what is usual for the GPU"
    )
    tokens: Annotated[int | None, optional(parse_tokens)] = key(
        None, Affects.MEASUREMENT, "as `--tokens`: how many to train on, for the hours that it takes"
    )
    checkpoint_dir: str | None = key(None, Affects.MEASUREMENT, "where that checkpoint is written", "the run's folder")

    @model_validator(mode="before")
    @classmethod
    def _add_implied_kernel(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and (kernel := implied_kernel(settings.get("optimizer"))):
            return {"optimizer_kernel": kernel} | settings
        return settings

    @field_validator("activation_checkpointing", mode="wrap")
    @classmethod
    def _read_checkpointing(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(as_word(value))
        except ValueError:
            raise ValueError("it must be true, false or selective") from None

    @field_validator("model", mode="before")
    @classmethod
    def _read_model(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(value.get("model_type"), str):
            return value | {"model_type": as_word(value["model_type"])}
        if not isinstance(value, str) or not value.strip():
            raise ValueError(
                "it must be a Hub id, a model folder, file.py:function, or a mapping with a model_type such as llama"
            )
        package = re.split(r"[.:]", value.strip())[0]
        if is_function_reference(value.strip()) and ".py:" not in value and package in sys.stdlib_module_names:
            raise ValueError(
                f"{package} is part of Python's standard library, which builds no models. "
                "For a file of your own, write file.py:function"
            )
        return value.strip()

    @field_validator("max_memory", mode="before")
    @classmethod
    def _read_device_limits(cls, value: Any) -> Any:
        if isinstance(value, dict):
            limits = {as_word(str(device)): size for device, size in value.items()}
            if all(re.fullmatch(r"[0-5]?\d|cpu", device) for device in limits):
                return {device: parse_memory_size(size) for device, size in limits.items()}
        raise ValueError("it must map GPU numbers and cpu to sizes, such as {0: 10GiB, 1: 10GiB}")

    @field_validator("wrap", "shard_group", mode="before")
    @classmethod
    def _read_word_or_count(cls, value: Any, info: ValidationInfo) -> Any:
        value = as_number(as_word(value))
        words = ("block", "root") if info.field_name == "wrap" else ("all", "node")
        if value in words or (isinstance(value, int) and value > 0):
            return value
        counted = "parameters" if info.field_name == "wrap" else "ranks"
        raise ValueError(f"it must be {', '.join(words)} or a number of {counted}")

    @property
    def mapped_gpus(self) -> int:
        """How many GPUs a device map needs."""
        return max((int(device) + 1 for device in self.max_memory if device != "cpu"), default=0)


def _read_gpu_memory(size: Any) -> Any:
    """A size in GB stays text, because it is a card's label, which the GPU catalogue turns into bytes."""
    if size is None:
        return None
    size_in_bytes = parse_memory_size(size)
    if label := re.fullmatch(r"(\d+)(?:\.0*)?\s*gb", str(as_word(size))):
        return f"{int(label[1])}GB"
    return size_in_bytes


class Scenario(Options):
    """A case's options, and the keys that planning resolves before a job is made."""

    ranks: Annotated[int, Field(ge=1, le=MAX_RANKS), Number] | None = key(
        None,
        Affects.FORWARD,
        "the world size: one rank for each GPU",
        "every visible GPU; with fewer than two, 2 in `cpu` mode and 8 in the others",
    )
    global_batch: Annotated[Count | None, Unset] = key(
        None,
        Affects.FORWARD,
        "the rows of one step on all ranks together; it decides `batch_size`, or `grad_accum` if that is given",
        "`batch_size` x `grad_accum` x the data-parallel ranks",
    )
    backends: Annotated[list[Annotated[str, Word]], Field(min_length=1), Listed] = key(
        ["ds", "fairscale", "fsdp", "fsdp2"],
        Affects.TUNING,
        "each becomes a case; there are also `ddp` and `device-map`",
    )
    gpu: str | dict[str, Any] | None = key(
        None, Affects.MEASUREMENT, "as `--gpu`: a name from `shardbench gpus`, or a description, inline or in a file"
    )
    gpu_memory: Annotated[int | str | None, BeforeValidator(_read_gpu_memory)] = key(
        None, Affects.MEASUREMENT, "as `--gpu-memory`; not used in `cpu` mode", "that of `gpu`"
    )
    price: Annotated[float | dict[str, float] | None, optional(read_prices)] = key(
        None, Affects.MEASUREMENT, "as `--price`: that of a GPU-hour, or one for each GPU, as `{h100: 2.5, l40s: 0.9}`"
    )
    description: Annotated[str, BeforeValidator(lambda text: "" if text is None else str(text))] = key(
        "", Affects.MEASUREMENT, "one line for `shardbench list`", "none"
    )

    @model_validator(mode="after")
    def _refuse_sizes_past_the_limits(self) -> "Scenario":
        if isinstance(self.model, dict) and (reason := why_too_deep(self.model)):
            raise UserError(reason)
        if excess := data_past_limit(self.model, self.batch_size, self.grad_accum, self.seq_len):
            raise UserError(f"{excess}. That is one rank's share of a step, not the global batch. Lower one of them.")
        return self


def scenario_keys(affects: Affects) -> list[str]:
    return keys_affecting(Scenario, affects)
