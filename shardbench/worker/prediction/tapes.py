"""Note what some ops do to the ledger in a rehearsal, which counts for nothing, and do that again without the ops.

A tape knows each block of memory by a slot number. A slot holds its block as a variable would: the block is freed when
nothing else refers to it.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardbench.simulation import trace
from shardbench.worker.prediction.device import DeviceLedger, Resized
from shardbench.worker.prediction.fake_storage import empty_tensor
from shardbench.worker.prediction.fake_tensors import FakeTensorTracker
from shardbench.worker.probe.ledger import Allocation
from shardbench.worker.probe.tracker import untracked

# By slot: a storage, or a `_Block` for memory that no tensor outside the tape ever sees.
Slots = dict[int, Any]


class TensorForm(NamedTuple):
    """All that ops can learn of a fake tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    requires_grad: bool
    # autograd adds to a gradient in place only if that is no view.
    is_view: bool
    storage_bytes: int
    location: int
    values: int


def form_of(tensor: Tensor, ledger: DeviceLedger) -> TensorForm:
    with torch._C.DisableTorchFunction():
        allocation = ledger.find(tensor)
        assert allocation
        layout = (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)
        storage = (allocation.size, allocation.location, allocation.values)
        return TensorForm(*layout, tensor.requires_grad, tensor._base is not None, *storage)


def tensor_over(storage: torch.UntypedStorage, form: TensorForm) -> Tensor:
    with untracked():
        tensor = empty_tensor(form.dtype).set_(storage, form.offset, form.shape, form.stride)
        return tensor.view(form.shape) if form.is_view else tensor


class _Take(NamedTuple):
    slot: int
    location: int
    role: str
    size: int | tuple[int, ...]


class _Drop(NamedTuple):
    slot: int


class _Block:
    __slots__ = ("_allocation", "_ledger")

    def __init__(self, ledger: DeviceLedger, take: _Take) -> None:
        self._ledger = ledger
        if isinstance(take.size, tuple):
            self._allocation = ledger.reserve_workspace(take.location, take.size)
        else:
            self._allocation = ledger.reserve(take.location, take.role, take.size)

    def __del__(self) -> None:
        self._ledger.resize(self._allocation, 0)


class Tape(NamedTuple):
    steps: list[Any]
    # The slot and the form of each tensor that the ops return, or None in place of a missing one.
    results: list[tuple[int, TensorForm] | None]
    events: int
    model_flops: int

    def play(self, tracker: FakeTensorTracker, slots: Slots) -> list[Tensor | None]:
        """`slots` has to hold what the ops were given, and is left with what they keep."""
        ledger = tracker.ledger
        recorder = ledger.recorder
        forms = dict(filter(None, self.results))
        recorder.flush_calls()
        for step in self.steps:
            if type(step) is _Drop:
                del slots[step.slot]
            elif type(step) is not _Take:
                recorder.entries.append(step)
            elif step.slot in forms:
                form = forms[step.slot]
                slots[step.slot] = tracker.fake_storage(form.storage_bytes, step.location, step.role, form.values)
            else:
                slots[step.slot] = _Block(ledger, step)
        recorder.events += self.events
        recorder.model_flops += self.model_flops
        return [result and tensor_over(slots[result[0]], result[1]) for result in self.results]


class TapeRecorder:
    """Cuts tapes from one rehearsal. A later tape can free what an earlier one took."""

    def __init__(self, tracker: FakeTensorTracker) -> None:
        self._tracker = tracker
        self._ledger = tracker.ledger
        self._recorder = tracker.ledger.recorder
        self._slots: dict[Allocation, int] = {}

    def stand_in(self, form: TensorForm) -> Tensor:
        return tensor_over(self._tracker.fake_storage(form.storage_bytes, form.location, "other", form.values), form)

    def _slot_of(self, tensor: Tensor) -> int:
        with torch._C.DisableTorchFunction():
            allocation = self._ledger.find(tensor)
        assert allocation
        return self._slots.setdefault(allocation, len(self._slots))

    def start(self, inputs: Iterable[Tensor | None] = ()) -> list[int | None]:
        """Begin a tape, and return the slot of each input."""
        self._recorder.entries.clear()
        self._recorder.python_calls = 0
        self._recorder.model_flops = 0
        return [None if tensor is None else self._slot_of(tensor) for tensor in inputs]

    def cut(self, results: Iterable[Tensor | None] = ()) -> Tape:
        self._recorder.flush_calls()
        steps: list[Any] = []
        entries: list[Any] = self._recorder.entries
        for entry in entries:
            if type(entry) is not Resized:
                steps.append(entry)
                continue
            allocation = entry.allocation
            if entry.had_memory and allocation in self._slots:
                steps.append(_Drop(self._slots[allocation]))
            if entry.size:
                slot = self._slots.setdefault(allocation, len(self._slots))
                steps.append(_Take(slot, allocation.location, allocation.role, entry.size))
        kept = [None if each is None else (self._slot_of(each), form_of(each, self._ledger)) for each in results]
        events = sum(type(step) is trace.Record for step in steps)
        return Tape(steps, kept, events, self._recorder.model_flops)
