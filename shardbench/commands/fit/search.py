"""Search one backend's settings for the cheapest that fits. It proposes candidates and never runs one itself."""

import itertools
from collections.abc import Generator
from typing import Any, NamedTuple

from shardbench.analysis import metrics
from shardbench.backends.limits import why_unsupported
from shardbench.backends.registry import BACKENDS
from shardbench.hardware import capacity
from shardbench.schema.job import Job
from shardbench.schema.record import Case
from shardbench.units import GIB

OFFLOADS = ("none", "optimizer", "all")
# What a rank's interpreter and CUDA libraries take on the host, which a prediction does not see. An allowance.
HOST_BYTES_PER_RANK = 2 * GIB
_LEAN_SUB_GROUP = 10**8
MAX_BATCH = 4096


class Candidate(NamedTuple):
    backend: str
    stage: int
    offload: str
    checkpointing: bool
    batch_size: int
    grad_accum: int
    lean_buckets: bool = False

    def cost(self) -> tuple[int, ...]:
        """Offload is slowest, then recomputation, then each further pass of the weights through the network."""
        passes = (3 if self.stage == 3 else 2) * self.grad_accum
        return OFFLOADS.index(self.offload), self.checkpointing, passes, self.grad_accum, self.lean_buckets, -self.stage

    def settings(self, job: Job) -> dict[str, Any]:
        chosen: dict[str, Any] = {"stage": self.stage} if BACKENDS[self.backend].stages else {}
        chosen |= {"offload": self.offload, "activation_checkpointing": self.checkpointing}
        chosen |= {"batch_size": self.batch_size, "grad_accum": self.grad_accum}
        if self.lean_buckets:
            zero = {"reduce_bucket_size": max(1, job.facts.hidden_size**2 // 4)}
            if self.stage == 3:
                tenth = job.facts.trainable_parameters // job.ranks // 10 + 1
                zero |= {
                    "sub_group_size": min(_LEAN_SUB_GROUP, tenth),
                    "stage3_max_live_parameters": job.facts.block_parameters // 2,
                }
            chosen["deepspeed"] = {"zero_optimization": zero}
        return chosen

    def saves_at_least_as_much_as(self, other: "Candidate") -> bool:
        # Accumulating keeps gradients alive through forward, so it is not comparable with not accumulating.
        return (
            (self.backend, self.grad_accum > 1, self.offload) == (other.backend, other.grad_accum > 1, other.offload)
            and self.stage >= other.stage
            and self.checkpointing >= other.checkpointing
            and self.batch_size <= other.batch_size
            and self.lean_buckets >= other.lean_buckets
        )


def space(job: Job, backend: str) -> list[Candidate]:
    """Every supported candidate that keeps the job's rows per step, cheapest first."""
    rows = job.batch_size * job.grad_accum
    sizes = [size for size in range(1, min(rows, MAX_BATCH) + 1) if rows % size == 0 and rows // size <= MAX_BATCH]
    axes = (BACKENDS[backend].stages or (0,), OFFLOADS, (False, True), sizes, (False, True))
    found = []
    for stage, offload, checkpointing, size, lean in itertools.product(*axes):
        kernel = job.optimizer_kernel if backend == "ds" or job.optimizer_kernel != "deepspeed" else "fused"
        changes = {"backend": backend, "stage": stage, "offload": offload, "optimizer_kernel": kernel}
        if (not lean or (backend == "ds" and stage)) and not why_unsupported(job.model_copy(update=changes)):
            found.append(Candidate(backend, stage, offload, checkpointing, size, rows // size, lean))
    return sorted(found, key=Candidate.cost)


class Knowledge:
    """What the predictions so far rule out. The searches of all backends share it."""

    def __init__(self, job: Job, host_memory: int) -> None:
        assert job.gpu_memory
        self.job, self.host_memory = job, host_memory
        self.room = capacity.allocator_capacity(job)
        self.tried: dict[Candidate, Case] = {}
        # With and without checkpointing: the least that a row was seen to keep for backward.
        self._row_bytes: dict[bool, float] = {}

    def host_need(self, case: Case) -> int:
        return (metrics.host_peak(case) or 0) + self.job.node_size * HOST_BYTES_PER_RANK

    def fits(self, case: Case, or_tightly: bool = False) -> bool:
        fit = metrics.fit(case)
        is_safe = fit is None or fit.verdict == "fits" or or_tightly
        return (
            case.status == "ok"
            and is_safe
            and (case.settings["offload"] == "none" or self.host_need(case) <= self.host_memory)
        )

    def learn(self, candidate: Candidate, case: Case) -> None:
        self.tried[candidate] = case
        if traced := metrics.anatomy(case):
            kept = traced.moments["after_forward"]
            per_row = (kept.get("activations", 0) + kept.get("logits", 0)) / candidate.batch_size
            self._row_bytes[candidate.checkpointing] = min(
                per_row, self._row_bytes.get(candidate.checkpointing, per_row)
            )

    def _state_bytes(self, candidate: Candidate) -> tuple[float, float]:
        """Lower bounds on what stays on a rank's GPU, and on its node's host, between steps."""
        job, facts = self.job, self.job.facts
        master, compute = (2 if dtype != "float32" else 4 for dtype in (job.master_dtype, job.compute_dtype))
        moments = 2 * master * facts.trainable_parameters * (job.optimizer == "adamw")
        weights = master * facts.trainable_parameters + (facts.parameters - facts.trainable_parameters) * (
            0.5 if job.quantize != "none" else compute
        )
        shards = job.ranks // job.replicas if candidate.stage else 1
        if candidate.offload == "all":
            return 0, (weights + moments) / shards * job.node_size
        keeps_whole_weights = candidate.stage < 3 and candidate.backend in ("ds", "fairscale")
        whole = weights * compute / master if keeps_whole_weights and job.quantize == "none" and not job.lora else 0
        if candidate.offload == "optimizer":
            return whole, moments / shards * job.node_size
        return max(whole, weights / shards) + moments / shards, 0

    def rules_out(self, candidate: Candidate) -> bool:
        device, host = self._state_bytes(candidate)
        # A little of what was seen does not grow with the batch.
        activations = 0.9 * self._row_bytes.get(candidate.checkpointing, 0) * candidate.batch_size
        if device + activations > self.room or host > self.host_memory:
            return True
        failed = (other for other, case in self.tried.items() if case.status == "oom_device")
        return any(other.saves_at_least_as_much_as(candidate) for other in failed)


# A search yields each candidate that it wants predicted, and finds the outcome in `Knowledge.tried` when resumed.
Search = Generator[Candidate, None, Any]


def cheapest(known: Knowledge, candidates: list[Candidate], wanted: int = 1) -> Search:
    """The first `wanted` that fit with room to spare; failing that, the first that fits tightly."""
    found: list[Candidate] = []
    for candidate in candidates:
        if len(found) < wanted and (candidate in known.tried or not known.rules_out(candidate)):
            yield candidate
            found += [candidate] * known.fits(known.tried[candidate])
            if known.tried[candidate].status == "crashed":
                break
    return (
        found
        or [each for each in candidates if each in known.tried and known.fits(known.tried[each], or_tightly=True)][:1]
    )


def largest_batch(known: Knowledge, start: Candidate) -> Search:
    """The largest micro-batch that fits with the start's other settings. Memory is close to linear in it."""
    fits, fails, best = start.batch_size, MAX_BATCH + 1, start
    while fails - fits > 1:
        case = known.tried[best]
        traced, peak = metrics.anatomy(case), metrics.training_peak(case) or 0
        assert traced
        growing = max(
            sum(traced.moments[moment].get(role, 0) for role in ("activations", "logits"))
            for moment in ("peak", "after_forward")
        )
        spare = known.room * (1 - capacity.TIGHT_MARGIN) - peak
        guess = fits + max(1, int(0.9 * spare / max(1, growing / fits)))
        size = guess if guess < fails and fails > MAX_BATCH else min(guess, (fits + fails) // 2)
        trial = start._replace(batch_size=size, grad_accum=1)
        yield trial
        if known.fits(known.tried[trial]):
            fits, best = size, trial
        else:
            fails = size
    return best
