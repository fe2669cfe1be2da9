"""transformers models: their config, their construction and their pretrained weights."""

import ctypes
import inspect
import mmap
import re
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from shardbench.errors import Unsupported, UserError, closest, suggest
from shardbench.schema.job import Job
from shardbench.schema.scenario import Options
from shardbench.worker.workload.tasks import Task

_DROPOUT_KEY = re.compile(r"dropout|pdrop")

# transformers reads these in code that all models share, so a model's own modules need not mention them.
_READ_BY_SHARED_CODE = {
    "torch_dtype", "use_cache", "quantization_config", "experts_implementation", "attn_implementation",
    "rope_theta", "rope_scaling", "partial_rotary_factor", "original_max_position_embeddings",
    "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id",
}  # fmt: skip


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
    known = {*type(config)().to_dict(), *config.attribute_map, *inspect.signature(type(config)).parameters}
    code = "".join(inspect.getsource(sys.modules[kind.__module__]) for kind in {type(config), type(model)})
    for key in settings.keys() - known - _READ_BY_SHARED_CODE:
        name = re.escape(key)
        if not re.search(rf"config\.{name}\b|(config, |self, |kwargs\.\w+\(|kwargs\[)\s*[\"']{name}[\"']", code):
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
    if isinstance(options, Job) and not options.mode_info.is_measured:
        # Sooner or later a step skips no layer, and that step decides whether the job fits.
        for key in layer_drop_keys(config):
            setattr(config.get_text_config(), key, 0.0)
    return config


def layer_drop_keys(config: Any) -> list[str]:
    return [key for key, value in config.get_text_config().to_dict().items() if "layerdrop" in key and value]


def declared_dtype(config: Any) -> str | None:
    dtype = config.dtype or config.get_text_config().dtype
    return str(dtype).removeprefix("torch.") if dtype else None


def refuse_other_quantization(config: Any, options: Options) -> None:
    """from_pretrained would load such a checkpoint quantized, so building it in 16 bits would be another job."""
    settings = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    if not settings:
        return
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    method = settings.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes":
        is_4bit = settings.get("load_in_4bit") or settings.get("_load_in_4bit")
        method = f"bitsandbytes {settings.get('bnb_4bit_quant_type', 'fp4') if is_4bit else '8-bit'}"
    if method != "bitsandbytes nf4":
        raise UserError(
            f"The model's quantization_config asks for {method}, which shardbench cannot build. "
            "To train it unquantized, give the unquantized model, or a copy of the config without that block."
        )
    if options.quantize != "nf4":
        raise UserError(
            "The model's quantization_config asks for bitsandbytes nf4, whose weights are frozen. "
            "Add --set quantize=nf4, and adapters to train, such as --set lora.r=16."
        )


def construct(config: Any, task: Task, options: Options) -> nn.Module:
    attention = options.attention
    choice = {"attn_implementation": attention} if attention else {}
    try:
        return task.auto_class.from_config(
            config, dtype=torch.float32, trust_remote_code=options.trust_remote_code, **choice
        )
    except (ValueError, ImportError) as error:
        # The launcher has had the model built with its default attention, so only that choice can be at fault.
        if attention is None:
            raise
        raise Unsupported(f"attention={attention} is not available for this model: {first_line(error)}") from error


def max_length(config: Any, model: nn.Module) -> int | None:
    if hasattr(config, "relative_attention_num_buckets"):
        return None
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    for name, module in model.named_modules():
        if limit and name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            # RoBERTa counts positions from after its padding token.
            return limit - module.padding_idx - 1
    return limit


def pretrained_weights(options: Options, task: Task, online: bool) -> dict[str, Tensor]:
    """The checkpoint by the model's own names. In the files' dtype its tensors are mapped, not copied."""
    if isinstance(options.model, dict):
        raise UserError("An inline architecture has no pretrained weights. Give a Hub id or a folder as the model.")
    config = load_config(options, online)
    config.dtype = None
    try:
        model, report = task.auto_class.from_pretrained(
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
