"""Make an op's outputs without running it: torch's meta kernels give their layouts, and large ones get no memory.

The storage of a fake tensor points into a read-only mapping of zeros that all fake tensors share. Small tensors get
real memory, because libraries base decisions on their values.

Private torch APIs: making a storage from an address, and an op's schema.
"""

import itertools
import mmap
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from shardbench.errors import Unsupported
from shardbench.units import GIB, KIB, MIB, TIB
from shardbench.worker.probe.tracker import map_tensors, tensors_in

CPU = torch.device("cpu")
META = torch.device("meta")
_REAL_FLOAT_BYTES = KIB
_REAL_INTEGER_BYTES = 4 * MIB
# DeepSpeed's zero.Init replaces these two functions while it is active.
_empty = torch.empty
_zeros = torch.zeros


class Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    storage_bytes: int
    is_large: bool


class Outputs(NamedTuple):
    # The op's result, with a Layout in place of each tensor.
    layouts: Any
    any_is_large: bool


def empty_tensor(dtype: torch.dtype) -> Tensor:
    return _empty(0, dtype=dtype)


def _layout(tensor: Tensor) -> Layout:
    size = tensor.untyped_storage().nbytes()
    limit = _REAL_FLOAT_BYTES if tensor.is_floating_point() else _REAL_INTEGER_BYTES
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, size, size > limit)


def _signature(value: Any) -> Any:
    """A hashable form of an op's arguments that holds all that the layouts of its outputs can depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    if type(value) is torch.Generator:
        return None
    return type(value), value


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _run_on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    options = {name: map_tensors(_on_meta, value) for name, value in kwargs.items()}
    if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
        options["device"] = META
    try:
        return op(*map_tensors(_on_meta, args), **options)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise Unsupported(f"torch cannot trace {op} without data ({cause}); try mode emulated or gpu.") from error


class FakeStorage:
    def __init__(self) -> None:
        # The mapping is read-only, so that a stray write is a segfault instead of filling the machine's memory.
        self._mapping = mmap.mmap(-1, 2 * TIB, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=mmap.PROT_READ)
        self._base = numpy.frombuffer(self._mapping, numpy.uint8).ctypes.data
        # Each storage starts at another offset, because libraries tell storages apart by their address.
        self._offsets = (offset % (256 * GIB) for offset in itertools.count(0, 4096))
        self._known_outputs: dict[Any, Outputs] = {}

    def is_fake(self, tensor: Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self._base < 2 * TIB

    def infer(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Outputs:
        """Meta kernels are slow and every layer repeats the same calls, so the answers are cached."""
        key = (op, _signature(args), _signature(tuple(kwargs.items())))
        if key not in self._known_outputs:
            result = _run_on_meta(op, args, kwargs)
            any_is_large = any(_layout(tensor).is_large for tensor in tensors_in(result))
            self._known_outputs[key] = Outputs(map_tensors(_layout, result), any_is_large)
        return self._known_outputs[key]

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
        address = self._base + next(self._offsets)
        return torch._C._construct_storage_from_data_pointer(address, CPU, layout.storage_bytes)
