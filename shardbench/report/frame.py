"""The one tidy table: a row per case. Every other output starts from these rows."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from shardbench.analysis import metrics, stats
from shardbench.hardware import gpus
from shardbench.schema.record import ROLES, Case, Run

if TYPE_CHECKING:
    import pandas

Row = dict[str, Any]


def _utilisation(run: Run, case: Case, tokens_per_second: float | None) -> float | None:
    """MFU. An emulated step has no communication in it, so its figure would flatter."""
    flops, devices = case.job.facts.get("flops_per_token"), run.environment.devices
    if not (flops and tokens_per_second and devices) or case.mode != "gpu" or case.job.precision == "fp32":
        return None
    card = gpus.find_card(devices[0].name)
    return flops * tokens_per_second / (case.ranks * card.tflops * 1e12) if card else None


def row(run: Run, case: Case) -> Row:
    times = metrics.launch_times(case)
    seconds, interval = fmean(times) if times else None, stats.mean_interval(times)
    tokens_per_second = metrics.tokens_per_step(case) / seconds if seconds else None
    completed = metrics.completed(case)
    losses = (metrics.losses(completed[0]) if completed else []) or [None]
    traced, parts = metrics.anatomy(case), metrics.components(case)
    checkpoints = [rank.checkpoint for rank in metrics.trusted_ranks(case) if rank.checkpoint]
    values = {
        "case": case.name,
        "backend": case.backend,
        "mode": case.mode,
        "ranks": case.ranks,
        "status": case.status,
        "reason": case.reason,
        "parameters": case.job.facts.get("parameters"),
        "peak_allocated_bytes": metrics.training_peak(case),
        "peak_reserved_bytes": metrics.training_peak(case, "peak_reserved_bytes"),
        "setup_peak_bytes": metrics.setup_peak(case),
        "host_peak_bytes": metrics.host_peak(case),
        "step_seconds": seconds,
        "tokens_per_second": tokens_per_second,
        "first_loss": losses[0],
        "final_loss": losses[-1],
        "step_seconds_low": interval and interval.low,
        "step_seconds_high": interval and interval.high,
        "mfu": _utilisation(run, case, tokens_per_second),
        "first_grad_norm": metrics.gradient_norm(completed[0]) if completed and losses[0] is not None else None,
        "device_used_bytes": metrics.training_peak(case, "device_used_bytes"),
        "allocator_retries": metrics.training_peak(case, "allocator_retries"),
        "skipped_steps": metrics.skipped_steps(case),
        "setup_seconds": metrics.phase_seconds(case, "build", "shard"),
        "save_seconds": metrics.phase_seconds(case, "save"),
        "load_seconds": metrics.phase_seconds(case, "load"),
        "checkpoint_bytes": max((saved.bytes for saved in checkpoints), default=None),
        "checkpoint_peak_bytes": max(filter(None, map(metrics.phase_peaks(case).get, ("save", "load"))), default=None)
        if checkpoints
        else None,
        "checkpoint_host_peak_bytes": metrics.host_peak(case, metrics.checkpoint_readings) if checkpoints else None,
        "fit": fit.verdict if (fit := metrics.fit(case)) and metrics.trusted(case) else None,
        "collectives": traced and sum(totals.count for totals in traced.collectives.values()),
        "collective_bytes": traced and sum(totals.bytes for totals in traced.collectives.values()),
        **{f"{role}_bytes": parts.get(role, 0) if parts else None for role in ROLES},
        "launches": len(completed),
        "sharded": case.ranks > 1 and case.backend != "ddp" and case.settings.get("stage") != 0,
        "tuning": case.job.tuning,
        "scenario": run.scenario,
    }
    return values | {key: value for key, value in case.varied.items() if key not in values}


def rows(run: Run) -> list[Row]:
    return [row(run, case) for case in run.cases]


def columns(table: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(key for values in table for key in values))


def dataframe(table: Sequence[Row]) -> "pandas.DataFrame":
    import pandas

    return pandas.DataFrame(table, columns=columns(table))
