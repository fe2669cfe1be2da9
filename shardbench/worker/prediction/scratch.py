"""Take from the allocator what workspaces.py says that a kernel needs besides its outputs.

Private torch APIs: the running backward pass.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from shardbench.schema.gpu import Gpu
from shardbench.worker.prediction import torch_releases, workspaces
from shardbench.worker.prediction.device import DeviceLedger
from shardbench.worker.probe.ledger import Allocation


class Scratch:
    """`before` and `after` are called around an op's outputs. The caller frees what they return when the op is done."""

    def __init__(self, ledger: DeviceLedger, gpus: Sequence[Gpu]) -> None:
        self._ledger = ledger
        self._gpus = gpus
        self._kept: set[tuple[str, bool, int, int]] = set()

    def before(self, op: Any, args: Any, location: int) -> list[Allocation]:
        return [self._ledger.reserve(location, "other", size) for size in workspaces.input_copies(op, args)]

    def after(self, op: Any, args: Any, location: int) -> list[Allocation]:
        held = []
        if workspaces.has_temporaries(op):
            by_gpu = [workspaces.temporaries(gpu, op, args) for gpu in self._gpus]
            for sizes in itertools.zip_longest(*by_gpu, fillvalue=0):
                held.append(self._ledger.reserve_workspace(location, sizes))
        for library in workspaces.cublas_libraries(op, args):
            # Until they were freed after each call, torch kept one for each thread and stream. On CUDA, the backward
            # pass has a thread of its own.
            owner = (library, torch._C._current_graph_task_id() != -1, location, self._ledger.recorder.stream)
            # A rehearsal can keep nothing, and the layers before what it stands for have made the workspace by then.
            if owner in self._kept or (self._ledger.is_rehearsing and not torch_releases.FREES_CUBLAS_WORKSPACES):
                continue
            sizes = tuple(workspaces.cublas_bytes(gpu, library) for gpu in self._gpus)
            workspace = self._ledger.reserve_workspace(location, sizes)
            if torch_releases.FREES_CUBLAS_WORKSPACES:
                held.append(workspace)
            else:
                self._kept.add(owner)
        return held
