"""Watch every tensor op, and keep the ledger. This slows a step, so it never runs during a timed one.

Private torch APIs: the dispatch mode, storage identity and use counts, and the running autograd node.
"""

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shardbench.worker.probe.ledger import FIRST_DEVICE, HOST, Block, Ledger, local

aten = torch.ops.aten
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_ADD, _FROM_PYTHON = aten.add.Tensor, aten.lift_fresh.default
_ACCUMULATORS = {aten.detach.default, aten.add_.Tensor}
_MERGERS = {aten.cat.default, aten._to_copy.default, aten.clone.default, _ADD}
_ATTENTION_KERNELS = {
    aten._scaled_dot_product_flash_attention.default: "flash",
    aten._scaled_dot_product_flash_attention_for_cpu.default: "flash",
    aten._scaled_dot_product_efficient_attention.default: "memory-efficient",
    aten._scaled_dot_product_cudnn_attention.default: "cuDNN",
    # The math kernel is a sequence of ordinary ops, and only this one is particular to it.
    aten._safe_softmax.default: "math",
}
_COLLECTIVES = {
    "allgather": "all_gather",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "all_reduce": "all_reduce",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "reduce": "reduce",
}


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    if isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, Tensor):
                found.append(item)
            elif isinstance(item, list | tuple):
                found += tensors_in(item)
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map_tensors(function, item) for item in value)
    return value


def payload_bytes(operands: Any) -> int:
    """A collective's full buffer: what a gather yields, or a reduction takes."""
    return max(sum(tensor.nbytes for tensor in tensors_in(operand)) for operand in operands)


@cache
def collective_name(op: Any) -> str | None:
    if op.namespace not in ("c10d", "_c10d_functional"):
        return None
    return next((name for fragment, name in _COLLECTIVES.items() if fragment in op.__name__), None)


def _node_name() -> str:
    node = torch._C._current_autograd_node()
    return "" if node is None else node.name()


@contextlib.contextmanager
def untracked() -> Iterator[None]:
    """For our own look at tensors, which is no part of the work."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield


class Tracker(TorchDispatchMode):
    def __init__(self, device_type: str, ledger: Ledger | None = None) -> None:
        super().__init__()
        self.ledger = ledger or Ledger()
        self.collectives: dict[str, dict[str, Any]] = {}
        self.attention_kernels: set[str] = set()
        self.assumptions: set[str] = set()
        # Tokens and vocabulary size, which mark a tensor as logits.
        self.logits_shape: tuple[int, int] | None = None
        self._device_type = device_type
        self._resize_storage = torch.UntypedStorage.resize_
        self._sole_owner_uses: int | None = None
        # A GPU is tracked only after its timed steps, so older storages are entered when they are first seen.
        self._joins_late = device_type == "cuda"

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the guard against compilation costs more than the tracking

    def start(self) -> None:
        self.__enter__()
        torch.UntypedStorage.resize_ = lambda storage, size: self.resize_storage(storage, size)
        leaf = torch.ones(1, requires_grad=True)
        (leaf * 2 + leaf * 3).sum().backward()  # see _would_add_in_place
        self.ledger.is_open = True

    def resume(self) -> None:
        """Between steps, the same bytes are held as when tracking stopped, but not all in the same storages."""
        self.start()
        with untracked():
            tensors = [local(item) for item in gc.get_objects() if issubclass(type(item), Tensor)]
            self.ledger.adopt(
                tensor.untyped_storage() for tensor in tensors if tensor.untyped_storage().device.type == "cpu"
            )

    def stop(self) -> None:
        torch.UntypedStorage.resize_ = self._resize_storage
        self.__exit__(None, None, None)
        self.ledger.close()

    def begin_step(self) -> None:
        self.ledger.begin_step()
        self.collectives = {}

    def resize_storage(self, storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        """The FSDPs free and refill gathered weights this way, past the dispatcher."""
        self._resize_storage(storage, size)
        if block := self.ledger.blocks.get(storage._cdata):
            self.ledger.resize(block, size)
        return storage

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it unwraps itself, and the local op comes back here
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if types or torch._C._get_dispatch_mode(_FAKE_MODE):  # DTensor works out shapes on fake tensors
                return op(*args, **kwargs)
            return self._observe(op, args, kwargs)

    def _observe(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
        blocks = [self._known(tensor) for tensor in inputs]
        accumulates = op in _ACCUMULATORS and _node_name().endswith("AccumulateGrad")
        for tensor, block in zip(inputs, blocks, strict=True):
            if block and type(tensor) is not Tensor and isinstance(tensor, torch.nn.Parameter):
                block.label("gathered")  # unless it proves to be the copy that stays
            if block and accumulates:
                block.label("gradients")
        if name := collective_name(op):
            return self._observe_collective(name, op, args, kwargs, inputs)
        if kernel := _ATTENTION_KERNELS.get(op):
            self.attention_kernels.add(kernel)
        if op.is_view and op is not _FROM_PYTHON:
            return op(*args, **kwargs)
        reuses_first = op is _ADD and self._would_add_in_place(inputs, blocks)
        result = self.execute(op, args, kwargs, inputs, blocks)
        if reuses_first and blocks[0]:
            self.ledger.attach(blocks[0], result.untyped_storage())
        for tensor in tensors_in(result):
            if not tensor.is_meta:
                self._enter_output(op, tensor, inputs, blocks)
        return result

    def _place(self, tensor: Tensor) -> int:
        return FIRST_DEVICE + (tensor.device.index or 0) if tensor.device.type == self._device_type else HOST

    def _known(self, tensor: Tensor) -> Block | None:
        storage = tensor.untyped_storage()
        block = self.ledger.blocks.get(storage._cdata)
        if block is None and self._joins_late and tensor.is_cuda:
            return self.ledger.add(storage, self._place(tensor), role="other")
        return block

    def _enter_output(self, op: Any, tensor: Tensor, inputs: list[Tensor], blocks: list[Block | None]) -> None:
        storage = tensor.untyped_storage()
        if block := self.ledger.blocks.get(storage._cdata):
            if storage.nbytes() != block.size:
                self.ledger.resize(block, storage.nbytes())
            return
        if op is not _FROM_PYTHON and None in blocks and any(storage is given.untyped_storage() for given in inputs):
            return  # written in place, and never ours
        block = self.enter_storage(tensor, blocks)
        if self.ledger.phase == "backward" and _node_name().endswith("AccumulateGrad"):
            block.label("communication")  # made by a backend's hook on a finished gradient
        if op in _MERGERS:
            if self.ledger.phase == "backward":
                block.sources = [source for source in blocks if source]
            elif self.ledger.phase == "forward" and inputs and isinstance(inputs[0], torch.nn.Parameter):
                block.label("gathered")  # autocast's 16-bit copy of a weight
        if self.logits_shape and tensor.dim() > 1 and tensor.shape[-1] == self.logits_shape[1]:
            rows = tensor.numel() // tensor.shape[-1]
            if rows == self.logits_shape[0]:
                block.label("logits")

    def _would_add_in_place(self, inputs: list[Tensor], blocks: list[Block | None]) -> bool:
        """Autograd sums two gradients in place when it alone holds the first, but never under a dispatch mode.

        Counting such a sum as in place keeps tied embeddings from costing one gradient too many.
        """
        if len(inputs) != 2 or torch.is_grad_enabled() or not _node_name():
            return False
        first, second = inputs
        uses = first._use_count() + torch._C._storage_Use_Count(first.untyped_storage()._cdata)
        if self._sole_owner_uses is None:
            self._sole_owner_uses = uses  # the counts differ between torch releases, so `start` shows them
        same_form = first.shape == second.shape and first.dtype == second.dtype
        return uses <= self._sole_owner_uses and same_form and blocks[0] is not None and blocks[0].size == first.nbytes

    def _observe_collective(self, name: str, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        self.ledger.label("communication", inputs)
        # DeepSpeed and DDP broadcast integers to settle their schedules, in their first steps only.
        if name != "broadcast" or inputs[0].is_floating_point():
            totals = self.collectives.setdefault(name, {"count": 0, "bytes": 0, "bytes_by_dtype": Counter()})
            totals["count"] += 1
            totals["bytes"] += payload_bytes(args)
            totals["bytes_by_dtype"][str(inputs[0].dtype).removeprefix("torch.")] += payload_bytes(args)
        return self.communicate(op, args, kwargs)

    # What the predicted mode does differently.

    def execute(
        self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], blocks: list[Block | None]
    ) -> Any:
        return op(*args, **kwargs)

    def enter_storage(self, tensor: Tensor, input_blocks: list[Block | None]) -> Block:
        return self.ledger.add(tensor.untyped_storage(), self._place(tensor))

    def communicate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._device_type != "cpu" or op.namespace != "c10d":
            return op(*args, **kwargs)
        # gloo's threads let go of their operands at random moments. Lending them copies makes the count repeat.
        copies = map_tensors(torch.clone, args)
        result = op(*copies, **kwargs)
        work = result[-1] if isinstance(result, tuple) else result
        if work is not None:
            work.wait()
        for original, copy in zip(tensors_in(args[0]), tensors_in(copies[0]), strict=True):
            original.data.copy_(copy)
        return (args[0], work) if isinstance(result, tuple) else result
