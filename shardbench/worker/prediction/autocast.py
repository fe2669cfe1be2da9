"""CUDA's autocast rules, applied to CPU tensors.

CUDA's autocast ignores CPU tensors, so the CPU's autocast is switched on in its place, and given CUDA's rules. Those
are read from the header that torch ships for the authors of other backends.

Private torch APIs: the dispatcher's registrations, and excluding a dispatch key.
"""

import re
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardbench.errors import Unsupported
from shardbench.worker.patches.patch import patch
from shardbench.worker.probe.tracker import map_tensors, tensors_in

_HEADER = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"
# The header's names for the rules: cast to 16 bits, cast to fp32, ask for an fp32 result, and cast to the widest input.
_TO_16_BITS = "LOWER_PRECISION_FP"
_TO_FP32 = "FP32"
_FP32_RESULT = "FP32_SET_OPT_DTYPE"
_TO_WIDEST = "PROMOTE"
# A registration lasts only as long as its library object.
_libraries: list[Any] = []


def _cuda_rules() -> dict[str, str]:
    """CUDA's rule for each op, by the op's name in the dispatcher."""
    header = _HEADER.read_text() if _HEADER.exists() else ""
    lists = dict(re.findall(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)+.*)", header))
    rules = {}
    for rule in (_TO_16_BITS, _TO_FP32, _FP32_RESULT, _TO_WIDEST):
        entries = re.findall(r"_\((\w+)(?:, (\w+))?\)", lists.get(rule, ""))
        if not entries:
            raise Unsupported(
                f"The autocast rule {rule} is not in {_HEADER}, so a prediction could not follow CUDA. "
                "Upgrade shardbench, or install a torch release that docs/prediction.md lists."
            )
        for name, overload in entries:
            rules[f"aten::{name}.{overload}" if overload else f"aten::{name}"] = rule
    return rules


def _find_op(qualified_name: str) -> Any:
    name, _, overload = qualified_name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, name), overload or "default")


def _is_castable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _cast_arguments(rule: str, args: tuple[Any, ...]) -> list[Any]:
    dtype = torch.float32
    has_fp32 = any(tensor.dtype == torch.float32 for tensor in tensors_in(args))
    if rule == _TO_16_BITS or (rule == _TO_WIDEST and not has_fp32):
        dtype = torch.get_autocast_dtype("cpu")

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if _is_castable(tensor) else tensor

    # torch's C++ casts the last argument first, and the order decides which cached blocks the copies get.
    return map_tensors(cast, list(reversed(args)))[::-1]


def _casting_kernel(op: Any, rule: str) -> Callable[..., Any]:
    names = [argument.name for argument in op._schema.arguments]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
            if rule != _FP32_RESULT:
                return op(*_cast_arguments(rule, args), **kwargs)
            given = dict(zip(names, args, strict=False)) | kwargs
            if given.get("dtype") is None and _is_castable(args[0]):
                kwargs["dtype"] = torch.float32
            return op(*args, **kwargs)

    return kernel


def _register_cuda_rules() -> None:
    cuda_rules = _cuda_rules()
    cast_on_cpu = set(torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU"))
    library = torch.library.Library("aten", "IMPL")
    # torch warns that a kernel is being overridden, which is the purpose here.
    with warnings.catch_warnings(action="ignore"):
        for name, rule in cuda_rules.items():
            # Where the CPU has the same rule, its kernel is kept: it also caches the 16-bit copies of weights.
            if name not in cast_on_cpu or rule not in (_TO_16_BITS, _TO_FP32):
                library.impl(_find_op(name), _casting_kernel(_find_op(name), rule), "AutocastCPU")
        # The CPU casts some ops that CUDA leaves alone. Cross-entropy is one, and its copy of the logits is large.
        for name in cast_on_cpu - cuda_rules.keys():
            if name.startswith("aten::"):
                library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
    _libraries.append(library)


def _ask_about_cpu(question: Callable[[str], Any], device_type: str | None = None) -> Any:
    return question("cpu")


def install() -> None:
    initialise = torch.autocast.__init__

    def initialise_for_cpu(context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if dtype is None and device_type == "cuda":
            dtype = torch.float16
        initialise(context, "cpu", dtype, *args, **kwargs)

    why = "fake tensors are CPU tensors, which CUDA's autocast would ignore"
    patch(torch.autocast, "__init__", initialise_for_cpu, why)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        patch(torch, name, partial(_ask_about_cpu, getattr(torch, name)), why)
    _register_cuda_rules()
