"""`shardbench fit`: the fastest setup that fits, by prediction first and by measurement where there are GPUs."""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from shardbench.analysis import metrics
from shardbench.commands import api, export
from shardbench.commands.fit import search
from shardbench.commands.fit.recommendation import Recommendation, Setup
from shardbench.commands.fit.search import Candidate, Knowledge, Search
from shardbench.documents import merge
from shardbench.errors import UserError
from shardbench.hardware.capacity import can_stand_in, outside_allocator
from shardbench.launcher import preflight
from shardbench.launcher.fork_server import ForkServer
from shardbench.launcher.progress import Display
from shardbench.planning import catalog, expansion
from shardbench.result import load
from shardbench.schema import store
from shardbench.schema.job import Job
from shardbench.schema.modes import Mode
from shardbench.schema.record import Case, Run
from shardbench.units import GIB, format_bytes, parse_bytes, plural

ASSUMED_HOST_BYTES_PER_GPU = 32 * GIB
_MEASURED_PER_BACKEND = 3
_MAX_RANKS = 1024


class Explorer:
    """Runs candidates as variations of the starting setup."""

    def __init__(
        self, server: ForkServer, entry: catalog.Entry, start: expansion.Draft, job: Job, display: Display
    ) -> None:
        self._server, self._entry, self._display, self.job = server, entry, display, job
        self._given = start.scenario.model_dump(exclude_unset=True) | {"ranks": job.ranks}
        self._given |= {"batch_size": job.batch_size, "grad_accum": job.grad_accum, "gpu_memory": job.gpu_memory}
        self.predictions = 0

    def variant(self, candidate: Candidate, **changes: Any) -> expansion.Variant:
        # A file's buckets are searched over; its optimizer and schedule are part of the maths, and stay.
        raw = {key: value for key, value in self.job.deepspeed.items() if key != "zero_optimization"}
        kept = {key: value for key, value in self._given.items() if key not in ("fsdp", "wrap", "init")}
        if candidate.backend != "ds" and kept.get("optimizer_kernel") == "deepspeed":
            del kept["optimizer_kernel"]
        settings = kept | {"backends": [candidate.backend], "tuning": "matched", "deepspeed": raw}
        return expansion.Variant(candidate.backend, merge(settings, candidate.settings(self.job) | changes))

    def start(self, backend: str) -> expansion.Variant:
        return expansion.Variant("start", self._given | {"backends": [backend]})

    def run(
        self, variants: Sequence[expansion.Variant], mode: Mode = "predicted", repeats: int = 1, out: Path | None = None
    ) -> Run:
        drafts = expansion.expand(
            {}, {}, {}, [variant._replace(name=f"{variant.name} {at}") for at, variant in enumerate(variants, 1)]
        )
        self.predictions += len(drafts) * (mode == "predicted")
        self._display.update(0, f"{mode}: {', '.join(variant.name or '' for variant in variants)}")
        with tempfile.TemporaryDirectory(prefix="shardbench-") as scratch:
            folder = api.execute(
                self._server, self._entry, drafts, mode, None, repeats, out or Path(scratch), Display(quiet=True)
            )
            return store.load(folder)

    def drive(self, known: Knowledge, searches: Sequence[Search]) -> list[Any]:
        """Advance the searches together, so that their predictions run side by side. Returns their answers."""
        answers: dict[int, Any] = {}
        while len(answers) < len(searches):
            wanted = []
            for number, each in enumerate(searches):
                try:
                    while number not in answers and (candidate := next(each)) in known.tried:
                        pass
                    wanted += [candidate] * (number not in answers)
                except StopIteration as end:
                    answers[number] = end.value
            # Memory is the same from the second micro-batch on, and tracing more only takes longer.
            variants = [self.variant(candidate, grad_accum=min(candidate.grad_accum, 2)) for candidate in wanted]
            for candidate, case in zip(wanted, self.run(variants).cases if wanted else (), strict=True):
                known.learn(candidate, case)
        return [answers[number] for number in range(len(searches))]


def _host_memory(asked: str | int | None, job: Job, has_gpus: bool) -> tuple[int, list[str]]:
    if asked is not None:
        return parse_bytes(asked), []
    size = psutil.virtual_memory().total if has_gpus else job.node_size * ASSUMED_HOST_BYTES_PER_GPU
    origin = "as on this machine" if has_gpus else "an assumption"
    return size, [f"Offload is held to {format_bytes(size)} a node, {origin}; --host-memory changes that."]


def _remedies(explorer: Explorer, spaces: Sequence[list[Candidate]], host_memory: int) -> list[str]:
    """More GPUs, or a shorter length, at which the most frugal setup without offload would fit."""
    job = explorer.job
    if (overhead := outside_allocator(job)) >= (job.gpu_memory or 0):
        return [f"CUDA and NCCL are allowed {format_bytes(overhead)} before any tensor. Give a larger --gpu-memory."]
    frugal = [candidate for space in spaces for candidate in space if candidate.offload == "none"]
    if not frugal:
        return []
    leanest = max(
        frugal,
        key=lambda each: (each.stage, each.checkpointing, -each.batch_size, each.backend == "fsdp", each.lean_buckets),
    )
    ranks = [job.ranks << shift for shift in range(1, 11) if job.ranks << shift <= _MAX_RANKS]
    lengths = [job.seq_len >> shift for shift in range(1, 24) if job.seq_len >> shift >= 16]
    remedies = []
    for key, values, sentence in (
        ("ranks", ranks, "It would fit on {} GPUs."),
        ("seq_len", lengths, "It would fit at seq_len={}."),
    ):
        found, hopeful = (
            None,
            [
                value
                for value in values
                if not Knowledge(job.model_copy(update={key: value}), host_memory).rules_out(leanest)
            ],
        )
        # The far end goes first: if that fails, so does everything.
        while hopeful:
            at = len(hopeful) - 1 if found is None else len(hopeful) // 2
            [case] = explorer.run(
                [explorer.variant(leanest, grad_accum=min(leanest.grad_accum, 2), **{key: hopeful[at]})]
            ).cases
            found, hopeful = (hopeful[at], hopeful[:at]) if case.status == "ok" else (found, hopeful[at + 1 :])
        remedies += [sentence.format(found)] if found else []
    return remedies or [
        f"Neither {_MAX_RANKS} GPUs nor a shorter length would fit alone; try both, LoRA, or more host memory."
    ]


def _collective_bytes(case: Case) -> int:
    traced = metrics.anatomy(case)
    return (
        sum(totals.bytes * (2 if name == "all_reduce" else 1) for name, totals in traced.collectives.items())
        if traced
        else 0
    )


def _speed(case: Case) -> float:
    times = metrics.launch_times(case)
    return metrics.tokens_per_step(case) * len(times) / sum(times) if times else 0


def _untimed_cost(candidate: Candidate, case: Case) -> tuple[Any, ...]:
    # Padding makes the same traffic differ by a few bytes, which should not decide.
    traffic = float(f"{_collective_bytes(case):.2g}")
    # fairscale loses a tie, as accelerate and Trainer cannot run it.
    return candidate.cost()[:2], traffic, candidate.backend == "fairscale", metrics.training_peak(case)


def _through_trainer(explorer: Explorer, winner: Candidate) -> list[str]:
    """The exported launch command uses Trainer, whose FSDP keeps other tensors than a plain loop does."""
    if winner.backend not in ("fsdp", "fsdp2") or explorer.job.driver != "native":
        return []
    [case] = explorer.run([explorer.variant(winner, driver="trainer", grad_accum=min(winner.grad_accum, 2))]).cases
    if not (fit := metrics.fit(case)):
        return [f"Through Trainer the winner ends {case.status}: {case.reason}"]
    return [f"Through Trainer, the winner is predicted at {format_bytes(metrics.training_peak(case))}: {fit.verdict}."]


def _rank(found: list[tuple[Candidate, Case]], is_timed: bool) -> list[tuple[Candidate, Case]]:
    """The best of each backend, best first."""
    if is_timed:
        found = sorted(found, key=lambda pair: -_speed(pair[1]))
    else:
        found = sorted(found, key=lambda pair: _untimed_cost(*pair))
    best: dict[str, tuple[Candidate, Case]] = {}
    for pair in found:
        best.setdefault(pair[0].backend, pair)
    return list(best.values())


def _search(explorer: Explorer, backends: Sequence[str], host_memory: int, gpus: int, out: Path) -> Recommendation:
    job = explorer.job
    known, is_timed = Knowledge(job, host_memory), gpus >= job.ranks
    spaces = [search.space(job, backend) for backend in backends]
    shortlists = explorer.drive(
        known, [search.cheapest(known, space, _MEASURED_PER_BACKEND if is_timed else 1) for space in spaces]
    )
    shortlist = [candidate for found in shortlists for candidate in found]
    largest = explorer.drive(known, [search.largest_batch(known, found[0]) for found in shortlists if found])
    # What is shown comes from the candidates' own settings, and from a GPU where there is one.
    mode: Mode = "gpu" if is_timed else "emulated" if gpus else "predicted"
    finalists = list(dict.fromkeys(shortlist + largest * is_timed))
    pending = [each for each in finalists if gpus or each.grad_accum > 2]
    run = explorer.run(
        [explorer.start(job.backend), *map(explorer.variant, pending)],
        mode,
        3 if is_timed else 1,
        out / "measured" if gpus else None,
    )
    cases = known.tried | dict(zip(pending, run.cases[1:], strict=True))
    ranked = _rank([(each, cases[each]) for each in shortlist if cases[each].status == "ok"], is_timed)
    biggest = {each.backend: each for each in largest}
    setups = [
        Setup(
            candidate.settings(job),
            biggest[candidate.backend].batch_size,
            biggest[candidate.backend].batch_size == search.MAX_BATCH,
            _speed(cases[biggest[candidate.backend]]) or None,
            known.room,
        )
        for candidate, _ in ranked
    ]
    notes = [
        f"{backend}: {failed.reason}" if failed else f"{backend}: nothing fits."
        for backend in backends
        if backend not in [candidate.backend for candidate, _ in ranked]
        for failed in [
            next(
                (
                    case
                    for each, case in cases.items()
                    if each.backend == backend and case.status not in ("ok", "oom_device")
                ),
                None,
            )
        ]
    ]
    notes += _through_trainer(explorer, ranked[0][0]) if ranked else _remedies(explorer, spaces, host_memory)
    notes.append(f"{plural(explorer.predictions, 'prediction')} covered {plural(sum(map(len, spaces)), 'setup')}.")
    start = run.cases[0].model_copy(update={"name": "start"})
    shown = [case.model_copy(update={"name": case.backend}) for _, case in ranked] or [start]
    store.save(run.model_copy(update={"id": out.name, "cases": shown}), out)
    return Recommendation(load(out), setups, start, is_timed, notes)


def fit(
    scenario: api.PathLike,
    gpu_memory: str | int,
    *,
    host_memory: str | int | None = None,
    config: api.PathLike | None = None,
    out: api.PathLike = "results",
    quiet: bool = False,
    server: ForkServer | None = None,
    **settings: Any,
) -> Recommendation:
    """Find each backend's best setup at the scenario's precision, length and global batch, and export the winner."""
    display, entry, limit = Display(quiet), catalog.find(scenario), parse_bytes(gpu_memory)
    _ = host_memory is None or parse_bytes(host_memory)
    drafts = api.draft_cases(entry, settings, {}, config or ())
    backends = [
        name
        for name in dict.fromkeys(draft.backend for draft in api.draft_cases(entry, settings, {}, ()))
        if name != "device-map"
    ]
    if not backends:
        raise UserError("fit searches the data-parallel backends. Name some with --backends.")
    with contextlib.nullcontext(server) if server else ForkServer() as server, display.running():
        [job] = preflight.jobs(server, drafts[:1], "predicted", limit, Path(out), Display(quiet=True))
        gpus = sum(can_stand_in(device["memory_bytes"], job) for device in preflight.devices(server))
        host, notes = _host_memory(host_memory, job, gpus >= job.ranks)
        folder = store.new_folder(Path(out), f"fit-{entry.name}")
        try:
            answer = _search(Explorer(server, entry, drafts[0], job, display), backends, host, gpus, folder)
        except KeyboardInterrupt:
            with contextlib.suppress(OSError):
                folder.rmdir()
            raise KeyboardInterrupt from None  # its partial result was a search step, and is gone
    if answer.setups:
        [command] = export.write_cases(answer.result.record.cases[:1], folder / "winner")
        notes.append(f"The winner is in {folder / 'winner'}. Launch it with: {command}")
    answer.notes.extend(notes)
    return answer
