"""Users' own models: `model: file.py:function` or `package.module:function`."""

import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from shardbench.errors import UserError, suggest
from shardbench.worker.workload.models import first_line
from shardbench.worker.workload.tasks import random_tokens

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


class Parts(NamedTuple):
    """What the function returns: the model alone, or a dict with these keys."""

    model: nn.Module
    # (batch_size, seq_len) -> tensors, in any nesting of dicts, lists and tuples
    batch: Callable[[int, int], Any] | None = None
    # (model, batch) -> a scalar
    loss: Callable[[nn.Module, Any], Tensor] | None = None
    block_class: type | tuple[type, ...] | None = None
    # A safetensors file, or a folder of them, for `weights: pretrained`
    weights: str | Path | None = None


def _standard_library_error(reference: str) -> UserError:
    return UserError(f"{reference} is from Python's standard library, which builds no models. Name your own function.")


def find_function(reference: str) -> Callable[..., Any]:
    place, _, name = reference.rpartition(":")
    is_file = place.endswith(".py")
    if is_file and not Path(place).is_file():
        raise UserError(f"There is no file {place}. Check the model's path.")
    # As when a script is run, the modules beside it can be imported.
    sys.path.insert(0, str(Path(place).parent if is_file else Path.cwd()))
    if is_file and Path(place).resolve().is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in place:
        raise _standard_library_error(reference)
    try:
        module = _import_file(Path(place)) if is_file else importlib.import_module(place)
    except Exception as error:
        raise UserError(f"Cannot import {place}: {type(error).__name__}: {first_line(error)}. Correct it.") from error
    if not callable(function := getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(f"{place} has no function '{name}'. {suggest(name, functions) if functions else 'Add it.'}")
    # A module can pass on one of the standard library's functions under a name of its own.
    defined_in = getattr(function.func if isinstance(function, partial) else function, "__module__", None) or ""
    if defined_in.partition(".")[0] in sys.stdlib_module_names:
        raise _standard_library_error(reference)
    return function


def _import_file(path: Path) -> Any:
    # The module gets a name of ours, because the file may have the name of a package that is loaded already.
    spec = importlib.util.spec_from_file_location(f"shardbench_model_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def call(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Parts:
    made = function(**arguments)
    parts = dict(made) if isinstance(made, Mapping) else {"model": made}
    for key in parts.keys() - set(Parts._fields):
        raise UserError(f"The model's function returned the unknown key '{key}'. {suggest(key, Parts._fields)}")
    if not isinstance(parts.get("model"), nn.Module):
        raise UserError("The model's function must return an nn.Module, or a dict that has one under 'model'.")
    return Parts(**parts)


def vocabulary_size(model: nn.Module) -> int | None:
    return next((module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)), None)


def token_batch(model: nn.Module, rows: range, length: int) -> Any:
    """The default: random tokens, under transformers' argument names if the model has them."""
    if not (vocabulary := vocabulary_size(model)):
        raise UserError(
            "The model has no embedding, so random tokens will not do. "
            "Return {'model': model, 'batch': function} from its function; docs/models.md has an example."
        )
    tokens = random_tokens(vocabulary, rows, length)
    names = inspect.signature(model.forward).parameters
    if "input_ids" in names:
        takes_labels = "labels" in names or any(name.kind == name.VAR_KEYWORD for name in names.values())
        return {"input_ids": tokens, "labels": tokens} if takes_labels else {"input_ids": tokens}
    return (tokens, tokens) if {"labels", "targets", "target"} & set(list(names)[1:2]) else (tokens,)


def default_loss(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        output = model(**batch)
    elif isinstance(batch, tuple | list):
        output = model(*batch)
    else:
        output = model(batch)
    if isinstance(output, tuple):
        return next((part for part in output if isinstance(part, Tensor) and part.numel() == 1), None)
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)


def require_loss(loss: Any) -> Tensor:
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point():
        if loss.requires_grad:
            return loss
        raise UserError("The model's loss does not depend on any trainable weight. Do not detach it.")
    found = "nothing" if loss is None else type(loss).__name__
    if isinstance(loss, Tensor):
        found = f"a tensor of shape {tuple(loss.shape)}"
    raise UserError(
        f"The model returns no loss: it gives {found} where one number is needed. Reduce it to one, with "
        "mean() for instance, in forward or in a loss function returned as {'model': model, 'loss': function}."
    )


def pretrained_weights(parts: Parts) -> dict[str, Tensor]:
    path = Path(parts.weights or "")
    files = [path] if path.is_file() else []
    if parts.weights and path.is_dir():
        files = sorted(path.glob("*.safetensors"))
    if not files:
        raise UserError(
            "weights=pretrained needs safetensors files for this model. "
            "Return {'model': model, 'weights': path} from its function, with a file or a folder that exists."
        )
    with torch.device("cpu"):
        return {name: tensor for file in files for name, tensor in load_file(file).items()}
