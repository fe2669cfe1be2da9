"""A model of CUDA's caching allocator with default settings. The sizes are those of c10/core/AllocatorConfig.h."""

import bisect
import math
from collections import defaultdict

from shardbench.units import MIB

_ROUNDING = 512
# Small and medium requests share segments of a fixed size. A larger request gets a segment of its own size.
_SMALL_REQUEST = MIB
_SMALL_SEGMENT = 2 * MIB
_MEDIUM_REQUEST = 10 * MIB
_MEDIUM_SEGMENT = 20 * MIB
_LARGE_ROUNDING = 2 * MIB


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


class Chunk:
    """A part of one segment, linked to its neighbours. torch calls it a block."""

    __slots__ = ("address", "after", "before", "is_free", "pool", "size")

    def __init__(self, address: int, size: int, pool: "Pool") -> None:
        self.address = address
        self.size = size
        self.pool = pool
        self.is_free = False
        self.before: Chunk | None = None
        self.after: Chunk | None = None

    def release(self) -> None:
        self.is_free = True
        bisect.insort(self.pool, (self.size, self.address, self))

    def claim(self) -> "Chunk":
        self.is_free = False
        del self.pool[bisect.bisect_left(self.pool, (self.size, self.address))]
        return self

    def split(self, size: int) -> None:
        rest = Chunk(self.address + size, self.size - size, self.pool)
        rest.before = self
        rest.after = self.after
        if self.after:
            self.after.before = rest
        self.size = size
        self.after = rest
        rest.release()

    def absorb(self, following: "Chunk") -> "Chunk":
        self.size += following.size
        self.after = following.after
        if self.after:
            self.after.before = self
        return self


# The free chunks of one stream and size class, sorted by size and then by address.
Pool = list[tuple[int, int, Chunk]]


class CachingAllocator:
    """A freed chunk is reusable at once. On a GPU it may wait for another stream, so `reserved` is an estimate."""

    def __init__(self, capacity: float = math.inf) -> None:
        self.capacity = capacity
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        # It keeps allocating after an overflow, so that a case which does not fit still has figures.
        self.overflowed = False
        self._pools: defaultdict[tuple[int, bool], Pool] = defaultdict(list)
        self._next_address = 0

    def allocate(self, size: int, stream: int = 0) -> Chunk:
        size = round_up(size, _ROUNDING)
        is_small = size <= _SMALL_REQUEST
        pool = self._pools[stream, is_small]
        best = bisect.bisect_left(pool, (size, -1))
        chunk = pool[best][2].claim() if best < len(pool) else self._new_segment(size, pool)
        # A remainder that only a small request could use is not split off a large chunk, and counts as allocated.
        largest_unsplit_remainder = 0 if is_small else _SMALL_REQUEST
        if chunk.size - size > largest_unsplit_remainder:
            chunk.split(size)
        self.allocated += chunk.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return chunk

    def _new_segment(self, size: int, pool: Pool) -> Chunk:
        if size <= _SMALL_REQUEST:
            size = _SMALL_SEGMENT
        elif size < _MEDIUM_REQUEST:
            size = _MEDIUM_SEGMENT
        else:
            size = round_up(size, _LARGE_ROUNDING)
        if self.reserved + size > self.capacity:
            self.empty_cache()
        if self.reserved + size > self.capacity:
            self.overflowed = True
        self._next_address += size
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return Chunk(self._next_address - size, size, pool)

    def free(self, chunk: Chunk) -> None:
        self.allocated -= chunk.size
        if chunk.after and chunk.after.is_free:
            chunk.absorb(chunk.after.claim())
        if chunk.before and chunk.before.is_free:
            chunk = chunk.before.claim().absorb(chunk)
        chunk.release()

    def empty_cache(self) -> None:
        """Give the segments that are wholly free back to the driver."""
        for pool in self._pools.values():
            for size, _, chunk in list(pool):
                if not chunk.before and not chunk.after:
                    chunk.claim()
                    self.reserved -= size

    def reset_peaks(self) -> None:
        self.peak_allocated = self.allocated
        self.peak_reserved = self.reserved
