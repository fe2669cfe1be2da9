"""A case's settings come in layers, and later ones win. Keeping the layers lets us say where each value came from."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from shardbench.documents import flatten, merge
from shardbench.errors import UserError


class Origin(Enum):
    """In the order in which the layers are applied. Each value completes "It comes from ..."."""

    LIBRARY = "the library's default"
    BUILT_IN = "the built-in scenario"
    SCENARIO = "the scenario"
    CONFIG_FILE = "the config file"
    COMMAND_LINE = "the command line"
    SEARCH = "fit's search"


class SettingsLayer(NamedTuple):
    origin: Origin
    settings: Mapping[str, Any]
    # Whether it is one of a scenario's named cases.
    is_case: bool = False


def _override(settings: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    dropped = []
    model = update.get("model")
    if isinstance(model, str) or (isinstance(model, dict) and "model_type" in model):
        # Another model replaces the old one, so that their keys do not mix.
        dropped += ["model", "model_args"]
    elif isinstance(model, dict) and isinstance(settings.get("model"), str):
        raise UserError(
            f"model.{next(iter(model), 'KEY')} cannot be set on '{settings['model']}', which is not an inline config. "
            "Write the architecture in the scenario, as `shardbench list`'s built-ins do."
        )
    if update.get("gpu"):
        # An earlier size was that of another GPU.
        dropped.append("gpu_memory")
    return merge({key: value for key, value in settings.items() if key not in dropped}, update)


def combine(layers: Sequence[SettingsLayer]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for layer in layers:
        settings = _override(settings, layer.settings)
    return settings


def origin_of(layers: Sequence[SettingsLayer], key: str) -> Origin | None:
    """The origin of the last layer that sets the key, which may be dotted. None means shardbench's own default."""
    for layer in reversed(layers):
        if any(f"{name}.".startswith(f"{key}.") for name in flatten(layer.settings)):
            return layer.origin
    return None
