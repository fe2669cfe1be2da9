"""What users ask for: the scenario keys."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

from shardbench.units import parse_bytes

Attention = Literal["eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention"]


def is_function_reference(model: object) -> bool:
    return isinstance(model, str) and re.fullmatch(r"(.+\.py|[\w.]+):\w+", model) is not None


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _word_or_none(value: Any) -> Any:
    return "none" if value is None or value is False else _word(value)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    if isinstance(value, str) and re.fullmatch(r"\s*\d+(\.\d*)?([eE][-+]?\d{1,2})?\s*", value):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _unset(value: Any) -> Any:
    return None if _word_or_none(value) == "none" else value


def _listed(value: Any) -> Any:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


Word, WordOrNone, Number, Unset, Listed = map(BeforeValidator, (_word, _word_or_none, _number, _unset, _listed))
Upper = BeforeValidator(lambda value: value.strip().upper() if isinstance(value, str) else value)
Count = Annotated[int, Field(ge=1, le=1 << 24), Number]


class Frozen(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", protected_namespaces=(), allow_inf_nan=False, defer_build=True
    )


class FsdpTuning(Frozen):
    """FSDP1's own knobs, with torch's defaults."""

    backward_prefetch: Annotated[Literal["BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"], Upper] = "BACKWARD_PRE"
    forward_prefetch: bool = False
    use_orig_params: bool = False


class Lora(Frozen):
    """Named as in peft."""

    r: Count = 8
    target_modules: Annotated[
        list[str] | None, BeforeValidator(lambda value: None if value == "all-linear" else _listed(value))
    ] = None
    lora_alpha: Count | None = None
    lora_dropout: Annotated[float, Field(ge=0, lt=1), Number] = 0.0


class Options(Frozen):
    """The scenario keys that describe one case. docs/scenarios.md says what each means."""

    model: str | dict[str, Any]
    model_args: dict[str, Any] = {}
    trust_remote_code: bool = False
    weights: Annotated[Literal["random", "pretrained"], Word] = "random"
    batch_size: Count = 2
    seq_len: Annotated[int, Field(ge=2, le=1 << 24), Number] = 512
    grad_accum: Annotated[int, Field(ge=1, le=4096), Number] = 1
    precision: Annotated[Literal["fp32", "bf16", "fp16", "pure-bf16"], Word] = "bf16"
    attention: Annotated[Attention | None, Word] = None
    activation_checkpointing: bool = False
    stage: Annotated[Literal[0, 1, 2, 3], Number] = 3
    offload: Annotated[Literal["none", "optimizer", "all", "nvme"], WordOrNone] = "none"
    nvme_path: str | None = None
    wrap: Literal["block", "root"] | int = "block"
    block_class: Annotated[list[str] | None, Listed] = None
    shard_group: Literal["all", "node"] | int = "all"
    ranks_per_node: Count | None = None
    init: Annotated[Literal["deferred", "eager", "rank0"], Word] = "deferred"
    dropout: Annotated[float, Field(ge=0, lt=1), Number] | None = None
    learning_rate: Annotated[float, Field(gt=0), Number] = 1e-4
    grad_clip: Annotated[Annotated[float, Field(gt=0), Number] | None, Unset] = None
    optimizer: Annotated[Literal["adamw", "adafactor", "sgd"], Word] = "adamw"
    optimizer_kernel: Annotated[Literal["fused", "foreach", "loop", "deepspeed"], Word] = "fused"
    lora: Annotated[Lora | None, Unset] = None
    quantize: Annotated[Literal["none", "nf4"], WordOrNone] = "none"
    checkpoint: Annotated[Literal["none", "sharded", "gathered"], WordOrNone] = "none"
    checkpoint_dir: str | None = None
    max_memory: dict[str, int] = {}
    tuning: Annotated[Literal["matched", "library"], Word] = "matched"
    driver: Annotated[Literal["native", "accelerate", "trainer"], Word] = "native"
    deepspeed: dict[str, Any] = {}
    fsdp: FsdpTuning = FsdpTuning()
    warmup: Annotated[int, Field(ge=0, le=100_000), Number] = 3
    steps: Annotated[int, Field(ge=1, le=100_000), Number] = 10

    @field_validator("model", mode="before")
    @classmethod
    def _model(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(value.get("model_type"), str):
            return value | {"model_type": _word(value["model_type"])}
        if not isinstance(value, str) or not value.strip():
            raise ValueError(
                "it must be a Hub id, a model folder, file.py:function, or a mapping with a model_type such as llama"
            )
        return value.strip()

    @field_validator("max_memory", mode="before")
    @classmethod
    def _limits(cls, value: Any) -> Any:
        if not isinstance(value, dict) or not all(
            re.fullmatch(r"[0-5]?\d|cpu", _word(str(device))) for device in value
        ):
            raise ValueError("it must map GPU numbers and cpu to sizes, such as {0: 10GiB, 1: 10GiB}")
        return {_word(str(device)): parse_bytes(size) for device, size in value.items()}

    @property
    def mapped_gpus(self) -> int:
        """How many GPUs a device map needs."""
        return max((int(device) + 1 for device in self.max_memory if device != "cpu"), default=0)

    @field_validator("wrap", "shard_group", mode="before")
    @classmethod
    def _word_or_count(cls, value: Any, info: ValidationInfo) -> Any:
        value = _number(_word(value))
        words, count = (("block", "root"), "parameters") if info.field_name == "wrap" else (("all", "node"), "ranks")
        if value not in words and not (isinstance(value, int) and value > 0):
            raise ValueError(f"it must be {', '.join(words)} or a number of {count}")
        return value


class Scenario(Options):
    description: Annotated[str, BeforeValidator(lambda text: "" if text is None else str(text))] = ""
    backends: Annotated[list[Annotated[str, Word]], Listed] = Field(
        default=["ds", "fairscale", "fsdp", "fsdp2"], min_length=1
    )
    ranks: Annotated[int, Field(ge=1, le=16384), Number] | None = None
    gpu_memory: Annotated[int | None, BeforeValidator(lambda size: size and parse_bytes(size))] = None
