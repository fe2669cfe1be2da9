"""A model with no weights yet: its modules, its buffers, its batches, and where each weight will come from."""

import importlib
import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardbench.errors import Unsupported, UserError
from shardbench.schema.effective import Effective
from shardbench.schema.job import Job
from shardbench.schema.nested_keys import Lora
from shardbench.schema.scenario import Options
from shardbench.schema.values import is_function_reference
from shardbench.schema.worker_modules import LORA_MODULE
from shardbench.worker.workload import custom, freezing, models, quantization, tasks, wrap_policy
from shardbench.worker.workload.deferred_init import Recipe, Recorder


def _dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Where the model keeps its rates, as (module, attribute). LoRA's own are not among them."""
    rates = []
    for name, module in model.named_modules():
        if "lora_dropout" in name:
            continue
        if isinstance(module, nn.Dropout):
            rates.append((module, "p"))
        else:
            rates += [(module, key) for key, value in vars(module).items() if "dropout" in key and type(value) is float]
    return rates


def load_adapters() -> Any:
    """This import is put off because it takes a second, and because bitsandbytes starts the CUDA driver."""
    return importlib.import_module(LORA_MODULE)


def is_4bit(module: nn.Module) -> bool:
    return type(module).__name__ == "Linear4bit"


def plain_name(name: str) -> str:
    """A weight's name as it was before LoRA wrapped its layer."""
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.default)\b", "", name)


class Blueprint:
    # A model that a function builds has neither.
    task: tasks.Task | None = None
    declared_dtype: str | None = None
    has_layer_drop = False
    parts: custom.Parts

    def __init__(self, options: Options, online: bool = False, packed_dtype: torch.dtype | None = None) -> None:
        self._options = options
        self._online = online
        if options.lora:
            # This comes before the recorder, which would otherwise see the tensors that the import makes.
            load_adapters()
        with self._construct() as recorder:
            self.model: nn.Module = self.parts.model.train()
            self.config = self.model.config if isinstance(self.model, PreTrainedModel) else None
            classes = self.parts.block_class or ()
            if not isinstance(classes, tuple | list):
                classes = (classes,)
            own_classes = [kind.__name__ for kind in classes]
            self.blocks = wrap_policy.find_blocks(self.model, options.block_class or own_classes)
            self._new_head = models.head_weights(self.model, self.task)
            if options.lora:
                self._add_lora(options.lora)
            freezing.apply(self.model, options)
        if self.task:
            self.parts = self.parts._replace(loss=self.task.make_loss(self.model, options))
        # The task that makes the batches. A function's model has one too, unless the function makes them itself.
        self.batch_task = self.task
        if self.config and not self.task and not self.parts.batch:
            self.batch_task = tasks.of_model(self.model)
        tasks.refuse_unused_keys(self.batch_task, options)
        media_tokens = options.facts.media_tokens if isinstance(options, Job) else 0
        self.rows = tasks.Rows(self.config, type(self.model), options, media_tokens, may_download=online)
        if packed_dtype:
            skipped = quantization.skipped_layers(self.model, self.config)
            load_adapters().make_layers_4bit(self.blocks, packed_dtype, skipped)
        # Each weight's source is its recorded initialisation, or a tensor that already holds its values.
        self.sources: dict[str, Recipe | Tensor] = {}
        # The (module, attribute) pairs that hold each weight. Tied weights have several, under one name.
        self.places: dict[str, list[tuple[nn.Module, str]]] = {}
        self._empty_the_model(recorder)

    def _construct(self) -> Recorder:
        options = self._options
        if is_function_reference(options.model):
            if options.task:
                raise UserError("A model function makes its own model and batch, so task does not apply. Leave it out.")
            build = partial(custom.call, custom.find_function(str(options.model)), options.model_args)
        else:
            config = models.load_config(options, self._online)
            self.declared_dtype = models.declared_dtype(config)
            self.task = tasks.choose(config, options.task)
            self.has_layer_drop = models.prepare_config(config, self.task, options)
            build = partial(self._build_from_config, config, self.task)
        # Whatever cannot be deferred is drawn now, and must be the same on every rank.
        torch.manual_seed(0)
        with Recorder() as recorder:
            self.parts = build()
        if is_function_reference(options.model):
            self._configure_custom_model(self.parts.model)
        return recorder

    def _build_from_config(self, config: Any, task: tasks.Task) -> custom.Parts:
        return custom.Parts(models.construct(config, task, self._options))

    def _add_lora(self, lora: Lora) -> None:
        """A new head has nothing to adapt, so it is trained in full, as peft does for such tasks."""
        head_layers = [name.rpartition(".")[0] for name in self._new_head]
        load_adapters().add_lora(self.model, lora, freezing.frozen_layers(self.model, self._options) + head_layers)
        for name in self._new_head:
            self.model.get_parameter(name).requires_grad_(True)

    def _configure_custom_model(self, model: nn.Module) -> None:
        if self._options.dropout is not None:
            for module, key in _dropout_rates(model):
                setattr(module, key, float(self._options.dropout))
        if isinstance(model, PreTrainedModel):
            model.config.use_cache = False
        if self._options.attention:
            if not isinstance(model, PreTrainedModel):
                raise Unsupported("attention can be chosen only for a transformers model.")
            model.set_attn_implementation(self._options.attention)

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
            if weight.is_meta:
                raise UserError(
                    f"{name} is on the meta device. Build the model normally: shardbench defers it by itself."
                )
            self.sources[name] = recorder.source(weight)
            self.place(name, torch.empty(weight.shape, dtype=weight.dtype, device="meta"))

    def weight(self, name: str) -> nn.Parameter:
        return getattr(*self.places[name][0])

    def place(self, name: str, value: Tensor) -> None:
        weight = nn.Parameter(value, self.weight(name).requires_grad)
        for module, attribute in self.places[name]:
            setattr(module, attribute, weight)

    def pretrained(self) -> dict[str, Tensor]:
        """The checkpoint's tensors, by the names of this model's weights and buffers."""
        if self.task:
            stored = models.pretrained_weights(self._options, self.task, self._online)
        else:
            stored = custom.pretrained_weights(self.parts)
        # A file holds a tied weight under any one of its names.
        aliases: dict[Tensor, list[str]] = {}
        for name, tensor in [*self.model.named_parameters(remove_duplicate=False), *self.model.named_buffers()]:
            aliases.setdefault(tensor, []).append(name)
        found = {}
        for tensor, names in aliases.items():
            value = next((stored[key] for key in map(plain_name, names) if key in stored), None)
            if value is not None and value.shape == tensor.shape:
                found[names[0]] = value
            elif isinstance(tensor, nn.Parameter) and ".lora_" not in names[0] and names[0] not in self._new_head:
                raise UserError(
                    f"The checkpoint has no {plain_name(names[0])} of shape {tuple(tensor.shape)}. "
                    "Check that it is this model's."
                )
        return found

    def make_batch(self, rows: range) -> Any:
        if self.parts.batch:
            torch.default_generator.manual_seed(rows.start)
            return self.parts.batch(len(rows), self._options.seq_len)
        if self.batch_task:
            return self.batch_task.make_batch(self.rows, rows)
        return custom.token_batch(self.model, rows, self._options.seq_len)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        # Only the loss leaves this function: the output also holds the logits.
        return custom.require_loss((self.parts.loss or custom.default_loss)(model, batch))

    def why_batch_fails(self, cause: str) -> str:
        assert self.batch_task
        return (
            f"{type(self.model).__name__} does not train on the {self.batch_task.name} batch that shardbench derives "
            f"from its config ({cause}). Check the config, or write a function that builds the model with its batch, "
            "as docs/models.md shows."
        )

    def first_matmul_layer(self) -> nn.Module | None:
        """The probe reads the compute dtype from this layer's output, and sees recomputation in its calls."""
        blocks = self.blocks
        if self.config and tasks.other_inputs(self.config):
            # A tower may be frozen, or get no input, but the language model always runs.
            decoder = set(self.model.get_decoder().modules())
            blocks = [block for block in blocks if block in decoder] or blocks
        modules = (blocks[0] if blocks else self.model).modules()
        # Linear layers come first, because a router has a matrix too, and returns fp32.
        for module in sorted(modules, key=lambda module: not isinstance(module, nn.Linear | Conv1D)):
            weight = getattr(module, "weight", None)
            # MultiheadAttention uses the weight of its output layer without ever calling that layer.
            is_skipped = isinstance(module, nn.Embedding | nn.modules.linear.NonDynamicallyQuantizableLinear)
            if isinstance(weight, Tensor) and weight.dim() > 1 and not is_skipped:
                return module
        return None

    def describe(self) -> Effective:
        return {
            "attention": self.config._attn_implementation if self.config else None,
            "dropout": max((getattr(*place) for place in _dropout_rates(self.model)), default=0.0),
            "quantize": "nf4" if any(map(is_4bit, self.model.modules())) else "none",
        }
