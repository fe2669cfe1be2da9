"""Ops without arithmetic. A large tensor is hollow: its storage points into one read-only mapping of zeros.

Small tensors stay real, because libraries steer by them. A value computed from a hollow tensor is invented, and a
model that steers by an invented value is not predicted silently.
"""

import itertools
import mmap
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from shardbench.errors import Unsupported
from shardbench.units import GIB, KIB, MIB, TIB
from shardbench.worker.prediction.device import DeviceLedger
from shardbench.worker.probe.ledger import FIRST_DEVICE, HOST, Block
from shardbench.worker.probe.tracker import Tracker, map_tensors, payload_bytes, tensors_in

aten = torch.ops.aten
CPU, META = torch.device("cpu"), torch.device("meta")
_REAL_FLOAT_BYTES, _REAL_INTEGER_BYTES = KIB, 4 * MIB
# zero.Init replaces these while it is active.
_empty, _zeros = torch.empty, torch.zeros
_MAY_MIX_DEVICES = {"aten::copy_", "aten::_foreach_copy_", "aten::index", "aten::index_put_", "aten::_index_put_impl_"}
_MATMULS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
# What torch takes from its allocator for cuBLAS on an H100, once for each thread that multiplies.
CUBLAS_WORKSPACE_BYTES = 32 * MIB


class Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    size: int
    is_large: bool


def _layout(tensor: Tensor) -> Layout:
    size = tensor.untyped_storage().nbytes()
    is_large = size > (_REAL_FLOAT_BYTES if tensor.is_floating_point() else _REAL_INTEGER_BYTES)
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, size, is_large)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return None if type(value) is torch.Generator else (type(value), value)


@cache
def _kind(op: Any) -> str:
    schema = op._schema
    if op.namespace == "fsdp":
        return "python"
    if op.namespace in ("profiler", "_c10d_functional") or torch.Tag.inplace_view in op.tags:
        return "metadata"
    if schema.name in ("aten::_unsafe_view", "aten::unsafe_split", "aten::set_", "aten::lift_fresh"):
        return "metadata"
    if torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags:
        return "index" if op is aten.index.Tensor else "reads"
    if schema.is_mutable and all(value.alias_info for value in schema.returns):
        return "writes"
    return "creates"


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [kwargs[argument.name] for argument in op._schema.arguments if argument.is_out] or [args[0]]


class HollowTracker(Tracker):
    ledger: DeviceLedger

    def __init__(self, ledger: DeviceLedger, host_collectives: bool = False) -> None:
        super().__init__("cpu", ledger)
        self._host_collectives = host_collectives
        # A stray write to the mapping is a segfault rather than a machine out of memory.
        self._mapping = mmap.mmap(-1, 2 * TIB, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=mmap.PROT_READ)
        self._base = numpy.frombuffer(self._mapping, numpy.uint8).ctypes.data
        # Libraries tell storages apart by address.
        self._offsets = (offset % (256 * GIB) for offset in itertools.count(0, 4096))
        self._layouts: dict[Any, tuple[Any, bool]] = {}
        self._workspaces: set[tuple[str, int]] = set()
        self._latest_gpu = FIRST_DEVICE
        # Set by Placement: the device that the running call names, and that call's arguments.
        self.target: int | None = None
        self.call_arguments: Any = None

    def start(self) -> None:
        # Backends free and refill storages in place. Only the recorded size changes, so they must read that one.
        blocks, real_size = self.ledger.blocks, torch.UntypedStorage.nbytes
        torch.UntypedStorage.nbytes = torch.UntypedStorage.size = lambda storage: (
            block.size if (block := blocks.get(storage._cdata)) else real_size(storage)
        )
        self._real_size: Callable[[Any], int] = real_size
        super().start()

    def resize_storage(self, storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        block = self.ledger.blocks.get(storage._cdata)
        if block is None or size > self._real_size(storage):
            return super().resize_storage(storage, size)
        self.ledger.resize(block, size)
        return storage

    def place_of(self, tensor: Tensor) -> int:
        return block.place if (block := self.ledger.find(tensor)) else HOST

    def _output_place(self, blocks: list[Block | None]) -> int:
        if self.target is not None:
            return self.target
        if blocks:
            return max(block.place if block else HOST for block in blocks)
        # Made inside C++, like a tensor of the call that encloses it. Outside any call, that is DDP's reducer.
        if self.call_arguments is None:
            return FIRST_DEVICE
        place = max(map(self.place_of, tensors_in(self.call_arguments)), default=HOST)
        # One call to backward can cross several GPUs.
        return self._latest_gpu if place != HOST and self.ledger.phase == "backward" else place

    def enter_storage(self, tensor: Tensor, input_blocks: list[Block | None]) -> Block:
        block = self.ledger.add(tensor.untyped_storage(), self._output_place(input_blocks))
        self._latest_gpu = block.place or self._latest_gpu
        block.hollow = 0 <= tensor.data_ptr() - self._base < 2 * TIB
        block.invented = block.hollow or any(given and given.invented for given in input_blocks)
        return block

    def execute(
        self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], blocks: list[Block | None]
    ) -> Any:
        kind = _kind(op)
        if (
            kind == "metadata"
            or kwargs.get("device") == META
            or (inputs and inputs[0].is_meta and not kwargs.get("device"))
        ):
            return op(*args, **kwargs)
        if kind == "python":
            return self._run_body(op, args, kwargs)
        if len(blocks) > 1:
            self._refuse_mixed_devices(op, inputs, blocks)
        if op in _MATMULS:
            self._reserve_workspace(self._output_place(blocks))
        has_hollow = any(block and block.hollow for block in blocks)
        if kind == "writes":
            return self._write(op, args, kwargs, blocks, has_hollow)
        if kind == "reads":
            self.note_read(inputs, decides_shape=torch.Tag.dynamic_output_shape in op.tags)
            return op(*args, **kwargs)
        if kind == "index":
            args = (args[0], [part for index in args[1] for part in self._positions(index)])
        layouts, is_large = self._infer(op, args, kwargs)
        if has_hollow or is_large or "empty" in op.__name__:
            return self._build(layouts)
        try:
            return op(*args, **kwargs)
        except NotImplementedError:  # a kernel that only CUDA has
            return self._build(layouts)

    def _reserve_workspace(self, place: int) -> None:
        thread = ("autograd" if self.ledger.phase == "backward" else "main", place)
        if place != HOST and thread not in self._workspaces:
            self._workspaces.add(thread)
            self.ledger.resize(Block(place, "other"), CUBLAS_WORKSPACE_BYTES)

    def _write(self, op: Any, args: Any, kwargs: dict[str, Any], blocks: list[Block | None], has_hollow: bool) -> Any:
        written = _written(op, args, kwargs)
        if any(block and block.invented for block in blocks):
            for tensor in tensors_in(written):
                if block := self.ledger.find(tensor):
                    block.invented = True
        if not has_hollow:
            return op(*args, **kwargs)
        return None if not op._schema.returns else written[0] if len(written) == 1 else tuple(written)

    def _run_body(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """FSDP2's own ops are Python functions whose schemas hide what they alias, so trace inside them."""
        if op._schema.name == "fsdp::record_grad_output_stream":
            return None
        keys = torch._C.DispatchKey
        # Calling a key that has no kernel is a segfault.
        usual = (keys.CPU, keys.CompositeExplicitAutograd, keys.CompositeExplicitAutogradNonFunctional)
        key = next(filter(op.has_kernel_for_dispatch_key, usual))
        with self:
            return op._op_dk(key, *args, **kwargs)

    def _refuse_mixed_devices(self, op: Any, inputs: list[Tensor], blocks: list[Block | None]) -> None:
        places = {block.place if block else HOST for block in blocks}
        if len(places) > 1 and op._schema.name not in _MAY_MIX_DEVICES:
            # CUDA accepts a single number from the host.
            places = {
                self.place_of(tensor) for tensor in inputs if tensor.numel() and (tensor.dim() or self.place_of(tensor))
            }
            if len(places) > 1:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got tensors on several")

    def note_read(self, tensors: list[Tensor], decides_shape: bool = False) -> None:
        """Python is about to see these values."""
        if self.ledger.phase != "forward" or not any(
            (block := self.ledger.find(t)) and block.invented for t in tensors
        ):
            return
        if decides_shape or any(tensor.dtype != torch.bool or tensor.numel() > 1 for tensor in tensors):
            raise Unsupported(
                "The model's shapes or control flow depend on computed values, such as expert routing, "
                "which a prediction does not have; measure it in mode emulated or gpu."
            )
        self.assumptions.add(
            "Assumed: where the model branches on a computed value, it goes as for all-zero activations."
        )

    def _positions(self, index: Tensor | None) -> tuple[Tensor | None, ...]:
        """A meta kernel cannot count a mask."""
        if index is None or index.dtype != torch.bool:
            return (index,)
        self.note_read([index], decides_shape=True)
        return index.nonzero(as_tuple=True)

    def _infer(self, op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
        key = (op, _signature(args), _signature(tuple(kwargs.items())) if kwargs else None)
        if (known := self._layouts.get(key)) is None:

            def on_meta(value: Any) -> Any:
                return map_tensors(
                    lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=META), value
                )

            options = {name: on_meta(value) for name, value in kwargs.items()}
            if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
                options["device"] = META
            try:
                result = op(*on_meta(args), **options)
            except RuntimeError as error:
                cause = str(error).partition("\n")[0].rstrip(".")
                raise Unsupported(
                    f"torch cannot trace {op} without data ({cause}); try mode emulated or gpu."
                ) from error
            is_large = any(_layout(tensor).is_large for tensor in tensors_in(result))
            known = self._layouts[key] = map_tensors(_layout, result), is_large
        return known

    def _build(self, layout: Any) -> Any:
        if isinstance(layout, Layout):
            if layout.is_large:
                storage = torch._C._construct_storage_from_data_pointer(
                    self._base + next(self._offsets), CPU, layout.size
                )
            else:
                storage = _zeros(layout.size, dtype=torch.uint8).untyped_storage()
            return _empty(0, dtype=layout.dtype).set_(storage, 0, layout.shape, layout.stride)
        return type(layout)(map(self._build, layout)) if isinstance(layout, list | tuple) else layout

    def communicate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        blocks = [self.ledger.find(tensor) for tensor in tensors_in(args)]
        if not self._host_collectives and not all(block and block.place != HOST for block in blocks):
            raise RuntimeError(f"NCCL takes no tensor from the host, but {op} got one")
        if op.namespace != "c10d":
            return self._functional_collective(op, args, kwargs)
        if op._schema.name in ("c10d::allgather_", "c10d::reduce_scatter_"):
            # NCCL flattens a list of tensors into a temporary.
            flat = Block(FIRST_DEVICE, "communication")
            self.ledger.resize(flat, payload_bytes(args))
            self.ledger.resize(flat, 0)
        if not any(block and block.hollow for block in blocks):
            return op(*args, **kwargs)
        result = op(*map_tensors(lambda tensor: _empty(0, dtype=tensor.dtype), args), **kwargs)
        return (args[0], result[-1]) if isinstance(result, tuple) else result

    def _functional_collective(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self._build(self._infer(op, args, kwargs)[0])
        for tensor in tensors_in(result):
            self.enter_storage(tensor, [self.ledger.find(given) for given in tensors_in(args)])
        return result
