"""A case before its mode and its model are known."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from shardbench.interop.account import Account
from shardbench.planning.layers import Layer, Origin, combine, origin_of
from shardbench.schema.scenario import Scenario
from shardbench.schema.validation import validate

_USERS_OWN = (Origin.SCENARIO, Origin.CONFIG_FILE, Origin.COMMAND_LINE)


@dataclass(frozen=True)
class Draft:
    name: str
    backend: str
    layers: tuple[Layer, ...]
    # The values of the varied keys as they are shown, which is without secrets.
    varied: dict[str, Any] = field(default_factory=dict)
    # What the importer made of the config file that this case comes from.
    account: Account | None = None
    notes: tuple[str, ...] = ()

    @cached_property
    def scenario(self) -> Scenario:
        return validate(Scenario, combine(self.layers))

    def origin(self, key: str) -> Origin | None:
        return origin_of(self.layers, key)

    def given_keys(self) -> list[str]:
        """The keys that the user set, in a file of their own or on the command line."""
        return sorted(key for key in self.scenario.model_fields_set if self.origin(key) in _USERS_OWN)

    def insists_on(self, key: str) -> bool:
        """Whether the command line or a named case sets the key. Elsewhere, a value is one that fit may change."""
        return any(
            key in layer.settings for layer in self.layers if layer.is_case or layer.origin is Origin.COMMAND_LINE
        )

    def with_layer(self, origin: Origin, settings: Mapping[str, Any]) -> "Draft":
        return replace(self, layers=(*self.layers, Layer(origin, settings)))
