"""The stored result: raw observations, nested as case > launch > rank > step.

Unknown is None, never 0. Keys that this version does not know are kept. docs/results.md describes the format.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

FORMAT = "shardbench-result"
VERSION = 1
# Raise this when the probe starts to measure differently: results of different methods are not compared.
METHOD = 1

Status = Literal[
    "ok", "oom_device", "oom_host", "killed", "timeout", "crashed", "invalid", "unsupported", "interrupted"
]
# What memory is used for. A storage that serves several purposes counts for the first.
ROLES = ("parameters", "optimizer", "gradients", "gathered", "communication", "logits", "activations", "temporaries", "other")
OUT_OF_MEMORY = ("oom_device", "oom_host")


class Stored(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, defer_build=True)


class Reading(Stored):
    """One rank's meters over one phase."""

    seconds: float | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    allocator_retries: int | None = None
    device_used_bytes: int | None = None
    host_peak_bytes: int | None = None


class Step(Stored):
    """One optimizer step. A timed step has the single phase 'step'; others have forward, backward and optimizer."""

    timed: bool
    skipped: bool = False
    seconds: float | None = None
    loss: float | None = None
    phases: dict[str, Reading] = {}


class Update(Stored):
    """The first applied update, as this rank's optimizer saw it."""

    elements: int
    gradient_square_sum: float | None = None
    norm_before_clipping: float | None = None
    weights_changed: bool | None = None


class Collective(Stored):
    count: int
    bytes: int


class Anatomy(Stored):
    """What one traced step held and sent."""

    moments: dict[str, dict[str, int]]
    peak_phase: str
    timeline: list[tuple[str, int]]
    collectives: dict[str, Collective]


class Fit(Stored):
    """A prediction held against --gpu-memory."""

    verdict: Literal["fits", "tight", "does not fit"]
    overflow_phase: str | None = None


class Rank(Stored):
    rank: int
    node: int = 0
    threads: int | None = None
    setup: dict[str, Reading] = {}
    steps: list[Step] = []
    effective: dict[str, Any] = {}
    update: Update | None = None
    anatomy: Anatomy | None = None
    fit: Fit | None = None
    notes: list[str] = []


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


class Workload(Stored):
    """The keys of a stored job that readers rely on. The rest is plain data, so options can be renamed freely."""

    model: str | dict[str, Any]
    batch_size: int
    seq_len: int
    grad_accum: int
    precision: str
    tuning: str
    facts: dict[str, Any]


class Case(Stored):
    name: str
    backend: str
    mode: str
    ranks: int
    job: Workload
    varied: dict[str, Any] = {}
    status: Status
    reason: str | None = None
    launches: list[Launch] = []

    @property
    def settings(self) -> dict[str, Any]:
        return self.job.model_dump()


class Device(Stored):
    name: str
    memory_bytes: int | None = None


class Environment(Stored):
    cpu: str | None = None
    cores: int | None = None
    host_memory_bytes: int | None = None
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
    cases: list[Case]
