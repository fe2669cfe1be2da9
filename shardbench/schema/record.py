"""The stored result: raw observations, nested as case > launch > rank > step.

Unknown is None, never 0. Keys that this version does not know are kept. docs/results.md describes the format.
"""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, with_config
from typing_extensions import TypedDict

FORMAT = "shardbench-result"
VERSION = 1
# Raise this when the probe starts to measure differently: results of different methods are not compared.
METHOD = 1

Status = Literal[
    "ok", "oom_device", "oom_host", "killed", "timeout", "crashed", "invalid", "unsupported", "interrupted"
]
# What memory is used for. A storage that serves several purposes counts for the first.
ROLES = (
    "parameters",
    "optimizer",
    "gradients",
    "gathered",
    "communication",
    "logits",
    "activations",
    "temporaries",
    "other",
)
OUT_OF_MEMORY = ("oom_device", "oom_host")

Amount = Annotated[int, Field(ge=0, lt=1 << 62)]
Count = Annotated[int, Field(ge=1, lt=1 << 40)]
Seconds = Annotated[float, Field(ge=1e-9, lt=1e9)]
Number = Annotated[float, Field(gt=-1e100, lt=1e100)]


class Stored(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, defer_build=True)


class Observed(Stored):
    """What a rank reported. It never changes, so what is derived from it can be kept."""

    model_config = ConfigDict(frozen=True)


class Reading(Observed):
    """One rank's meters over one phase."""

    seconds: float | None = None
    peak_allocated_bytes: Amount | None = None
    peak_reserved_bytes: Amount | None = None
    # Under a device map, the peak of each GPU.
    peaks_by_device: list[Amount] | None = None
    allocator_retries: Amount | None = None
    device_used_bytes: Amount | None = None
    host_peak_bytes: Amount | None = None


class Step(Observed):
    """One optimizer step. A timed step has the single phase 'step'; others have forward, backward and optimizer."""

    timed: bool
    skipped: bool = False
    seconds: Seconds | None = None
    loss: Number | None = None
    phases: dict[str, Reading] = {}


class Update(Stored):
    """The first applied update, as this rank's optimizer saw it."""

    elements: int
    gradient_square_sum: Annotated[Number, Field(ge=0)] | None = None
    norm_before_clipping: float | None = None
    weights_changed: bool | None = None


class Collective(Stored):
    count: Amount
    bytes: Amount
    bytes_by_dtype: dict[str, Amount] = {}


class Anatomy(Stored):
    """What one traced step held and sent."""

    moments: dict[str, dict[str, Amount]]
    peak_phase: str
    timeline: list[tuple[str, Amount]]
    collectives: dict[str, Collective]
    # The kernels that scaled_dot_product_attention chose, such as "flash".
    attention_kernels: list[str] = []


class Checkpoint(Stored):
    phases: dict[str, Reading]
    bytes: Amount
    verified: bool


class Fit(Stored):
    """A prediction held against --gpu-memory."""

    verdict: Literal["fits", "tight", "does not fit"]
    overflow_phase: str | None = None


@with_config(ConfigDict(extra="allow"))
class Effective(TypedDict, total=False):
    """What was read back from the live objects. Listed are the keys that readers compute with."""

    stage: int
    replicas: Count
    largest_unit_share: Number
    recomputation: bool | None
    optimizer: str
    reduce_bucket_size: Amount | None
    max_live_parameters: Amount
    deepspeed_estimate_bytes: Amount
    placed_bytes: dict[str, Amount]
    weight_bytes: dict[str, Amount]


@with_config(ConfigDict(extra="allow"))
class Facts(TypedDict, total=False):
    parameters: Amount
    trainable_parameters: Amount
    block_parameters: Amount
    hidden_size: Amount
    flops_per_token: Amount | None
    model_class: str | None
    task: str | None


class Rank(Observed):
    rank: int
    node: int = 0
    threads: int | None = None
    setup: dict[str, Reading] = {}
    steps: list[Step] = []
    effective: Effective = {}
    update: Update | None = None
    anatomy: Anatomy | None = None
    fit: Fit | None = None
    checkpoint: Checkpoint | None = None
    notes: list[str] = []

    @cached_property
    def training(self) -> Reading:
        """All its steps as one reading: the highest of each peak, and the retries together."""
        readings = [vars(reading) for step in self.steps for reading in step.phases.values()]
        known = {
            name: [value for each in readings if (value := each[name]) is not None] for name in Reading.model_fields
        }
        combine: dict[str, Any] = {
            "seconds": sum,
            "allocator_retries": sum,
            "peaks_by_device": lambda lists: list(map(max, zip(*lists, strict=False))),
        }
        return Reading.model_construct(
            **{name: combine.get(name, max)(values) for name, values in known.items() if values}
        )


class Failure(Stored):
    reason: str
    rank: int | None = None
    phase: str | None = None
    step: int | None = None
    log_tail: str = ""


class Launch(Stored):
    order: int = 0
    status: Status
    failure: Failure | None = None
    seconds: float | None = None
    ranks: list[Rank] = []
    notes: list[str] = []


class Device(Stored):
    name: str
    memory_bytes: Amount | None = None


class StoredJob(Stored):
    """The keys of a stored job that readers rely on. The rest is plain data, so options can be renamed freely."""

    model: str | dict[str, Any]
    batch_size: Count
    seq_len: Count
    grad_accum: Count
    precision: str
    tuning: str
    facts: Facts
    deepspeed: dict[str, Any] = {}
    gpu: Device | None = None
    gpu_memory: Amount | None = None
    max_memory: dict[str, Amount] = {}
    ranks_per_node: Count | None = None


class Case(Stored):
    name: str
    backend: str
    mode: str
    ranks: Count
    job: StoredJob
    varied: dict[str, Any] = {}
    status: Status
    reason: str | None = None
    launches: list[Launch] = []
    notes: list[str] = []

    @property
    def settings(self) -> dict[str, Any]:
        return vars(self.job) | (self.job.model_extra or {})


class Environment(Stored):
    cpu: str | None = None
    cores: int | None = None
    host_memory_bytes: Amount | None = None
    devices: list[Device] = []
    driver: str | None = None
    topology: dict[str, str] = {}
    packages: dict[str, str] = {}
    variables: dict[str, str] = {}


class Source(Stored):
    commit: str | None = None
    dirty: bool | None = None


class Run(Stored):
    format: str = FORMAT
    version: int = VERSION
    method: int = METHOD
    id: str
    started: str
    finished: bool = False
    scenario: str
    description: str = ""
    repeats: int = 1
    source: Source = Source()
    environment: Environment = Environment()
    cases: list[Case] = Field(min_length=1)
