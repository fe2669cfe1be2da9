"""A model with no weights yet: its modules, its buffers, and where each weight will come from."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.errors import Unsupported
from shardbench.spec import Options
from shardbench.worker import models
from shardbench.worker.deferred import Recipe, Recorder


class Blueprint:
    def __init__(self, options: Options, online: bool = False) -> None:
        self._options = options
        self.config = models.load_config(options, online)
        # Whatever cannot be deferred is drawn now, and must be the same on every rank.
        torch.manual_seed(0)
        with Recorder() as recorder:
            self.model = models.construct(self.config, options.attention)
        self.model.train()
        self.sources: dict[str, Recipe | Tensor] = {}
        # Tied weights have several places, and one name.
        self.places: dict[str, list[tuple[nn.Module, str]]] = {}
        self._empty_the_model(recorder)
        self.blocks = self._find_blocks()
        if options.activation_checkpointing:
            self._enable_checkpointing()

    def _empty_the_model(self, recorder: Recorder) -> None:
        for buffer in self.model.buffers():
            recorder.realise(buffer)
        names = {weight: name for name, weight in self.model.named_parameters()}
        for module in self.model.modules():
            for attribute, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                self.places.setdefault(names[weight], []).append((module, attribute))
            for value in vars(module).values():
                if isinstance(value, Tensor):
                    recorder.realise(value)
        for weight, name in names.items():
            self.sources[name] = recorder.source(weight)
            self.place(name, torch.empty(weight.shape, dtype=weight.dtype, device="meta"))

    def weight(self, name: str) -> nn.Parameter:
        return getattr(*self.places[name][0])

    def place(self, name: str, value: Tensor) -> None:
        weight = nn.Parameter(value, self.weight(name).requires_grad)
        for module, attribute in self.places[name]:
            setattr(module, attribute, weight)

    def _find_blocks(self) -> list[nn.Module]:
        """The repeated layers: those that the model names, or else the members of its largest ModuleList."""
        modules = list(self.model.modules())
        named = {name for module in modules for name in getattr(module, "_no_split_modules", None) or ()}
        stacks = [module for module in modules if isinstance(module, nn.ModuleList | nn.Sequential)]
        members = {member for stack in stacks for member in stack}
        blocks = [module for module in modules if type(module).__name__ in named and module in members]
        if not blocks and stacks:
            blocks = list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters())))
        inner = {module for block in blocks for module in block.modules() if module is not block}
        return [block for block in blocks if block not in inner and next(block.parameters(), None) is not None]

    def _enable_checkpointing(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise Unsupported(f"{type(self.model).__name__} has no activation checkpointing.")
        self.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})

    def units(self) -> list[tuple[str, nn.Module]]:
        """The modules to shard on their own, inner ones first. The root takes what is left."""
        wrap, blocks = self._options.wrap, set(self.blocks)
        users = {self.weight(name): {module for module, _ in places} for name, places in self.places.items()}
        found: list[tuple[str, nn.Module]] = []

        def visit(name: str, module: nn.Module) -> set[nn.Parameter]:
            loose = set(module.parameters(recurse=False))
            for child_name, child in module.named_children():
                loose |= visit(f"{name}.{child_name}".lstrip("."), child)
            if isinstance(wrap, int):
                is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
                wanted = not is_container and sum(weight.numel() for weight in loose) >= wrap
            else:
                wanted = wrap == "block" and module in blocks
            # A tied weight must lie in one unit with all its users.
            if name and wanted and set().union(*map(users.__getitem__, loose)) <= set(module.modules()):
                found.append((name, module))
                return set()
            return loose

        visit("", self.model)
        return found

    def first_matmul_layer(self) -> nn.Module | None:
        """A layer whose output shows the compute dtype, and whose calls show recomputation."""
        for module in (self.blocks[0] if self.blocks else self.model).modules():
            weight = getattr(module, "weight", None)
            if isinstance(weight, Tensor) and weight.dim() > 1 and not isinstance(module, nn.Embedding):
                return module
        return None

    def describe(self) -> dict[str, Any]:
        rates = [module.p for module in self.model.modules() if isinstance(module, nn.Dropout)]
        rates += [
            value
            for module in self.model.modules()
            for key, value in vars(module).items()
            if isinstance(value, float) and re.search("dropout", key)
        ]
        return {"attention": self.config._attn_implementation, "dropout": max(rates, default=0.0)}
