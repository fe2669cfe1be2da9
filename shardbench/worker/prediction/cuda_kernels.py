"""Where CUDA picks other kernels than the CPU does, and so keeps other tensors: attention, dropout and autocast."""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardbench.worker.probe.tracker import map_tensors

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
        return torch.native_dropout(tensor, p, True)[0]  # keeps one byte an element; the CPU keeps a float
    return functional.dropout(tensor, p, training, inplace)


ROUTES: dict[Any, Callable[..., Any]] = {
    functional.scaled_dot_product_attention: _attention,
    functional.dropout: _dropout,
}


def _cuda_autocast_lists() -> dict[str, list[tuple[str, str]]]:
    """The ops and overloads under each of CUDA's casting rules, from the header that torch ships."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    return {
        rule: re.findall(r"_\((\w+)(?:, (\w+))?\)", body)
        for rule, body in re.findall(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)+.*)", header)
    }


def _casting_kernel(op: Any, rule: str) -> Callable[..., Any]:
    dtype_at = next((at for at, argument in enumerate(op._schema.arguments) if argument.name == "dtype"), None)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype("cpu") if rule == "LOWER_PRECISION_FP" else torch.float32
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
            if rule != "FP32_SET_OPT_DTYPE":
                args = map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, args)
            elif args[0].is_floating_point() and dtype_at is not None and len(args) <= dtype_at:
                kwargs["dtype"] = kwargs.get("dtype") or dtype
            return op(*args, **kwargs)

    return kernel


def _ask_of_cpu(question: Callable[[str], Any], device_type: str | None = None) -> Any:
    return question("cpu")


@cache  # the registrations last only as long as the library object
def install_autocast() -> Any:
    """Run CUDA autocast as CPU autocast, taught the rules that only CUDA has."""
    initialise = torch.autocast.__init__

    def on_cpu(context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        initialise(context, "cpu", dtype or (torch.float16 if device_type == "cuda" else None), *args, **kwargs)

    torch.autocast.__init__ = on_cpu
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        setattr(torch, name, partial(_ask_of_cpu, getattr(torch, name)))
    library, lists = torch.library.Library("aten", "IMPL"), _cuda_autocast_lists()
    for rule in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE"):
        for name, overload in lists[rule]:
            op = getattr(getattr(aten, name), overload or "default")
            if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "AutocastCPU"):
                library.impl(op, _casting_kernel(op, rule), "AutocastCPU")
    return library
