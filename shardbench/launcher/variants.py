"""Predictions that differ only in their GPU, links or allocator are traced once, and that recording is replayed."""

from shardbench.schema.events import Replay
from shardbench.schema.job import Job, Variant
from shardbench.schema.record import Launch, Rank, Reading
from shardbench.schema.values import is_function_reference

# Each replay takes a little time in the process that traced, so beyond this many another core does better.
MAX_VARIANTS = 15
_NOT_TRACED = {*Variant.model_fields, "given", "tokens", "price"}


def sharing_key(job: Job) -> str | None:
    """Jobs with the same key can share a recording."""
    # Liger and the user's own code may ask about the GPU, and run differently for it.
    if job.mode_info.is_measured or job.kernels != "torch" or is_function_reference(job.model) or job.script:
        return None
    return job.model_dump_json(exclude=_NOT_TRACED)


def variant_of(job: Job) -> Variant:
    return Variant(**{name: getattr(job, name) for name in Variant.model_fields})


def _on_other_gpu(traced: dict[str, Reading], replayed: dict[str, Reading]) -> dict[str, Reading]:
    """The host's memory is the same whatever the GPU."""
    return {
        phase: replayed[phase].model_copy(update={"host_peak_bytes": reading.host_peak_bytes})
        for phase, reading in traced.items()
    }


def _replayed_rank(rank: Rank, replay: Replay) -> Rank:
    steps = [
        step.model_copy(update={"phases": _on_other_gpu(step.phases, phases)})
        for step, phases in zip(rank.steps, replay.steps, strict=True)
    ]
    changes = {
        "setup": _on_other_gpu(rank.setup, replay.setup),
        "steps": steps,
        "fit": replay.fit,
        "step_time": replay.step_time,
        "effective": rank.effective | {"allocator": replay.allocator},
    }
    return Rank.model_validate(dict(rank) | changes)


def take_replays(launch: Launch, count: int) -> list[Launch | None]:
    """The launch of each variant, or None for one that must be traced by itself."""
    replays = (launch.ranks[0].model_extra or {}).pop("replays", None) if launch.ranks else None
    if launch.status != "ok" or not replays:
        return [None] * count
    launches: list[Launch | None] = []
    for replay in replays:
        if replay is None:
            launches.append(None)
        else:
            rank = _replayed_rank(launch.ranks[0], Replay.model_validate(replay))
            launches.append(launch.model_copy(update={"ranks": [rank], "notes": list(launch.notes), "seconds": 0.0}))
    return launches
