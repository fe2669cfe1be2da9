"""Checkpoints of torch's own wrappers, and the check that any checkpoint brings the weights back."""

import contextlib
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as distributed
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict
from torch.distributed.fsdp import FullyShardedDataParallel

from shardbench.worker.probe.tracker import untracked

GATHERED_FILE = "model.pt"
# Loading is not strict, because FSDP1 is sent a tied weight under only one of its names. Nothing is lost by that, as
# every loaded byte is verified afterwards.
_FROM_FIRST_RANK = state_dict.StateDictOptions(strict=False, full_state_dict=True, broadcast_from_rank0=True)


def _sharded_state(model: nn.Module, optimizer: Any) -> dict[str, Any]:
    model_state, optimizer_state = state_dict.get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state}


def save(model: nn.Module, optimizer: Any, kind: str, folder: Path) -> None:
    if kind == "sharded":
        distributed.save(_sharded_state(model, optimizer), checkpoint_id=folder)
        return
    # On CPU ranks, FSDP1 would skip the copy to the host and then free the gathered weights that we are to save.
    offloads = not (isinstance(model, FullyShardedDataParallel) and model.compute_device.type == "cpu")
    whole = state_dict.get_model_state_dict(
        model, options=state_dict.StateDictOptions(full_state_dict=True, cpu_offload=offloads)
    )
    if dist.get_rank() == 0:
        torch.save(whole, folder / GATHERED_FILE)


def flush(folder: Path) -> None:
    """Wait until the files are on disk. Only torch's sharded checkpoints do so by themselves, and would seem slow."""
    for path in folder.rglob("*"):
        # Another rank may be renaming a temporary file.
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def read_gathered(folder: Path) -> dict[str, Tensor]:
    return torch.load(folder / GATHERED_FILE, map_location="cpu", mmap=True, weights_only=True)


def load(model: nn.Module, optimizer: Any, kind: str, folder: Path) -> None:
    if kind == "sharded":
        state = _sharded_state(model, optimizer)
        distributed.load(state, checkpoint_id=folder)
        state_dict.set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    else:
        state_dict.set_model_state_dict(
            model, read_gathered(folder) if dist.get_rank() == 0 else {}, options=_FROM_FIRST_RANK
        )


def checksums(weights: Iterable[Tensor]) -> list[int]:
    """A checksum over all the bytes of each weight."""
    with untracked():
        return [zlib.crc32(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()) for weight in weights]


def erase(weights: Iterable[Tensor]) -> None:
    """Fill the weights with zeros. A shard's padding is not restored by loading, and it holds zeros already."""
    with untracked():
        for weight in weights:
            weight.detach().zero_()
