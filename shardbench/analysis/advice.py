"""Causes of high memory that recorded facts can show, each with the change that removes it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardbench.analysis import metrics
from shardbench.documents import flatten, merge, show
from shardbench.schema.record import Case
from shardbench.units import GIB, MIB, format_bytes


class Advice(NamedTuple):
    topic: str
    cause: str
    # Keywords for `shardbench.run`.
    change: dict[str, Any]

    def flags(self) -> str:
        own = {"ranks": "--ranks", "backends": "--backends", "gpu_memory": "--gpu-memory"}
        return " ".join(
            f"{own[key]} {value}" if key in own else f"--set {key}={show(value)}"
            for key, value in flatten(self.change).items()
        )

    def __str__(self) -> str:
        return f"{self.cause}; try `{self.flags()}`." if self.change else f"{self.cause}."


class Evidence(NamedTuple):
    case: Case
    settings: dict[str, Any]
    facts: dict[str, Any]
    peak: int
    parts: dict[str, int]

    def share(self, *roles: str) -> float:
        return sum(self.parts.get(role, 0) for role in roles) / self.peak

    def size(self, *roles: str) -> str:
        return format_bytes(sum(self.parts.get(role, 0) for role in roles))

    def after_forward(self, role: str) -> int:
        traced = metrics.anatomy(self.case)
        return traced.moments.get("after_forward", {}).get(role, 0) if traced else 0


def _zero(**keys: int) -> dict[str, Any]:
    return {"deepspeed": {"zero_optimization": keys}}


def _one_rank(seen: Evidence) -> Advice | None:
    if seen.case.ranks > 1 or seen.case.backend in ("ddp", "device-map"):
        return None
    return Advice("one rank", f"{seen.case.name} ran on one rank, so nothing is sharded", {"ranks": 8})


def _device_map(seen: Evidence) -> Advice | None:
    limits = seen.case.job.max_memory
    if not any(peak > limits.get(str(number), peak) for number, peak in enumerate(metrics.device_peaks(seen.case))):
        return None
    return Advice(
        "device map",
        f"max_memory counts weights only, so gradients and activations take {seen.case.name} past it",
        {},
    )


def _huge_unit(seen: Evidence) -> Advice | None:
    share = seen.facts.get("largest_unit_share", 0)
    if seen.case.backend == "ds" or share < 0.5 or seen.settings.get("wrap") == "block":
        return None
    how_much = "the whole model" if share > 0.995 else f"{share:.0%} of the model"
    held = seen.after_forward("gathered")
    gathering = f"{format_bytes(held)} stays gathered" if held > 0.01 * seen.peak else "all that is gathered at once"
    cause = f"{seen.case.name} keeps {how_much} in one unit, so {gathering} and its gradient is built at full size"
    return Advice("one huge unit", cause, {"wrap": "block"})


def _deepspeed_bucket(seen: Evidence) -> Advice | None:
    bucket, fitting = seen.facts.get("reduce_bucket_size") or 0, seen.case.job.facts.get("hidden_size", 0) ** 2
    size = bucket * (4 if seen.case.job.precision == "fp32" else 2)
    if not fitting or bucket < 4 * fitting or size < 0.05 * seen.peak:
        return None
    cause = f"{seen.case.name} allocates all of a {format_bytes(size)} reduce bucket, far more than this model needs"
    return Advice("DeepSpeed bucket", cause, _zero(reduce_bucket_size=fitting))


def _deepspeed_retention(seen: Evidence) -> Advice | None:
    two_blocks, held = 2 * seen.case.job.facts.get("block_parameters", 0), seen.after_forward("gathered")
    is_loose = seen.facts.get("max_reuse_distance") or seen.facts.get("max_live_parameters", 0) > 2 * two_blocks
    if not is_loose or not two_blocks or held < 0.1 * seen.peak or seen.case.ranks == 1:
        return None
    cause = f"{seen.case.name} still holds {format_bytes(held)} of gathered weights after forward, for reuse"
    return Advice(
        "DeepSpeed retention", cause, _zero(stage3_max_reuse_distance=0, stage3_max_live_parameters=two_blocks)
    )


def _setup_peak(seen: Evidence) -> Advice | None:
    setup = metrics.setup_peak(seen.case) or 0
    if setup <= seen.peak:
        return None
    cause = (
        f"{seen.case.name} peaks at {format_bytes(setup)} in set-up, above the {format_bytes(seen.peak)} of training"
    )
    if seen.settings.get("init") == "eager":
        return Advice("set-up peak", f"{cause}, because each rank builds the whole model first", {"init": "deferred"})
    return Advice("set-up peak", f"{cause}, so set-up decides whether it fits", {})


def _smaller_micro_batch(seen: Evidence) -> dict[str, Any]:
    batch = seen.case.job.batch_size
    factor = next((divisor for divisor in range(2, min(batch, 64) + 1) if batch % divisor == 0), batch)
    return {"batch_size": batch // factor, "grad_accum": seen.case.job.grad_accum * factor} if batch > 1 else {}


def _logits(seen: Evidence) -> Advice | None:
    if seen.share("logits") < 0.3:
        return None
    cause = (
        f"Logits and their gradients are {seen.size('logits')} ({seen.share('logits'):.0%}) of the peak of "
        f"{seen.case.name}, and neither sharding nor checkpointing shrinks them"
    )
    return Advice("logits", cause, _smaller_micro_batch(seen) or {"seq_len": max(2, seen.case.job.seq_len // 2)})


def _activations(seen: Evidence) -> Advice | None:
    if seen.share("activations") < 0.3:
        return None
    cause = (
        f"Activations are {seen.size('activations')} ({seen.share('activations'):.0%}) of the peak of "
        f"{seen.case.name}, and sharding does not shrink them"
    )
    return Advice(
        "activations",
        cause,
        _smaller_micro_batch(seen) if seen.facts.get("recomputation") else {"activation_checkpointing": True},
    )


def _optimizer_temporaries(seen: Evidence) -> Advice | None:
    if seen.share("temporaries") < 0.08:
        return None
    cause = f"{seen.case.name} peaks in the optimizer's step, with {seen.size('temporaries')} of temporaries"
    if seen.facts.get("optimizer_kernel") == "foreach":
        return Advice(
            "optimizer temporaries", f"{cause} that a fused kernel does without", {"optimizer_kernel": "fused"}
        )
    if seen.case.backend == "ds" and seen.facts.get("stage") == 3:
        tenth = max(1, seen.case.job.facts.get("trainable_parameters", 0) // seen.case.ranks // 10)
        return Advice(
            "optimizer temporaries",
            f"{cause}, as it casts a whole sub-group's gradient to fp32",
            _zero(sub_group_size=tenth),
        )
    return Advice("optimizer temporaries", cause, {})


def _replicated_state(seen: Evidence) -> Advice | None:
    state = ("parameters", "gradients", "optimizer")
    stage = seen.facts.get("stage", 3)
    if seen.case.ranks == 1 or seen.case.backend == "device-map" or stage == 3 or seen.share(*state) < 0.5:
        return None
    if seen.case.backend in ("fsdp", "fsdp2") and stage == 2:
        return None  # their stage 2 shards all three between steps
    cause = f"{seen.case.name} keeps whole weights on every rank, and so {seen.size(*state)} of model state"
    return Advice("replicated state", cause, {"backends": "fsdp2"} if seen.case.backend == "ddp" else {"stage": 3})


def _fragmentation(seen: Evidence) -> Advice | None:
    spare = (metrics.training_peak(seen.case, "peak_reserved_bytes") or 0) - seen.peak
    if spare < max(0.25 * seen.peak, 256 * MIB) or seen.settings.get("gpu_memory"):
        return None
    cause = (
        f"{seen.case.name} reserves {format_bytes(spare)} more than it allocates, which nvidia-smi counts too. That is "
        "fragmentation and cache, and a smaller GPU makes the allocator give the cache back"
    )
    return Advice("fragmentation", cause, {"gpu_memory": f"{(seen.peak + spare / 2) / GIB + 1.5:.1f}GiB"})


_RULES: tuple[Callable[[Evidence], Advice | None], ...] = (
    _one_rank,
    _device_map,
    _huge_unit,
    _deepspeed_bucket,
    _deepspeed_retention,
    _replicated_state,
    _setup_peak,
    _logits,
    _activations,
    _optimizer_temporaries,
    _fragmentation,
)


def _is_refuted(advice: Advice, seen: Evidence, other: Case) -> bool:
    """Whether the other case made just this change, and gained nothing."""
    change = {"backend" if key == "backends" else key: value for key, value in advice.change.items()}
    if not change or advice.topic in ("set-up peak", "fragmentation") or other.status == "interrupted":
        return False
    return other.settings == merge(seen.settings, change) and (metrics.training_peak(other) or seen.peak) >= seen.peak


def advise(case: Case, others: Sequence[Case] = ()) -> list[Advice]:
    if not (peak := metrics.training_peak(case)):
        return []
    seen = Evidence(case, case.settings, metrics.effective(case), peak, metrics.components(case))
    found = [advice for rule in _RULES if (advice := rule(seen))]
    return [advice for advice in found if not any(_is_refuted(advice, seen, other) for other in others)]
