"""Search one space for the cheapest setup that fits. A search proposes candidates, and never runs one itself."""

from collections.abc import Generator
from typing import Any

from shardbench.analysis import metrics
from shardbench.backends.registry import BACKENDS
from shardbench.commands.fit.space import MAX_BATCH, Candidate, Space
from shardbench.hardware import capacity
from shardbench.interop.deepspeed_import import optimizer_name
from shardbench.schema.job import Job
from shardbench.schema.record import Case
from shardbench.units import GIB

# An allowance for what a rank's interpreter and CUDA libraries take on the host, which a prediction does not see.
HOST_BYTES_PER_RANK = 2 * GIB
_PACKED_BYTES_PER_WEIGHT = 0.5


def has_no_verdict(case: Case) -> bool:
    """Whether a prediction failed, or had to guess, so that it says nothing about fitting."""
    return case.status != "oom_device" and (case.status != "ok" or metrics.fit(case) is None)


def _least_state_bytes(job: Job, candidate: Candidate) -> tuple[float, float]:
    """Lower bounds on what stays on a rank's GPU, and on its node's host, between steps."""
    facts = job.facts
    master = 4 if job.master_dtype == "float32" else 2
    compute = 4 if job.compute_dtype == "float32" else 2
    has_moments = optimizer_name(job.optimizer, job.deepspeed) == "adam"
    moments = 2 * master * facts.trainable_parameters if has_moments else 0
    frozen_bytes = _PACKED_BYTES_PER_WEIGHT if job.quantize != "none" else compute
    frozen = frozen_bytes * (facts.parameters - facts.trainable_parameters)
    weights = master * facts.trainable_parameters + frozen
    shards = job.ranks // job.replicas if candidate.stage else 1
    whole_weights = 0.0
    if BACKENDS[job.backend].keeps_whole_weights(candidate.stage):
        whole_weights = compute * facts.trainable_parameters + frozen
    if candidate.offload == "none":
        return max(whole_weights, weights / shards) + moments / shards, 0
    if candidate.offload == "optimizer":
        return whole_weights, moments / shards * job.node_size
    if candidate.offload == "all":
        return 0, (weights + moments) / shards * job.node_size
    return 0, 0


class Search:
    """The predictions that were made in one space, and what they rule out."""

    def __init__(self, space: Space, host_memory: int, is_host_memory_known: bool = False) -> None:
        self.space = space
        self.tried: dict[Candidate, Case] = {}
        self._host_memory = host_memory
        self._is_host_memory_known = is_host_memory_known
        # With and without checkpointing, the fewest bytes that a row was seen to keep for backward.
        self._row_bytes: dict[bool, float] = {}

    def room(self, candidate: Candidate) -> int:
        return capacity.allocator_capacity(self.space.job_for(candidate))

    def fits(self, case: Case, or_tightly: bool = False) -> bool:
        fit = metrics.fit(case)
        if case.status != "ok" or fit is None or (fit.verdict != "fits" and not or_tightly):
            return False
        if case.settings["offload"] == "none" and not self._is_host_memory_known:
            return True
        return (metrics.host_peak(case) or 0) + self.space.job.node_size * HOST_BYTES_PER_RANK <= self._host_memory

    def learn(self, candidate: Candidate, case: Case) -> None:
        self.tried[candidate] = case
        if traced := metrics.breakdown(case):
            kept = traced.moments["after_forward"]
            per_row = (kept.get("activations", 0) + kept.get("logits", 0)) / candidate.batch_size
            earlier = self._row_bytes.get(candidate.checkpointing, per_row)
            self._row_bytes[candidate.checkpointing] = min(per_row, earlier)

    def cannot_hold_state(self, candidate: Candidate, activation_bytes: float = 0, **changes: Any) -> bool:
        job = self.space.job_for(candidate, **changes)
        device_bytes, host_bytes = _least_state_bytes(job, candidate)
        return device_bytes + activation_bytes > capacity.allocator_capacity(job) or host_bytes > self._host_memory

    def rules_out(self, candidate: Candidate) -> bool:
        # A little of what was seen does not grow with the batch.
        activation_bytes = 0.9 * self._row_bytes.get(candidate.checkpointing, 0) * candidate.batch_size
        if self.cannot_hold_state(candidate, activation_bytes):
            return True
        failed = (other for other, case in self.tried.items() if case.status == "oom_device")
        return any(other.saves_at_least_as_much_as(candidate) for other in failed)

    # These yield each candidate that they want predicted, and find its outcome in `tried` when they are resumed.

    def cheapest(self, wanted: int = 1) -> Generator[Candidate, None, list[Candidate]]:
        """The first `wanted` that fit with room to spare, or failing that, the first that fits tightly."""
        found = []
        for candidate in self.space.candidates:
            if candidate not in self.tried and self.rules_out(candidate):
                continue
            yield candidate
            case = self.tried[candidate]
            if self.fits(case):
                found.append(candidate)
            # What keeps one candidate from a verdict would keep the others from one too.
            if len(found) == wanted or (has_no_verdict(case) and case.status != "unsupported"):
                break
        tight = [candidate for candidate, case in self.tried.items() if self.fits(case, or_tightly=True)]
        return found or tight[:1]

    def largest_batch(self, start: Candidate) -> Generator[Candidate, None, Candidate]:
        """The largest micro-batch that fits with the start's other settings. Memory is close to linear in it."""
        best = start
        smallest_failure = MAX_BATCH + 1
        while smallest_failure - best.batch_size > 1:
            case = self.tried[best]
            traced = metrics.breakdown(case)
            assert traced
            growing_bytes = max(
                traced.moments[moment].get("activations", 0) + traced.moments[moment].get("logits", 0)
                for moment in ("peak", "after_forward")
            )
            spare_bytes = self.room(best) * (1 - capacity.TIGHT_MARGIN) - (metrics.training_peak(case) or 0)
            size = best.batch_size + max(1, int(0.9 * spare_bytes / max(1, growing_bytes / best.batch_size)))
            if size >= smallest_failure or smallest_failure <= MAX_BATCH:
                size = min(size, (best.batch_size + smallest_failure) // 2)
            trial = start._replace(batch_size=size, grad_accum=1)
            yield trial
            if self.fits(self.tried[trial]):
                best = trial
            else:
                smallest_failure = size
        return best
