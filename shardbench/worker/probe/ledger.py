"""Which storages are alive, how large they are, and what they hold."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardbench.schema.record import ROLES

_PRECEDENCE = {role: index for index, role in enumerate(ROLES)}
_ROLE_BY_PHASE = {"forward": "activations", "backward": "activations", "optimizer": "temporaries"}
_TIMELINE_POINTS = 120
# Where a storage is. On CPU ranks, every tensor counts as on the device.
HOST, FIRST_DEVICE = 0, 1


class Block:
    """One storage. Its role may be learnt long after it was allocated, or freed."""

    __slots__ = ("hollow", "invented", "key", "pinned", "place", "role", "size", "sources", "watcher")

    def __init__(self, place: int, role: str) -> None:
        self.place, self.role, self.size, self.key = place, role, 0, 0
        self.sources: Iterable[Block] = ()
        self.watcher: object = None
        # Used by the predicted mode alone.
        self.hollow = self.invented = self.pinned = False

    def label(self, role: str) -> None:
        if _PRECEDENCE[role] < _PRECEDENCE[self.role]:
            self.role = role
            if role == "gradients":
                # What was joined, summed or cast into a gradient was a gradient already.
                for source in self.sources:
                    source.label(role)


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


class Ledger:
    def __init__(self) -> None:
        self.is_open = False
        self.phase = "build"
        self.blocks: dict[int, Block] = {}
        # A device block with its change in size, or None with the phase that starts.
        self._history: list[tuple[Block | None, Any]] = []
        self._step_start = 0
        self._live: Counter[int] = Counter()
        self._peaks: Counter[int] = Counter()

    def find(self, tensor: torch.Tensor) -> Block | None:
        return self.blocks.get(local(tensor).untyped_storage()._cdata)

    def add(self, storage: torch.UntypedStorage, place: int, role: str | None = None) -> Block:
        block = Block(place, role or _ROLE_BY_PHASE.get(self.phase, "other"))
        size = storage.nbytes()
        self.attach(block, storage)
        self.resize(block, size)
        return block

    def adopt(self, storages: Iterable[torch.UntypedStorage]) -> None:
        """Follow storages whose bytes are in the total already."""
        for storage in storages:
            if storage._cdata not in self.blocks:
                block = Block(FIRST_DEVICE, "other")
                block.size = storage.nbytes()
                self.attach(block, storage)

    def attach(self, block: Block, storage: torch.UntypedStorage) -> None:
        """Let the block stand for this storage, in place of any before it, until the storage dies."""
        self.blocks.pop(block.key, None)
        block.key = storage._cdata
        block.watcher = weakref.ref(storage, lambda _: self._release(block))
        self.blocks[block.key] = block

    def _release(self, block: Block) -> None:
        if self.blocks.pop(block.key, None):
            self.resize(block, 0)

    def resize(self, block: Block, size: int) -> None:
        change, block.size, place = size - block.size, size, block.place
        live = self._live[place] = self._live[place] + change
        if live > self._peaks[place]:
            self._peaks[place] = live
        if change and place != HOST:
            self._history.append((block, change))

    def label(self, role: str, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if block := self.find(tensor):
                block.label(role)

    def take_peaks(self) -> Counter[int]:
        """By place, since the last call."""
        peaks, self._peaks = self._peaks, self._live.copy()
        return peaks

    def begin_step(self) -> None:
        self._step_start = len(self._history)

    def enter(self, phase: str) -> None:
        self.phase = phase
        self._history.append((None, phase))

    def close(self) -> None:
        self.is_open = False
        for block in list(self.blocks.values()):
            block.watcher = None
        self.blocks.clear()
        self._history.clear()

    def anatomy(self) -> dict[str, Any]:
        """The fullest device's bytes by role at the telling moments of the latest step, and their total through it."""
        places = {block.place for block, _ in self._history if block} or {FIRST_DEVICE}
        return max(map(self._anatomy_of, places), key=lambda anatomy: anatomy["moments"]["peak"].total())

    def _anatomy_of(self, place: int) -> dict[str, Any]:
        held: Counter[str] = Counter()
        for block, change in self._history[: self._step_start]:
            if block and block.place == place:
                held[block.role] += change
        total = peak = held.total()
        phase = peak_phase = "forward"
        moments, stretches = {"between_steps": +held, "peak": +held}, [(phase, [total])]
        for block, change in self._history[self._step_start :]:
            if block is None:
                if change != phase:
                    stretches.append((change, [total]))
                phase = change
                if phase != "forward":
                    moments["after_forward" if phase == "backward" else "before_update"] = +held
            if block is None or block.place != place:
                continue
            held[block.role] += change
            total += change
            stretches[-1][1].append(total)
            if total > peak:
                peak, peak_phase, moments["peak"] = total, phase, +held
        timeline = []
        for name, totals in stretches:
            stride = -(-len(totals) * len(stretches) // _TIMELINE_POINTS)
            timeline += [(name, max(totals[at : at + stride])) for at in range(0, len(totals), stride)]
        return {"moments": moments, "peak_phase": peak_phase, "timeline": timeline}
