"""The memory of a GPU that is not there: a ledger that feeds allocators, and the meter that reads them."""

import math
from typing import Any

from shardbench import capacity
from shardbench.spec import Job
from shardbench.worker.ledger import HOST, Block, Ledger
from shardbench.worker.meters import Meter, Values
from shardbench.worker.tracing.allocator import CachingAllocator, Chunk


def _pinned_padding(size: int) -> int:
    """torch rounds pinned memory up to a power of two."""
    return (1 << (size - 1).bit_length()) - size if size else 0


class DeviceLedger(Ledger):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.stream = 0
        self.limit = job.gpu_memory
        room = capacity.allocator_capacity(job.gpu_memory, job.ranks) if job.gpu_memory else math.inf
        # The second, smaller one tells a tight fit from a safe one.
        rooms = [room, room * (1 - capacity.TIGHT_MARGIN)] if job.gpu_memory else [room]
        self.allocators = list(map(CachingAllocator, rooms))
        self.overflow_phase: str | None = None
        self._chunks: dict[Block, list[Chunk]] = {}

    def resize(self, block: Block, size: int) -> None:
        if block.pinned:
            self._live[HOST] += _pinned_padding(size) - _pinned_padding(block.size)
        if block.place != HOST and size != block.size:
            for allocator, chunk in zip(self.allocators, self._chunks.pop(block, ()), strict=False):
                allocator.free(chunk)
            if size:
                self._chunks[block] = [allocator.allocate(size, self.stream) for allocator in self.allocators]
                if self.overflow_phase is None and self.allocators[0].overflowed:
                    self.overflow_phase = self.phase
        super().resize(block, size)

    def pin(self, block: Block) -> None:
        size = block.size
        self.resize(block, 0)
        block.pinned = True
        self.resize(block, size)

    def empty_cache(self) -> None:
        for allocator in self.allocators:
            allocator.empty_cache()


class PredictedMeter(Meter):
    needs_tracker = True

    def __init__(self, job: Job, ledger: DeviceLedger) -> None:
        self._ledger = ledger
        # Otherwise the interpreter and its libraries are nearly all of it, and those are not predicted.
        self._knows_host = job.offload != "none" or job.init != "deferred"

    def read(self) -> Values:
        allocator = self._ledger.allocators[0]
        values: Values = {
            "peak_allocated_bytes": allocator.peak_allocated,
            "peak_reserved_bytes": allocator.peak_reserved,
            "host_peak_bytes": self._ledger.take_peaks()[HOST] if self._knows_host else None,
        }
        allocator.reset_peaks()
        return values

    def facts(self) -> dict[str, Any]:
        ledger = self._ledger
        if ledger.limit is None:
            return {}
        verdict = "does not fit" if ledger.overflow_phase else "tight" if ledger.allocators[1].overflowed else "fits"
        return {"fit": {"verdict": verdict, "overflow_phase": ledger.overflow_phase}}
