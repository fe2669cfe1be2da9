"""fp16 loss scaling for every backend but DeepSpeed, which has its own.

It moves the scale as torch's GradScaler does. That class cannot be used, because it does not share an overflow between
ranks. Its sharded variant fails with a fused optimizer, and with offload both read the overflow flag before its copy
has finished.
"""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from shardbench.worker.probe.ledger import local

INITIAL_SCALE = 2.0**16
GROWTH_INTERVAL = 2000


class LossScaler:
    def __init__(self, device: torch.device) -> None:
        self.scale = INITIAL_SCALE
        self.overflowed = False
        self._device = device
        self._clean_steps = 0

    def unscale(self, weights: Iterable[Tensor]) -> None:
        """Divide the gradients by the scale, agree on whether any rank overflowed, and set the next scale."""
        gradients = [local(weight.grad) for weight in weights if weight.grad is not None]
        device = gradients[0].device if gradients else self._device
        found = torch.zeros(1, device=device)
        if gradients:
            inverse = torch.full((1,), 1 / self.scale, device=device)
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, inverse)
        found = found.to(self._device)
        dist.all_reduce(found, dist.ReduceOp.MAX)
        self.overflowed = bool(found.item())
        self._clean_steps = 0 if self.overflowed else self._clean_steps + 1
        if self.overflowed:
            self.scale /= 2
        elif self._clean_steps % GROWTH_INTERVAL == 0:
            self.scale *= 2
