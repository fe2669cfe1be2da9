"""The tracker of the predicted mode, which skips the arithmetic of every op that involves a fake tensor.

A value that is computed from a fake tensor is a guess, because fake tensors read as zeros. The tracker follows which
values those are, and guesses.py decides what it means when the model reads one.

Private torch APIs: op schemas, storage identity, and calling the kernel of one dispatch key.
"""

import contextlib
import gc
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardbench.backends.registry import BACKENDS
from shardbench.schema.gpu import Gpu
from shardbench.schema.job import Job
from shardbench.worker.patches.patch import patch
from shardbench.worker.prediction.device import DeviceLedger
from shardbench.worker.prediction.fake_storage import META, FakeStorage, Layout, Outputs, empty_tensor
from shardbench.worker.prediction.guesses import Guesses, Values, is_called_by_users_code
from shardbench.worker.prediction.op_kinds import OpKind, deciding_inputs, kind_of, skip_write, written_arguments
from shardbench.worker.prediction.op_recorder import OpRecorder
from shardbench.worker.prediction.scratch import Scratch
from shardbench.worker.probe.ledger import FIRST_DEVICE, ON_HOST, Allocation
from shardbench.worker.probe.tracker import Tracker, collective_name, map_tensors, payload_bytes, tensors_in

aten = torch.ops.aten
# Copies cross devices, and CUDA moves indices from the host by itself.
_MAY_MIX_DEVICES = {
    f"aten::{name}" for name in ("copy_", "_foreach_copy_", "index", "index_put", "index_put_", "_index_put_impl_")
}
# These take only a shape or a dtype from their input, so their values are known even when the input is fake.
_CONSTANTS_LIKE = {"aten::ones_like", "aten::full_like", "aten::new_ones", "aten::new_full"}
# Token ids, positions and padding masks keep their values, because models choose their attention masks by them. They
# have a few elements for each token at most: multimodal models, for example, keep four rows of positions.
_REAL_ELEMENTS_PER_TOKEN = 4
_MAX_REAL_ELEMENTS = 1 << 25
_MAX_DATA_BYTES = 1 << 30
_NEVER = 1 << 30
# With these, a script puts its data set on the GPU, or makes one up there.
_LOADS_DATA = {aten._to_copy.default, aten.randint.default, aten.randint.low}
# The allocation of each input of an op, or None for a tensor that is older than the tracking.
Allocations = list[Allocation | None]


def _location(allocation: Allocation | None) -> int:
    return allocation.location if allocation else ON_HOST


def _any_is_fake(allocations: Allocations) -> bool:
    return any([allocation.is_fake for allocation in allocations if allocation])  # noqa: C419


def _values(allocations: Allocations) -> int:
    return max([allocation.values for allocation in allocations if allocation], default=Values.KNOWN)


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

    def __init__(self, job: Job, gpu: Gpu) -> None:
        super().__init__("cpu", DeviceLedger(job))
        self.guesses = Guesses(self.assumptions)
        # One recording answers for the job's GPU and for those of its variants, unless they choose other kernels.
        self.gpus = [gpu, *(variant.gpu for variant in job.variants)]
        self.gpus_with_other_kernels: set[int] = set()
        self._scratch = Scratch(self.ledger, self.gpus)
        self._ops = OpRecorder(self.ledger, job)
        self._allows_host_collectives = BACKENDS[job.backend].reduces_on_host(job)
        self._real_elements = min(_REAL_ELEMENTS_PER_TOKEN * job.batch_size * job.seq_len, _MAX_REAL_ELEMENTS)
        self._real_elements = max(self._real_elements, job.batch_size * job.facts.read_input_elements)
        # A user's script makes its whole data set under the tracker, and its tokens must keep their values.
        self.keeps_data = False
        # What is known of the values of the running op's outputs.
        self._output_values: int = Values.KNOWN
        self._storage = FakeStorage()
        # The form of the running op, if its outputs are fake. Ops of one form run the same kernel.
        self._form: Outputs | None = None
        self._real_size: Callable[[Any], int] = torch.UntypedStorage.nbytes
        self._latest_gpu = FIRST_DEVICE
        # Placement sets these two: the location that the running Python call asks for, and that call's arguments.
        self.requested_location: int | None = None
        self.call_arguments: Any = None

    def keep_values_of(self, tokens: int) -> None:
        """From now on, batches have up to this many tokens."""
        self._real_elements = max(self._real_elements, min(_REAL_ELEMENTS_PER_TOKEN * tokens, _MAX_REAL_ELEMENTS))

    def start(self) -> None:
        def recorded_size(storage: torch.UntypedStorage) -> int:
            allocation = self.ledger.allocations.get(storage._cdata)
            return allocation.size if allocation else self._real_size(storage)

        for name in ("nbytes", "size"):
            patch(torch.UntypedStorage, name, recorded_size, "resizing a fake storage changes only its recorded size")
        # The recording is millions of small objects that all stay. Full collections would only go through them again.
        young, middle, _ = gc.get_threshold()
        gc.set_threshold(young, middle, _NEVER)
        super().start()

    def resize_storage(self, storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        allocation = self.ledger.allocations.get(storage._cdata)
        if allocation is None or size > self._real_size(storage):
            return super().resize_storage(storage, size)
        self.ledger.resize(allocation, size)
        return storage

    def location_of(self, tensor: Tensor) -> int:
        # transformers builds some masks under vmap, whose tensors have no storage of their own.
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return _location(self.ledger.find(tensor))

    def is_fake(self, tensor: Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            return _any_is_fake([self.ledger.find(tensor)])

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
        allocation.values = self._output_values
        return allocation

    def fake_storage(self, size: int, location: int, role: str, values: int) -> torch.UntypedStorage:
        """A storage that no op has made."""
        storage = self._storage.fake(size)
        allocation = self.ledger.add(storage, location, role)
        allocation.is_fake = True
        allocation.values = values
        return storage

    def observe_op(
        self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], allocations: Allocations
    ) -> Any:
        if op is not aten.add.Tensor or self.ledger.phase != "backward" or torch.is_grad_enabled():
            return self._launch(op, args, kwargs, inputs, allocations)
        with self.ledger.recorder.summing_gradients():
            return self._launch(op, args, kwargs, inputs, allocations)

    def _launch(
        self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], allocations: Allocations
    ) -> Any:
        """Also take from the allocator what the op's CUDA kernel would take besides its outputs, and record it."""
        if args and args[0] is None and op._schema.name.endswith("attention_backward"):
            # DDP's search for unused weights sends undefined gradients through the graph. CUDA returns at once.
            return (None,) * len(op._schema.returns)
        location = max(map(_location, allocations), default=ON_HOST)
        held = [] if location == ON_HOST else self._scratch.before(op, args, location)
        result = super().observe_op(op, args, kwargs, inputs, allocations)
        if location != ON_HOST:
            held += self._scratch.after(op, args, location)
        form, self._form = self._form, None
        self._ops.record(op, args, kwargs, inputs, allocations, result, form)
        for allocation in held:
            self.ledger.resize(allocation, 0)
        return result

    def record_skipped_kernel(self, name: str, tensors: Sequence[Tensor]) -> None:
        self._ops.record_skipped(name, tensors)

    def execute(
        self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], allocations: Allocations
    ) -> Any:
        kind = kind_of(op)
        self._output_values = _values(allocations)
        if op._schema.name == "_c10d_functional::wait_tensor":
            self.ledger.recorder.wait_for_output(args[0])
        stays_on_meta = inputs and inputs[0].is_meta and not kwargs.get("device")
        if kind is OpKind.TOUCHES_NO_VALUES or stays_on_meta or kwargs.get("device") == META:
            return op(*args, **kwargs)
        if kind is OpKind.WRITTEN_IN_PYTHON:
            return self._trace_inside(op, args, kwargs)
        _refuse_mixed_devices(op, inputs, allocations)
        if kind is OpKind.WRITES_IN_PLACE:
            return self._write_in_place(op, args, kwargs, allocations)
        if kind is OpKind.READS_VALUES:
            self.note_read(deciding_inputs(op, inputs), decides_shape=torch.Tag.dynamic_output_shape in op.tags)
            return op(*args, **kwargs)
        if op is aten.index.Tensor:
            args = (args[0], self._masks_to_positions(args[1]))
        return self._create(op, args, kwargs, allocations)

    def _create(self, op: Any, args: Any, kwargs: dict[str, Any], allocations: Allocations) -> Any:
        if "empty" in op.__name__:
            outputs = self._storage.infer(op, args, kwargs)
            # Weights start as empty tensors, and the writes that would initialise a fake one are skipped.
            self._output_values = Values.FROM_WEIGHTS if outputs.any_is_large else Values.KNOWN
            return self._storage.build(outputs.layouts)
        if op._schema.name in _CONSTANTS_LIKE:
            allocations = []
            self._output_values = Values.KNOWN
        if op._schema.name == "aten::rand" and math.prod(args[0]) == 1 and is_called_by_users_code():
            # One random number usually decides whether a layer is skipped, and later steps will draw others.
            self._output_values = Values.DROPPED
        is_known = self._output_values == Values.KNOWN
        outputs = self._storage.infer(op, args, kwargs, self._real_elements if is_known else 0)
        is_small = not outputs.any_is_large or (is_known and self._is_data(op, outputs.layouts, allocations))
        if not _any_is_fake(allocations) and is_small:
            # The exception means that only CUDA has a kernel for this op.
            with contextlib.suppress(NotImplementedError):
                return op(*args, **kwargs)
        self._output_values = max(self._output_values, Values.DROPPED)
        self._form = outputs
        return self._storage.build(outputs.layouts)

    def _is_data(self, op: Any, layout: Any, allocations: Allocations) -> bool:
        """Whether the output holds the tokens, labels or masks of a script's data set."""
        if not (self.keeps_data and isinstance(layout, Layout)) or layout.dtype.is_floating_point:
            return False
        is_loaded = op in _LOADS_DATA or self._output_location(allocations) == ON_HOST
        return is_loaded and layout.dtype != torch.uint8 and layout.storage_bytes <= _MAX_DATA_BYTES

    def _write_in_place(self, op: Any, args: Any, kwargs: dict[str, Any], allocations: Allocations) -> Any:
        if self._output_values != Values.KNOWN:
            for tensor in tensors_in(written_arguments(op, args, kwargs)):
                if allocation := self.ledger.find(tensor):
                    allocation.values = self._output_values
        if _any_is_fake(allocations):
            return skip_write(op, args, kwargs)
        return op(*args, **kwargs)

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
        values = _values([self.ledger.find(tensor) for tensor in tensors])
        self.guesses.check_read(tensors, values, self.ledger.phase, decides_shape)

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
        result = self._skip_collective(op, args, kwargs, allocations)
        if any(map(_location, allocations)):
            size = payload_bytes(args if op.namespace == "c10d" else (*args, result))
            self.ledger.recorder.collective(str(collective_name(op)), op, args, size, result)
        return result

    def _skip_collective(self, op: Any, args: Any, kwargs: dict[str, Any], allocations: Allocations) -> Any:
        if not self._allows_host_collectives and ON_HOST in map(_location, allocations):
            raise RuntimeError(f"NCCL takes no tensor from the host, but {op} got one")
        if op.namespace != "c10d":
            # A functional collective returns new tensors instead of writing to its arguments.
            result = self._storage.build(self._storage.infer(op, args, kwargs).layouts)
            self._output_values = _values(allocations)
            for tensor in tensors_in(result):
                self.record_storage(tensor, allocations)
            return result
        if op._schema.name in ("c10d::allgather_", "c10d::reduce_scatter_"):
            # ProcessGroupNCCL flattens a list of tensors into a temporary.
            flat = self.ledger.reserve(FIRST_DEVICE, "communication", payload_bytes(args))
            self.ledger.resize(flat, 0)
        if not _any_is_fake(allocations):
            if is_called_by_users_code():
                # The other ranks' values are missing from the result.
                for allocation in filter(None, allocations):
                    allocation.values = max(allocation.values, Values.DROPPED)
            return op(*args, **kwargs)
        if op._schema.name == "c10d::alltoall_base_":
            # Its split sizes must add up to the lengths of the empty tensors below.
            args = (*args[:3], [], [], *args[5:])
        # The op is run on empty tensors, only to get the Work object that the caller waits on.
        result = op(*map_tensors(lambda tensor: empty_tensor(tensor.dtype), args), **kwargs)
        return (args[0], result[-1]) if isinstance(result, tuple) else result
