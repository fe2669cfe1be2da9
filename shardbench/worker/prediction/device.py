"""The memory of a GPU that is not there: a ledger that feeds allocators, and the meter that reads them."""

import itertools
import math
from typing import Any

from shardbench.hardware import capacity
from shardbench.schema.job import Job
from shardbench.worker.prediction.allocator import CachingAllocator, Chunk
from shardbench.worker.probe.ledger import FIRST_DEVICE, HOST, Block, Ledger
from shardbench.worker.probe.meters import Meter, Values, device_values


def _pinned_padding(size: int) -> int:
    """torch rounds pinned memory up to a power of two."""
    return (1 << (size - 1).bit_length()) - size if size else 0


class DeviceLedger(Ledger):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.stream = 0
        self.limit = job.gpu_memory
        room = capacity.allocator_capacity(job) if job.gpu_memory else math.inf
        # The second, smaller one tells a tight fit from a safe one.
        rooms = [room, room * (1 - capacity.TIGHT_MARGIN)] if job.gpu_memory else [room]
        self.allocators = [list(map(CachingAllocator, rooms)) for _ in range(job.gpus_per_process)]
        self.overflow_phase: str | None = None
        self._chunks: dict[Block, list[Chunk]] = {}

    def resize(self, block: Block, size: int) -> None:
        if block.pinned:
            self._live[HOST] += _pinned_padding(size) - _pinned_padding(block.size)
        if block.place != HOST and size != block.size:
            allocators = self.allocators[block.place - FIRST_DEVICE]
            for allocator, chunk in zip(allocators, self._chunks.pop(block, ()), strict=False):
                allocator.free(chunk)
            if size:
                self._chunks[block] = [allocator.allocate(size, self.stream) for allocator in allocators]
                if self.overflow_phase is None and allocators[0].overflowed:
                    self.overflow_phase = self.phase
        super().resize(block, size)

    def pin(self, block: Block) -> None:
        size = block.size
        self.resize(block, 0)
        block.pinned = True
        self.resize(block, size)

    def empty_cache(self) -> None:
        for allocator in itertools.chain(*self.allocators):
            allocator.empty_cache()


class PredictedMeter(Meter):
    needs_tracker = True

    def __init__(self, job: Job, ledger: DeviceLedger) -> None:
        self._job, self._ledger = job, ledger
        # Otherwise the interpreter and its libraries are nearly all of it, and those are not predicted.
        self._knows_host = (
            job.offload != "none" or job.init != "deferred" or (job.driver != "native" and "fsdp" in job.backend)
        )

    def read(self) -> Values:
        full_size = [allocators[0] for allocators in self._ledger.allocators]
        values = device_values(
            self._job, [each.peak_allocated for each in full_size], [each.peak_reserved for each in full_size]
        )
        for allocator in full_size:
            allocator.reset_peaks()
        return values | {"host_peak_bytes": self._ledger.take_peaks()[HOST] if self._knows_host else None}

    def facts(self) -> dict[str, Any]:
        ledger = self._ledger
        if ledger.limit is None:
            return {}
        is_tight = any(smaller.overflowed for _, smaller in ledger.allocators)
        verdict = "does not fit" if ledger.overflow_phase else "tight" if is_tight else "fits"
        return {"fit": {"verdict": verdict, "overflow_phase": ledger.overflow_phase}}
