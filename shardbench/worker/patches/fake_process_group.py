"""A process group of N ranks in which only rank 0 exists. It opens no socket.

Private torch APIs: the fake backend, and the names of ProcessGroup's methods.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore


def _gather(original: Callable[..., Any]) -> Callable[..., Any]:
    # torch 2.11 writes the output without leaving autograd.
    return torch.no_grad()(lambda group, *operands, **options: original(group, *operands, **options))


def _reduce_scatter(original: Callable[..., Any]) -> Callable[..., Any]:
    # torch 2.11 leaves the output unwritten, and 2.13 refuses fairscale's 2-D bucket, which NCCL accepts.
    @torch.no_grad()
    def reduce_scatter(group: Any, output: Tensor, full: Tensor, *options: Any) -> Any:
        work = original(group, output.view(-1), full.view(-1), *options)
        output.view(-1).copy_(full.view(-1)[: output.numel()])
        return work

    return reduce_scatter


def _reduce_scatter_lists(original: Callable[..., Any]) -> Callable[..., Any]:
    @torch.no_grad()
    def reduce_scatter(group: Any, outputs: list[Tensor], parts: list[list[Tensor]], *options: Any) -> Any:
        work = original(group, outputs, parts, *options)
        outputs[0].copy_(parts[0][0])
        return work

    return reduce_scatter


_REPAIRS = {
    "allgather": _gather,
    "_allgather_base": _gather,
    "all_gather_single": _gather,
    "reduce_scatter": _reduce_scatter_lists,
    "_reduce_scatter_base": _reduce_scatter,
    "reduce_scatter_single": _reduce_scatter,
}


def join(size: int) -> None:
    """A gather then repeats this rank's shard, and a reduction keeps this rank's values."""
    for name, repair in _REPAIRS.items():
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, repair(getattr(dist.ProcessGroup, name)))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
