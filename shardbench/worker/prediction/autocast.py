"""CUDA's autocast rules, applied to CPU tensors."""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from shardbench.worker.patches.patch import patch
from shardbench.worker.probe.tracker import map_tensors

aten = torch.ops.aten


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


# The registrations last only as long as the library object, which the cache keeps alive.
@cache
def install() -> Any:
    """Run CUDA autocast as CPU autocast, taught the rules that only CUDA has."""
    initialise = torch.autocast.__init__

    def on_cpu(context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        initialise(context, "cpu", dtype or (torch.float16 if device_type == "cuda" else None), *args, **kwargs)

    why = "fake tensors are CPU tensors, which CUDA's autocast would ignore"
    patch(torch.autocast, "__init__", on_cpu, why)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        patch(torch, name, partial(_ask_of_cpu, getattr(torch, name)), why)
    library = torch.library.Library("aten", "IMPL")
    lists = _cuda_autocast_lists()
    for rule in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE"):
        for name, overload in lists[rule]:
            op = getattr(getattr(aten, name), overload or "default")
            if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "AutocastCPU"):
                library.impl(op, _casting_kernel(op, rule), "AutocastCPU")
    return library
