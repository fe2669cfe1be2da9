"""Where CUDA picks other kernels than the CPU does, and so keeps other tensors: attention and dropout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten
_MAX_FLASH_HEAD_SIZE = 256
# Newer releases have it. Without a GPU, the documentation is the only place that tells.
_EFFICIENT_KERNEL_GROUPS_QUERIES = "efficient attention also supports" in (
    functional.scaled_dot_product_attention.__doc__ or ""
)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (query, key, value))
    if attn_mask is not None:
        attn_mask = (
            torch.zeros_like(attn_mask, dtype=query.dtype)
            if attn_mask.dtype == torch.bool
            else attn_mask.to(query.dtype)
        )
    if attn_mask is None and query.dtype != torch.float32 and query.size(-1) == value.size(-1) <= _MAX_FLASH_HEAD_SIZE:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if query.size(-3) != key.size(-3) and not _EFFICIENT_KERNEL_GROUPS_QUERIES:
        operands = (query, key, value, attn_mask, dropout_p, is_causal)
        return aten._scaled_dot_product_attention_math(*operands, scale=scale, enable_gqa=enable_gqa)[0]
    mask = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], key.size(-2))
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, mask, True, dropout_p, is_causal, scale=scale
    )[0]


def _dropout(tensor: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and 0 < p < 1 and not inplace:
        # CUDA's fused kernel keeps a mask of one byte for each element, where the CPU keeps a float.
        return torch.native_dropout(tensor, p, True)[0]
    return functional.dropout(tensor, p, training, inplace)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.scaled_dot_product_attention: _attention,
    functional.dropout: _dropout,
}
