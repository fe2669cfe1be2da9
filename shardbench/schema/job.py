"""What one launch is told: a case with every setting decided."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from shardbench.schema.gpu import Gpu
from shardbench.schema.mesh import Mesh
from shardbench.schema.modes import MODES, Mode, ModeInfo
from shardbench.schema.scenario import Options
from shardbench.schema.script import Script
from shardbench.schema.size_limits import MAX_RANKS
from shardbench.schema.values import Frozen

# The first step creates the optimizer's state, so only the second holds everything.
INSPECTED_STEPS = 2
WEIGHT_DECAY = 0.01


class AttentionFacts(Frozen):
    """What context parallelism needs to know of a causal language model."""

    # The fewest tokens that a layer looks back over, and whether it does so in fixed chunks and not a sliding window.
    window: int | None = None
    has_chunks: bool = False
    # It completes the sentence "Its rows cannot be split, because ...".
    why_rows_stay_whole: str | None = None


class ModelFacts(Frozen):
    """What building the model without its weights shows."""

    name: str
    parameters: int
    trainable_parameters: int
    block_parameters: int
    parameters_in_blocks: int = 0
    largest_layer_parameters: int = 0
    hidden_size: int
    vocab_size: int | None = None
    flops_per_token: int | None = None
    model_class: str | None = None
    task: str | None = None
    block_classes: list[str] = []
    # The dtype that the model's config declares, which is the one that from_pretrained loads it in.
    declared_dtype: str | None = None
    # Whether the model can also take images or audio, and is given none.
    is_text_only: bool = False
    # Whether its config has it skip layers at random while it trains.
    has_layer_drop: bool = False
    # Whether the loss is the same however the rows of a step are dealt out to ranks and micro-batches, dropout aside.
    has_independent_rows: bool = False
    # The trainable parameters that get no gradient, such as those of a tower that is given no input.
    unused_parameters: int = 0
    # The values that the model gives to scenario keys which the user left open, such as the size of its images.
    decided_keys: dict[str, Any] = {}
    # False if a row is one image or one recording, so that seq_len does not apply.
    has_tokens: bool = True
    # DPO runs two rows for each pair that batch_size counts.
    rows_per_example: int = 1
    # What a row holds beside its tokens, in words, and how many of those tokens stand for images or audio.
    row_contents: str | None = None
    media_tokens: int = 0
    # The elements of a row's images or audio, if the model reads their values or their masks to find the padding.
    read_input_elements: int = 0
    # What the forward pass raised when it was tried without weights.
    dry_run_failure: str | None = None
    # The packages whose kernels the model would use if they were installed.
    missing_kernels: list[str] = []
    # Whether its default attention is eager although it has a flash kernel.
    lacks_sdpa: bool = False
    has_sdpa: bool = False
    attention: AttentionFacts | None = None
    # Whether it keeps experts outside linear layers, so that peft's all-linear adapts more than those layers.
    has_fused_experts: bool = False
    # False if accelerate cannot make FSDP2's units of its embedding and its head.
    suits_accelerates_fsdp2: bool = True
    # Whether transformers has a plan by which tensor parallelism can split its layers.
    has_tensor_plan: bool = False
    # A weight that would see only a rank's own heads or features, and that the plan neither splits nor sums.
    weight_outside_tensor_plan: str | None = None
    attention_heads: int | None = None
    key_value_heads: int | None = None
    # What the user should know about how the model was built.
    notes: list[str] = []


class Variant(Frozen):
    """The keys in which a job can differ from another, and still be answered by replaying that one's recording."""

    gpu: Gpu
    gpu_memory: int | None
    link: int | None
    network: int | None
    allocator: Literal["default", "expandable"] | None
    predicts_time: bool


class Job(Options):
    # The launcher fills these in for each launch, so a result does not store them.
    PER_LAUNCH_KEYS: ClassVar[set[str]] = {"trace", "work_folder", "variants"}

    backend: str
    mode: Mode
    ranks: Annotated[int, Field(ge=1, le=MAX_RANKS)]
    facts: ModelFacts
    accumulation: Literal["reduce", "no_sync"] = "reduce"
    # The GPU that was asked for. A prediction always has one, because its kernels and workspaces depend on it.
    gpu: Gpu | None = None
    # The size of the GPU to fit, or None if nobody asked whether the job fits.
    gpu_memory: int | None = None
    # False if the user gave a GPU's size without its name, or described one without its rates.
    predicts_time: bool = False
    # The price of this GPU for an hour.
    price: float | None = None
    # Other jobs that this prediction answers too.
    variants: list[Variant] = []
    # How many NCCL communicators each rank creates. Each takes GPU memory outside torch's allocator.
    communicators: int = 1
    # The scenario keys that the user set, as opposed to defaults. An export imposes only these on a script.
    given: list[str] = []
    # The user's own script, if that is what runs. The keys that describe training are then only placeholders.
    script: Script | None = None
    # On a GPU, tracing costs extra steps, so only a case's first launch does it.
    trace: bool = True
    # A folder that the launcher makes for the ranks' files, and removes afterwards.
    work_folder: str | None = None

    @property
    def mode_info(self) -> ModeInfo:
        return MODES[self.mode]

    @property
    def compute_dtype(self) -> str:
        return {"fp32": "float32", "fp16": "float16"}.get(self.precision, "bfloat16")

    @property
    def master_dtype(self) -> str:
        return "bfloat16" if self.precision == "pure-bf16" else "float32"

    @property
    def offloads_optimizer(self) -> bool:
        return self.offload in ("optimizer", "all", "nvme")

    @property
    def has_eager_attention(self) -> bool:
        return self.attention == "eager" or (self.attention is None and self.facts.lacks_sdpa)

    @property
    def has_accelerates_defaults(self) -> bool:
        """One of those is to accumulate under no_sync, and matched tuning would turn that off."""
        return self.driver != "native" and self.tuning == "library"

    @property
    def offloads_parameters(self) -> bool:
        return self.offload in ("parameters", "all", "nvme")

    @property
    def has_reference_model(self) -> bool:
        """Under LoRA, DPO's reference is the model itself with its adapters off."""
        return self.task == "dpo" and not self.lora

    @property
    def needs_whole_head(self) -> bool:
        """Whether the loss reads the head's weight itself, so that tensor parallelism must not split it."""
        has_liger_loss = self.kernels == "liger" and "loss" in (self.liger_parts or ["loss"])
        return self.loss == "chunked" or has_liger_loss

    @property
    def is_compiled(self) -> bool:
        """Compiled code cannot be traced, so a prediction runs the eager code."""
        return self.compile and self.mode_info.is_measured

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
    def mesh(self) -> Mesh:
        return Mesh.of(self.ranks, self.replicas, self.context_parallel, self.tensor_parallel)

    @property
    def global_rows(self) -> int:
        """The global batch: the rows of one step on all ranks together."""
        return self.batch_size * self.grad_accum * self.mesh.data_ranks

    @property
    def has_short_shards(self) -> bool:
        """Whether a block or the whole model does not divide evenly among the ranks that shard it."""
        group = self.mesh.weight_shards
        return self.facts.block_parameters % group != 0 or self.facts.parameters % group != 0

    @property
    def gpus_per_process(self) -> int:
        return max(1, self.mapped_gpus)

    @property
    def processes(self) -> int:
        """How many of the ranks really run."""
        return self.ranks if self.mode_info.runs_every_rank else 1
