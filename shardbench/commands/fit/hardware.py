"""The GPUs and the numbers of them that `fit` compares, and which of those are the fewest, fastest and cheapest."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardbench.analysis import timing
from shardbench.commands.fit.estimates import Estimates
from shardbench.commands.fit.finalists import Finalist
from shardbench.commands.fit.predictor import Predictor
from shardbench.commands.fit.search import HostMemory, Search
from shardbench.commands.fit.space import MAX_BATCH, Space
from shardbench.errors import UserError
from shardbench.planning.resolve import ASSUMED_RANKS_PER_NODE
from shardbench.schema.job import Job
from shardbench.schema.record import Case
from shardbench.schema.values import as_word
from shardbench.units import format_bytes, join

MAX_RANKS = 1024
CHEAPEST = "cheapest"
FASTEST = "fastest"
FEWEST = "fewest GPUs"


def gpu_label(job: Job) -> str:
    """Where only a size was given, the job's GPU is a stand-in whose name would mislead."""
    assert job.gpu
    return job.gpu.name if job.predicts_time else format_bytes(job.gpu_memory)


def is_auto(ranks: Any) -> bool:
    return as_word(ranks) == "auto"


def _rentable_counts(space: Space) -> list[int]:
    """Powers of two within a node, and then nodes in powers of two."""
    node_size = space.draft.scenario.ranks_per_node or ASSUMED_RANKS_PER_NODE
    within_node = [1 << shift for shift in range(node_size.bit_length())]
    nodes = [node_size << shift for shift in range(MAX_RANKS.bit_length())]
    return sorted({count for count in (*within_node, *nodes, space.ranks) if count <= max(MAX_RANKS, space.ranks)})


def _on_ranks(spaces: Sequence[Space], ranks: int) -> list[Space]:
    found = []
    for space in spaces:
        try:
            if (moved := space.on_ranks(ranks)).job.mesh.ranks == ranks:
                found.append(moved)
        except UserError:
            # Its groups of ranks do not divide that many.
            continue
    return found


def search_hardware(
    predictor: Predictor, spaces_by_gpu: Sequence[Sequence[Space]], any_ranks: bool, host: HostMemory
) -> tuple[list[Finalist], list[Search]]:
    """The best setup for each GPU and number of them on which one fits, and every search that was made."""
    estimates = Estimates()
    finalists: list[Finalist] = []
    searches: list[Search] = []

    def search(options: Sequence[Sequence[Space]]) -> None:
        new = [Search(spaces, estimates, host) for spaces in options if spaces]
        searches.extend(new)
        for each, found in predictor.drive({each: each.fastest() for each in new}).items():
            finalists.extend(Finalist(each, trial) for trial in found)

    if not any_ranks:
        search(spaces_by_gpu)
        return finalists, searches
    first = spaces_by_gpu[0][0]
    counts = _rentable_counts(first)
    # Ranks that share a batch each count its rows.
    rows = first.rows * first.job.mesh.ranks_per_batch
    same_rows = [count for count in counts if rows % count == 0 and rows // count <= MAX_BATCH]
    # The most GPUs go first. Something soon fits there, and shows the other searches which backends are worth a trial.
    for some_counts in (same_rows[-1:], same_rows[:-1]):
        search([_on_ranks(spaces, count) for spaces in spaces_by_gpu for count in some_counts])

    def unserved() -> list[Sequence[Space]]:
        served = [finalist.trial.space.job.gpu for finalist in finalists]
        return [spaces for spaces in spaces_by_gpu if spaces[0].job.gpu not in served]

    # More ranks than rows are tried only for a GPU on which nothing else fits. They share rows if they can, and
    # otherwise make a larger global batch.
    for count in (count for count in counts if count > rows):
        search([[split for space in spaces for split in space.splits(count)] for spaces in unserved()])
        search([_on_ranks(spaces, count) for spaces in unserved()])
    gpus = [spaces[0].job.gpu for spaces in spaces_by_gpu]
    searches.sort(key=lambda each: (gpus.index(each.spaces[0].job.gpu), each.spaces[0].ranks))
    finalists.sort(key=lambda finalist: searches.index(finalist.search))
    return finalists, searches


def roles(cases: Mapping[Finalist, Case]) -> dict[str, Finalist]:
    """The first is the one to recommend."""

    def rate(finalist: Finalist) -> float:
        """In rows a second, which needs no token budget."""
        step = timing.of_case(cases[finalist])
        return finalist.trial.space.rows / (step.seconds if step else finalist.search.seconds[finalist.trial])

    def cost(finalist: Finalist) -> float:
        return (cases[finalist].job.price or 1) * cases[finalist].ranks / rate(finalist)

    found = {FEWEST: min(cases, key=lambda finalist: (cases[finalist].ranks, cost(finalist)))}
    # Whether more GPUs are faster depends on the card, so without its rates none is called the fastest.
    if all(map(timing.of_case, cases.values())):
        found = {FASTEST: max(cases, key=rate)} | found
    if all(timing.budget(case).cost for case in cases.values()):
        return {CHEAPEST: min(cases, key=cost)} | found
    return found


def describe_failures(reasons: Mapping[Search, str | None], found: Sequence[Finalist], rows: int) -> list[str]:
    """`reasons` has each search that found nothing, with why it could not tell, if it could not."""
    counts: dict[tuple[str, str], list[str]] = {}
    for search, reason in reasons.items():
        job = search.spaces[0].job
        counts.setdefault((gpu_label(job), reason or "nothing fits."), []).append(str(job.ranks))
    lines = [f"{join(ranks)} x {name}: {reason}" for (name, reason), ranks in counts.items()]
    for _, (space, _) in found:
        if space.rows != rows:
            lines.append(
                f"{space.ranks} x {gpu_label(space.job)} needs a larger global batch, of {space.rows} rows in place "
                f"of {rows}, which changes the training maths."
            )
    return lines
