"""The ledger of the predicted mode, which also tells the recorder about every allocation on a GPU."""

import contextlib
import gc
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardbench.errors import Unsupported
from shardbench.schema.job import Job
from shardbench.simulation import trace
from shardbench.simulation.allocator import CachingAllocator
from shardbench.simulation.memory import MemoryReplay
from shardbench.worker.prediction.recorder import Recorder
from shardbench.worker.probe.ledger import FIRST_DEVICE, ON_HOST, Allocation, Ledger


def _pinned_padding(size: int) -> int:
    """torch rounds pinned memory up to a power of two."""
    if size == 0:
        return 0
    return (1 << (size - 1).bit_length()) - size


class Resized(NamedTuple):
    """In a rehearsal, this stands among the recorder's entries for a change of the ledger."""

    allocation: Allocation
    had_memory: bool
    size: int | tuple[int, ...]


class DeviceLedger(Ledger):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.recorder = Recorder(job)
        self.replay = MemoryReplay(self.recorder.entries, job)
        # Set-up is step 0.
        self.step = 0
        # Where the latest step begins among the recorder's entries.
        self.step_start = 0
        self._blocks: dict[Allocation, int] = {}
        self._block_numbers = itertools.count()
        self.is_rehearsing = False

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Ops go to entries of their own, and take no memory. Their tensors have to be gone by the end."""
        collects_garbage = gc.isenabled()
        # The collector could free a tensor of the job, and the ledger would miss that.
        gc.disable()
        self.is_rehearsing = True
        try:
            with self.recorder.set_aside():
                yield
        finally:
            self.is_rehearsing = False
            if collects_garbage:
                gc.enable()

    def _rehearse_resize(self, allocation: Allocation, size: int | tuple[int, ...]) -> None:
        entries: list[Any] = self.recorder.entries
        entries.append(Resized(allocation, allocation.size > 0, size))
        # A workspace can be empty on the job's GPU, and not on another.
        allocation.size = size if isinstance(size, int) else max(*size, 1)

    def allocator(self, device: int) -> CachingAllocator:
        return self.replay.catch_up().allocators[device]

    def _allocate_block(self, allocation: Allocation, size: int | tuple[int, ...]) -> None:
        device = allocation.location - FIRST_DEVICE
        if device >= len(self.replay.allocators):
            raise Unsupported(
                f"A tensor is put on cuda:{device}, and a prediction has only rank 0's GPU, which is cuda:0. Name "
                "that one, or the one of LOCAL_RANK."
            )
        block = self._blocks[allocation] = next(self._block_numbers)
        self.recorder.entries.append(trace.Allocate(block, device, self.recorder.stream, size))

    def resize(self, allocation: Allocation, size: int) -> None:
        if self.is_rehearsing:
            self._rehearse_resize(allocation, size)
            return
        if allocation.is_pinned:
            self._live_bytes[ON_HOST] += _pinned_padding(size) - _pinned_padding(allocation.size)
        if allocation.location != ON_HOST and (size != allocation.size or size == 0):
            if allocation in self._blocks:
                self.recorder.entries.append(trace.Free(self._blocks.pop(allocation)))
            if size:
                self._allocate_block(allocation, size)
        super().resize(allocation, size)

    def pin(self, allocation: Allocation) -> None:
        size = allocation.size
        self.resize(allocation, 0)
        allocation.is_pinned = True
        self.resize(allocation, size)

    def reserve(self, location: int, role: str, size: int) -> Allocation:
        """Allocate memory that belongs to no tensor. Resize it to 0 to free it."""
        allocation = Allocation(location, role)
        self.resize(allocation, size)
        return allocation

    def reserve_workspace(self, location: int, sizes: Sequence[int]) -> Allocation:
        """As `reserve`, with a size for the job's GPU and then one for each of its variants."""
        allocation = Allocation(location, "other")
        if self.is_rehearsing:
            self._rehearse_resize(allocation, tuple(sizes))
        else:
            self._allocate_block(allocation, tuple(sizes))
            super().resize(allocation, sizes[0])
        return allocation

    def use_on(self, tensor: torch.Tensor, stream: int) -> None:
        with torch._C.DisableTorchFunction():
            allocation = self.find(tensor)
        if allocation in self._blocks:
            self.recorder.entries.append(trace.UseOn(self._blocks[allocation], stream))

    def empty_cache(self) -> None:
        self.recorder.entries.append(trace.EmptyCache())

    def begin_step(self) -> None:
        super().begin_step()
        self.step += 1
        self.recorder.python_calls = 0
        self.recorder.model_flops = 0
        # Each step starts on an idle GPU, as a measured one does.
        self.recorder.add(trace.Sync())
        self.step_start = len(self.recorder.entries)

    def enter(self, phase: str) -> None:
        super().enter(phase)
        self.recorder.end_phase()
        self.recorder.add(trace.Phase(phase))
