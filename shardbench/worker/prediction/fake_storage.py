"""Make an op's outputs without running it: torch's meta kernels give their layouts, and large ones get no memory.

The storage of a fake tensor points into a read-only mapping of zeros that all fake tensors share. Small tensors get
real memory, because libraries base decisions on their values.

Private torch APIs: making a storage from an address, and an op's schema.
"""

import itertools
import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from shardbench.errors import Unsupported, UserError
from shardbench.simulation.allocator import round_up
from shardbench.units import GIB, KIB, MIB, format_bytes
from shardbench.worker.error_status import process_limit
from shardbench.worker.probe.tracker import map_tensors, tensors_in

CPU = torch.device("cpu")
META = torch.device("meta")
_REAL_FLOAT_BYTES = KIB
_REAL_INTEGER_BYTES = 4 * MIB
# Each fake storage starts at another offset within this many bytes, because libraries tell storages apart by address.
_OFFSET_RANGE = GIB // 4
_OFFSET_STEP = 64
# Python's mmap module lacks Linux's flag for memory that is not counted against the overcommit limit.
_MAP_NORESERVE = 0x4000
# Fake tensors hold no reference to their mapping, so none is ever unmapped.
_mappings: list[mmap.mmap] = []
# DeepSpeed's zero.Init replaces these two functions while it is active.
_empty = torch.empty
_zeros = torch.zeros


class Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    storage_bytes: int
    is_large: bool


@dataclass(slots=True, eq=False)
class Outputs:
    """There is one for each op and form of its arguments, so its identity stands for those."""

    # The op's result, with a Layout in place of each tensor.
    layouts: Any
    any_is_large: bool


def empty_tensor(dtype: torch.dtype) -> Tensor:
    return _empty(0, dtype=dtype)


def _layout(tensor: Tensor, real_elements: int) -> Layout:
    size = tensor.untyped_storage().nbytes()
    limit = _REAL_FLOAT_BYTES if tensor.is_floating_point() else _REAL_INTEGER_BYTES
    is_large = size > max(limit, real_elements * tensor.itemsize)
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, size, is_large)


def _signature(values: Iterable[Any]) -> tuple[Any, ...]:
    """A hashable form of an op's arguments that holds all that the layouts of its outputs can depend on."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int or kind is str:
            parts.append(value)
        elif isinstance(value, Tensor):
            parts.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, list | tuple):
            parts.append(_signature(value))
        elif kind is not torch.Generator:
            # The kind tells 1.0 and True from 1.
            parts.append((kind, value))
    return tuple(parts)


def _on_meta(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype or tensor.dtype, device=META)


def _run_on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op is torch.ops.aten._grouped_mm.default and args[0].dtype != torch.bfloat16:
        # The meta kernel takes only bf16. For other dtypes, CUDA multiplies the groups one by one.
        operands = [_on_meta(operand, torch.bfloat16) for operand in args[:2]]
        return _run_on_meta(op, (*operands, *args[2:]), kwargs).to(args[0].dtype)
    if op._schema.name == "aten::_ctc_loss_backward":
        # It has no meta kernel. Its result is the gradient of the log-probabilities, which are its second argument.
        return torch.empty(args[1].shape, dtype=args[1].dtype, device=META)
    options = {name: map_tensors(_on_meta, value) for name, value in kwargs.items()}
    if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
        options["device"] = META
    try:
        return op(*map_tensors(_on_meta, args), **options)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise Unsupported(f"torch cannot trace {op} without data ({cause}); try mode emulated or gpu.") from error


class FakeStorage:
    def __init__(self, writable: bool = False) -> None:
        # With a read-only mapping, a stray write is a segfault instead of filling the machine's memory.
        self._protection = mmap.PROT_READ | mmap.PROT_WRITE if writable else mmap.PROT_READ
        # The addresses of each mapping. The last one is the largest, and is the one in use.
        self._ranges: list[range] = []
        self._offsets = (offset % _OFFSET_RANGE for offset in itertools.count(0, _OFFSET_STEP))
        self._known_outputs: dict[Any, Outputs] = {}

    def is_fake(self, tensor: Tensor) -> bool:
        address = tensor.data_ptr()
        for addresses in reversed(self._ranges):  # noqa: SIM110
            if address in addresses:
                return True
        return False

    def infer(self, op: Any, args: Any, kwargs: dict[str, Any], real_elements: int = 0) -> Outputs:
        """An output with up to `real_elements` elements does not count as large, whatever its size in bytes.

        Meta kernels are slow and every layer repeats the same calls, so the answers are cached.
        """
        key = (id(op), _signature(args), _signature(kwargs.items()) if kwargs else (), real_elements)
        if outputs := self._known_outputs.get(key):
            return outputs
        result = _run_on_meta(op, args, kwargs)
        layout_of = partial(_layout, real_elements=real_elements)
        any_is_large = any(layout_of(tensor).is_large for tensor in tensors_in(result))
        outputs = self._known_outputs[key] = Outputs(map_tensors(layout_of, result), any_is_large)
        return outputs

    def build(self, layouts: Any) -> Any:
        """Replace each Layout by a tensor that reads as zeros."""
        if isinstance(layouts, Layout):
            return empty_tensor(layouts.dtype).set_(self._storage(layouts), 0, layouts.shape, layouts.stride)
        if isinstance(layouts, list | tuple):
            return type(layouts)(map(self.build, layouts))
        return layouts

    def _storage(self, layout: Layout) -> torch.UntypedStorage:
        if not layout.is_large:
            return _zeros(layout.storage_bytes, dtype=torch.uint8).untyped_storage()
        return self.fake(layout.storage_bytes)

    def fake(self, size: int) -> torch.UntypedStorage:
        if not self._ranges or len(self._ranges[-1]) < _OFFSET_RANGE + size:
            self._map(size)
        address = self._ranges[-1].start + next(self._offsets)
        return torch._C._construct_storage_from_data_pointer(address, CPU, size)

    def _map(self, storage_bytes: int) -> None:
        """Take only the address space that is needed, because `ulimit -v` counts it although it uses no memory."""
        size = _OFFSET_RANGE + round_up(storage_bytes, GIB)
        try:
            mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE, self._protection)
        except OSError as error:
            limit = process_limit() or "limit on overcommitted memory"
            raise UserError(
                f"A tensor of {format_bytes(storage_bytes)} needs that much address space, although it uses no memory "
                f"here, and this machine's {limit} does not allow it. Raise that limit."
            ) from error
        _mappings.append(mapping)
        start = numpy.frombuffer(mapping, numpy.uint8).ctypes.data
        self._ranges.append(range(start, start + size))
