"""Run one model under DeepSpeed ZeRO, fairscale FSDP and torch FSDP, and compare memory and step time fairly."""

from typing import TYPE_CHECKING, Any

from shardbench.errors import UserError

if TYPE_CHECKING:
    from shardbench.api import Result, load, run

__version__ = "0.1.0"
__all__ = ["Result", "UserError", "load", "run"]


def __getattr__(name: str) -> Any:
    # Lazy, because `--help`, every rank and every pytest run in the environment import this package.
    if name not in __all__:
        raise AttributeError(f"module 'shardbench' has no attribute {name!r}")
    from shardbench import api

    return getattr(api, name)
