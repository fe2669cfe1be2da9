"""Turn a scenario and the command line into the cases to run."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardbench.backends.registry import require_backends
from shardbench.documents import merge, nest, show
from shardbench.errors import UserError, closest
from shardbench.interop.deepspeed_import import TOP_LEVEL_KEYS
from shardbench.planning import catalog
from shardbench.schema.scenario import Scenario
from shardbench.schema.validation import validate

MAX_CASES = 1000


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
