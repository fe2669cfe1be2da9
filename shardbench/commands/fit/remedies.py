"""What to say when a backend has no setup that fits."""

from collections.abc import Sequence

from shardbench.backends.limits import why_unsupported
from shardbench.backends.registry import BACKENDS
from shardbench.commands.fit.bounds import least_state_bytes
from shardbench.commands.fit.candidate import CHECKPOINTING, Candidate
from shardbench.commands.fit.predictor import Predictor, eager_job
from shardbench.commands.fit.search import Search, Trial, has_no_verdict
from shardbench.commands.fit.space import Space
from shardbench.errors import UserError
from shardbench.hardware.capacity import allocator_capacity, outside_allocator
from shardbench.report import notes
from shardbench.units import format_bytes

_MAX_RANKS = 1024
_MIN_LENGTH = 16


def why_no_verdict(search: Search) -> str | None:
    """Why the search could not tell whether anything fits, if it could not."""
    space = search.spaces[0]
    if not search.tried and not any(each.is_supported(plain) for each in search.spaces for plain in _plain(each)):
        return why_unsupported(space.job) or "No setup is supported with the keys that were given."
    for trial, case in search.tried.items():
        if has_no_verdict(case) and not trial.candidate.levers() and trial.space in search.spaces:
            return case.reason or " ".join(["A prediction gave no verdict.", *notes.of_case(case)])
    return None


def _plain(space: Space) -> list[Candidate]:
    return [candidate for candidate in space.candidates if not candidate.levers()]


def _is_worth_trying(trial: Trial, key: str, value: int) -> bool:
    try:
        job = trial.space.job_for(trial.candidate, "predicted", **{key: value})
    except UserError:
        # The case cannot be laid out on that many ranks.
        return False
    state, gradients, _ = least_state_bytes(job, trial.candidate)
    return state + gradients <= allocator_capacity(job)


def _nearest_that_fits(predictor: Predictor, trial: Trial, key: str, values: list[int]) -> int | None:
    """`values` need ever less memory. The last goes first, because if that fails then all of them do."""
    remaining = [value for value in values if _is_worth_trying(trial, key, value)]
    found = None
    while remaining:
        index = len(remaining) - 1 if found is None else len(remaining) // 2
        [case] = predictor.predict([eager_job(trial, **{key: remaining[index]})])
        if case.status == "ok" and not has_no_verdict(case):
            found = remaining[index]
            remaining = remaining[:index]
        else:
            remaining = remaining[index + 1 :]
    return found


def _frugality(trial: Trial) -> tuple[int, ...]:
    space, candidate = trial
    # FSDP1 is the quickest to trace at any number of ranks.
    is_quick = BACKENDS[space.job.backend].fsdp_version == 1
    return candidate.stage, CHECKPOINTING.index(candidate.checkpointing), -candidate.batch_size, is_quick


def remedies(predictor: Predictor, searches: Sequence[Search]) -> list[str]:
    """More GPUs, or a shorter length, at which the most frugal setup without offload would fit."""
    trials = [
        Trial(space, candidate)
        for search in searches
        for space in search.spaces
        for candidate in _plain(space)
        if candidate.offload == "none"
    ]
    trials.sort(key=_frugality, reverse=True)
    if not (trial := next((trial for trial in trials if trial.space.is_supported(trial.candidate)), None)):
        return []
    job = trial.space.job_for(trial.candidate)
    if (overhead := outside_allocator(job)) >= (job.gpu_memory or 0):
        return [f"CUDA and NCCL are allowed {format_bytes(overhead)} before any tensor. Give a larger --gpu-memory."]
    more_ranks = [job.ranks << shift for shift in range(1, 11) if job.ranks << shift <= _MAX_RANKS]
    shorter_lengths = [job.seq_len >> shift for shift in range(1, 24) if job.seq_len >> shift >= _MIN_LENGTH]
    found = []
    if ranks := _nearest_that_fits(predictor, trial, "ranks", more_ranks):
        found.append(f"It would fit on {ranks} GPUs.")
    if length := _nearest_that_fits(predictor, trial, "seq_len", shorter_lengths):
        found.append(f"It would fit at seq_len={length}.")
    return found or [
        f"Neither {_MAX_RANKS} GPUs nor a shorter length would fit alone; try both, LoRA, or more host memory."
    ]
