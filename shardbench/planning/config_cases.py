"""Users' config files as cases."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from shardbench.documents import flatten, merge, nest
from shardbench.errors import UserError
from shardbench.interop import importer
from shardbench.interop.account import Account
from shardbench.planning.expansion import Variant

_LISTED = 8
# Raw DeepSpeed keys that would otherwise outlast a scenario key given on the command line.
_YIELDS_TO = {
    "offload": ("zero_optimization.offload_optimizer.device", "zero_optimization.offload_param.device"),
    "optimizer": ("optimizer.",),
    "optimizer_kernel": ("optimizer.",),
    "precision": ("bf16.bf16_",),
}


def _listing(keys: Sequence[str]) -> str:
    return ", ".join(keys[:_LISTED]) + (f" and {len(keys) - _LISTED} more" if len(keys) > _LISTED else "")


def _raw_keys(account: Account, overridden: Collection[str]) -> dict[str, Any]:
    yielding = tuple(prefix for key in overridden for prefix in _YIELDS_TO.get(key, ()))
    raw: dict[str, Any] = {}
    for key, value in flatten(account.settings.get("deepspeed", {})).items():
        if not key.startswith(yielding):
            raw = merge(raw, nest(key, value))
    return raw


def _equivalent(account: Account, own: Variant, backend: str) -> Variant:
    """The file's scenario keys on another backend, which otherwise keeps its library's defaults."""
    settings = {key: value for key, value in own.settings.items() if key not in ("deepspeed", "fsdp")}
    if settings.get("optimizer_kernel") == "deepspeed":
        settings["optimizer_kernel"] = "fused"
    lost = [
        key.removeprefix("zero_optimization.")
        for key in flatten(own.settings.get("deepspeed", {}))
        if key != "optimizer.params.lr"
    ]
    lost += [
        f"fsdp_{key}"
        for key in account.settings.get("fsdp", ())
        if f"fsdp_config.fsdp_{key}" in account.with_fate("applied")
    ]
    notes = [f"No equivalent of {_listing(lost)}."] if lost else []
    return own._replace(
        name=f"{backend} like {own.name}", settings=settings | {"backends": [backend]}, notes=(*own.notes, *notes)
    )


def variants(paths: Sequence[Path], backends: Sequence[str], overridden: Collection[str]) -> list[Variant]:
    """Each file on its own backend, and its nearest equivalent on each of `backends`."""
    found = []
    names = [path.name for path in paths]
    for path in paths:
        account = importer.read(path)
        if account.errors or account.backend is None:
            raise UserError(
                f"{path} cannot be run. {' '.join(account.errors[:4])} `shardbench inspect {path}` explains each key."
            )
        settings = account.settings | {
            "backends": [account.backend],
            "tuning": "library",
            "deepspeed": _raw_keys(account, overridden),
        }
        if "optimizer" in overridden:
            settings.pop("optimizer_kernel", None)
        unused = account.with_fate("no equivalent")
        notes = (f"Run without {_listing(unused)}; `shardbench inspect` says why.",) if unused else ()
        total = account.total_batch if account.total_batch and account.total_batch[1] not in overridden else None
        own = Variant(path.name if names.count(path.name) == 1 else str(path), settings, account.defaults, total, notes)
        found += [own, *(_equivalent(account, own, backend) for backend in backends if backend != account.backend)]
    return found
