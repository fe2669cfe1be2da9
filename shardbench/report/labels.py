"""The words that say what a figure is. Every table, plot and export takes them from here."""

from shardbench.analysis import fairness, metrics
from shardbench.schema.record import Case, Run
from shardbench.units import format_bytes, format_count, format_seconds, plural

MEMORY = {
    "gpu": "CUDA memory allocated, measured",
    "emulated": "CUDA memory allocated, measured on one emulated rank",
    "cpu": "live tensor bytes on CPU, not GPU memory",
    "predicted": "CUDA memory allocated, predicted and not measured",
}
TIME = {"gpu": "measured on GPU", "emulated": "emulated, without communication", "cpu": "measured on CPU"}


def mode(run: Run) -> str:
    return "/".join(dict.fromkeys(case.mode for case in run.cases))


def tuning(run: Run) -> str:
    return "/".join(dict.fromkeys(case.job.tuning for case in run.cases))


def device(run: Run) -> str | None:
    if mode(run) == "predicted":
        return None
    return run.environment.devices[0].name if run.environment.devices else run.environment.cpu


def provenance(run: Run) -> str:
    """For example: 'mode gpu (NVIDIA H100), tuning matched'."""
    where = f" ({device(run)})" if device(run) else ""
    return f"mode {mode(run)}{where}, tuning {tuning(run)}"


def _workload_parts(case: Case) -> list[str]:
    job, parameters = case.job, case.job.facts.get("parameters")
    return [
        f"{format_count(parameters)} parameters" if isinstance(parameters, int) else "",
        "one process"
        if case.backend == "device-map"
        else plural(case.ranks, "rank") + " (unsharded)" * (case.ranks == 1),
        job.precision,
        f"{job.batch_size} x {job.seq_len} tokens a rank"
        + (f", accumulated {job.grad_accum}x" if job.grad_accum > 1 else ""),
    ]


def workload(run: Run) -> str:
    """What all cases have in common."""
    parts = zip(*map(_workload_parts, run.cases), strict=True)
    shared = ", ".join(values[0] for values in parts if values[0] and len(set(values)) == 1)
    return f"{run.scenario}: {shared}" if shared else run.scenario


def _case_notes(case: Case) -> list[str]:
    facts, settings = metrics.effective(case), case.settings
    notes = case.notes + [note for launch in case.launches for note in launch.notes]
    notes += [note for launch in case.launches for rank in launch.ranks for note in rank.notes]
    if not metrics.trusted(case):
        return notes
    for number, peak in enumerate(metrics.device_peaks(case)):
        limit, placed = case.job.max_memory.get(str(number)), facts.get("placed_bytes", {}).get(str(number), 0)
        notes.append(
            f"GPU {number}: limit {format_bytes(limit)}, weights {format_bytes(placed)}, "
            f"training peak {format_bytes(peak)}."
        )
    if facts.get("optimizer_maths_changed"):
        notes.append(
            "Flat shards hide each matrix from Adafactor, so it keeps a full second moment and updates differently."
        )
    if facts.get("zero_init") is False and facts.get("stage") == 3:
        notes.append(f"zero.Init did not engage, because {facts.get('why_no_zero_init')}.")
    if saved := next((rank.checkpoint for rank in metrics.trusted_ranks(case)), None):
        times = [format_seconds(metrics.phase_seconds(case, phase)) for phase in ("save", "load")]
        notes.append(
            f"A {settings.get('checkpoint')} checkpoint of {format_bytes(saved.bytes)}: "
            f"saved in {times[0]}, loaded in {times[1]}, and verified."
        )
    if case.ranks == 1 and case.backend != "device-map":
        notes.append("Unsharded: one rank shows overhead and offload, and nothing about sharding.")
    if facts.get("no_sync"):
        notes.append("Accumulates under no_sync, its only correct way here, which keeps full gradients on every rank.")
    if case.mode == "cpu" and settings.get("offload", "none") != "none":
        notes.append("On CPU ranks, offloaded tensors stay in the count; --mode predicted shows what offload saves.")
    if case.backend == "ds" and settings.get("wrap", "block") != "block":
        notes.append("wrap does not apply: DeepSpeed shards tensor by tensor.")
    if skipped := metrics.skipped_steps(case):
        notes.append(f"{plural(skipped, 'step')} overflowed; skipped steps are not timed.")
    if metrics.training_peak(case, "allocator_retries"):
        notes.append("The allocator ran full and flushed its cache, which slows steps.")
    if case.mode != "cpu" and metrics.is_unsteady(case):
        notes.append("Step times stall or drift within launches; try more warmup and steps.")
    return notes


def notes(run: Run) -> list[str]:
    """Each failure and each caveat once, after the cases that it concerns."""
    concerned: dict[str, list[str]] = {}
    for case in run.cases:
        failure = [f"{case.status}. {case.reason}"] if case.status != "ok" else []
        for note in dict.fromkeys(failure + _case_notes(case)):
            concerned.setdefault(note, []).append(case.name)
    lines = [
        note if len(names) == len(run.cases) > 1 else f"{', '.join(names)}: {note}" for note, names in concerned.items()
    ]
    groups = fairness.peers(run.cases)
    if alone := [name for name, group in groups.items() if not group]:
        lines.append(f"No other case does the same maths as {', '.join(alone)}, so those losses are not cross-checked.")
    if len(alone) < len(groups):
        lines.append("Checked: settings read back as asked; cases with the same maths agree on losses and gradients.")
    if not run.finished:
        lines.append("This run did not finish.")
    return lines
