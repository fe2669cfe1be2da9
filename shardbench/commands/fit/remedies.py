"""What to say when a backend has no setup that fits."""

from collections.abc import Sequence

from shardbench.backends.limits import why_unsupported
from shardbench.backends.registry import BACKENDS
from shardbench.commands.fit.predictor import Predictor, shortened_job
from shardbench.commands.fit.search import Search, has_no_verdict
from shardbench.commands.fit.space import Candidate
from shardbench.errors import UserError
from shardbench.hardware.capacity import outside_allocator
from shardbench.report import notes
from shardbench.units import format_bytes

_MAX_RANKS = 1024
_MIN_LENGTH = 16


def why_no_verdict(search: Search) -> str | None:
    """Why the search could not tell whether anything fits, if it could not."""
    if not search.space.candidates:
        return why_unsupported(search.space.job) or "No setup is supported with the keys that were given."
    for case in search.tried.values():
        if has_no_verdict(case):
            return case.reason or " ".join(["A prediction gave no verdict.", *notes.of_case(case)])
    return None


def _is_worth_trying(search: Search, candidate: Candidate, key: str, value: int) -> bool:
    try:
        return not search.cannot_hold_state(candidate, **{key: value})
    except UserError:
        # The case cannot be laid out on that many ranks.
        return False


def _nearest_that_fits(
    predictor: Predictor, search: Search, candidate: Candidate, key: str, values: list[int]
) -> int | None:
    """`values` need ever less memory. The last goes first, because if that fails then all of them do."""
    remaining = [value for value in values if _is_worth_trying(search, candidate, key, value)]
    found = None
    while remaining:
        index = len(remaining) - 1 if found is None else len(remaining) // 2
        [case] = predictor.predict([shortened_job(search.space, candidate, **{key: remaining[index]})])
        if search.fits(case, or_tightly=True):
            found = remaining[index]
            remaining = remaining[:index]
        else:
            remaining = remaining[index + 1 :]
    return found


def _frugality(pair: tuple[Search, Candidate]) -> tuple[int, ...]:
    search, candidate = pair
    # FSDP1 is the quickest to trace at any number of ranks.
    is_quick = BACKENDS[search.space.job.backend].fsdp_version == 1
    return candidate.stage, candidate.checkpointing, -candidate.batch_size, is_quick, candidate.small_buckets


def remedies(predictor: Predictor, searches: Sequence[Search]) -> list[str]:
    """More GPUs, or a shorter length, at which the most frugal setup without offload would fit."""
    pairs = [(search, each) for search in searches for each in search.space.candidates if each.offload == "none"]
    if not pairs:
        return []
    search, candidate = max(pairs, key=_frugality)
    job = search.space.job_for(candidate)
    if (overhead := outside_allocator(job)) >= (job.gpu_memory or 0):
        return [f"CUDA and NCCL are allowed {format_bytes(overhead)} before any tensor. Give a larger --gpu-memory."]
    more_ranks = [job.ranks << shift for shift in range(1, 11) if job.ranks << shift <= _MAX_RANKS]
    shorter_lengths = [job.seq_len >> shift for shift in range(1, 24) if job.seq_len >> shift >= _MIN_LENGTH]
    found = []
    if ranks := _nearest_that_fits(predictor, search, candidate, "ranks", more_ranks):
        found.append(f"It would fit on {ranks} GPUs.")
    if length := _nearest_that_fits(predictor, search, candidate, "seq_len", shorter_lengths):
        found.append(f"It would fit at seq_len={length}.")
    return found or [
        f"Neither {_MAX_RANKS} GPUs nor a shorter length would fit alone; try both, LoRA, or more host memory."
    ]
