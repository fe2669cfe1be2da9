"""From cases on paper to jobs: look at the GPUs and the models, choose the mode, and preload."""

import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from shardbench.analysis import regression
from shardbench.backends.limits import why_unsupported
from shardbench.errors import UserError
from shardbench.hardware import host
from shardbench.launcher import disk, launch
from shardbench.launcher.fork_server import ForkServer
from shardbench.launcher.progress import Display
from shardbench.planning import expansion, modes
from shardbench.planning.resolve import resolve
from shardbench.schema.job import INSPECTED_STEPS, Job, ModelFacts
from shardbench.schema.modes import Mode
from shardbench.schema.record import METHOD, Run

# The keys that decide a model's facts.
_MODEL_KEYS = {"model", "model_args", "trust_remote_code", "seq_len", "block_class", "lora"}


def devices(server: ForkServer) -> list[dict[str, Any]]:
    if server.devices is None:
        server.devices = server.call("devices")
    return server.devices


def _distinct(drafts: Sequence[expansion.Draft], keys: set[str]) -> list[str]:
    return [json.dumps(draft.scenario.model_dump(include=keys)) for draft in drafts]


def _survey(server: ForkServer, drafts: Sequence[expansion.Draft]) -> tuple[list[ModelFacts], list[str]]:
    questions = _distinct(drafts, _MODEL_KEYS)
    unique = list(dict.fromkeys(questions))
    answer = server.call("describe_models", options=list(map(json.loads, unique)))
    facts = dict(zip(unique, map(ModelFacts.model_validate, answer["facts"]), strict=True))
    return [facts[question] for question in questions], answer["modules"]


def _on_cluster(drafts: Sequence[expansion.Draft], ranks: int, per_node: int, gpus: int) -> list[expansion.Draft]:
    if 0 < gpus < per_node:
        raise UserError(
            f"{per_node} ranks share a node that shows {gpus} GPUs. Start one rank a GPU, and let each see all of them."
        )
    if (most := max(draft.scenario.ranks or 0 for draft in drafts)) > ranks:
        raise UserError(
            f"The run asks for {most} ranks, but {ranks} were started. Start more, or give --ranks {ranks}."
        )
    return [
        draft._replace(
            scenario=draft.scenario.model_copy(
                update={"ranks": draft.scenario.ranks or ranks, "ranks_per_node": per_node}
            )
        )
        for draft in drafts
    ]


def jobs(
    server: ForkServer,
    drafts: Sequence[expansion.Draft],
    mode: Mode | None,
    gpu_memory: int | None,
    out: Path,
    display: Display,
) -> list[Job]:
    gpus = len(devices(server))
    if server.cluster and mode not in ("predicted", "emulated"):
        drafts, mode, gpus = (
            _on_cluster(drafts, *server.cluster, gpus),
            mode or ("gpu" if gpus else "cpu"),
            gpus and server.cluster[0],
        )
    if mode:
        modes.require(mode, drafts, gpus)
    facts, modules = _survey(server, drafts)
    if mode is None:
        mode, reason = modes.choose(drafts, facts, gpus, gpu_memory is not None)
        display.notice(f"Mode {mode}: {reason}.")
    if mode == "cpu" and gpu_memory:
        raise UserError("--gpu-memory means nothing in cpu mode. Leave it out, or use --mode predicted.")
    if mode != "predicted":
        if any(draft.scenario.warmup < INSPECTED_STEPS for draft in drafts):
            display.notice(f"warmup is raised to {INSPECTED_STEPS}: those steps are inspected, and cannot be timed.")
        pretrained = [draft for draft in drafts if draft.scenario.weights == "pretrained"]
        for question in dict.fromkeys(_distinct(pretrained, _MODEL_KEYS)):
            display.update(0, "fetching the weights")
            server.call("fetch_weights", options=json.loads(question))
    resolved = [
        resolve(draft, model, mode, modes.ranks_for(draft, mode, gpus), gpu_memory)
        for draft, model in zip(drafts, facts, strict=True)
    ]
    runnable = [job for job in resolved if not why_unsupported(job)]
    for job in runnable:
        disk.require_room(job, out)
    launch.prepare(server, mode, runnable, modules)
    return resolved


def _has_model_changed(server: ForkServer, job: Job, since: datetime) -> bool:
    source = Path(str(job.model).rpartition(":")[0] or str(job.model))
    files = [source, *source.glob("*")] if isinstance(job.model, str) and source.is_absolute() else []
    if any(file.is_file() and file.stat().st_mtime > since.timestamp() for file in files):
        return True
    [facts] = server.call("describe_models", options=[job.model_dump(include=_MODEL_KEYS)])["facts"]
    return facts["parameters"] != job.facts.parameters


def again(server: ForkServer, run: Run, jobs: Sequence[Job]) -> None:
    """Prepare to go on with a stored run, on the machine and the libraries that began it."""
    now = host.describe(host.used_devices(devices(server), jobs))
    before, after = (
        {**each.packages, **each.variables, "cpu": each.cpu, "GPUs": [device.name for device in each.devices]}
        for each in (run.environment, now)
    )
    if changed := regression.changes(before | {"method": run.method}, after | {"method": METHOD}):
        raise UserError(
            f"Since that run began, {'; '.join(changed)}. Its launches would not be comparable, so run it afresh."
        )
    if any(rank.node for case in run.cases for found in case.launches for rank in found.ranks):
        raise UserError("That run used several nodes, and cannot be resumed on one. Run its missing cases afresh.")
    for job in {job.model_dump_json(include=_MODEL_KEYS): job for job in jobs}.values():
        if _has_model_changed(server, job, datetime.fromisoformat(run.started)):
            raise UserError(f"The model {job.facts.name} has changed since that run began. Run it afresh.")
    launch.prepare(server, jobs[0].mode, [job for job in jobs if not why_unsupported(job)], [])
