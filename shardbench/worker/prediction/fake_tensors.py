"""The tracker of the predicted mode, which skips the arithmetic of every op that involves a fake tensor.

A value that is computed from a fake tensor is a guess, because it reads as zero. A model whose control flow depends on
such a value is never predicted in silence.

Private torch APIs: op schemas, storage identity, and calling the kernel of one dispatch key.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardbench.errors import Unsupported
from shardbench.units import MIB
from shardbench.worker.patches.patch import patch
from shardbench.worker.prediction.device import DeviceLedger
from shardbench.worker.prediction.fake_storage import META, FakeStorage, empty_tensor
from shardbench.worker.probe.ledger import FIRST_DEVICE, ON_HOST, Allocation
from shardbench.worker.probe.tracker import Tracker, map_tensors, payload_bytes, tensors_in

aten = torch.ops.aten
_MAY_MIX_DEVICES = {"aten::copy_", "aten::_foreach_copy_", "aten::index", "aten::index_put_", "aten::_index_put_impl_"}
# These make views, although their schemas do not say so.
_UNDECLARED_VIEWS = {"aten::_unsafe_view", "aten::unsafe_split", "aten::set_", "aten::lift_fresh"}
_MATMULS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
# What torch takes from its allocator for cuBLAS on an H100, once for each thread that multiplies.
CUBLAS_WORKSPACE_BYTES = 32 * MIB
# The allocation of each input of an op, or None for a tensor that is older than the tracking.
Allocations = list[Allocation | None]


class OpKind(Enum):
    WRITTEN_IN_PYTHON = auto()
    TOUCHES_NO_VALUES = auto()
    # Its result is a Python value, or has a shape that depends on values.
    READS_VALUES = auto()
    WRITES_IN_PLACE = auto()
    CREATES_TENSORS = auto()


@cache
def _kind(op: Any) -> OpKind:
    schema = op._schema
    if op.namespace == "fsdp":
        return OpKind.WRITTEN_IN_PYTHON
    if op.namespace in ("profiler", "_c10d_functional") or torch.Tag.inplace_view in op.tags:
        return OpKind.TOUCHES_NO_VALUES
    if schema.name in _UNDECLARED_VIEWS:
        return OpKind.TOUCHES_NO_VALUES
    # Indexing depends on values only through boolean masks, which `execute` turns into positions first.
    if op is aten.index.Tensor:
        return OpKind.CREATES_TENSORS
    if torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags:
        return OpKind.READS_VALUES
    if schema.is_mutable and all(value.alias_info for value in schema.returns):
        return OpKind.WRITES_IN_PLACE
    return OpKind.CREATES_TENSORS


def _written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    out_arguments = [kwargs[argument.name] for argument in op._schema.arguments if argument.is_out]
    return out_arguments or [args[0]]


def _location(allocation: Allocation | None) -> int:
    return allocation.location if allocation else ON_HOST


def _any_is_fake(allocations: Allocations) -> bool:
    return any(allocation and allocation.is_fake for allocation in allocations)


def _any_is_guessed(allocations: Allocations) -> bool:
    return any(allocation and allocation.is_guessed for allocation in allocations)


def _refuse_mixed_devices(op: Any, inputs: list[Tensor], allocations: Allocations) -> None:
    if len(set(map(_location, allocations))) < 2 or op._schema.name in _MAY_MIX_DEVICES:
        return
    locations = set()
    for tensor, allocation in zip(inputs, allocations, strict=True):
        # CUDA accepts an empty tensor from anywhere, and a single number from the host.
        is_host_scalar = tensor.dim() == 0 and _location(allocation) == ON_HOST
        if tensor.numel() and not is_host_scalar:
            locations.add(_location(allocation))
    if len(locations) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got tensors on several")


class FakeTensorTracker(Tracker):
    ledger: DeviceLedger

    def __init__(self, ledger: DeviceLedger, allows_host_collectives: bool = False) -> None:
        super().__init__("cpu", ledger)
        self._allows_host_collectives = allows_host_collectives
        self._storage = FakeStorage()
        self._real_size: Callable[[Any], int] = torch.UntypedStorage.nbytes
        self._workspaces: set[tuple[str, int]] = set()
        self._latest_gpu = FIRST_DEVICE
        # Placement sets these two: the location that the running Python call asks for, and that call's arguments.
        self.requested_location: int | None = None
        self.call_arguments: Any = None

    def start(self) -> None:
        def recorded_size(storage: torch.UntypedStorage) -> int:
            allocation = self.ledger.allocations.get(storage._cdata)
            return allocation.size if allocation else self._real_size(storage)

        for name in ("nbytes", "size"):
            patch(torch.UntypedStorage, name, recorded_size, "resizing a fake storage changes only its recorded size")
        super().start()

    def resize_storage(self, storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        allocation = self.ledger.allocations.get(storage._cdata)
        if allocation is None or size > self._real_size(storage):
            return super().resize_storage(storage, size)
        self.ledger.resize(allocation, size)
        return storage

    def location_of(self, tensor: Tensor) -> int:
        return _location(self.ledger.find(tensor))

    def _output_location(self, allocations: Allocations) -> int:
        if self.requested_location is not None:
            return self.requested_location
        if allocations:
            return max(map(_location, allocations))
        # The tensor is made inside C++, so it goes where the arguments of the enclosing Python call are. Only DDP's
        # reducer makes tensors outside any such call.
        if self.call_arguments is None:
            return FIRST_DEVICE
        location = max(map(self.location_of, tensors_in(self.call_arguments)), default=ON_HOST)
        # One call to backward can cross several GPUs.
        if location != ON_HOST and self.ledger.phase == "backward":
            return self._latest_gpu
        return location

    def record_storage(self, tensor: Tensor, input_allocations: Allocations) -> Allocation:
        allocation = self.ledger.add(tensor.untyped_storage(), self._output_location(input_allocations))
        if allocation.location != ON_HOST:
            self._latest_gpu = allocation.location
        allocation.is_fake = self._storage.is_fake(tensor)
        allocation.is_guessed = allocation.is_fake or _any_is_guessed(input_allocations)
        return allocation

    def execute(
        self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], allocations: Allocations
    ) -> Any:
        kind = _kind(op)
        stays_on_meta = inputs and inputs[0].is_meta and not kwargs.get("device")
        if kind is OpKind.TOUCHES_NO_VALUES or stays_on_meta or kwargs.get("device") == META:
            return op(*args, **kwargs)
        if kind is OpKind.WRITTEN_IN_PYTHON:
            return self._trace_inside(op, args, kwargs)
        _refuse_mixed_devices(op, inputs, allocations)
        if op in _MATMULS:
            self._reserve_workspace(self._output_location(allocations))
        if kind is OpKind.WRITES_IN_PLACE:
            return self._write_in_place(op, args, kwargs, allocations)
        if kind is OpKind.READS_VALUES:
            self.note_read(inputs, decides_shape=torch.Tag.dynamic_output_shape in op.tags)
            return op(*args, **kwargs)
        if op is aten.index.Tensor:
            args = (args[0], self._masks_to_positions(args[1]))
        outputs = self._storage.infer(op, args, kwargs)
        if _any_is_fake(allocations) or outputs.any_is_large or "empty" in op.__name__:
            return self._storage.build(outputs.layouts)
        try:
            return op(*args, **kwargs)
        except NotImplementedError:
            # Only CUDA has a kernel for this op.
            return self._storage.build(outputs.layouts)

    def _reserve_workspace(self, location: int) -> None:
        thread = ("autograd" if self.ledger.phase == "backward" else "main", location)
        if location != ON_HOST and thread not in self._workspaces:
            self._workspaces.add(thread)
            self.ledger.resize(Allocation(location, "other"), CUBLAS_WORKSPACE_BYTES)

    def _write_in_place(self, op: Any, args: Any, kwargs: dict[str, Any], allocations: Allocations) -> Any:
        written = _written_arguments(op, args, kwargs)
        if _any_is_guessed(allocations):
            for tensor in tensors_in(written):
                if allocation := self.ledger.find(tensor):
                    allocation.is_guessed = True
        if not _any_is_fake(allocations):
            return op(*args, **kwargs)
        if not op._schema.returns:
            return None
        return written[0] if len(written) == 1 else tuple(written)

    def _trace_inside(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """FSDP2's own ops are Python functions whose schemas hide what they alias, so their bodies are traced."""
        if op._schema.name == "fsdp::record_grad_output_stream":
            return None
        keys = torch._C.DispatchKey
        # Calling a dispatch key that has no kernel is a segfault.
        candidates = (keys.CPU, keys.CompositeExplicitAutograd, keys.CompositeExplicitAutogradNonFunctional)
        key = next(filter(op.has_kernel_for_dispatch_key, candidates))
        with self:
            return op._op_dk(key, *args, **kwargs)

    def note_read(self, tensors: list[Tensor], decides_shape: bool = False) -> None:
        """Called when Python is about to see the values of these tensors."""
        if self.ledger.phase != "forward" or not _any_is_guessed(list(map(self.ledger.find, tensors))):
            return
        if decides_shape or any(tensor.dtype != torch.bool or tensor.numel() > 1 for tensor in tensors):
            raise Unsupported(
                "The model's shapes or control flow depend on computed values, such as expert routing, "
                "which a prediction does not have; measure it in mode emulated or gpu."
            )
        self.assumptions.add(
            "Assumed: where the model branches on a computed value, it goes as for all-zero activations."
        )

    def _masks_to_positions(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        """A meta kernel cannot count the true elements of a mask."""
        positions: list[Tensor | None] = []
        for index in indices:
            if index is not None and index.dtype == torch.bool:
                self.note_read([index], decides_shape=True)
                positions += index.nonzero(as_tuple=True)
            else:
                positions.append(index)
        return positions

    def communicate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        allocations = [self.ledger.find(tensor) for tensor in tensors_in(args)]
        if not self._allows_host_collectives and ON_HOST in map(_location, allocations):
            raise RuntimeError(f"NCCL takes no tensor from the host, but {op} got one")
        if op.namespace != "c10d":
            # A functional collective returns new tensors instead of writing to its arguments.
            result = self._storage.build(self._storage.infer(op, args, kwargs).layouts)
            for tensor in tensors_in(result):
                self.record_storage(tensor, allocations)
            return result
        if op._schema.name in ("c10d::allgather_", "c10d::reduce_scatter_"):
            # ProcessGroupNCCL flattens a list of tensors into a temporary.
            flat = Allocation(FIRST_DEVICE, "communication")
            self.ledger.resize(flat, payload_bytes(args))
            self.ledger.resize(flat, 0)
        if not _any_is_fake(allocations):
            return op(*args, **kwargs)
        if op._schema.name == "c10d::alltoall_base_":
            # Its split sizes must add up to the lengths of the empty tensors below.
            args = (*args[:3], [], [], *args[5:])
        # The op is run on empty tensors, only to get the Work object that the caller waits on.
        result = op(*map_tensors(lambda tensor: empty_tensor(tensor.dtype), args), **kwargs)
        return (args[0], result[-1]) if isinstance(result, tuple) else result
