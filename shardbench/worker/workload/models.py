"""transformers models: their config, class, batches and pretrained weights."""

import ctypes
import inspect
import mmap
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from shardbench.errors import Unsupported, UserError, closest, suggest
from shardbench.schema.scenario import Options

_DROPOUT_KEY = re.compile(r"dropout|pdrop")
_MASKED_SHARE = 0.15
_IGNORED_LABEL = -100


def first_line(error: BaseException) -> str:
    return " ".join(str(error).strip().split("\n\n")[0].split())[:300]


def _inline_config(settings: dict[str, Any]) -> Any:
    settings = dict(settings)
    model_type = settings.pop("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        known = list(transformers.CONFIG_MAPPING.keys())
        hint = suggest(model_type, known) if closest(model_type, known) else "Use the value from a config.json."
        raise UserError(f"transformers {transformers.__version__} has no model_type '{model_type}'. {hint}")
    config = transformers.AutoConfig.for_model(model_type, **settings)
    # A real T5's config.json has it, and the class has no default.
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id
    return config


def refuse_unread_keys(settings: dict[str, Any], config: Any, model: nn.Module) -> None:
    """transformers accepts any key, so a misspelt size would quietly give the default model."""
    known = {*type(config)().to_dict(), *config.attribute_map}
    code = "".join(inspect.getsource(inspect.getmodule(kind)) for kind in {type(config), type(model)})  # type: ignore[arg-type]
    for key in (
        settings.keys() - known - {"torch_dtype", "rope_theta", "rope_scaling", "use_cache", "experts_implementation"}
    ):
        if not re.search(rf"\b{re.escape(key)}\b", code):
            hint = suggest(key, known) if closest(key, known) else "Remove it."
            raise UserError(f"A {config.model_type} model has no setting '{key}'. {hint}")


def load_config(options: Options, online: bool) -> Any:
    try:
        if isinstance(options.model, dict):
            config = _inline_config(options.model)
        else:
            config = transformers.AutoConfig.from_pretrained(
                options.model, local_files_only=not online, trust_remote_code=options.trust_remote_code
            )
    except UserError:
        raise
    except Exception as error:
        if isinstance(options.model, dict):
            raise UserError(f"The model's settings are invalid: {first_line(error)}") from error
        if "trust_remote_code" in str(error):
            raise UserError(
                f"'{options.model}' needs its own code to be run. If you trust it, add --set trust_remote_code=true."
            ) from error
        raise UserError(
            f"Cannot load the model '{options.model}': {first_line(error)} "
            "Check the name and your access to it, or see `shardbench list` for scenarios that need no network."
        ) from error
    for part in (config, config.get_text_config()):
        part.use_cache = False
        if options.dropout is not None:
            for key, value in part.to_dict().items():
                if _DROPOUT_KEY.search(key) and type(value) in (int, float):
                    setattr(part, key, options.dropout)
    return config


def task_of(config: Any) -> str:
    kind, declared = config.model_type, "".join(config.architectures or ())
    for task in ("CausalLM", "Seq2SeqLM", "MaskedLM"):
        if f"AutoModelFor{task}" in (getattr(config, "auto_map", None) or ()):
            return task
    if config.is_encoder_decoder and kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return "Seq2SeqLM"
    is_decoder = getattr(config, "is_decoder", False) or "CausalLM" in declared
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder:
        return "MaskedLM"
    if kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return "CausalLM"
    raise UserError(f"A {kind} model has no language-model head, so it has no loss to train on. Choose another.")


def _auto_class(config: Any) -> Any:
    return getattr(transformers, f"AutoModelFor{task_of(config)}")


def construct(config: Any, options: Options) -> nn.Module:
    attention = options.attention
    choice = {"attn_implementation": attention} if attention else {}
    try:
        return _auto_class(config).from_config(
            config, dtype=torch.float32, trust_remote_code=options.trust_remote_code, **choice
        )
    except (ValueError, ImportError) as error:
        if attention is None:  # the survey has built it without one, so only the attention can be at fault
            raise
        raise Unsupported(f"attention={attention} is not available for this model: {first_line(error)}") from error


def max_length(config: Any, model: nn.Module) -> int | None:
    if hasattr(config, "relative_attention_num_buckets"):
        return None
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    for name, module in model.named_modules():
        if limit and name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return limit - module.padding_idx - 1  # RoBERTa counts positions from after its padding
    return limit


def random_tokens(vocabulary: int, rows: range, length: int) -> Tensor:
    """Each row is seeded by its place in the global batch, so every way of splitting that batch trains on the same."""
    return torch.stack(
        [torch.randint(vocabulary, (length,), generator=torch.Generator().manual_seed(row)) for row in rows]
    )


def make_batch(config: Any, rows: range, length: int) -> dict[str, Tensor]:
    vocabulary = config.get_text_config().vocab_size
    tokens = random_tokens(vocabulary, rows, length)
    if task_of(config) != "MaskedLM":
        return {"input_ids": tokens, "labels": tokens}
    masked = torch.arange(length) % round(1 / _MASKED_SHARE) == 0
    return {
        "input_ids": tokens.masked_fill(masked, vocabulary - 1),
        "labels": tokens.masked_fill(~masked, _IGNORED_LABEL),
    }


def pretrained_weights(options: Options, online: bool) -> dict[str, Tensor]:
    """The checkpoint by the model's own names. In the files' dtype its tensors are mapped, not copied."""
    if isinstance(options.model, dict):
        raise UserError("An inline architecture has no pretrained weights. Give a Hub id or a folder as the model.")
    config = load_config(options, online)
    config.dtype = None
    try:
        model, report = _auto_class(config).from_pretrained(
            options.model,
            config=config,
            dtype="auto",
            local_files_only=not online,
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot load the weights of '{options.model}': {first_line(error)} Try weights=random."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"The checkpoint of '{options.model}' lacks {len(missing)} of {type(model).__name__}'s weights, "
            f"such as {missing[0]}. Try weights=random."
        )
    return model.state_dict()


def drop_pages(tensor: Tensor) -> None:
    """Unmap a checkpoint tensor that is not needed again, or each rank would count the whole file as resident."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0 and tensor.is_contiguous() and not tensor.untyped_storage().resizable():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def display_name(options: Options) -> str:
    if isinstance(options.model, dict):
        return options.model["model_type"]
    return Path(options.model).name if Path(options.model).is_absolute() else options.model
