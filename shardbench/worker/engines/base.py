"""The one training loop. Backends override its small steps, and never measure."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardbench.schema.job import Job
from shardbench.worker.engines import checkpoint
from shardbench.worker.engines.loss_scaler import LossScaler
from shardbench.worker.probe.ledger import local
from shardbench.worker.workload.workload import Workload
from shardbench.worker.world import World


class Pacer(Protocol):
    """What an engine tells the probe."""

    def begin_step(self) -> bool: ...
    def enter(self, phase: str) -> None: ...
    def end_step(self, losses: list[Tensor]) -> None: ...


def unit_facts(sizes: Sequence[int]) -> dict[str, Any]:
    """From the parameter count of each thing that is gathered as a whole."""
    return {"units": len(sizes), "largest_unit_share": max(sizes) / sum(sizes)}


def device_mesh(job: Job, world: World) -> DeviceMesh:
    if job.replicas == 1:
        return init_device_mesh(world.device.type, (world.size,))
    return init_device_mesh(
        world.device.type, (job.replicas, world.size // job.replicas), mesh_dim_names=("replicate", "shard")
    )


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Engine:
    # For backends that have no mixed precision of their own.
    needs_autocast = False
    # For backends whose accumulation is wrong unless only the last micro-batch is reduced.
    defers_reduction = False

    def __init__(
        self,
        job: Job,
        world: World,
        workload: Workload,
        model: nn.Module,
        optimizer: Any,
        facts: dict[str, Any] | None = None,
    ) -> None:
        self.facts = facts or {}
        self.job, self.world, self.workload, self.model, self.optimizer = job, world, workload, model, optimizer
        self.scaler = LossScaler(world.device) if job.precision == "fp16" else None
        self.notes: list[str] = []
        self._norm: Tensor | None = None

    def train(self, pacer: Pacer) -> None:
        while pacer.begin_step():
            pacer.end_step(self.step(pacer.enter))

    def step(self, enter: Callable[[str], None]) -> list[Tensor]:
        losses, batches = [], self.workload.batches
        for number, batch in enumerate(batches, 1):
            is_last = number == len(batches)
            with self.accumulating(is_last):
                enter("forward")
                with self._autocast():
                    loss = self.workload.loss(self.model, batch)
                enter("backward")
                self.backward(loss, is_last)
            losses.append(loss.detach())
            del loss
        enter("optimizer")
        self.update()
        return losses

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.needs_autocast and self.job.compute_dtype != self.job.master_dtype:
            return torch.autocast(self.world.device.type, self.workload.compute_dtype)
        return contextlib.nullcontext()

    def accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        return self.model.no_sync() if self.defers_reduction and not is_last else contextlib.nullcontext()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        (loss * ((self.scaler.scale if self.scaler else 1) / self.job.grad_accum)).backward()

    def update(self) -> None:
        if self.scaler:
            self.scaler.unscale(self.model.parameters())
        if not self.skipped():
            if self.job.grad_clip:
                self._norm = self.clip(self.job.grad_clip)
            self.optimizer.step()
        # Not the optimizer's: under OSS that one leaves other ranks' gradients behind.
        self.model.zero_grad()

    def clip(self, limit: float) -> Tensor:
        return nn.utils.clip_grad_norm_(self.model.parameters(), limit)

    def skipped(self) -> bool:
        return self.scaler is not None and self.scaler.overflowed

    # Asked outside the timed interval.

    def norm_before_clipping(self) -> float | None:
        return None if self._norm is None else local(self._norm).item()

    def holdings(self) -> dict[str, Iterable[Tensor]]:
        """Long-lived tensors by role, beyond those that the optimizer shows."""
        return {"parameters": [tensor for _, tensor in self.own_weights()]}

    def own_weights(self) -> list[tuple[nn.Parameter, Tensor]]:
        """Each parameter, with this rank's part of it."""
        return [(weight, local(weight)) for weight in self.model.parameters()]

    def save(self, kind: str, folder: Path) -> None:
        checkpoint.save(self.model, self.optimizer, kind, folder)

    def load(self, kind: str, folder: Path) -> None:
        checkpoint.load(self.model, self.optimizer, kind, folder)

    def describe(self) -> dict[str, Any]:
        """What is in force, read from the live objects."""
        held: Counter[str] = Counter()
        for weight, tensor in self.own_weights():
            held[f"{'trainable' if weight.requires_grad else 'frozen'} {name_of(tensor.dtype)}"] += tensor.nbytes
        return (
            {
                "weight_bytes": dict(held),
                "engine": type(self.model).__name__,
                "no_sync": self.defers_reduction and self.job.grad_accum > 1,
                "autocast": isinstance(self._autocast(), torch.autocast),
            }
            | self.facts
            | self.sharding()
        )

    def sharding(self) -> dict[str, Any]:
        """At least `stage` and `offload`; `unit_facts` where parameters are sharded."""
        raise NotImplementedError
