"""Results in the formats that other dashboards read."""

import json
import statistics
from collections.abc import Sequence
from typing import Any

from shardbench import __version__
from shardbench.analysis import metrics
from shardbench.errors import UserError
from shardbench.report import labels
from shardbench.report.rows import case_row, run_rows
from shardbench.schema.record import Case, Run
from shardbench.units import MIB


def _name(run: Run, case: Case) -> str:
    """With the mode in it, because these tools compare whatever shares a name."""
    return f"{run.scenario} {case.name} ({case.mode}, {case.job.tuning})"


def github_benchmark(runs: Sequence[Run]) -> str:
    """For github-action-benchmark's customSmallerIsBetter."""
    entries = []
    for run in runs:
        extra = f"{labels.workload(run)}\n{labels.provenance(run)}"
        for case, row in zip(run.cases, run_rows(run), strict=True):
            if peak := row["peak_allocated_bytes"]:
                entries.append(
                    {"name": f"{_name(run, case)} peak memory", "unit": "MiB", "value": peak / MIB, "extra": extra}
                )
            if seconds := row["step_seconds"]:
                spread = {"range": f"± {(high - seconds) * 1e3:.3g}"} if (high := row["step_seconds_high"]) else {}
                entries.append(
                    {"name": f"{_name(run, case)} step time", "unit": "ms", "value": seconds * 1e3, "extra": extra}
                    | spread
                )
    if not entries:
        raise UserError("No case has figures to export. `shardbench report RESULT` shows why.")
    return json.dumps(entries, indent=2)


def _statistics(times: list[float]) -> dict[str, Any]:
    mean = statistics.fmean(times)
    deviation = statistics.stdev(times) if len(times) > 1 else 0.0
    q1, median, q3 = statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
    inside = [time for time in times if q1 - 1.5 * (q3 - q1) <= time <= q3 + 1.5 * (q3 - q1)]
    far = sum(abs(time - mean) > deviation for time in times)
    outside = len(times) - len(inside)
    return {
        "min": min(times),
        "max": max(times),
        "mean": mean,
        "stddev": deviation,
        "rounds": len(times),
        "median": median,
        "iqr": q3 - q1,
        "q1": q1,
        "q3": q3,
        "iqr_outliers": outside,
        "stddev_outliers": far,
        "outliers": f"{far};{outside}",
        "ld15iqr": min(inside),
        "hd15iqr": max(inside),
        "ops": 1 / mean,
        "total": sum(times),
        "data": times,
        "iterations": 1,
    }


def pytest_benchmark(runs: Sequence[Run]) -> str:
    """A round is one launch's step time. Memory goes in extra_info."""
    benchmarks = [
        {
            "group": f"{run.scenario} ({case.mode})",
            "name": _name(run, case),
            "fullname": f"shardbench::{_name(run, case)}",
            "params": None,
            "param": None,
            "extra_info": case_row(run, case),
            "options": {},
            "stats": _statistics(times),
        }
        for run in runs
        for case in run.cases
        if (times := metrics.launch_times(case))
    ]
    if not benchmarks:
        raise UserError("pytest-benchmark's format holds times, and no case has any. Try --format github-benchmark.")
    latest = runs[-1]
    document = {
        "machine_info": {"cpu": {"brand_raw": latest.environment.cpu}, "shardbench": latest.environment.model_dump()},
        "commit_info": {"id": latest.source.commit or "unversioned", "dirty": bool(latest.source.dirty)},
        "benchmarks": benchmarks,
        "datetime": latest.started,
        "version": f"shardbench {__version__}",
    }
    return json.dumps(document, indent=2)
