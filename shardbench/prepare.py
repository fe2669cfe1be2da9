"""From cases on paper to jobs: look at the GPUs and the models, choose the mode, and preload."""

import json
from collections.abc import Sequence
from typing import Any

from shardbench import launch, modes, plan
from shardbench.errors import UserError
from shardbench.forks import ForkServer
from shardbench.progress import Display
from shardbench.spec import INSPECTED_STEPS, Job, Mode, ModelFacts
from shardbench.support import why_unsupported

# The keys that decide a model's facts.
_MODEL_KEYS = {"model", "seq_len"}


def devices(server: ForkServer) -> list[dict[str, Any]]:
    if server.devices is None:
        server.devices = server.call("devices")
    return server.devices


def _distinct(drafts: Sequence[plan.Draft], keys: set[str]) -> list[str]:
    return [json.dumps(draft.scenario.model_dump(include=keys)) for draft in drafts]


def _survey(server: ForkServer, drafts: Sequence[plan.Draft]) -> tuple[list[ModelFacts], list[str]]:
    questions = _distinct(drafts, _MODEL_KEYS)
    unique = list(dict.fromkeys(questions))
    answer = server.call("describe_models", options=list(map(json.loads, unique)))
    facts = dict(zip(unique, map(ModelFacts.model_validate, answer["facts"]), strict=True))
    return [facts[question] for question in questions], answer["modules"]


def jobs(
    server: ForkServer, drafts: Sequence[plan.Draft], mode: Mode | None, gpu_memory: int | None, display: Display
) -> list[Job]:
    gpus = len(devices(server))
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
        for question in dict.fromkeys(_distinct(pretrained, {"model"})):
            display.update(0, "fetching the weights")
            server.call("fetch_weights", options=json.loads(question))
    resolved = [
        plan.resolve(draft, model, mode, modes.ranks_for(draft.scenario, mode, gpus), gpu_memory)
        for draft, model in zip(drafts, facts, strict=True)
    ]
    launch.prepare(server, mode, [job for job in resolved if not why_unsupported(job)], modules)
    return resolved
