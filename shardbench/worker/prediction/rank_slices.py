"""Keep the libraries' loops over the ranks from making a prediction of many ranks slow.

For each weight, ZeRO-3 cuts a buffer into one slice for each rank, and joins the slices. All slices of a fake tensor
read as zeros, so within those loops one view stands for all that have its length. DeepSpeed's own code still runs, each
call is still counted, and the step that is recorded is the same.

Private torch APIs: the function with which FSDP2 cuts a weight into shards.
"""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from shardbench.worker.patches.imports import when_imported
from shardbench.worker.patches.patch import patch
from shardbench.worker.prediction.fake_tensors import FakeTensorTracker
from shardbench.worker.prediction.placement import Placement

# With fewer ranks, the loops take no time to speak of.
FEWEST_RANKS = 32
_WHY = "ZeRO-3 slices each weight once for every rank"


class _SharedSlices:
    """The slices of one call. They and their buffers are kept until it ends, as DeepSpeed keeps them too."""

    def __init__(self, tracker: FakeTensorTracker) -> None:
        self._tracker = tracker
        # By identity: each tensor that was sliced, and its positions if it is a flat fake one.
        self._buffers: dict[int, tuple[Tensor, range | None]] = {}
        # By the identity of the buffer, and the slice's length.
        self._slices: dict[tuple[int, int], Tensor] = {}

    def _positions(self, tensor: Tensor) -> range | None:
        if id(tensor) not in self._buffers:
            is_flat = type(tensor) is Tensor and tensor.stride() == (1,) and not tensor.requires_grad
            positions = range(len(tensor)) if is_flat and self._tracker.is_fake(tensor) else None
            self._buffers[id(tensor)] = (tensor, positions)
        return self._buffers[id(tensor)][1]

    def narrow(self, tensor: Tensor, dim: int, start: int, length: int) -> Tensor:
        key = (id(tensor), length)
        if key not in self._slices:
            if self._positions(tensor) is None:
                return tensor.narrow(dim, start, length)
            self._slices[key] = shared = tensor.narrow(0, 0, length)
            # This too is called for each rank, and once is enough.
            shared.record_stream = cache(tensor.record_stream)
        return self._slices[key]

    def index(self, tensor: Tensor, index: Any) -> Tensor:
        if type(index) is not slice or index.step or (positions := self._positions(tensor)) is None:
            return tensor[index]
        return self.narrow(tensor, 0, 0, len(positions[index]))

    def cat(self, tensors: Sequence[Tensor]) -> Tensor:
        """All the uses of a shared slice become one longer view, which lies within the buffer that was cut up."""
        uses = Counter(map(id, tensors))
        distinct = dict(zip(map(id, tensors), tensors, strict=True))
        for key, tensor in distinct.items():
            if uses[key] > 1:
                distinct[key] = tensor.as_strided((uses[key] * len(tensor),), (1,), 0)
        return torch.cat(list(distinct.values()))


def _patch_loops(placement: Placement, tracker: FakeTensorTracker, stage3: Any) -> None:
    def sharing_slices(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        slices = _SharedSlices(tracker)
        replacements: Any = {Tensor.narrow: slices.narrow, Tensor.__getitem__: slices.index, torch.cat: slices.cat}
        with placement.replacing(replacements):
            return function(*args, **kwargs)

    handle_class = sys.modules["deepspeed.runtime.zero.partition_parameters"].AllGatherCoalescedHandle
    wait = handle_class.wait
    reduce = stage3.reduce_scatter_coalesced

    def wait_for_gather(handle: Any, *args: Any, **kwargs: Any) -> None:
        # These are equal slices of one buffer too.
        if handle.partitions and tracker.is_fake(handle.partitions[0]):
            handle.partitions = handle.partitions[:1] * len(handle.partitions)
        sharing_slices(wait, handle, *args, **kwargs)

    patch(handle_class, "wait", wait_for_gather, _WHY)
    patch(stage3, "reduce_scatter_coalesced", lambda *args, **kwargs: sharing_slices(reduce, *args, **kwargs), _WHY)


def _chunk_with_one_empty(tensor: Tensor, num_chunks: int, dim: int) -> list[Tensor]:
    """FSDP2's set-up makes an empty tensor for each rank that gets none of a weight's rows. One serves for them all."""
    chunks = list(torch.chunk(tensor, num_chunks, dim=dim))
    return chunks + [chunks[0].new_empty(0)] * (num_chunks - len(chunks))


def _patch_chunks(fsdp_param: Any) -> None:
    patch(fsdp_param, "_chunk_with_empty", _chunk_with_one_empty, "FSDP2 makes a shard of each weight for every rank")


def install(placement: Placement, tracker: FakeTensorTracker, ranks: int) -> None:
    if ranks >= FEWEST_RANKS:
        when_imported("deepspeed.runtime.zero.stage3", partial(_patch_loops, placement, tracker))
        when_imported("torch.distributed.fsdp._fully_shard._fsdp_param", _patch_chunks)
