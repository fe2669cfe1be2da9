"""Checkpoints of torch's own wrappers, and the check that any checkpoint brings the weights back."""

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
# Not strict, as FSDP1 is sent a tied weight under one name only. Every loaded byte is verified afterwards.
_FROM_FIRST_RANK = state_dict.StateDictOptions(strict=False, full_state_dict=True, broadcast_from_rank0=True)


def _sharded_state(model: nn.Module, optimizer: Any) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), state_dict.get_state_dict(model, optimizer), strict=True))


def save(model: nn.Module, optimizer: Any, kind: str, folder: Path) -> None:
    if kind == "sharded":
        distributed.save(_sharded_state(model, optimizer), checkpoint_id=folder)
        return
    # FSDP1 skips the copy to the host for weights that it gathered there, and then frees them.
    offloads = not (isinstance(model, FullyShardedDataParallel) and model.compute_device.type == "cpu")
    whole = state_dict.get_model_state_dict(
        model, options=state_dict.StateDictOptions(full_state_dict=True, cpu_offload=offloads)
    )
    if dist.get_rank() == 0:
        torch.save(whole, folder / GATHERED_FILE)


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


def fingerprint(weights: Iterable[Tensor]) -> list[int]:
    """Of every byte."""
    with untracked():
        return [zlib.crc32(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()) for weight in weights]


def erase(weights: Iterable[Tensor]) -> None:
    """With zeros, which is also what the padding of a shard holds."""
    with untracked():
        for weight in weights:
            weight.detach().zero_()
