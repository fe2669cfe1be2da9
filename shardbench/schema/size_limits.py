"""Sizes past which a run would take hours or fill this machine's memory. Each is well above any real job's."""

import re
from collections.abc import Mapping
from typing import Any

from shardbench.schema.values import as_number, is_function_reference

MAX_RANKS = 16384
MAX_LAYERS = 1024
# These are for one rank in one step. Even a prediction makes the rows' tokens for real.
MAX_MICRO_BATCHES = 4096
MAX_ROWS = 1 << 17
MAX_TOKENS = 1 << 27
# The names that transformers' configs give to a number of layers.
_LAYER_COUNT = re.compile(r"(num|n)_(\w+_)?layers|n_layer|\w+coder_layers|depths?")


def why_too_deep(config: Mapping[str, Any]) -> str | None:
    """`config` holds a transformers config's settings, and those of its towers."""
    for key, value in config.items():
        if isinstance(value, Mapping) and (reason := why_too_deep(value)):
            return reason
        if not _LAYER_COUNT.fullmatch(str(key)):
            continue
        # Vision models give a number of layers for each of their stages.
        counts = map(as_number, value if isinstance(value, list | tuple) else [value])
        if sum(count for count in counts if isinstance(count, int | float)) > MAX_LAYERS:
            return f"The model's {key} is {value}, and the limit is {MAX_LAYERS:,} layers. Check that number."
    return None


def data_past_limit(model: Any, batch_size: int, grad_accum: int, seq_len: int) -> str | None:
    """Which limit one rank's share of a step passes, as a clause."""
    rows = batch_size * grad_accum
    if grad_accum > MAX_MICRO_BATCHES:
        return f"grad_accum is {grad_accum:,}, and the limit is {MAX_MICRO_BATCHES:,}"
    # A model function makes its own batches, in which a row may be a few numbers.
    if is_function_reference(model):
        return None
    if rows > MAX_ROWS:
        return f"batch_size x grad_accum is {rows:,} rows, and the limit is {MAX_ROWS:,}"
    if rows * seq_len > MAX_TOKENS:
        return f"batch_size x grad_accum x seq_len is {rows * seq_len:,} tokens, and the limit is {MAX_TOKENS:,}"
    return None
