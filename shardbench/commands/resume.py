"""`shardbench resume`: finish an interrupted run."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from shardbench.analysis import snapshots
from shardbench.backends.limits import why_unsupported
from shardbench.commands.run import PathLike, check_limits, import_plotting, load_and_plot
from shardbench.errors import UserError
from shardbench.hardware import host
from shardbench.launcher import launch, preflight, recording
from shardbench.launcher.fork_server import ForkServer
from shardbench.launcher.local import launcher_for
from shardbench.launcher.progress import Display
from shardbench.planning import stored_jobs
from shardbench.result import Result, load
from shardbench.schema import store
from shardbench.schema.job import Job
from shardbench.schema.record import METHOD, Environment, Run
from shardbench.schema.values import is_function_reference


def _jobs_to_resume(run: Run, trust_code: bool) -> list[Job]:
    if any(rank.node for case in run.cases for found in case.launches for rank in found.ranks):
        raise UserError("That run used several nodes, and cannot be resumed on one. Run its missing cases afresh.")
    jobs = [stored_jobs.job_of(case) for case in run.cases]
    if len({job.mode for job in jobs}) > 1:
        raise UserError("That result mixes modes, which no run does, so it is damaged. Run the scenario again.")
    for job in jobs:
        if keys := stored_jobs.redacted_keys(job):
            raise UserError(
                f"The result does not hold {keys[0]}, which was redacted as a secret, so its cases cannot be run from "
                "it. Run the scenario again. A model function that reads its secret from the environment can resume."
            )
        if not trust_code and (action := stored_jobs.what_needs_trust(job)):
            raise UserError(f"Resuming that result would {action}. If you trust the result, add --trust-code.")
    return jobs


def _conditions(environment: Environment, method: int) -> dict[str, object]:
    gpu_names = [device.name for device in environment.devices]
    return {
        **environment.packages,
        **environment.variables,
        "cpu": environment.cpu,
        "GPUs": gpu_names,
        "method": method,
    }


def _has_newer_files(job: Job, since: datetime) -> bool:
    if not isinstance(job.model, str):
        return False
    source = Path(job.model.rpartition(":")[0] if is_function_reference(job.model) else job.model)
    if not source.is_absolute():
        return False
    return any(file.is_file() and file.stat().st_mtime > since.timestamp() for file in (source, *source.glob("*")))


def _require_same_conditions(server: ForkServer, run: Run, jobs: Sequence[Job]) -> None:
    """New launches must be comparable with the old ones."""
    now = host.describe(host.used_devices(server.devices(), jobs))
    if changed := snapshots.changes(_conditions(run.environment, run.method), _conditions(now, METHOD)):
        raise UserError(
            f"Since that run began, {'; '.join(changed)}. Its launches would not be comparable, so run it afresh."
        )
    try:
        started = datetime.fromisoformat(run.started)
    except ValueError:
        raise UserError("The result is damaged at started. Restore it, or run the scenario again.") from None
    if jobs[0].script:
        for script in filter(None, (job.script for job in jobs)):
            for file in map(Path, filter(None, (script.path, script.config))):
                if not file.is_file() or file.stat().st_mtime > started.timestamp():
                    raise UserError(f"{file} has changed or is gone since that run began. Run it afresh.")
        return
    for job, facts in zip(jobs, preflight.describe_models(server, jobs).facts, strict=True):
        if facts.parameters != job.facts.parameters or _has_newer_files(job, started):
            raise UserError(f"The model {job.facts.name} has changed since that run began. Run it afresh.")


def resume(
    result: PathLike,
    *,
    trust_code: bool = False,
    timeout: float | None = None,
    quiet: bool = False,
    server: ForkServer | None = None,
) -> Result:
    """Finish an interrupted run in its own folder, without repeating the launches that it has.

    A result that names code to run, such as a model function, is resumed only with `trust_code`.
    """
    display = Display(quiet)
    earlier = load(result)
    check_limits(earlier.record.repeats, timeout)
    if earlier.record.finished:
        display.notice("That run has finished already.")
        return earlier
    with store.locked(earlier.path):
        # Another process may have added launches before it gave up the lock.
        record = load(result).record
        jobs = _jobs_to_resume(record, trust_code)
        with launcher_for(server) as launcher, display.running():
            import_plotting()
            _require_same_conditions(launcher.server, record, jobs)
            launch.preload(launcher, jobs[0].mode, [job for job in jobs if not why_unsupported(job)])
            recording.run_and_save(launcher, record, jobs, earlier.path, display, timeout)
    return load_and_plot(earlier.path)
