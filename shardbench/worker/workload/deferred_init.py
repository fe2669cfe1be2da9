"""Build a model without its weights, and keep the recipe for each.

Equal seeds do not give equal weights once backends build in different orders and on different devices. So the model's
own initialisation is recorded instead of run, and each weight is later made alone, from a generator seeded by its name.
Anything that cannot be recorded simply runs, and its result is kept.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardbench.worker.patches.dispatch_mode import EagerDispatchMode
from shardbench.worker.probe.tracker import tensors_in

aten = torch.ops.aten
# After one of these ops on a whole tensor, whatever was written before no longer matters.
_OVERWRITES = {aten.normal_.default, aten.uniform_.default, aten.fill_.Scalar, aten.zero_.default}


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


class _Write(NamedTuple):
    op: Any
    # The shape, strides and offset of the view that the op wrote to.
    geometry: tuple[Any, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Recipe:
    """How to make one tensor: the in-place ops that its initialisation ran on it or on its views, in order."""

    shape: torch.Size
    dtype: torch.dtype
    steps: list[_Write] = field(default_factory=list)

    def apply(self, tensor: Tensor, generator: torch.Generator | None = None) -> Tensor:
        if not self.steps:
            # The model never initialised it, and uninitialised memory would differ between launches.
            tensor.zero_()
        for op, geometry, args, kwargs in self.steps:
            if torch.Tag.nondeterministic_seeded in op.tags:
                kwargs = kwargs | {"generator": generator}
            op(tensor.as_strided(*geometry), *args, **kwargs)
        return tensor

    def make(self, device: torch.device, generator: torch.Generator | None) -> Tensor:
        return self.apply(torch.empty(self.shape, dtype=self.dtype, device=device), generator)


class Recorder(EagerDispatchMode):
    """Memory from `torch.empty` costs nothing until it is written, so writes to it are recorded instead of run."""

    def __init__(self) -> None:
        super().__init__()
        self._pending: dict[int, tuple[Tensor, Recipe]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in((*args, *kwargs.values()))
        if not op.is_view:
            if len(inputs) == 1 and torch.Tag.inplace_view not in op.tags and self._record(op, args, kwargs):
                return args[0]
            for tensor in inputs:
                self.realise(tensor)
        result = op(*args, **kwargs)
        if op is aten.empty.memory_format and result.is_floating_point() and result.is_contiguous():
            self._pending[result.untyped_storage()._cdata] = (result.detach(), Recipe(result.shape, result.dtype))
        return result

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Add an in-place op to its tensor's recipe. Returns False if the op has to run now."""
        if not op._schema.name.endswith("_") or not args or not isinstance(args[0], Tensor):
            return False
        _, recipe = self._pending.get(args[0].untyped_storage()._cdata, (None, None))
        if recipe is None or args[0].dtype != recipe.dtype:
            return False
        if op in _OVERWRITES and args[0].numel() == recipe.shape.numel():
            recipe.steps.clear()
        recipe.steps.append(_Write(op, _geometry(args[0]), args[1:], kwargs))
        return True

    def realise(self, tensor: Tensor) -> None:
        """Run the writes that were recorded for this tensor, because something is about to read it."""
        if pending := self._pending.pop(tensor.untyped_storage()._cdata, None):
            whole, recipe = pending
            recipe.apply(whole)

    def source(self, tensor: Tensor) -> Recipe | Tensor:
        """The recipe for a weight, or else its finished value."""
        whole, recipe = self._pending.get(tensor.untyped_storage()._cdata, (None, None))
        if recipe and _geometry(whole) == _geometry(tensor):
            return recipe
        self.realise(tensor)
        return tensor.detach()
