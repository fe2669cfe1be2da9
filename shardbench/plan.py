"""Turn a scenario and the command line into the cases to run."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardbench import catalog
from shardbench.documents import merge, nest, parse
from shardbench.errors import UserError, closest, suggest
from shardbench.spec import INSPECTED_STEPS, Job, Mode, ModelFacts, Options, Scenario, validate
from shardbench.support import require_backends
from shardbench.translate import deepspeed
from shardbench.translate.account import normalise
from shardbench.translate.deepspeed_file import TOP_LEVEL_KEYS

MAX_CASES = 1000
# For the modes in which the cluster is not there to be asked.
ASSUMED_RANKS_PER_NODE = 8
# Adafactor has no fused kernel, and FSDP2 cannot use SGD's.
_USUAL_KERNELS = {"adamw": "fused", "adafactor": "loop", "sgd": "foreach"}


class Variant(NamedTuple):
    """One of a scenario's named cases, or an imported file."""

    name: str | None
    settings: Mapping[str, Any]
    # What applies where the scenario too is silent.
    defaults: Mapping[str, Any] = {}
    # Rows per step over all ranks, with the key that gives way to reach them.
    total_batch: tuple[int, str] | None = None
    notes: tuple[str, ...] = ()


class Draft(NamedTuple):
    """A case whose mode and model are not looked at yet."""

    name: str
    backend: str
    scenario: Scenario
    varied: dict[str, Any]
    variant: Variant


def _split(assignment: str, flag: str) -> tuple[str, str]:
    key, equals, text = assignment.partition("=")
    if not equals or not text.strip() or not all(key.strip().split(".")):
        raise UserError(f"{flag} takes KEY=VALUE, not '{assignment}'. For example: {flag} seq_len=1024")
    return key.strip(), text


def command_line_settings(assignments: Sequence[str], backends: str | None, ranks: int | None) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, text = _split(assignment, "--set")
        settings = merge(settings, nest(key, parse(text, f"--set {key}")))
    # Checked here, because a key such as `mode` would otherwise pass as one of `run`'s own arguments.
    for key in settings.keys() - Scenario.model_fields.keys():
        raise UserError(f"Unknown key '{key}'. {suggest(key, Scenario.model_fields)}")
    return settings | {key: value for key, value in (("backends", backends), ("ranks", ranks)) if value is not None}


def parse_variations(assignments: Sequence[str]) -> dict[str, list[Any]]:
    variations: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, text = _split(assignment, "--vary")
        variations.setdefault(key, []).extend(parse(f"[{text}]", f"--vary {key}"))
    return variations


def show(value: Any) -> str:
    """A value as one would type it after --set."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def override(settings: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    model = update.get("model")
    if isinstance(model, str) or (isinstance(model, dict) and "model_type" in model):
        # Another model replaces the old one: their keys must not mix.
        settings = {key: value for key, value in settings.items() if key not in ("model", "model_args")}
    elif isinstance(model, dict) and isinstance(settings.get("model"), str):
        raise UserError(
            f"model.{next(iter(model), 'KEY')} cannot be set on '{settings['model']}', which is not an inline config. "
            "Write the architecture in the scenario, as `shardbench list`'s built-ins do."
        )
    return merge(settings, catalog.anchor(dict(update), Path()))


def _named_cases(base: Mapping[str, Any]) -> list[Variant]:
    cases = base.get("cases")
    if cases is None:
        return [Variant(None, {})]
    if not isinstance(cases, dict) or not cases or not all(isinstance(own, dict) for own in cases.values()):
        raise UserError("cases must map each case's name to its own settings, such as 'one unit: {wrap: root}'.")
    return [Variant(name, own) for name, own in cases.items()]


def _combinations(vary: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    for key, values in vary.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise UserError(f"Give a list of values to vary {key} over.")
    if math.prod(map(len, vary.values())) > MAX_CASES:
        raise UserError(f"--vary makes more than {MAX_CASES} combinations. Vary fewer keys or values.")
    return [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]


def _drafts(
    base: Mapping[str, Any], variant: Variant, settings: Mapping[str, Any], varied: dict[str, Any]
) -> list[Draft]:
    own = override({**variant.defaults, **base}, variant.settings)
    merged = override(own, settings)
    for key, value in varied.items():
        merged = override(merged, nest(key, value))
    if flag := next((key for key in ("mode", "repeats", "timeout", "out") if key in merged), None):
        raise UserError(f"{flag} belongs to a whole run, and is no scenario key. Give it as --{flag}.")
    scenario = validate(Scenario, merged)
    for key in scenario.deepspeed.keys() - TOP_LEVEL_KEYS:
        if match := closest(key, TOP_LEVEL_KEYS):
            raise UserError(f"DeepSpeed would ignore the key '{key}'. Did you mean '{match}'?")
    require_backends(scenario.backends)
    # Plain keys are shown as they were understood, so that BF16 and bf16 name one case.
    plain_keys = {
        key for key, value in varied.items() if not isinstance(value, dict) and key not in ("model", "gpu_memory")
    }
    varied = varied | scenario.model_dump(include=plain_keys)
    suffix = "".join(f" {key}={show(value)}" for key, value in varied.items() if key != "backends")
    backends = list(dict.fromkeys(scenario.backends))
    if "backends" in variant.settings:
        # A case that names its backends is about them, so --backends selects among cases instead of changing one.
        named = require_backends(validate(Scenario, own).backends)
        backends = [backend for backend in named if backend in backends]
        if len(named) == 1:
            return [Draft(f"{variant.name}{suffix}", backend, scenario, varied, variant) for backend in backends]
    label = f" {variant.name}" if variant.name else ""
    return [Draft(backend + label + suffix, backend, scenario, varied, variant) for backend in backends]


def expand(
    base: Mapping[str, Any],
    settings: Mapping[str, Any],
    vary: Mapping[str, Sequence[Any]],
    imported: Sequence[Variant] = (),
) -> list[Draft]:
    """Later sources win: the scenario, a named case or an imported file, the command line, then the varied keys."""
    if "backends" in vary and "backends" in settings:
        raise UserError("The backends are both given and varied. List them all in --backends.")
    variants, combinations = imported or _named_cases(base), _combinations(vary)
    base = {key: value for key, value in base.items() if key != "cases"}
    drafts: dict[str, Draft] = {}
    for varied, variant in itertools.product(combinations, variants):
        drafts |= {draft.name: draft for draft in _drafts(base, variant, settings, varied)}
        if len(drafts) > MAX_CASES:
            raise UserError(f"That makes more than {MAX_CASES} cases. Vary fewer keys or values.")
    if not drafts:
        raise UserError("None of the scenario's cases uses those backends. Leave out --backends.")
    return list(drafts.values())


def _reach_total_batch(draft: Draft, ranks: int) -> dict[str, int]:
    if draft.variant.total_batch is None:
        return {}
    total, key = draft.variant.total_batch
    others = ranks * (draft.scenario.batch_size if key == "grad_accum" else draft.scenario.grad_accum)
    if total % others:
        raise UserError(
            f"{draft.name}: train_batch_size {total} does not divide among {ranks} ranks at {others // ranks} each, "
            f"so DeepSpeed would reject it. Choose other --ranks, or --set {key}."
        )
    return {key: total // others}


def _layout(scenario: Scenario, mode: Mode, ranks: int) -> dict[str, Any]:
    per_node = min(ranks, scenario.ranks_per_node or (ranks if mode in ("gpu", "cpu") else ASSUMED_RANKS_PER_NODE))
    group = per_node if scenario.shard_group == "node" else scenario.shard_group
    if isinstance(group, int) and ranks % group:
        raise UserError(
            f"Groups of {group} do not divide {ranks} ranks. Change shard_group, ranks_per_node or --ranks."
        )
    return {"mode": mode, "ranks": ranks, "ranks_per_node": per_node}


def resolve(draft: Draft, facts: ModelFacts, mode: Mode, ranks: int, gpu_memory: int | None = None) -> Job:
    settings = draft.scenario.model_dump(include=set(Options.model_fields))
    limit = None if mode == "cpu" else gpu_memory or draft.scenario.gpu_memory
    settings |= {"backend": draft.backend, "facts": facts, "gpu_memory": limit}
    if "optimizer_kernel" not in draft.scenario.model_fields_set:
        settings["optimizer_kernel"] = _USUAL_KERNELS[draft.scenario.optimizer]
    if draft.scenario.quantize != "none" and not draft.scenario.lora:
        raise UserError("4-bit weights are frozen, so there would be nothing to train. Add --set lora.r=16.")
    if draft.backend == "device-map" and not draft.scenario.max_memory:
        raise UserError("device-map needs limits. Add, for example, --set 'max_memory={0: 10GiB, 1: 10GiB}'.")
    settings |= _layout(draft.scenario, mode, ranks) | _reach_total_batch(draft, ranks)
    settings["warmup"] = max(settings["warmup"], INSPECTED_STEPS)
    settings["deepspeed"] = normalise(settings["deepspeed"]) if draft.backend == "ds" else {}
    job = validate(Job, settings)
    if not job.deepspeed:
        return job
    # Raw keys are merged last, so the job must be labelled by what they make of it.
    return validate(Job, settings | deepspeed.to_settings(deepspeed.to_config(job)))
