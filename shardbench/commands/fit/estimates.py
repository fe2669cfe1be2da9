"""Rough, hopeful figures for candidates that have not been traced. They only decide what is traced next."""

from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

from shardbench.advice.estimate import Estimator
from shardbench.advice.model_state import state_of
from shardbench.analysis import metrics
from shardbench.commands.fit import bounds, split_estimates
from shardbench.commands.fit.candidate import Candidate
from shardbench.commands.fit.space import Space
from shardbench.commands.fit.step_times import with_rates
from shardbench.hardware.capacity import allocator_capacity
from shardbench.schema.job import Job
from shardbench.schema.record import Case, StepTime
from shardbench.simulation.costs import Costs
from shardbench.simulation.step_time import costs_for
from shardbench.simulation.trace import Collective, Copy, HostOp, Kernel

# A little of what a row was seen to keep does not grow with the batch.
_GROWING_SHARE = 0.9
# Advice's estimates lean high, so only this much of one is taken for certain.
_SURE_SHARE_OF_A_TWIN = 0.99
_SURE_SHARE = 0.95
_SURE_SHARE_ACROSS_STAGES = 0.85
_RECOMPUTATION = {False: 1.0, "selective": 1.1, True: 1.3}
_LIGER_TIME = 0.9
_ACTIVATION_OFFLOAD_TIME = 1.05
# The share of the shorter of computing and transferring that the longer one does not hide.
_EXPOSED_SHARE = 0.15
_ADAM_BYTES_PER_WEIGHT = 28


def _communication_seconds(job: Job, candidate: Candidate, costs: Costs) -> float:
    # Each rank of a tensor-parallel group exchanges its own part of the weights, with ranks of the other groups.
    parts = job.tensor_parallel
    group = max(1, (job.node_size if candidate.shards_within_node else job.ranks // job.replicas) // parts)
    neighbours = max(1, job.node_size // parts)
    itemsize = 4 if job.compute_dtype == "float32" else 2

    def send(parameters: int, name: str = "all_gather", ranks: int = group, local_ranks: int = neighbours) -> float:
        return costs.collective(Collective(name, 0, parameters * itemsize // parts, ranks, min(ranks, local_ranks)))

    trained = job.facts.trainable_parameters
    reductions = candidate.grad_accum if candidate.stage > 1 and not candidate.no_sync else 1
    gathers = 2 * candidate.grad_accum * send(job.facts.parameters) if candidate.stage == 3 else send(trained)
    across_replicas = send(trained // group, "all_reduce", job.ranks // parts // group, 1)
    return gathers + reductions * (send(trained) + across_replicas)


class _Traced(NamedTuple):
    space: Space
    candidate: Candidate
    estimator: Estimator

    def can_speak_for(self, space: Space, candidate: Candidate) -> bool:
        """A trace shows what a lever would save, but not what would come back without one that it has."""
        ours = self.candidate
        return (
            self.space.draft.name == space.draft.name
            # From another number of ranks, the estimate can be a fifth too high.
            and self.space.ranks == space.ranks
            and self.space.job.tensor_parallel == space.job.tensor_parallel
            # What exchanging the rows takes would be missing without it.
            and self.space.job.context_parallel <= space.job.context_parallel
            and candidate.keeps_no_more_of_a_row_than(ours)
            and ours.chunked_loss <= candidate.chunked_loss
        )

    def likeness(self, space: Space, candidate: Candidate) -> tuple[int, ...]:
        fields = ("liger", "checkpointing", "stage", "offload", "chunked_loss")
        alike = [getattr(self.candidate, name) == getattr(candidate, name) for name in fields]
        return *alike, -abs(self.candidate.batch_size - candidate.batch_size), self.space.job.mesh == space.job.mesh

    def sure_share(self, space: Space, candidate: Candidate) -> float:
        """The less that has changed since this trace, the less its estimate can be off."""
        has_other_buckets_at_most = self.candidate._replace(small_buckets=candidate.small_buckets) == candidate
        if has_other_buckets_at_most and self.space.job.mesh == space.job.mesh:
            return _SURE_SHARE_OF_A_TWIN
        return _SURE_SHARE if self.candidate.stage == candidate.stage else _SURE_SHARE_ACROSS_STAGES


class Estimates:
    """What every trace of one `fit` has shown about a row, whatever its backend and its number of ranks."""

    def __init__(self) -> None:
        # The fewest bytes that a row kept for backward, and the most that its logits took beside them.
        self._activation_bytes: dict[Candidate, float] = {}
        self._logits_bytes = 0.0
        # By GPU, the least time that a row's kernels took, without what the candidate's levers added.
        self._row_seconds: dict[str, float] = {}
        self._traced: list[_Traced] = []
        self._likely_bytes: dict[tuple[Space, Candidate, int], float] = {}
        self._state = cache(lambda space, candidate: state_of(space.job_for(candidate)))
        # For each setup on some GPUs, its step time on each backend that has tried it.
        self._backend_seconds: dict[tuple[Any, ...], dict[str, float]] = defaultdict(dict)
        self._costs = cache(lambda space: costs_for(with_rates(space.job)))

    @staticmethod
    def _activation_kind(candidate: Candidate) -> Candidate:
        """Only the fields that decide what a row keeps."""
        kind = Candidate(0, "none", candidate.checkpointing, 1, 1)
        return kind._replace(liger=candidate.liger, activation_offload=candidate.activation_offload)

    @staticmethod
    def _has_full_logits(job: Job, candidate: Candidate) -> bool:
        return job.loss == "standard" and job.kernels == "torch" and not (candidate.chunked_loss or candidate.liger)

    @staticmethod
    def _kernel_factor(candidate: Candidate) -> float:
        factor = _RECOMPUTATION[candidate.checkpointing]
        if candidate.liger:
            factor *= _LIGER_TIME
        return factor * _ACTIVATION_OFFLOAD_TIME if candidate.activation_offload else factor

    def learn(self, space: Space, candidate: Candidate, case: Case, step: StepTime | None) -> None:
        job = space.job
        if traced := metrics.breakdown(case):
            estimator = Estimator(case, space.job_for(candidate), allocator_capacity(job))
            self._traced.append(_Traced(space, candidate, estimator))
            kept = traced.moments["after_forward"].get("activations", 0) / candidate.batch_size
            kept /= split_estimates.activation_share(job, candidate)
            kind = self._activation_kind(candidate)
            self._activation_bytes[kind] = min(kept, self._activation_bytes.get(kind, kept))
            logits = max(traced.moments[moment].get("logits", 0) for moment in ("peak", "after_forward"))
            if self._has_full_logits(job, candidate):
                self._logits_bytes = max(logits * job.context_parallel / candidate.batch_size, self._logits_bytes)
        if step and job.gpu:
            self._backend_seconds[candidate, job.gpu.name, job.mesh][space.draft.name] = step.seconds
            rows = candidate.batch_size * candidate.grad_accum
            seconds = (step.parts.get("compute", 0) + step.parts.get("memory", 0)) / rows
            seconds /= self._kernel_factor(candidate) * split_estimates.time_share(job)
            self._row_seconds[job.gpu.name] = min(seconds, self._row_seconds.get(job.gpu.name, seconds))

    def knows_rows_of(self, candidate: Candidate) -> bool:
        return self._activation_kind(candidate) in self._activation_bytes

    def _least_bytes_of_rows(self, job: Job, candidate: Candidate) -> float:
        row = self._activation_bytes.get(self._activation_kind(candidate))
        if row is None:
            leaner = [
                kept for kind, kept in self._activation_bytes.items() if kind.keeps_no_more_of_a_row_than(candidate)
            ]
            row = max([bounds.least_activation_bytes(job, candidate), *leaner])
        row *= split_estimates.activation_share(job, candidate)
        if self._has_full_logits(job, candidate):
            # AutoTP splits the logits of a tied head.
            row += (self._logits_bytes or bounds.least_logits_bytes(job)) / job.mesh.ranks_per_batch
        return _GROWING_SHARE * row * candidate.batch_size

    def least_bytes(self, job: Job, candidate: Candidate) -> tuple[float, float]:
        """What a rank's GPU, and its node's host, must hold at the least."""
        state, gradients, host = bounds.least_state_bytes(job, candidate)
        rows = self._least_bytes_of_rows(job, candidate)
        return state + (gradients + rows if candidate.grad_accum > 1 else max(gradients, rows)), host

    def likely_bytes(self, space: Space, candidate: Candidate) -> float:
        """What a rank's GPU very likely needs at the least, going by the nearest trace if there is one."""
        able = [traced for traced in self._traced if traced.can_speak_for(space, candidate)]
        if not able:
            # Advice's sums need no trace, and what a row keeps is the same on every backend. The sums for backward
            # are left out, because they can be half as much again as the truth.
            state = self._state(space, candidate)
            at_loss = _SURE_SHARE * state.loss + self._least_bytes_of_rows(space.job, candidate)
            return max(at_loss, _SURE_SHARE_ACROSS_STAGES * state.update)
        nearest = max(able, key=lambda traced: traced.likeness(space, candidate))
        key = (space, candidate, id(nearest))
        if key not in self._likely_bytes:
            share = nearest.sure_share(space, candidate)
            job = space.job_for(candidate)
            if candidate.liger and not nearest.candidate.liger:
                job = job.model_copy(update={"kernels": "torch", "loss": "chunked"})
                share *= _SURE_SHARE_ACROSS_STAGES
            self._likely_bytes[key] = share * nearest.estimator.need(job)
        return self._likely_bytes[key]

    def least_time_ratio(self, name: str, other_name: str, candidate: Candidate) -> float:
        """One backend's step time over another's at the candidate's stage. It is 0 until both ran the same setup."""
        ratios = [
            seconds[name] / seconds[other_name]
            for (tried, *_), seconds in self._backend_seconds.items()
            if (tried.stage, tried.offload) == (candidate.stage, candidate.offload)
            and name in seconds
            and other_name in seconds
        ]
        # A backend that was slower on other GPUs may be less so on these.
        return min(1, *ratios) if ratios else 0

    def seconds(self, space: Space, candidate: Candidate) -> float:
        job = space.job
        assert job.gpu
        costs = self._costs(space)
        row_seconds = self._row_seconds.get(job.gpu.name)
        if row_seconds is None:
            row_seconds, _ = costs.kernel(Kernel("", 0, 0, "matmul", 4 * job.facts.parameters * job.seq_len))
        kernels = row_seconds * candidate.batch_size * candidate.grad_accum * self._kernel_factor(candidate)
        kernels = kernels * split_estimates.time_share(job) + split_estimates.waiting_seconds(job, candidate, costs)
        transfers = _communication_seconds(job, candidate, costs)
        on_host = 0.0
        if candidate.offload != "none":
            on_host = costs.host_op(HostOp("", _ADAM_BYTES_PER_WEIGHT * job.facts.trainable_parameters // job.ranks))
        if candidate.offload == "all":
            transfers += (
                2 * candidate.grad_accum * costs.copy(Copy(0, 2 * job.facts.parameters // job.ranks, "to the GPU"))
            )
        return max(kernels, transfers) + _EXPOSED_SHARE * min(kernels, transfers) + on_host
