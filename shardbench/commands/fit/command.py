"""`shardbench fit`: the fastest setup that fits, by prediction first and by measurement where there are GPUs."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardbench.analysis import timing
from shardbench.commands.fit import files, finalists, hardware, question, remedies, scope, stopped
from shardbench.commands.fit.estimates import Estimates
from shardbench.commands.fit.finalists import Finalist
from shardbench.commands.fit.largest_batch import fastest_and_largest
from shardbench.commands.fit.predictor import Predictor
from shardbench.commands.fit.question import Question
from shardbench.commands.fit.recommendation import HardwareRecommendation, Recommendation, Setup
from shardbench.commands.fit.search import ASSUMED_HOST_BYTES_PER_GPU, HostMemory, Search
from shardbench.commands.fit.space import MAX_BATCH
from shardbench.commands.run import PathLike
from shardbench.hardware import host
from shardbench.hardware.gpus import NULL_GPU
from shardbench.launcher import recording
from shardbench.launcher.fork_server import ForkServer
from shardbench.launcher.local import launcher_for
from shardbench.launcher.progress import Display
from shardbench.launcher.protocol import Launcher
from shardbench.planning import catalog, modes
from shardbench.report import notes, step_time
from shardbench.result import Result, load
from shardbench.schema import store
from shardbench.schema.modes import MODES, Mode
from shardbench.schema.record import Case
from shardbench.units import format_bytes, parse_memory_size

_MEASURED_PER_SEARCH = 3


class _Context(NamedTuple):
    asked: Question
    launcher: Launcher
    predictor: Predictor
    display: Display
    mode: Mode
    host: HostMemory
    folder: Path


def _final_mode(launcher: Launcher, asked: Question) -> Mode:
    visible = launcher.server.devices()
    if asked.compares_hardware or not visible:
        return "predicted"
    mode, _ = modes.on_gpus([asked.start.draft], visible)
    return mode


def _host_memory(given: int | None, mode: Mode) -> tuple[HostMemory, list[str]]:
    if given is not None:
        return HostMemory(given, is_given=True), []
    memory = HostMemory()
    amount = f"an assumed {format_bytes(ASSUMED_HOST_BYTES_PER_GPU)} of host memory for each GPU"
    if MODES[mode].runs_every_rank:
        memory = HostMemory(host.usable_memory())
        amount = f"this machine's {format_bytes(memory.node_bytes)}"
    return memory, [f"Offload is held to {amount}; --host-memory changes that."]


def _scope_notes(context: _Context, searches: Sequence[Search], is_stopped: bool = False) -> list[str]:
    return scope.describe(searches, context.predictor.count, is_stopped) + context.asked.notes


def _save(context: _Context, cases: Mapping[Finalist, Case], start_case: Case | None, finished: bool = True) -> Result:
    """The result that fit stores: the finalists in order, or the starting setup if nothing fits."""
    start = context.asked.start
    drafts = [space.draft_for(candidate) for _, (space, candidate) in cases] or [start.draft]
    jobs = [finalist.job(context.mode) for finalist in cases] or [start.job]
    shown = list(cases.values()) or ([start_case] if start_case else context.predictor.predict([start.job]))
    repeats = max(1, len(shown[0].launches))
    run = recording.new_run(context.launcher, context.asked.name, drafts, jobs, repeats, context.folder.name)
    for number, (outcome, described, job) in enumerate(zip(shown, run.cases, jobs, strict=True)):
        name = described.name
        if context.asked.compares_hardware:
            name += f" on {job.ranks} x {hardware.gpu_label(job)}"
        run.cases[number] = outcome.model_copy(update={"name": name, "notes": described.notes})
    run.finished = finished
    store.save(run, context.folder)
    return load(context.folder)


def _why_nothing(context: _Context, searches: Sequence[Search], reasons: Mapping[Search, str | None]) -> list[str]:
    """Remedies are looked for on the largest cluster that was searched."""
    undecided = [search for search in searches if not reasons[search]]
    most_ranks = max((search.spaces[0].ranks for search in undecided), default=0)
    largest = [search for search in undecided if search.spaces[0].ranks == most_ranks]
    first_gpu = [search for search in largest if search.spaces[0].job.gpu == largest[0].spaces[0].job.gpu]
    return remedies.remedies(context.predictor, first_gpu)


def _best_of_each_backend(context: _Context) -> Recommendation:
    predictor = context.predictor
    start = context.asked.start
    estimates = Estimates()
    searches = [Search([space], estimates, context.host) for space in context.asked.spaces_by_gpu[0]]
    is_timed = MODES[context.mode].runs_every_rank
    wanted = _MEASURED_PER_SEARCH if is_timed else 1
    # A null GPU gives Triton's kernels no values, so it could not confirm a setup that uses Liger.
    runs_triton = not MODES[context.mode].uses_gpu or context.launcher.server.devices()[0].name != NULL_GPU
    if not MODES[context.mode].is_measured:
        predictor.side_job = start.job
    answers = predictor.drive({search: fastest_and_largest(search, wanted, runs_triton) for search in searches})
    shortlists = {search: found for search, (found, _) in answers.items()}
    largest = {search: trial for search, (_, trial) in answers.items() if trial}
    shortlist = [Finalist(search, trial) for search, found in shortlists.items() for trial in found]
    if not MODES[context.mode].is_measured:
        start_case = predictor.side_case or predictor.predict([start.job])[0]
        cases = {finalist: finalist.searched_case() for finalist in shortlist}
    else:
        also_timed = [Finalist(*pair) for pair in largest.items()] if is_timed else []
        measured = list(dict.fromkeys(shortlist + also_timed))
        folder = context.folder / "measured"
        start_case, cases = finalists.measure(context.launcher, start, measured, context.mode, folder, context.display)
    ranked = finalists.best_of_each_search({each: cases[each] for each in shortlist})

    setups = []
    for search, trial in ranked:
        largest_size = largest[search].candidate.batch_size
        at_largest = cases.get(Finalist(search, largest[search]))
        if not MODES[context.mode].is_measured:
            at_largest = search.tried[largest[search]] if largest[search] != trial else at_largest
        setups.append(
            Setup(
                settings=trial.space.settings(trial.candidate),
                room=trial.room(),
                largest_batch=largest_size,
                is_batch_capped=largest_size == MAX_BATCH,
                tokens_per_second_at_largest_batch=timing.tokens_per_second(at_largest) if at_largest else None,
            )
        )
    losers = [search for search in searches if search not in {finalist.search for finalist in ranked}]
    reasons = {search: remedies.why_no_verdict(search) for search in losers}
    for finalist in shortlist:
        if finalist.search in losers and cases[finalist].status != "oom_device":
            reasons[finalist.search] = cases[finalist].reason
    lines = [f"{search.spaces[0].draft.name}: {reason or 'nothing fits.'}" for search, reason in reasons.items()]
    if not ranked:
        lines += _why_nothing(context, losers, reasons)
    result = _save(context, {finalist: cases[finalist] for finalist in ranked}, start_case)
    case_notes = notes.of_cases(result.record.cases) if ranked else result.record.cases[0].notes
    lines = case_notes + lines + _scope_notes(context, searches)
    return Recommendation(result, setups, start_case, not all(reasons.values()), lines)


def _with_roles(cases: dict[Finalist, Case]) -> tuple[dict[Finalist, Case], list[Setup]]:
    """The cases with the one to recommend first, and their setups."""
    if not cases:
        return {}, []
    roles = hardware.roles(cases)
    winner = next(iter(roles.values()))
    cases = {winner: cases[winner]} | cases
    setups = [
        Setup(
            settings=trial.space.settings(trial.candidate),
            room=trial.room(),
            roles=tuple(role for role, finalist in roles.items() if finalist.trial == trial),
        )
        for _, trial in cases
    ]
    return cases, setups


def _best_hardware(context: _Context) -> Recommendation:
    asked = context.asked
    found, searches = hardware.search_hardware(context.predictor, asked.spaces_by_gpu, asked.any_ranks, context.host)
    cases = {finalist: finalist.searched_case() for finalist in found}
    cases, setups = _with_roles(cases)
    reasons = {search: remedies.why_no_verdict(search) for search in searches if search not in dict(cases.keys())}
    lines = hardware.describe_failures(reasons, list(cases), asked.start.rows)
    if not cases:
        lines += _why_nothing(context, searches, reasons)
    result = _save(context, cases, None)
    shown = result.record.cases
    # The notes of every row would bury the answer, and `explain` has them.
    named = [case for case, setup in zip(shown, setups, strict=False) if setup.roles]
    case_notes = notes.of_cases(named, notes.of_job) + step_time.links_by_gpu(shown) if cases else shown[0].notes
    lines = case_notes + lines + _scope_notes(context, searches)
    return HardwareRecommendation(result, setups, None, bool(cases) or not all(reasons.values()), lines)


def _best_so_far(context: _Context) -> Recommendation | None:
    """The answer of a `fit` that was stopped, if it has learnt anything. It launches nothing more."""
    searches = context.predictor.searches
    compares_hardware = context.asked.compares_hardware
    cases = {finalist: finalist.searched_case() for finalist in stopped.best_so_far(searches)}
    if compares_hardware:
        cases, setups = _with_roles(cases)
    else:
        cases = {finalist: cases[finalist] for finalist in finalists.best_of_each_search(cases)}
        setups = [Setup(trial.space.settings(trial.candidate), trial.room()) for _, trial in cases]
    start_case = context.predictor.side_case
    others = [] if start_case else stopped.last_trials(searches)
    kept = cases or {finalist: finalist.searched_case() for finalist in stopped.leanest_overflows(searches) or others}
    if not (kept or start_case):
        return None
    result = _save(context._replace(mode="predicted"), kept, start_case, finished=False)
    lines = notes.of_cases(result.record.cases, notes.of_job)
    undecided = [search for search in searches if search not in dict(cases.keys())]
    lines += [stopped.describe_undecided(search, compares_hardware) for search in undecided]
    if (context.folder / "measured").exists():
        lines.append(f"These figures are predicted. What was measured before the stop is in {context.folder}/measured.")
    kind = HardwareRecommendation if compares_hardware else Recommendation
    return kind(result, setups, start_case, False, lines + _scope_notes(context, searches, is_stopped=True))


def fit(
    scenario: PathLike,
    gpu_memory: str | int | None = None,
    *,
    host_memory: str | int | None = None,
    config: PathLike | None = None,
    out: PathLike = "results",
    quiet: bool = False,
    server: ForkServer | None = None,
    **settings: Any,
) -> Recommendation:
    """Find the best setups at the scenario's precision, length and global batch, and export the winner.

    Other keywords are scenario keys. `gpu` may name several GPUs, and `ranks` may be "auto".
    Ctrl-C saves the best setups so far, and raises a KeyboardInterrupt that has them as its `answer`.
    """
    display = Display(quiet)
    entry = catalog.find(scenario)
    if gpu_memory is not None:
        settings["gpu_memory"] = gpu_memory
    drafts = question.drafts_of(entry, settings, config)
    given_host_memory = None if host_memory is None else parse_memory_size(host_memory)
    with launcher_for(server) as launcher, display.running():
        asked = question.resolve(launcher, entry, drafts)
        mode = _final_mode(launcher, asked)
        host_limit, host_notes = _host_memory(given_host_memory, mode)
        folder = store.new_folder(Path(out), f"fit-{entry.name}")
        context = _Context(asked, launcher, Predictor(launcher, display), display, mode, host_limit, folder)
        try:
            answer = _best_hardware(context) if asked.compares_hardware else _best_of_each_backend(context)
        except KeyboardInterrupt:
            if not (so_far := _best_so_far(context)):
                with contextlib.suppress(OSError):
                    folder.rmdir()
                raise
            answer = so_far
    answer.notes.extend(host_notes)
    try:
        files.write(answer, folder)
    except KeyboardInterrupt:
        answer.notes.append("fit was stopped while it wrote its files, so some may be missing.")
        raise stopped.FitInterrupted(folder, answer) from None
    if answer.is_stopped:
        raise stopped.FitInterrupted(folder, answer)
    return answer
