"""The work that every backend is given: the same weights, the same batches and the same optimizer."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardbench.spec import WEIGHT_DECAY, Job
from shardbench.worker import models
from shardbench.worker.blueprint import Blueprint
from shardbench.worker.deferred import Recipe
from shardbench.worker.tracker import untracked
from shardbench.worker.world import World

Batch = dict[str, Tensor]
HOST = torch.device("cpu")


class Workload(Blueprint):
    def __init__(self, job: Job, world: World, enter: Callable[[str], None]) -> None:
        super().__init__(job)
        self._job, self._world, self._enter = job, world, enter
        self.compute_dtype: torch.dtype = getattr(torch, job.compute_dtype)
        self.master_dtype: torch.dtype = getattr(torch, job.master_dtype)
        self._names = {self.weight(name): name for name in self.places}
        self._staged: dict[str, Tensor] = {}
        if job.weights == "pretrained" and world.has_values:
            self._use_pretrained()
        for module in self.model.modules():
            for attribute, buffer in module.named_buffers(recurse=False):
                setattr(module, attribute, buffer.to(world.device))
        self.batches = [self._batch(index) for index in range(job.grad_accum)]

    def _use_pretrained(self) -> None:
        with untracked():
            checkpoint = models.pretrained_weights(self._job, online=False)
            self.sources = {name: checkpoint[name] for name in self.sources}
            for name, buffer in self.model.named_buffers():
                if name in checkpoint:
                    buffer.copy_(checkpoint[name])

    def _batch(self, index: int) -> Batch:
        first = (self._world.rank * self._job.grad_accum + index) * self._job.batch_size
        batch = models.make_batch(self.config, range(first, first + self._job.batch_size), self._job.seq_len)
        return {key: tensor.to(self._world.device) for key, tensor in batch.items()}

    def _made(self, name: str) -> Tensor:
        """On the device even when it is bound for the host, as each kind of device draws its own random numbers."""
        source, device = self.sources.pop(name), self._world.device
        if isinstance(source, Recipe):
            value = source.make(device, self._world.generator(zlib.crc32(name.encode())))
        else:
            value = source.to(device, copy=True)
            if self._world.has_values and not any(source.is_set_to(other) for other in self.sources.values() if isinstance(other, Tensor)):
                models.drop_pages(source)
        # DeepSpeed derives its master weights from 16-bit ones, so every backend starts from rounded values.
        return value.to(self.compute_dtype)

    def _value(self, name: str, dtype: torch.dtype) -> Tensor:
        if self._job.init == "deferred":
            return self._made(name).to(dtype)
        if not self._staged and self.sources and (self._job.init == "eager" or self._world.rank == 0):
            # The whole model on the host, as after a plain from_pretrained.
            self._staged = {each: self._made(each).to(HOST, dtype) for each in list(self.sources)}
        if self._job.init == "eager":
            return self._staged.pop(name)
        device = self._world.device
        value = self._staged.pop(name).to(device) if self._world.rank == 0 else torch.empty(self.weight(name).shape, dtype=dtype, device=device)
        dist.broadcast(value, src=0)
        return value

    def fill(self, module: nn.Module, dtype: torch.dtype | None = None, device: torch.device | None = None) -> nn.Module:
        """Give the module the weights that it still lacks; under eager init, give the whole model all of them."""
        self._enter("build")
        for weight in list((self.model if self._job.init == "eager" else module).parameters()):
            if name := self._names.pop(weight, None):
                self.place(name, self._value(name, dtype or self.master_dtype).to(device or self._world.device))
        self._enter("shard")
        return module

    def filled_units(self, device: torch.device | None = None) -> Iterator[tuple[str, nn.Module]]:
        """Each unit with its weights, the root last. Shard one before taking the next, and no rank holds them all."""
        for name, unit in [*self.units(), ("", self.model)]:
            yield name, self.fill(unit, device=device)

    def wrap_units(self, wrapper: Callable[[nn.Module], nn.Module], device: torch.device | None = None) -> nn.Module:
        for name, unit in self.filled_units(device):
            wrapped = wrapper(unit)
            if name:
                self.model.set_submodule(name, wrapped)
        return wrapped

    def release_sources(self) -> None:
        self.sources.clear()

    def optimizer_recipe(self) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
        return torch.optim.AdamW, {
            "lr": self._job.learning_rate,
            "weight_decay": WEIGHT_DECAY,
            self._job.optimizer_kernel: True,
        }

    def make_optimizer(self, weights: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        kind, options = self.optimizer_recipe()
        return kind([weight for weight in weights if weight.requires_grad], **options)

    def seed_dropout(self, step: int) -> None:
        """Backends draw different amounts of randomness in set-up and in skipped steps."""
        seed = step * self._world.size + self._world.rank
        torch.default_generator.manual_seed(seed)
        if self._world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        # Only the loss leaves this function: the output also holds the logits.
        return model(**batch).loss
