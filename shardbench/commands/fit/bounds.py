"""Lower bounds on a candidate's memory that follow from the model's sizes, and need no trace."""

from shardbench.advice.model_state import compute_bytes, parameters_in_blocks
from shardbench.backends.registry import BACKENDS
from shardbench.commands.fit.candidate import Candidate
from shardbench.interop.deepspeed_import import optimizer_name
from shardbench.schema.job import Job

_PACKED_BYTES_PER_WEIGHT = 0.5
# The standard loss holds its fp32 log-probabilities and their gradient at once.
_BYTES_PER_LOGIT = 8


def least_state_bytes(job: Job, candidate: Candidate) -> tuple[float, float, float]:
    """Lower bounds on a rank's weights and optimizer state, on its gradients, and on what its node's host holds."""
    facts = job.facts
    master = 4 if job.master_dtype == "float32" else 2
    compute = compute_bytes(job)
    trained = facts.trainable_parameters - facts.unused_parameters
    moments = 2 * master * trained if optimizer_name(job.optimizer, job.deepspeed) == "adam" else 0
    frozen_bytes = _PACKED_BYTES_PER_WEIGHT if job.quantize != "none" else compute
    frozen = frozen_bytes * (facts.parameters - facts.trainable_parameters)
    weights = master * facts.trainable_parameters + frozen
    shards = job.node_size if candidate.shards_within_node else job.ranks // job.replicas
    if candidate.stage == 0:
        shards = job.tensor_parallel
    whole_weights = 0.0
    if BACKENDS[job.backend].keeps_whole_weights(candidate.stage):
        whole_weights = (compute * facts.trainable_parameters + frozen) / job.tensor_parallel
    if candidate.offload == "none":
        gradients = compute * trained / (job.tensor_parallel if candidate.no_sync else shards)
        return max(whole_weights, weights / shards) + moments / shards, gradients, 0
    if candidate.offload == "optimizer":
        return whole_weights, 0, (moments + (master + compute) * trained) / shards * job.node_size
    if candidate.offload == "all":
        return 0, 0, (weights + moments + compute * trained) / shards * job.node_size
    return 0, 0, 0


def _is_usual_language_model(job: Job) -> bool:
    """FLOPs are counted only for a model that is trained in full, and has neither experts nor recurrent layers."""
    facts = job.facts
    has_usual_attention = facts.has_sdpa or facts.lacks_sdpa
    return facts.task == "causal-lm" and has_usual_attention and facts.flops_per_token is not None


def least_activation_bytes(job: Job, candidate: Candidate) -> float:
    """Of one row. Backward needs about the outputs of the linear layers, and eager attention's probabilities."""
    if not _is_usual_language_model(job) or candidate.checkpointing or candidate.activation_offload:
        return 0
    facts = job.facts
    elements_per_token = parameters_in_blocks(job) / facts.hidden_size
    if job.has_eager_attention:
        blocks = parameters_in_blocks(job) / facts.block_parameters
        elements_per_token += blocks * (facts.attention_heads or 0) * job.seq_len
    return elements_per_token * job.seq_len * compute_bytes(job)


def least_logits_bytes(job: Job) -> float:
    """Of one row, under the standard loss."""
    return _BYTES_PER_LOGIT * job.seq_len * (job.facts.vocab_size or 0) if _is_usual_language_model(job) else 0
