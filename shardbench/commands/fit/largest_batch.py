"""Find the largest micro-batch that fits with a setup's other settings. Memory is close to linear in it."""

from collections.abc import Generator

from shardbench.analysis import metrics
from shardbench.commands.fit.search import Search, Trial
from shardbench.commands.fit.space import MAX_BATCH
from shardbench.hardware import capacity
from shardbench.schema.record import Case


def _with_batch(trial: Trial, size: int) -> Trial:
    return Trial(trial.space, trial.candidate._replace(batch_size=size, grad_accum=1))


def _bytes_of_rows(case: Case) -> int:
    traced = metrics.breakdown(case)
    assert traced
    return max(
        traced.moments[moment].get("activations", 0) + traced.moments[moment].get("logits", 0)
        for moment in ("peak", "after_forward")
    )


def _largest(search: Search, start: Trial) -> Generator[Trial, None, Trial]:
    best = start
    smallest_failure = MAX_BATCH + 1
    usable_bytes = start.room() * (1 - capacity.TIGHT_MARGIN)
    # What each row added on the way to the best. The peak is the highest of several lines, so the next adds no less.
    least_growth = 0.0
    while smallest_failure - (best_size := best.candidate.batch_size) > 1:
        peak = metrics.training_peak(search.tried[best]) or 0
        if peak + least_growth > usable_bytes:
            break
        growth = max(1, least_growth, _bytes_of_rows(search.tried[best]) / best_size)
        size = best_size + max(1, int(0.9 * (usable_bytes - peak) / growth))
        if size >= smallest_failure or smallest_failure <= MAX_BATCH:
            size = min(size, (best_size + smallest_failure) // 2)
        trial = _with_batch(start, size)
        yield trial
        if search.fits(search.tried[trial]):
            best = trial
            least_growth = ((metrics.training_peak(search.tried[trial]) or 0) - peak) / (size - best_size)
        else:
            smallest_failure = size
    return best


def fastest_and_largest(
    search: Search, wanted: int, runs_triton: bool
) -> Generator[Trial, None, tuple[list[Trial], Trial | None]]:
    found = yield from search.fastest(wanted, runs_triton)
    if not found:
        return [], None
    return found, (yield from _largest(search, found[0]))
