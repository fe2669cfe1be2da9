"""Turn users' DeepSpeed and accelerate files into cases."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from shardbench.backends.registry import BACKENDS
from shardbench.documents import flatten, unflatten
from shardbench.errors import UserError
from shardbench.interop import importer
from shardbench.interop.account import Account
from shardbench.planning.draft import Draft
from shardbench.planning.layers import Layer, Origin

_LISTED = 8
# Raw DeepSpeed keys are merged last, so these would win over a scenario key that is given on the command line.
_YIELDS_TO = {
    "offload": ("zero_optimization.offload_optimizer.device", "zero_optimization.offload_param.device"),
    "optimizer": ("optimizer.",),
    "optimizer_kernel": ("optimizer.",),
    "precision": ("bf16.bf16_",),
}


def _listing(keys: Sequence[str]) -> str:
    return ", ".join(keys[:_LISTED]) + (f" and {len(keys) - _LISTED} more" if len(keys) > _LISTED else "")


def _file_settings(account: Account, overridden: Collection[str]) -> dict[str, Any]:
    yielding = tuple(prefix for key in overridden for prefix in _YIELDS_TO.get(key, ()))
    raw_keys = flatten(account.settings.get("deepspeed", {}))
    kept = unflatten({key: value for key, value in raw_keys.items() if not key.startswith(yielding)})
    settings = account.settings | {"backends": [account.backend], "tuning": "library", "deepspeed": kept}
    if "optimizer" in overridden:
        settings.pop("optimizer_kernel", None)
    return settings


def _equivalent(own: Draft, backend: str) -> Draft:
    """The file's scenario keys on another backend, which otherwise keeps its library's defaults."""
    library_layer, scenario_layer, file_layer = own.layers
    defaults = dict(library_layer.settings)
    if BACKENDS[backend].distributed_type is None:
        defaults.pop("driver", None)
    settings = {key: value for key, value in file_layer.settings.items() if key not in ("deepspeed", "fsdp")}
    settings["backends"] = [backend]
    if settings.get("optimizer_kernel") == "deepspeed":
        settings["optimizer_kernel"] = "fused"
    assert own.account
    raw_keys = flatten(file_layer.settings["deepspeed"])
    lost = [key.removeprefix("zero_optimization.") for key in raw_keys if key != "optimizer.params.lr"]
    for key in file_layer.settings.get("fsdp", ()):
        if f"fsdp_config.fsdp_{key}" in own.account.with_outcome("applied"):
            lost.append(f"fsdp_{key}")
    notes = (*own.notes, f"No equivalent of {_listing(lost)}.") if lost else own.notes
    layers = (Layer(Origin.LIBRARY, defaults), scenario_layer, Layer(Origin.CONFIG_FILE, settings))
    return Draft(f"{backend} like {own.name}", backend, layers, account=own.account, notes=notes)


def from_account(account: Account, name: str, scenario: Layer, overridden: Collection[str] = ()) -> Draft:
    assert account.backend
    layers = (
        Layer(Origin.LIBRARY, account.defaults),
        scenario,
        Layer(Origin.CONFIG_FILE, _file_settings(account, overridden)),
    )
    unused = account.with_outcome("no equivalent") + account.with_outcome("misspelt")
    notes = (f"Run without {_listing(unused)}; `shardbench inspect` says why.",) if unused else ()
    return Draft(name, account.backend, layers, account=account, notes=notes)


def from_files(
    paths: Sequence[Path], scenario: Layer, backends: Sequence[str], overridden: Collection[str], stage: int | None
) -> list[Draft]:
    """Each file on its own backend, and its nearest equivalent on each of `backends`.

    `overridden` holds the keys that the command line sets, and `stage` its stage, if it gives one.
    """
    drafts = []
    names = [path.name for path in paths]
    for path in paths:
        account = importer.read(path, stage)
        if account.errors or account.backend is None:
            raise UserError(
                f"{path} cannot be run. {' '.join(account.errors[:4])} `shardbench inspect {path}` explains each key."
            )
        own = from_account(account, path.name if names.count(path.name) == 1 else str(path), scenario, overridden)
        drafts += [own, *(_equivalent(own, backend) for backend in backends if backend != account.backend)]
    return drafts
