"""The kinds of training that a transformers model can be given. To add one, subclass Task and list it in TASKS."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.auto import modeling_auto

from shardbench.errors import UserError
from shardbench.units import join

_MASKED_SHARE = 0.15
_IGNORED_LABEL = -100
# Old configs declare classes that transformers has since renamed, such as T5WithLMHeadModel.
_OLD_SUFFIXES = ("forcausallm", "withlmheadmodel", "lmheadmodel", "formaskedlm")


def random_tokens(vocabulary: int, rows: range, length: int) -> Tensor:
    """Each row is seeded by its place in the global batch, so the data is the same however that batch is split."""
    return torch.stack(
        [torch.randint(vocabulary, (length,), generator=torch.Generator().manual_seed(row)) for row in rows]
    )


class _MetaTensorsTestFalse(TorchFunctionMode):
    """transformers tests the values of masks to choose a kernel. Either choice does the same arithmetic."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__bool__ and args[0].is_meta:
            return False
        return function(*args, **(kwargs or {}))


class Task:
    """A subclass must set the three attributes below."""

    # The value of the `task` key.
    name: str
    # transformers' auto class, and its table from model type to class name.
    auto_class_name: str
    class_names: dict[str, str]

    @property
    def auto_class(self) -> Any:
        return getattr(transformers, self.auto_class_name)

    def class_name(self, config: Any) -> str | None:
        """The class that this task would build from the config."""
        if reference := (getattr(config, "auto_map", None) or {}).get(self.auto_class_name):
            return str(reference).rpartition(".")[2]
        return self.class_names.get(config.model_type)

    def is_usual_for(self, config: Any) -> bool:
        """Whether it is the task to take for a config that declares no class."""
        return not config.is_encoder_decoder

    def make_batch(self, config: Any, rows: range, length: int) -> dict[str, Tensor]:
        tokens = random_tokens(config.get_text_config().vocab_size, rows, length)
        return {"input_ids": tokens, "labels": tokens}

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        return model(**batch).loss

    def flops_per_token(self, model: nn.Module, length: int) -> int | None:
        """For a model on the meta device. As in the PaLM paper, backward counts twice and recomputation not at all."""
        # torch cannot count experts' grouped matmuls or recurrent scans, and both keep weights of more dimensions.
        if any(weight.dim() > 2 or not weight.requires_grad for weight in model.parameters()):
            return None
        batch = {key: value.to("meta") for key, value in self.make_batch(model.config, range(1), length).items()}
        try:
            with (
                torch.no_grad(),
                torch.device("meta"),
                _MetaTensorsTestFalse(),
                FlopCounterMode(display=False) as counter,
            ):
                self.loss(model, batch)
        except (RuntimeError, NotImplementedError):
            # This forward pass needs values, so MFU stays unknown.
            return None
        return 3 * counter.get_total_flops() // length


class Seq2Seq(Task):
    name = "seq2seq"
    auto_class_name = "AutoModelForSeq2SeqLM"
    class_names = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

    def is_usual_for(self, config: Any) -> bool:
        return config.is_encoder_decoder


class MaskedLm(Task):
    name = "masked-lm"
    auto_class_name = "AutoModelForMaskedLM"
    class_names = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES

    def is_usual_for(self, config: Any) -> bool:
        return not config.is_encoder_decoder and not getattr(config, "is_decoder", False)

    def make_batch(self, config: Any, rows: range, length: int) -> dict[str, Tensor]:
        vocabulary = config.get_text_config().vocab_size
        tokens = random_tokens(vocabulary, rows, length)
        masked = torch.arange(length) % round(1 / _MASKED_SHARE) == 0
        return {
            "input_ids": tokens.masked_fill(masked, vocabulary - 1),
            "labels": tokens.masked_fill(~masked, _IGNORED_LABEL),
        }


class CausalLm(Task):
    name = "causal-lm"
    auto_class_name = "AutoModelForCausalLM"
    class_names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


# Where several suit a config, the first is taken.
TASKS = {task.name: task for task in (Seq2Seq(), MaskedLm(), CausalLm())}


def declared_class(config: Any) -> str | None:
    return config.architectures[0] if config.architectures else None


def _is_old_name(config: Any, declared: str) -> bool:
    family = type(config).__name__.removesuffix("Config").lower()
    return not hasattr(transformers, declared) and declared.lower().removeprefix(family) in _OLD_SUFFIXES


def refuse_another_class(config: Any, built: str) -> None:
    """Without trust_remote_code, transformers builds its own class for the model type in place of the model's."""
    declared = declared_class(config)
    if declared and declared.lower() != built.lower() and not _is_old_name(config, declared):
        raise UserError(
            f"The config declares {declared}, from the model's own code, and without that code it would be built as "
            f"{built}. If you trust the code, add --set trust_remote_code=true."
        )


def other_inputs(config: Any) -> str | None:
    """What the model takes beside text."""
    for inputs, prefixes in (("images", ("vision", "visual", "image")), ("audio", ("audio", "speech"))):
        if any(getattr(config, f"{prefix}_config", None) is not None for prefix in prefixes):
            return inputs
    return None


def choose(config: Any, asked: str | None) -> Task:
    """The task that builds the model that the config declares. Another model is built only if the user asks for it."""
    available = [task for task in TASKS.values() if task.class_name(config)]
    declared = declared_class(config)
    subject = f"The config declares {declared}" if declared else f"This is a {config.model_type} model"
    if asked:
        if TASKS[asked] not in available:
            raise UserError(f"transformers has no {asked} class for a {config.model_type} model. Leave out task.")
        return TASKS[asked]
    hint = "To train it, write a function that builds it with its batch, as docs/models.md shows."
    if available:
        nearest = next((task for task in available if isinstance(task, CausalLm)), available[0])
        hint += f" To train {nearest.class_name(config)} on text instead, add --set task={nearest.name}."
    if inputs := other_inputs(config):
        raise UserError(f"{subject}, which takes {inputs}, and shardbench makes only text batches. {hint}")
    for task in available:
        if declared and declared.lower() == str(task.class_name(config)).lower():
            return task
    if declared is None or _is_old_name(config, declared):
        for task in available:
            if task.is_usual_for(config):
                return task
    raise UserError(f"{subject}, and shardbench builds only the tasks {join(list(TASKS))}. {hint}")


def of_model(model: nn.Module) -> Task:
    """The kind of batch for a transformers model that the user's own function has built."""
    names = {kind.__name__ for kind in type(model).__mro__}
    available = [task for task in TASKS.values() if task.class_name(model.config)]
    for task in available:
        if task.class_name(model.config) in names:
            return task
    # A class of the user's own is taken to train as its config's usual model does.
    if not type(model).__module__.startswith("transformers."):
        for task in available:
            if task.is_usual_for(model.config):
                return task
    raise UserError(
        f"shardbench cannot make a batch for {type(model).__name__}. "
        "Return {'model': model, 'batch': function} from its function; docs/models.md has an example."
    )
