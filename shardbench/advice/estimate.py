"""Estimate what a changed job would need, from the moments that were recorded for the job as it was."""

from typing import NamedTuple

from shardbench.advice import model_state
from shardbench.analysis import metrics
from shardbench.backends.registry import BACKENDS
from shardbench.schema.job import Job
from shardbench.schema.record import Case, MemoryBreakdown

# The standard loss holds three fp32 copies of the logits at once, and a chunk's loss a 16-bit one too.
_BYTES_PER_LOGIT = 12
_BYTES_PER_CHUNKED_LOGIT = 18
_CHUNK_LOGITS = 1 << 26
_FEWEST_COLUMNS = 1024
# The last norm and the head's input keep about this many bytes for each element of a hidden state.
_BYTES_AFTER_BLOCKS = 12
# What is recomputed for a block lies beside the gradients that flow through it.
_RECOMPUTATION_FACTOR = 1.15
# An adapter keeps its own input and its dropout's mask.
_LORA_FACTOR = 1.25
# Blocks with more norms, or with experts, keep more than a plain transformer's do.
_UNSEEN_BLOCK_FACTOR = 1.5
# Under context parallelism, attention makes about this many more bytes of copies for each element of a hidden state.
_BYTES_FOR_EXCHANGE = 8
_SETUP_PHASES = ("build", "shard")
# The tasks whose head scores every token against the vocabulary.
LANGUAGE_TASKS = ("causal-lm", "image-text", "seq2seq", "masked-lm", "speech", "dpo")


class Moment(NamedTuple):
    # The name of a field of model_state.State.
    kind: str
    state: float
    activations: float
    logits: float
    # The part of the state that is only saved for backward, and that checkpointing therefore frees.
    saved_weights: float = 0


def _tokens(job: Job) -> int:
    """Of one micro-batch on one rank."""
    return job.batch_size * job.facts.rows_per_example * job.seq_len // job.context_parallel


def _blocks(job: Job) -> float:
    return max(1.0, model_state.parameters_in_blocks(job) / job.facts.block_parameters)


def _block_input(job: Job) -> int:
    # Under autocast with whole fp32 weights, the residual stream stays in fp32.
    backend = BACKENDS[job.backend]
    has_fp32_weights = job.frozen_dtype or (job.master_dtype == "float32" and not job.lora)
    is_fp32 = has_fp32_weights and backend.keeps_whole_weights(job.stage) and not backend.uses_deepspeed_config
    return _tokens(job) * job.facts.hidden_size * (4 if is_fp32 else model_state.compute_bytes(job))


def _has_full_logits(job: Job) -> bool:
    # DPO asks the model for logits, and so goes around Liger's loss.
    is_fused = job.kernels == "liger" and "loss" in (job.liger_parts or ["loss"]) and job.facts.task != "dpo"
    return job.loss == "standard" and not is_fused


def _chunk_bytes(job: Job) -> float:
    """One chunk of logits, and the gradients of the head and of its input."""
    facts = job.facts
    tokens = _tokens(job)
    logits = min(tokens * (facts.vocab_size or 0) / 8, max(_CHUNK_LOGITS, tokens * _FEWEST_COLUMNS))
    head = model_state.compute_bytes(job) * facts.hidden_size * (facts.vocab_size or 0)
    return _BYTES_PER_CHUNKED_LOGIT * logits + (0 if job.lora else head) + 8 * tokens * facts.hidden_size


def _exchange_bytes(job: Job) -> float:
    """What splitting rows adds while one block's attention runs: whole rows of keys and values, and sums in fp32."""
    facts = job.facts
    if job.context_parallel == 1 or not facts.attention_heads:
        return 0
    key_width = facts.hidden_size * (facts.key_value_heads or facts.attention_heads) / facts.attention_heads
    whole_rows = 2 * job.batch_size * job.seq_len * key_width * model_state.compute_bytes(job)
    return whole_rows + _BYTES_FOR_EXCHANGE * _tokens(job) * job.facts.hidden_size


def _recorded_moments(traced: MemoryBreakdown, job: Job) -> list[Moment]:
    recorded = traced.moments | traced.lesser_peaks
    all_gradients = max(roles.get("gradients", 0) for roles in recorded.values())
    always_there = traced.moments.get("between_steps", {}).get("other", 0)
    # What outlives backward is no activation. It is a gradient that no optimizer on this rank was seen to use.
    unclaimed = traced.moments.get("before_update", {}).get("activations", 0)
    moments = []
    for name, roles in recorded.items():
        # What else appears during a step is kernels' own buffers, which grow with the batch as activations do.
        activations = max(0, roles.get("activations", 0) - unclaimed) + max(0, roles.get("other", 0) - always_there)
        logits = roles.get("logits", 0)
        if name in ("update", "before_update", "between_steps") or (name, traced.peak_phase) == ("peak", "optimizer"):
            kind = "update"
        elif name == "after_forward" or logits > 0.1 * activations:
            kind = "loss"
        elif name == "model_state":
            kind = "end"
        else:
            kind = "late" if roles.get("gradients", 0) > 0.6 * all_gradients else "early"
        saved_weights = model_state.weights_kept_by_autograd(job, roles.get("gathered", 0))
        moments.append(Moment(kind, sum(roles.values()) - activations - logits, activations, logits, saved_weights))
    return moments


def _moments_from_sizes(job: Job) -> list[Moment]:
    """For a launch that ran out of memory before any step was traced. It takes the blocks for a usual transformer's."""
    facts = job.facts
    hidden = facts.hidden_size
    widening = min(8 * hidden, max(hidden, facts.block_parameters / hidden / 3 - hidden))
    per_block = _tokens(job) * model_state.compute_bytes(job) * (14 * hidden + 4 * widening)
    if job.has_eager_attention:
        per_block += _tokens(job) * job.seq_len * hidden / 64 * 8
    saved = _blocks(job) * (_block_input(job) if job.activation_checkpointing is True else per_block)
    if job.activation_offload:
        saved = _block_input(job)
    at_loss = saved + _BYTES_AFTER_BLOCKS * _tokens(job) * hidden
    logits = 0.0
    if not _has_full_logits(job):
        at_loss += _chunk_bytes(job)
    elif facts.task in LANGUAGE_TASKS:
        logits = _BYTES_PER_LOGIT * _tokens(job) * (facts.vocab_size or 0)
    working = per_block * (_RECOMPUTATION_FACTOR if job.activation_checkpointing else _RECOMPUTATION_FACTOR - 1)
    state = model_state.state_of(job)
    return [
        Moment("loss", state.loss, at_loss, logits),
        Moment("early", state.early, saved + working, 0),
        Moment("end", state.end, 0, 0),
        Moment("update", state.update, 0, 0),
    ]


def _moved(observed: float, old_sum: float, new_sum: float) -> float:
    """The sum may be off by a constant or by a factor, so the higher of the two corrections is taken."""
    return max(observed + new_sum - old_sum, observed * new_sum / old_sum if old_sum else 0)


def _layout(job: Job) -> tuple[object, ...]:
    """When one of these changes, what was observed of the model's state says little about the new job."""
    return job.backend, job.stage, job.wrap, job.lora, job.quantize, job.precision


class Estimator:
    def __init__(self, case: Case, job: Job, capacity: int) -> None:
        self._job = job
        self._state = model_state.state_of(job)
        traced = metrics.breakdown(case)
        self.has_breakdown = traced is not None
        self._moments = _recorded_moments(traced, job) if traced else _moments_from_sizes(job)
        self._setup = metrics.setup_peak(case) or self._state.setup
        # The meter also sees what no tensor accounts for, such as cuBLAS's workspaces.
        highest = max(moment.state + moment.activations + moment.logits for moment in self._moments)
        self._untraced = max(0, (metrics.training_peak(case) or 0) - highest)
        if not traced:
            self._raise_to(capacity, highest, case)
        loss_moments = [moment for moment in self._moments if moment.kind == "loss"]
        self._saved = min((moment.activations for moment in loss_moments), default=0)
        self._working = self._working_set()
        self.logits = max(moment.logits for moment in self._moments)

    def _raise_to(self, capacity: int, highest: float, case: Case) -> None:
        """The job did overflow, so sums that say otherwise are too low."""
        phases = [launch.failure.phase for launch in case.launches if launch.failure]
        if phases and phases[0] in _SETUP_PHASES:
            self._setup = max(self._setup, capacity)
        elif highest < capacity:
            factor = capacity / highest
            self._moments = [Moment(kind, *(size * factor for size in sizes)) for kind, *sizes in self._moments]

    def _working_set(self) -> float:
        """What backward holds for one checkpointed block, at the job's present batch."""
        job = self._job
        highest = max(moment.activations for moment in self._moments)
        if job.activation_checkpointing is True:
            return max(0, highest - (0 if job.activation_offload else (_blocks(job) - 1) * _block_input(job)))
        after_blocks = min(self._saved, _BYTES_AFTER_BLOCKS * _tokens(job) * job.facts.hidden_size)
        if job.activation_offload:
            return highest
        per_block = (self._saved - after_blocks / 2) / _blocks(job)
        return _RECOMPUTATION_FACTOR * per_block + max(0, highest - self._saved) + after_blocks / 2

    def _activations(self, moment: Moment, new: Job) -> float:
        job = self._job
        size = moment.activations
        if new.attention != job.attention:
            # The breakdown does not say how much of it the attention matrices were.
            kind = "loss" if moment.kind == "loss" else "early"
            [from_sizes] = [each.activations for each in _moments_from_sizes(new) if each.kind == kind]
            return min(
                from_sizes * _UNSEEN_BLOCK_FACTOR,
                self._activations(moment, new.model_copy(update={"attention": job.attention})),
            )
        if (new.activation_checkpointing, new.activation_offload) != (
            job.activation_checkpointing,
            job.activation_offload,
        ):
            inputs = _block_input(job) * (min(2, _blocks(job)) if new.activation_offload else _blocks(job))
            if moment.kind == "loss":
                after_blocks = _BYTES_AFTER_BLOCKS * _tokens(job) * job.facts.hidden_size
                size = min(size, inputs + after_blocks + max(0, size - self._saved))
            elif moment.kind in ("early", "late"):
                size = min(size, inputs) + self._working
            else:
                size = min(size, self._working)
        # Weights' gradients on their way, unpacked weights and a fused loss's buffers do not shrink with the batch.
        fixed = model_state.compute_bytes(job) * job.facts.block_parameters / 2
        if not _has_full_logits(job) and moment.kind != "late":
            fixed += _chunk_bytes(job)
        fixed = min(size, fixed)
        share = _tokens(new) / _tokens(job)
        if job.facts.media_tokens:
            # A shorter row still holds its images.
            share = new.batch_size / job.batch_size
        size = fixed + (size - fixed) * share
        if new.context_parallel != job.context_parallel and moment.kind != "update":
            size += _exchange_bytes(new)
        return size * _LORA_FACTOR if new.lora and not job.lora else size

    def _logits(self, moment: Moment, new: Job) -> float:
        if moment.logits and new.loss != self._job.loss:
            return _chunk_bytes(new)
        return moment.logits * _tokens(new) / _tokens(self._job)

    def _late_moment(self) -> Moment:
        """With checkpointing, the first blocks are recomputed when nearly all gradients exist."""
        observed = [moment for moment in self._moments if moment.kind in ("early", "late")] or self._moments
        busiest = max(observed, key=lambda moment: moment.activations)
        state = busiest.state + self._state.late - getattr(self._state, busiest.kind)
        return Moment("late", state, 0, 0, busiest.saved_weights)

    def largest_tensor(self, new: Job) -> float:
        """The default allocator can fail to find room for it although that much is free."""
        facts = new.facts
        logits = 4 * _tokens(new) * (facts.vocab_size or 0) if self.logits and _has_full_logits(new) else 0
        unit = facts.largest_layer_parameters
        if BACKENDS[new.backend].has_wrap_policy:
            unit = max(facts.block_parameters, facts.parameters - model_state.parameters_in_blocks(new))
        return max(logits, model_state.compute_bytes(new) * unit)

    def need(self, new: Job) -> int:
        """The most bytes that the new job allocates at once, in set-up or in a step."""
        job = self._job
        state = model_state.state_of(new)
        has_same_layout = _layout(new) == _layout(job)
        moments = list(self._moments)
        if new.activation_checkpointing and not job.activation_checkpointing:
            moments.append(self._late_moment())
            moments = [moment._replace(state=moment.state - moment.saved_weights) for moment in moments]
        elif not has_same_layout or not self.has_breakdown:
            moments.append(self._late_moment()._replace(activations=self._working))
        totals = []
        for moment in moments:
            size = getattr(state, moment.kind)
            if has_same_layout:
                # More ranks leave mostly what is not sharded, of which the old total says little.
                least = min(size, moment.state) if new.ranks != job.ranks else 0
                size = max(least, _moved(moment.state, getattr(self._state, moment.kind), size))
            totals.append(size + self._activations(moment, new) + self._logits(moment, new))
        setup = state.setup
        if has_same_layout and new.init == job.init:
            setup = _moved(self._setup, self._state.setup, setup)
        return int(max(max(totals) + self._untraced, setup))
