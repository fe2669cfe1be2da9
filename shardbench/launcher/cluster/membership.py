"""What torchrun or srun says about this process."""

import contextlib
import os
from typing import NamedTuple

import psutil

_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK")
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NODEID")


class Member(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    node: int


def _is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def this_member() -> Member | None:
    """None unless this process is one of several ranks."""
    names = _TORCHRUN if _is_under_torchrun() else _SLURM
    if not all(name in os.environ for name in names):
        return None
    member = Member(*(int(os.environ[name]) for name in names))
    return member if member.world_size > 1 else None


def drop_torchruns_thread_limit() -> None:
    """torchrun sets OMP_NUM_THREADS=1 unless the user has set it, and an offloaded optimizer then runs on one core.

    The environment that torchrun itself was started with shows whether the value is the user's.
    """
    if _is_under_torchrun() and os.environ.get("OMP_NUM_THREADS") == "1":
        with contextlib.suppress(psutil.Error):
            if "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():
                del os.environ["OMP_NUM_THREADS"]
