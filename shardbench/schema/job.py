"""What one launch is told: a case with every setting decided."""

from typing import Literal, get_args

from shardbench.schema.scenario import Frozen, Options

Mode = Literal["gpu", "emulated", "cpu", "predicted"]

MODES: tuple[Mode, ...] = get_args(Mode)

# The first step creates the optimizer's state, so only the second holds everything.
INSPECTED_STEPS = 2
WEIGHT_DECAY = 0.01


class ModelFacts(Frozen):
    """What building the model without its weights shows."""

    name: str
    parameters: int
    trainable_parameters: int
    block_parameters: int
    largest_layer_parameters: int = 0
    hidden_size: int
    vocab_size: int | None = None
    flops_per_token: int | None = None


class Job(Options):
    """One case with nothing left open."""

    backend: str
    mode: Mode
    ranks: int
    facts: ModelFacts
    gpu_memory: int | None = None
    # On a GPU, tracing costs extra steps, so only a case's first launch does it.
    trace: bool = True
    # A folder that the launcher makes for the ranks' files, and removes afterwards.
    work_folder: str | None = None

    @property
    def compute_dtype(self) -> str:
        return {"fp32": "float32", "fp16": "float16"}.get(self.precision, "bfloat16")

    @property
    def master_dtype(self) -> str:
        return "bfloat16" if self.precision == "pure-bf16" else "float32"

    @property
    def node_size(self) -> int:
        return self.ranks_per_node or self.ranks

    @property
    def nodes(self) -> int:
        return -(-self.ranks // self.node_size)

    @property
    def replicas(self) -> int:
        """Under hybrid sharding, how many groups of ranks each hold a whole sharded model."""
        group = {"all": self.ranks, "node": self.node_size}.get(str(self.shard_group), self.shard_group)
        return max(1, self.ranks // int(group))

    @property
    def gpus_per_process(self) -> int:
        return max(1, self.mapped_gpus) if self.backend == "device-map" else 1

    @property
    def processes(self) -> int:
        """How many of the ranks really run."""
        return self.ranks if self.mode in ("gpu", "cpu") else 1
