"""The memory that a job's weights, gradients, optimizer and collectives take, from its sizes alone.

These are rough sums that lean high. Where a case has a breakdown, only their change from one job to another is used.
"""

from typing import Any, NamedTuple

from shardbench.backends.registry import BACKENDS
from shardbench.documents import flatten
from shardbench.interop import deepspeed_export
from shardbench.interop.deepspeed_import import optimizer_name
from shardbench.interop.deepspeed_tuning import DEFAULT_MAX_LIVE_PARAMETERS, ZERO
from shardbench.schema.job import Job
from shardbench.schema.optimizers import OPTIMIZERS

# Half a byte for each weight, and an fp32 scale for every 64.
_PACKED_BYTES = 0.5 + 4 / 64
_DEEPSPEED_BUCKET = 5 * 10**8
_DEEPSPEED_SUB_GROUP = 10**9


class State(NamedTuple):
    """Bytes on one GPU at each kind of moment, without activations and logits."""

    # While the loss is computed, and then early in backward, late in backward and at its end.
    loss: float
    early: float
    late: float
    end: float
    update: float
    setup: float


def compute_bytes(job: Job) -> int:
    return 4 if job.compute_dtype == "float32" else 2


def parameters_in_blocks(job: Job) -> int:
    facts = job.facts
    # Older results do not record it, and most models have an embedding and a head outside their blocks.
    return facts.parameters_in_blocks or max(
        facts.block_parameters, facts.parameters - 2 * facts.largest_layer_parameters
    )


class _Sizes:
    """The bytes of the whole model's parts, before any sharding."""

    def __init__(self, job: Job) -> None:
        facts = job.facts
        self.compute = compute_bytes(job)
        self.master = 4 if job.master_dtype == "float32" else 2
        self.shards = job.ranks // job.replicas if BACKENDS[job.backend].stages and job.stage else 1
        self.trained = facts.trainable_parameters
        self.trained_share = self.trained / facts.parameters
        frozen = facts.parameters - self.trained
        packed = min(frozen, parameters_in_blocks(job)) if job.quantize != "none" else 0
        self.frozen = _PACKED_BYTES * packed + (4 if job.frozen_dtype else self.compute) * (frozen - packed)
        if facts.task == "dpo" and not job.lora:
            self.frozen += self.compute * facts.parameters
        self.block = facts.block_parameters
        self.root = facts.parameters if job.wrap == "root" else facts.parameters - parameters_in_blocks(job)
        self.largest_layer = facts.largest_layer_parameters
        self.moments = self._bytes_of_moments(job) * self.trained

    def _bytes_of_moments(self, job: Job) -> float:
        optimizer = OPTIMIZERS[job.optimizer]
        if optimizer.is_paged or optimizer_name(job.optimizer, job.deepspeed) == "sgd":
            return 0
        if optimizer.is_8bit:
            # The embedding keeps 32-bit state.
            return 2.1 + (6 * self.largest_layer / job.facts.parameters if not job.lora else 0)
        return 2 * self.master


def _step_temporaries(job: Job, sizes: _Sizes) -> float:
    if job.offloads_optimizer or job.optimizer_kernel in ("fused", "deepspeed"):
        return 0
    elements = sizes.trained if job.optimizer_kernel == "foreach" else 2 * min(sizes.trained, sizes.largest_layer)
    return sizes.master * elements / sizes.shards


def _accumulates_whole_gradients(job: Job) -> bool:
    return job.grad_accum > 1 and job.accumulation == "no_sync"


def _replicated(job: Job, sizes: _Sizes) -> State:
    """Every rank has whole weights and gradients, and at most the optimizer's state is sharded."""
    weights = sizes.master * sizes.trained + sizes.frozen
    gradients: float = sizes.master * sizes.trained
    buckets = gradients if job.ranks > 1 else 0
    resident = weights + sizes.moments / sizes.shards + buckets
    # Matched tuning makes the gradients views of the buckets, once backward has produced them.
    if job.tuning == "matched" and buckets:
        gradients = sizes.master * sizes.largest_layer * sizes.trained_share
    kept = gradients if job.grad_accum > 1 else 0
    # Autocast keeps a 16-bit copy of each weight for backward, or for its cache.
    copies = sizes.compute * sizes.trained if sizes.master > sizes.compute else 0
    in_flight = (sizes.master + sizes.compute) * sizes.largest_layer * sizes.trained_share
    return State(
        loss=resident + kept + copies,
        early=resident + kept + copies + in_flight,
        late=resident + gradients + in_flight,
        end=resident + gradients + in_flight,
        update=resident + gradients + _step_temporaries(job, sizes),
        setup=weights + buckets + 4 * sizes.largest_layer,
    )


def _fully_sharded(job: Job, sizes: _Sizes) -> State:
    on_gpu = 0 if job.offloads_parameters else 1 / sizes.shards
    weights = sizes.master * sizes.trained + sizes.frozen
    resident = (weights + sizes.moments) * on_gpu
    gradients = sizes.master * sizes.trained * on_gpu
    kept = gradients if job.grad_accum > 1 else 0
    if _accumulates_whole_gradients(job):
        kept = sizes.compute * sizes.trained
        gradients += kept
    root, block = (sizes.compute * size for size in (sizes.root, sizes.block))
    gathered: float = root + 2 * block
    if job.stage < 3 or job.wrap == "root":
        gathered = sizes.compute * sizes.trained + sizes.frozen + block
    # A unit's gradient is built whole, copied for the reduction, and its shard then cast to the master dtype.
    reducing = sizes.trained_share * (2 + (1 + sizes.master / sizes.compute) / sizes.shards)
    # An offloaded shard visits the GPU in its own dtype.
    visiting = sizes.master * max(sizes.root, sizes.block) / sizes.shards if job.offloads_parameters else 0
    head_gradient = sizes.compute * sizes.largest_layer * sizes.trained_share
    in_a_block = gathered + block + reducing * block + head_gradient + visiting
    if job.wrap == "root":
        in_a_block = gathered + sizes.compute * sizes.trained
    is_loaded_whole = job.init == "eager" and not job.offloads_parameters
    # A unit is made in fp32, and then copied into its flat or sharded form.
    being_built = max(2 * weights / job.facts.parameters * max(sizes.root, sizes.block), 6 * sizes.largest_layer)
    return State(
        loss=resident + kept + gathered + visiting,
        early=resident + kept + in_a_block,
        late=resident + gradients + in_a_block,
        # Gathering a unit takes a second copy of it, too.
        end=resident + gradients + max(reducing + 0.5, 2) * root + 2 * block + visiting,
        update=resident + gradients + _step_temporaries(job, sizes),
        setup=weights * (1 if is_loaded_whole else on_gpu) + being_built,
    )


def _zero_setting(config: dict[str, Any], name: str, default: int) -> float:
    value = config.get(f"{ZERO}.{name}", default)
    return value if isinstance(value, int | float) else default


def _gathered_by_zero_3(job: Job, sizes: _Sizes, config: dict[str, Any]) -> float:
    limits = ("stage3_max_live_parameters", "stage3_max_reuse_distance")
    kept = max(_zero_setting(config, name, DEFAULT_MAX_LIVE_PARAMETERS) for name in limits)
    return sizes.compute * (sizes.largest_layer + min(kept, job.facts.parameters) + sizes.block)


def weights_kept_by_autograd(job: Job, gathered: float) -> float:
    """How much of what is gathered ZeRO-3 has let go of. A saved view keeps a weight, as in a layer of experts."""
    if not (BACKENDS[job.backend].uses_deepspeed_config and job.stage == 3):
        return 0
    job = _one_part(job)
    return max(0, gathered - _gathered_by_zero_3(job, _Sizes(job), flatten(deepspeed_export.to_config(job))))


def _zero(job: Job, sizes: _Sizes) -> State:
    config = flatten(deepspeed_export.to_config(job))
    shard = sizes.trained / sizes.shards
    weights = sizes.compute * sizes.trained + sizes.frozen
    master = sizes.master * sizes.trained if sizes.master > sizes.compute else 0
    optimizer = 0 if job.offloads_optimizer else (master + sizes.moments) / sizes.shards
    gradient_bytes = 4 if config.get("data_types.grad_accum_dtype") == "fp32" else sizes.compute
    gradients = 0 if job.offloads_optimizer else gradient_bytes * shard
    bucket = sizes.compute * _zero_setting(config, "reduce_bucket_size", _DEEPSPEED_BUCKET)
    layer = sizes.compute * sizes.largest_layer
    # The largest gradient, or a full bucket, is copied for the reduction, and its shard is cast for the norm.
    in_flight = sizes.trained_share * (2 * layer + min(bucket, weights) + 8 * sizes.largest_layer / sizes.shards)
    if job.stage < 3:
        resident = weights + optimizer
        if job.grad_accum > 1:
            # These stages accumulate on the GPU even when the optimizer is offloaded.
            gradients = gradient_bytes * shard
        if job.stage < 2:
            gradients += sizes.compute * sizes.trained
        kept = gradients if job.grad_accum > 1 else 0
        # A gradient that is larger than a bucket is reduced by itself, through one more copy.
        backward = 2 * bucket + in_flight + sizes.trained_share * layer
        casts = 0 if job.offloads_optimizer else (sizes.master + sizes.compute) * shard
        return State(
            loss=resident + kept,
            early=resident + kept + backward,
            late=resident + gradients + backward,
            end=resident + gradients + backward,
            update=resident + gradients + casts + _step_temporaries(job, sizes),
            setup=weights + max(optimizer, sizes.compute * sizes.trained),
        )
    sharded_weights = 0 if job.offloads_parameters else weights / sizes.shards
    resident = optimizer + gradients + bucket + sharded_weights
    gathered = _gathered_by_zero_3(job, sizes, config)
    backward = resident + gathered + in_flight + sizes.compute * sizes.block * sizes.trained_share
    sub_group_size = _zero_setting(config, "sub_group_size", _DEEPSPEED_SUB_GROUP)
    sub_group = min(shard, sub_group_size + sizes.largest_layer / sizes.shards)
    casts = 0 if job.offloads_optimizer else (gradient_bytes + sizes.master) * sub_group
    is_loaded_whole = job.init != "deferred" or job.quantize != "none"
    return State(
        loss=resident + gathered,
        early=backward,
        late=backward,
        end=backward,
        update=resident + casts + _step_temporaries(job, sizes),
        setup=max(resident + casts, sharded_weights + 3 * layer, weights + layer if is_loaded_whole else 0),
    )


def _one_part(job: Job) -> Job:
    """Under tensor parallelism, each rank of a group holds about as much as with a smaller model on fewer ranks."""
    parts = job.tensor_parallel
    if parts == 1:
        return job
    names = ("parameters", "trainable_parameters", "block_parameters", "parameters_in_blocks")
    facts = job.facts.model_copy(update={name: getattr(job.facts, name) // parts for name in names})
    layout = {"ranks": job.ranks // parts, "shard_group": job.mesh.weight_shards, "tensor_parallel": 1}
    return job.model_copy(update=layout | {"facts": facts})


def state_of(job: Job) -> State:
    job = _one_part(job)
    backend = BACKENDS[job.backend]
    sizes = _Sizes(job)
    if backend.uses_deepspeed_config:
        return _zero(job, sizes)
    return _replicated(job, sizes) if backend.keeps_whole_weights(job.stage) else _fully_sharded(job, sizes)


def offloaded_bytes(job: Job) -> float:
    """What `offload` keeps on the host of each node."""
    sizes = _Sizes(_one_part(job))
    on_host = sizes.moments + 2 * sizes.master * sizes.trained if job.offloads_optimizer else 0
    if job.offloads_parameters:
        on_host += sizes.frozen
    return on_host / sizes.shards * job.node_size
