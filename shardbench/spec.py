"""What users ask for (a Scenario) and what one launch is told (a Job). Inert data, validated once."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from shardbench.errors import UserError, suggest

Backend = Literal["ds", "fairscale", "fsdp", "fsdp2", "ddp"]
Mode = Literal["gpu", "emulated", "cpu", "predicted"]
Attention = Literal["eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)
MODES: tuple[Mode, ...] = get_args(Mode)

# The first step creates the optimizer's state, so only the second holds everything.
INSPECTED_STEPS = 2
WEIGHT_DECAY = 0.01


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


Word, WordOrNone, Number, Unset = map(BeforeValidator, (_word, _word_or_none, _number, _unset))
Count = Annotated[int, Field(ge=1, le=1 << 24), Number]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Options(Frozen):
    """The scenario keys that describe one case. docs/scenarios.md says what each means."""

    model: str | dict[str, Any]
    weights: Annotated[Literal["random", "pretrained"], Word] = "random"
    batch_size: Count = 2
    seq_len: Annotated[int, Field(ge=2, le=1 << 24), Number] = 512
    grad_accum: Annotated[int, Field(ge=1, le=4096), Number] = 1
    precision: Annotated[Literal["fp32", "bf16", "fp16", "pure-bf16"], Word] = "bf16"
    attention: Annotated[Attention | None, Word] = None
    activation_checkpointing: bool = False
    stage: Annotated[Literal[0, 1, 2, 3], Number] = 3
    offload: Annotated[Literal["none", "optimizer", "all"], WordOrNone] = "none"
    wrap: Literal["block", "root"] | int = "block"
    init: Annotated[Literal["deferred", "eager", "rank0"], Word] = "deferred"
    dropout: Annotated[float, Field(ge=0, lt=1), Number] | None = None
    learning_rate: Annotated[float, Field(gt=0), Number] = 1e-4
    grad_clip: Annotated[Annotated[float, Field(gt=0), Number] | None, Unset] = None
    optimizer_kernel: Annotated[Literal["fused", "foreach", "deepspeed"], Word] = "fused"
    tuning: Annotated[Literal["matched", "library"], Word] = "matched"
    deepspeed: dict[str, Any] = {}
    warmup: Annotated[int, Field(ge=0, le=100_000), Number] = 3
    steps: Annotated[int, Field(ge=1, le=100_000), Number] = 10

    @field_validator("model", mode="before")
    @classmethod
    def _model(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(value.get("model_type"), str):
            return value | {"model_type": _word(value["model_type"])}
        if not isinstance(value, str) or not value.strip():
            raise ValueError("it must be a Hub id, a model folder, or a mapping with a model_type such as llama")
        return value.strip()

    @field_validator("wrap", mode="before")
    @classmethod
    def _wrap(cls, value: Any) -> Any:
        value = _number(_word(value))
        if value not in ("block", "root") and not (isinstance(value, int) and value > 0):
            raise ValueError("it must be block, root or a parameter count such as 1e8")
        return value


class Scenario(Options):
    description: str = ""
    backends: list[Annotated[Backend, Word]] = Field(default=["ds", "fairscale", "fsdp", "fsdp2"], min_length=1)
    ranks: Annotated[int, Field(ge=1, le=16384), Number] | None = None

    @field_validator("backends", mode="before")
    @classmethod
    def _backends(cls, value: Any) -> Any:
        return [name for name in value.split(",") if name.strip()] if isinstance(value, str) else value


class ModelFacts(Frozen):
    """What building the model without its weights shows."""

    name: str
    parameters: int
    trainable_parameters: int
    block_parameters: int
    hidden_size: int
    vocab_size: int | None = None
    flops_per_token: int | None = None


class Job(Options):
    """One case with nothing left open."""

    backend: Backend
    mode: Mode
    ranks: int
    facts: ModelFacts
    gpu_memory: int | None = None
    # On a GPU, tracing costs extra steps, so only a case's first launch does it.
    trace: bool = True

    @property
    def compute_dtype(self) -> str:
        return {"fp32": "float32", "fp16": "float16"}.get(self.precision, "bfloat16")

    @property
    def master_dtype(self) -> str:
        return "bfloat16" if self.precision == "pure-bf16" else "float32"

    @property
    def processes(self) -> int:
        """How many of the ranks really run."""
        return self.ranks if self.mode in ("gpu", "cpu") else 1


Model = TypeVar("Model", bound=BaseModel)


def validate(kind: type[Model], settings: Mapping[str, Any]) -> Model:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        raise UserError(" ".join(_explain(kind, problem) for problem in error.errors()[:5])) from None


def _explain(kind: type[BaseModel], problem: Any) -> str:
    path = [part for part in problem["loc"] if isinstance(part, str)]
    key, value = ".".join(path), problem["input"]
    if problem["type"] == "extra_forbidden":
        return f"Unknown key '{key}'. {suggest(path[-1], kind.model_fields)}"
    if problem["type"] == "missing":
        return f"The key '{key}' is required. Add it to the scenario."
    if problem["type"] == "literal_error":
        choices = re.findall(r"[\w-]+", problem["ctx"]["expected"].replace(" or ", ", "))
        return f"{key} cannot be {value!r}. {suggest(value, choices)}"
    rule = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key} cannot be {repr(value)[:80]}: {rule}."
